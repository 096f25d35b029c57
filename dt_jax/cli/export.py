"""Write a run's policy as one ONNX file, or a DT as a Hugging Face model."""

from dt_jax.cli.parser import CommandParser
from dt_jax.runtime import console
from dt_jax.tools.export.api import export_policy


def run_command(arguments: list[str]) -> None:
    parser = CommandParser("export", __doc__)
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="the run directory")
    add("--format", choices=("onnx", "huggingface"), default="onnx", help="default: onnx")
    add("--out", metavar="FILE.onnx|DIR", help="default: DIR/policy.onnx or DIR/huggingface")
    add(
        "--portable",
        action="store_true",
        help="for OpenVINO and OpenCV: target_return and any seed become required inputs",
    )
    add("--last", action="store_true", help="the last checkpoint, even if fine-tuning did harm")
    args = parser.parse_args(arguments)
    path = export_policy(
        args.workdir, args.out, format=args.format, portable=args.portable, last=args.last
    )
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    console.log_info(f"Wrote {path} ({size / 1e6:.2g} MB).")
