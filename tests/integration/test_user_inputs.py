"""What is scored, deployed and shown is what the user meant."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common import formatting
from dt_jax.data import discrete_actions
from dt_jax.jobs import inputs
from dt_jax.main import main
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.runtime import cache, devices
from tests import toys
from tests.builders import create_smoke_config

pytestmark = pytest.mark.usefixtures("one_device")


def create_data(actions, steps=10, reward=None):
    rng = np.random.default_rng(0)
    rewards = rng.random(len(actions)) if reward is None else np.full(len(actions), reward)
    episode = np.arange(len(actions)) // steps
    return {
        "obs": rng.random((len(actions), 2)),
        "action": actions,
        "reward": rewards,
        "episode": episode,
    }


def derive_inputs(data, name="dt", **changes):
    """What a run would derive, without training it."""
    settings, episodes = inputs.complete_settings(
        read_config(create_smoke_config(name, **changes)), data, None, print
    )
    return inputs.load_inputs(settings, episodes, None, None, print)


def test_diverged_episode_cannot_raise_score():
    record = Trajectories.allocate(4, 10, 1, 1)
    record.lengths[:], record.failed[2:] = [10, 10, 3, 6], True
    record.rewards[:] = np.array([[1], [2], [-4], [9]])
    # The loser goes on losing for ten steps, and the winner is no better than the worst sound one.
    assert record.compute_penalized_returns().tolist() == [10, 20, -40, 10]


def test_success_is_read_from_either_info_key():
    class Told(toys.Dial):
        def step(self, action):
            return *super().step(action)[:4], {"success": self.steps == 5}

    config = create_smoke_config("bc", offline__updates=0)
    assert (
        dt_jax.train(config, "run", data=toys.create_dial_data(9), env=Told)["final"][
            "success_rate"
        ]
        == 1
    )


def test_default_target_fits_evaluation_horizon():
    actions, env = np.linspace(0, 4, 600), {"env__id": "toy/Dial-v0"}
    shorter = derive_inputs(create_data(actions, 100, -1.0), env__max_steps=20, **env)
    assert (shorter.target_return, shorter.normalizer.reset_period) == (-20, None)
    longer = derive_inputs(create_data(actions, 10, -1.0), env__max_steps=30, **env)
    assert (longer.target_return, longer.normalizer.reset_period) == (-10, 10)


def test_actions_in_other_units_raise_error_with_both_ranges():
    percent = create_data(np.linspace(0, 100, 200))
    with pytest.raises(UserError, match=r"from 0 to 100, and that of toy/Dial-v0 from 0 to 4"):
        derive_inputs(percent, env__id="toy/Dial-v0")
    assert derive_inputs(percent, env__id="toy/Dial-v0", data__keep="action_bounds").task.episodes


@pytest.mark.parametrize(
    ("count", "effect", "expected"),
    [
        (43, "none", True),
        (20, "smooth", True),
        (20, "none", False),
        (43, "rough", False),
        (25, "grid", False),
    ],
)
def test_integer_action_with_smooth_effect_is_ordinal(count, effect, expected):
    rng = np.random.default_rng(0)
    taken = rng.integers(count, size=4000)
    effects = {
        "none": 0,
        "smooth": taken,
        "rough": rng.permutation(count)[taken],
        "grid": taken // 5 * 5,
    }
    episodes = dt_jax.load_dataset(
        create_data(taken) | {"reward": effects[effect] + rng.normal(size=4000)}
    )
    assert discrete_actions.is_ordinal(episodes) == expected


@pytest.mark.slow
def test_ordinal_action_is_rounded_and_warm_starts_on_subset():
    rng = np.random.default_rng(0)
    dt_jax.train(create_smoke_config("dt"), "run", data=create_data(rng.integers(43, size=400)))
    assert main(["export", "--workdir=run"]) == 0
    action = dt_jax.load_policy("run").act([0.5, 0.5])
    assert (action.dtype, action.shape, 0 <= action <= 42) == (np.int64, (), True)
    assert sample_first_actions("run/policy.onnx", 1, np.full(2, 0.5)) == [action]
    later = derive_inputs(
        create_data(rng.integers(5, 17, size=400)), init_from="run"
    ).normalizer.action_space
    assert (later.high.tolist(), later.integer_mask.tolist()) == ([42], [True])
    with pytest.raises(UserError, match="would be clipped"):
        derive_inputs(create_data(rng.integers(100, size=400)), init_from="run")


def sample_first_actions(path, count, seen, **given):
    """The first action of each."""
    session = onnxruntime.InferenceSession(path)
    zeros = {"reward": np.array(0.0), "memory": np.zeros(session.get_inputs()[2].shape)}
    return [
        session.run(
            ["action"],
            {"observation": seen, **zeros} | {k: np.array(v[i], float) for k, v in given.items()},
        )[0]
        for i in range(count)
    ]


@pytest.mark.slow
def test_export_resamples_noise_in_each_episode():
    config = create_smoke_config("dt", dt__sample_actions=True, offline__updates=0)
    dt_jax.train(config, "run", data=create_data(np.arange(300) % 2, steps=1))
    for flags in (["--out=usual.onnx"], ["--out=portable.onnx", "--portable"]):
        assert main(["export", "--workdir=run", *flags]) == 0
    seen, policy = np.full(2, 0.5), dt_jax.load_policy("run")
    left_running = [policy.act(seen) for _ in range(300)]
    seeded = sample_first_actions("usual.onnx", 300, seen, seed=range(300))
    assert seeded == left_running
    unseeded = sample_first_actions("usual.onnx", 300, seen)
    portable = sample_first_actions(
        "portable.onnx", 300, seen, seed=range(300), target_return=[0.99] * 300
    )
    assert 0.1 < np.mean(seeded) < 0.9
    assert [np.mean(unseeded), np.mean(portable)] == pytest.approx([np.mean(seeded)] * 2, abs=0.15)


class Row:
    """As much of a data frame's row as a policy uses."""

    def __init__(self, cells):
        self.items = cells.items


