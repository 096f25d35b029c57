"""Writes a run's policy as one ONNX file, or a DT as a Hugging Face model."""

import os
from pathlib import Path

from dt_jax.common.errors import UserError
from dt_jax.inference.checkpoint_selection import open_deployed_run
from dt_jax.runtime.atomic_write import check_output_file, write_atomically


def export_policy(
    workdir: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    format: str = "onnx",
    portable: bool = False,
    last: bool = False,
) -> Path:
    """Exports a run's policy, as `dt-jax export` does.

    Args:
        workdir: The run directory.
        out: The file or directory to write. The default is in `workdir`.
        format: "onnx" or "huggingface".
        portable: Whether the ONNX file is for OpenVINO or OpenCV, and has no optional inputs.
        last: As for `load_policy`.

    Returns:
        The path that was written.

    Raises:
        UserError: If the run cannot be opened or represented in `format`, or `out` is invalid.
    """
    workdir, out = os.fspath(workdir), os.fspath(out or "")
    if "://" in workdir and not out:
        raise UserError(f"--workdir={workdir} is remote, so --out is required.")
    if format == "onnx":
        from dt_jax.tools.export.onnx_policy import to_onnx  # ONNX is slow to import

        output = check_output_file(out or f"{workdir}/policy.onnx", ".onnx")
        model = to_onnx(open_deployed_run(workdir, last=last), portable=portable)
        contents = {output: model.SerializeToString()}
    elif format == "huggingface":
        from dt_jax.tools.huggingface.export_model import to_hugging_face_files

        if portable:
            raise UserError("--portable needs --format=onnx.")
        output = _check_output_directory(out or f"{workdir}/huggingface")
        files = to_hugging_face_files(open_deployed_run(workdir, last=last))
        contents = {output / name: content for name, content in files.items()}
    else:
        raise UserError(f"format must be 'onnx' or 'huggingface', not {format!r}.")
    for path, content in contents.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return output


def _check_output_directory(name: str) -> Path:
    """A run's own config.json, or a README.md that someone has edited, must not be replaced."""
    directory = check_output_file(f"{name}/config.json", ".json").parent
    for file_name in ("config.json", "model.safetensors", "README.md"):
        if (directory / file_name).exists():
            raise UserError(f"--out={name} already holds {file_name}. Choose a new directory.")
    return directory
