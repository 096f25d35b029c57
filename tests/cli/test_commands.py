"""The command line, the configs and the public names."""

import json
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import dt_jax
from dt_jax.algorithms.setup import factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.main import main
from dt_jax.runtime.console import ProgressBar
from experiments.common.formats import to_flat_arrays, write_hdf5
from tests.builders import ROOT, create_random_episodes, create_smoke_config

pytestmark = pytest.mark.usefixtures("one_device")

DT = "--config=configs/dt_walker.py:smoke"


@pytest.mark.slow
def test_main_job_trains_and_describes_its_score(capsys):
    assert main(["--config=configs/pdt_walker.py:smoke", "--config.seed", "3", "--profile"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "pdt_walker at smoke scale. For paper: --config=configs/pdt_walker.py:paper"
    assert lines[-1].endswith("they are not D4RL scores.")
    workdir = Path("runs/pdt_walker_smoke_builtin-walker2d-medium_seed3")
    final = json.loads((workdir / "result.json").read_text())["final"]
    score = 100 * (final["return_mean"] - 1.629008) / (4592.3 - 1.629008)
    assert final["normalized_score"] == pytest.approx(score)
    assert any(line.startswith(f"Final: score {score:.1f}") for line in lines)
    assert list(workdir.glob("profile/finetune/**/*.xplane.pb"))

    assert main(["eval", f"--workdir={workdir}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [final]
    assert main(["eval", f"--workdir={workdir}", "--target_return=5"]) == 2


@pytest.mark.slow
def test_eval_accepts_targets_and_backends_agree(capsys):
    pmap = "--config.compute.parallelism=pmap"
    assert main(["--config=configs/dt_hopper.py:smoke", pmap, "--workdir=run"]) == 0
    returns = {}
    for backend in ("mujoco", "gymnasium", "mjx"):
        capsys.readouterr()
        flags = ["--episodes=1", "--target_return=0,3600", f"--backend={backend}", "--json"]
        assert main(["eval", "--workdir=run", *flags]) == 0
        evaluations = json.loads(capsys.readouterr().out)
        listed = [
            (each["target_return"], each["episodes"], each["backend"]) for each in evaluations
        ]
        assert listed == [(0, 1, backend), (3600, 1, backend)]
        returns[backend] = np.array([each["return_mean"] for each in evaluations])
    assert returns["mujoco"][0] != returns["mujoco"][1]
    chex.assert_trees_all_close(*returns.values(), rtol=1e-3)


def test_inspect_prints_totals(capsys):
    source = write_hdf5(
        "log.hdf5", to_flat_arrays(create_random_episodes([1, 2], rewards=[2, 0, 5]))
    )
    assert main(["inspect", source, "--json"]) == 0
    expected = {"episodes": 2, "steps": 3, "return_mean": 3.5, "return_min": 2, "return_max": 5}
    assert json.loads(capsys.readouterr().out).items() >= expected.items()
    assert main(["inspect", source]) == 0
    output = capsys.readouterr().out
    assert "mean 3.5, from 2 to 5" in output
    assert output.count("#" * 40 + " 1\n") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--config"),
        (["evl"], "Did you mean 'eval'"),
        (["--config=configs/dt_walkr.py"], "Did you mean 'configs/dt_walker.py'"),
        (["--config=configs/dt_walker.py:smal"], "Did you mean 'small'"),
        (["--config=configs/dt_walker.py:small,paper"], "at most one scale"),
        (["inspect", "builtin:walker2d-novice"], "no such built-in dataset"),
        (["--config=broken.py"], "broken.py failed: NameError"),
        ([DT, "--wrokdir=x"], "--wrokdir"),
        ([DT, "--config.offline.update=5"], "Did you mean 'offline.updates'"),
        ([DT, "--config.offline.updates=-1"], "0 or more"),
        ([DT, "--config.offline.updates=2.5"], "an integer"),
        ([DT, "--config.optimizer.learning_rate=nan"], "must be a number"),
        ([DT, "--config.seed"], "needs a value"),
        ([DT, "--config.model.heads=3"], "multiple of model.heads"),
        ([DT, "--config.online.env_steps=5"], "no online phase"),
        ([DT, "--config.env.backend=mjxx"], "Did you mean 'mjx'"),
        ([DT, "--config.env.id=Nowhere-v0"], "Failed to create env.id='Nowhere-v0'"),
        ([DT, "--config.env.id=Pendulum-v1", "--config.env.backend=mjx"], "Use gymnasium"),
        ([DT, "--config.data.source=missing.hdf5"], "missing.hdf5. There is no such file"),
        ([DT, "--config.data.source=d4rl:walker-medium-v2"], "'walker2d-medium-v2'"),
        ([DT, "--config.data.source=small.hdf5"], "size 3 and actions of size 2"),
        ([DT, "--config.data.source=builtin:halfcheetah-random"], "like a halfcheetah's"),
        ([DT, "--config.data.source=unpaid.hdf5"], "has no rewards"),
        ([DT, "--config.init_from=nowhere"], "nowhere does not exist"),
        ([DT, "--seeds=1,1"], "different numbers"),
        ([DT, "--workdir=broken.py"], "Failed to create the run directory"),
        ([DT, "--processes=2"], "--coordinator"),
        (["--config=configs/dt.py"], "data.source=FILE"),
        (["--config=configs/dt.py:medium"], "a variant of a built-in dataset"),
        (["--config=configs/sac_hopper.py", "--config.env.id=CartPole-v1"], "needs continuous"),
        ([DT, "--config.method=pdtt"], "There is no method 'pdtt'. Did you mean 'pdt'"),
        ([DT, "--config.env.kwargs={g: 1}"], "must be a JSON object"),
        ([DT, '--config.env.kwargs={"mass": 1}'], "unexpected keyword argument 'mass'"),
        ([DT, "--sweep=model.width"], "must be KEY=A,B,C"),
        ([DT, "--sweep=model.widht=8,16"], "Did you mean 'model.width'"),
        ([DT, "--sweep=model.heads=1,3"], "multiple of model.heads"),
        ([DT, "--sweep=model.dropout=0.1,1e-1"], "same value twice"),
        ([DT, "--sweep=seed=1,2", "--seeds=3"], "not to both"),
        ([DT, "--import=absent.py"], "--import=absent.py failed"),
        (["--config=configs/odt.py", "--config.data.source=unpaid.hdf5"], "which ODT learns from"),
        (["--config=configs/sac_hopper.py", "--config.env.id="], "SAC needs a simulator"),
        (["--config=configs/pdt_ant.py", "--config.pdt.percentile=101"], "from 0 to 100"),
        (["export", "--workdir=.", "--out=small.hdf5"], "ends in .onnx"),
        (["collect", "--dataset=a-v0"], "--workdir --env"),
        (["report", "."], "no run in"),
        (["inspect", "broken.py"], "does not end in one of"),
        (["eval", "--workdir=."], "holds no checkpoint"),
        (["inspect", "."], "In wide.hdf5: It has observations of size 3"),
        (["eval", "--workdir=.", "--config.seed=1"], "seed is not one of the keys"),
        (["estimate", ".", "--config.seed=1"], "only --config.data.KEY"),
        (["inspect", "empty"], "no dataset of Minari"),
    ],
)
def test_user_error_prints_one_message_and_exits_2(arguments, cause, capsys):
    Path("broken.py").write_text("oops")
    Path("empty").mkdir()
    write_hdf5("small.hdf5", arrays := to_flat_arrays(create_random_episodes([5])))
    write_hdf5("unpaid.hdf5", arrays | {"rewards": None})
    write_hdf5("wide.hdf5", arrays | {"actions": arrays["actions"].repeat(2, axis=1)})
    assert main(arguments) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not Path("runs").exists()


def test_flag_values_accept_common_spellings():
    typed = {"offline.updates": "1e4", "seed": " 1_000", "dt.timestep_embedding": "False"}
    chosen = read_config({}, typed | {"eval.target_return": "None"})
    assert (chosen.offline.updates, chosen.seed, chosen.eval.target_return) == (10_000, 1000, None)
    assert not chosen.dt.timestep_embedding


def test_default_scale_and_precision_follow_hardware(monkeypatch):
    for backend, expected in (("cpu", ("small", "float32")), ("tpu", ("paper", "bfloat16"))):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        chosen = read_config(dt_jax.load_config("configs/pdt_walker.py"))
        assert (chosen.scale, factory.resolve_precision(chosen)) == expected


def test_progress_is_plain_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr("time.monotonic", iter([0, 1, 20]).__next__)
    progress = ProgressBar("pretrain", 1000, "updates")
    progress.update(10)
    progress.update(200, "last score 5.0")
    monkeypatch.undo()
    expected = "pretrain: 200/1,000 updates, 10.0/s, 01:20 left, last score 5.0\n"
    assert capsys.readouterr().err == expected


def test_package_exports_public_names():
    released = "RunError UserError estimate_returns load_config load_dataset load_policy train"
    assert {*released.split(), "train_seeds"} <= set(dt_jax.__all__)
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert [name for name in dt_jax.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.slow
def test_import_starts_no_backend_and_no_heavy_library():
    program = """
import os, sys
before = dict(os.environ)
import dt_jax, jax
assert not {"orbax.checkpoint", "minari", "mujoco", "tensorboardX", "onnx"} & set(sys.modules)
assert all(os.environ.get(key) == before.get(key) for key in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES"))
jax.config.update("jax_num_cpu_devices", 3)  # fails if JAX has started
dt_jax.load_config("configs/dt_hopper.py")
print(jax.device_count())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3\n"


@pytest.mark.slow
def test_eval_takes_seed_inference_keys_and_directory_of_seeds(capsys):
    for seed in (1, 2):
        model = dt_jax.create_model(create_smoke_config("dt_hopper", seed=seed))
        dt_jax.save_model(model, f"runs/seed{seed}")

    def get_returns(*flags):
        capsys.readouterr()
        assert main(["eval", "--json", "--episodes=2", "--config.env.max_steps=8", *flags]) == 0
        return [entry["return_mean"] for entry in json.loads(capsys.readouterr().out)]

    first, second = get_returns("--workdir=runs")
    assert first != second
    assert get_returns("--workdir=runs/seed2", "--seed=2") == [second]
    assert get_returns("--workdir=runs/seed2", "--seed=3") != [second]
    assert get_returns("--workdir=runs/seed2", "--config.model.play_context=1") != [second]