@pytest.mark.slow
def test_table_row_is_matched_by_name_or_raises_error():
    rng, names = np.random.default_rng(0), [f"obs_{index}" for index in range(12)]
    table = (
        create_data(rng.random(100))
        | {name: rng.normal(size=100) for name in names}
        | {"obs": None}
    )
    dt_jax.train(create_smoke_config("dt", offline__updates=0), "run", data=table)
    row = {name: table[name][0] for name in names}
    expected = dt_jax.load_policy("run").act(list(row.values()))
    for form in (dict(reversed(row.items())), Row(row | {"episode": 3})):
        assert dt_jax.load_policy("run").act(form) == expected
    with pytest.raises(UserError, match="cannot order the columns a, b"):
        dt_jax.load_policy("run").act({"b": np.zeros(6), "a": np.zeros(6)})


@pytest.mark.slow
def test_transposed_image_raises_error():
    frames = np.random.default_rng(0).integers(0, 256, (40, 1, 8, 10, 3), np.uint8)
    dt_jax.train(
        create_smoke_config("bc", offline__updates=0),
        "run",
        data=create_data(np.arange(40) / 40) | {"obs": frames},
    )
    actions = [
        dt_jax.load_policy("run").act(each) for each in (frames[0], frames[0, 0], frames[0].ravel())
    ]
    assert actions[0] == actions[1] == actions[2]
    with pytest.raises(UserError, match=r"shape \(3, 8, 10\).*8 x 10 x 3"):
        dt_jax.load_policy("run").act(frames[0, 0].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("config", "flag"),
    [
        ("dt.py", "env.max_steps=5"),
        ("dt_reacher.py", "online.warmup_steps=5"),
        ("dt_reacher.py", "data.columns.rewards=none"),
        ("td3_bc.py", "data.actions=discrete"),
        ("sac_hopper.py", "data.top_percent=10"),
    ],
)
def test_ineffective_setting_raises_error(config, flag, capsys):
    assert main([f"--config={config}:smoke", f"--config.{flag}", "--workdir=run"]) == 2
    assert "no effect" in capsys.readouterr().err


def test_finished_run_reports_no_change_and_ignores_stale_files(capsys):
    config, data = create_smoke_config("dt", offline__updates=0), toys.create_dial_data(20)
    dt_jax.train(config, "run", data=data)
    said = capsys.readouterr().out
    assert ("changed no weight" in said, "estimate its return" in said) == (True, False)

    estimate = {"return_mean": 5, "interval": [4, 6], "logged_return": -29663.2, "trusted": True}
    estimate |= {"reasons": ["a\x1b[2J"], "updates": 0, "profiles": []}
    Path("run/estimate.json").write_text(json.dumps(estimate))
    assert main(["report", "run"]) == 0
    assert "| -29663 |" in capsys.readouterr().out
    assert "a\\x1b[2J" in Path("report.html").read_text()
    for damage in ({"interval": [4]}, {"return_mean": "5"}, {"time_series": [{}]}):
        Path("run/estimate.json").write_text(json.dumps(estimate | damage))
        assert main(["report", "run"]) == 2

    Path("run/result.json").unlink()
    shutil.move("run/checkpoints", "run/pretrained")
    with pytest.raises(UserError, match="holds pretrained but no checkpoint"):
        dt_jax.train(config, "run", data=data)


def test_read_only_home_disables_only_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("DT_JAX_CACHE", "file/cache")
    monkeypatch.setitem(
        values := dict(devices.jax.config.values), "jax_compilation_cache_dir", None
    )
    updated = []
    monkeypatch.setattr(type(devices.jax.config), "values", values)
    monkeypatch.setattr(devices.jax.config, "update", lambda name, _: updated.append(name))
    devices.configure_jax.__wrapped__()
    assert "jax_compilation_cache_dir" not in updated
    with pytest.raises(UserError, match="DT_JAX_CACHE"):
        cache.get_cache_directory("datasets")


def test_control_characters_are_escaped_in_output(capsys):
    doors = ["shut", "open\x1b]0;x\x07"]
    rows = "".join(f"{i // 5},{doors[i % 2]},{i / 9},1\n" for i in range(20))
    Path("log.csv").write_text(f'episode,"obs_door\u202e",action,reward\n{rows}')
    assert main(["inspect", "log.csv"]) == 0
    assert main(["inspect", "absent\x1b[2J.csv"]) == 2
    shown = "".join(capsys.readouterr())
    assert "obs_door\\u202e=open\\x1b]0;x\\x07" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize("path", ["runs/a b", "it's $(x); `y`", "a\nb\x1b", "-rf", "\N{SNOWMAN}"])
def test_printed_path_is_one_shell_argument(path):
    word = formatting.quote_path(path)
    echoed = subprocess.run(["bash", "-c", f"printf %s {word}"], capture_output=True, text=True)
    assert (Path(echoed.stdout), word.isprintable()) == (Path(path), True)
    assert not echoed.stdout.startswith("-")
