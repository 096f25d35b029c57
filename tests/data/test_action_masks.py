"""Flags of the choices that are open: read from logs, and kept to everywhere."""

import csv
from pathlib import Path

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest

import dt_jax
from dt_jax.data.device_dataset import build_device_dataset
from dt_jax.data.sampler import gather_windows
from dt_jax.inference.saved_run import open_run
from dt_jax.main import main
from tests.builders import (
    TRANSITIONS,
    create_noise,
    create_smoke_config,
    perturb_params,
    require_methods,
)

pytestmark = pytest.mark.usefixtures("one_device")
NAMED = {"allowed": "open"}


def create_counter_data(episodes=40, steps=6, choices=4):
    """A higher number pays more, and each is open half of the time."""
    rng, logs = np.random.default_rng(0), []
    for _ in range(episodes):
        flags = rng.random((steps, choices)) < 0.5
        flags[:, 0] = True
        actions = (flags * rng.random(flags.shape)).argmax(axis=1)
        seen = rng.normal(size=(steps + 1, 2))
        logs.append({"obs": seen, "actions": actions, "rewards": 1.0 * actions, "open": flags})
    return logs


def train_on_counter_data(name, **changes):
    config = create_smoke_config(name, data__columns__allowed="open", **changes)
    return dt_jax.train(config, "run", data=create_counter_data())


def test_masks_follow_row_and_column_order():
    logs, rows = create_counter_data(), []
    for episode, each in enumerate(logs):
        for step, flags in enumerate(each["open"]):
            rows.append([episode, step, each["obs"][step, 0], each["actions"][step], *flags[::-1]])
    with Path("logs.csv").open("w", newline="") as file:
        header = ["episode", "step", "obs", "action", *(f"open_{i}" for i in (3, 2, 1, 0))]
        csv.writer(file).writerows([header, *rows[::-1]])
    read = dt_jax.load_dataset("logs.csv", columns={"allowed": "open_*"})
    np.testing.assert_array_equal(read.allowed, np.concatenate([each["open"] for each in logs]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda flags: ~flags | (np.arange(4) == 1), "A mask must be 1 where"),
        (lambda flags: flags[:, [0, 1, 3, 2]], "Another order would fit.*0, 1, 2, 3"),
        (lambda flags: flags[:, :3], "has 3 entries per step, and the logged actions have 4"),
        (lambda flags: 0 * flags, "mask allows no action in step 0 of episode 0"),
        (lambda flags: flags / 2, "not all 0 or 1"),
    ],
)
def test_masks_that_contradict_actions_raise_error(change, cause):
    logs = [each | {"open": change(each["open"])} for each in create_counter_data()]
    with pytest.raises(dt_jax.UserError, match=cause):
        dt_jax.load_dataset(logs, columns=NAMED)


@pytest.mark.slow
def test_unlogged_action_can_be_only_allowed_action():
    logs = [each | {"open": np.c_[each["open"], np.zeros(6)]} for each in create_counter_data()]
    dt_jax.train(create_smoke_config("bc", data__columns__allowed="open"), "run", data=logs)
    assert dt_jax.load_policy("run").act([0, 0], allowed=[0, 0, 0, 0, 1]) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=require_methods(name))
        for name in ("dt", "bc", "pdt", "guided_dt", "flow_pdt", "iql", "cql", "rem")
    ],
)
def test_policy_and_export_respect_masks(name):
    train_on_counter_data(name)
    assert main(["export", "--workdir=run"]) == 0
    policy, session = dt_jax.load_policy("run"), onnxruntime.InferenceSession("run/policy.onnx")
    inputs = {"reward": np.array(0.0), "memory": np.zeros(session.get_inputs()[2].shape)}
    for episode in create_counter_data(5):
        for seen, flags in zip(episode["obs"], episode["open"][:, ::-1], strict=False):
            inputs |= {"observation": seen, "allowed": flags.copy()}
            action, inputs["memory"], _ = session.run(None, inputs)
            assert flags[action] and flags[policy.act(seen, allowed=flags)]
    assert session.run(None, inputs | {"allowed": np.zeros(4, bool)})[0] == -(2**31)


@pytest.mark.slow
def test_mask_applies_to_mixed_actions_without_logged_masks():
    dt_jax.train(
        create_smoke_config(
            "dt", data__source="builtin:cold_store-logs", data__builtin_episodes=40
        ),
        "run",
    )
    seen, _ = gymnasium.make("dt_jax/ColdStore-v0").reset(seed=0)
    policies = dt_jax.load_policy("run", batch=3)
    assert policies.act([seen] * 3, allowed=np.eye(3))["mode"].tolist() == [
        "boost",
        "cool",
        "defrost",
    ]
    for flags, cause in (
        ([1, 1], "each of 3 discrete actions"),
        ([0, 0, 0], "excludes every action"),
        ([0, 1, 2], "a 0 or a 1"),
    ):
        with pytest.raises(dt_jax.UserError, match=cause):
            policies.act([seen] * 3, allowed=flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=require_methods(n)) for n in ("guided_dt", "rem", "qr_dqn")]
)
def test_critic_target_respects_next_mask(name):
    """Each choice alone gives another loss, and with all open it is that of one of them."""
    train_on_counter_data(name, offline__updates=0)
    run = open_run("run")
    store = build_device_dataset(
        dt_jax.load_dataset(create_counter_data(), columns=NAMED), run.normalizer, "length"
    )
    objective, params = run.phases[0].objective, perturb_params(run.state.params)
    window = gather_windows(jax.device_put(store), objective.window, np.arange(8), np.full(8, 4))

    @jax.jit
    def loss(flags):
        limited = window._replace(next_allowed=jax.numpy.broadcast_to(flags, window.allowed.shape))
        means = [{}] * bool(objective.statistics)
        return objective.loss(objective.prepare(params), limited, create_noise(8), *means)[0].sum(1)

    each, free = np.array(list(map(loss, np.eye(4, dtype=bool)))), loss(np.ones(4, bool))
    assert (np.ptp(each, axis=0) > 0).all()
    assert np.isclose(each, free, rtol=1e-5).any(axis=0).all()


@pytest.mark.slow
def test_next_mask_crosses_segment_boundary():
    (stream,) = create_counter_data(1, steps=12)
    dt_jax.train(
        create_smoke_config("bc", data__columns__allowed="open"), "run", data=create_counter_data()
    )
    logs = dt_jax.load_dataset([stream], columns=NAMED, split_every=4)
    store = jax.device_put(build_device_dataset(logs, open_run("run").normalizer, "length"))
    window = gather_windows(store, TRANSITIONS, np.arange(12) // 4, np.arange(12) % 4)
    np.testing.assert_array_equal(window.allowed[:, 0], stream["open"])
    np.testing.assert_array_equal(window.next_allowed[:, 0], [*stream["open"][1:], [True] * 4])


class Counter(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(-9, 9, (2,)),
        gymnasium.spaces.Discrete(4),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._flags = np.arange(4) == self.np_random.integers(4)
        return np.zeros(2, np.float32), {"action_mask": self._flags}

    def step(self, action):
        assert self._flags[action]
        seen, info = self.reset()
        return seen, 1.0, False, False, info


@require_methods("guided_dt")
@pytest.mark.slow
def test_rollouts_respect_env_action_mask():
    config = create_smoke_config("guided_dt", data__columns__allowed="open", online__env_steps=150)
    config.guidance.exploration_noise = 0.5
    result = dt_jax.train(
        config,
        "run",
        data=create_counter_data(),
        env=lambda: gymnasium.wrappers.TimeLimit(Counter(), 6),
    )
    assert result["final"]["return_mean"] == 6
    buffer = open_run("run").checkpoint.arrays["buffer"]
    assert buffer["allowed"][-100:].argmax(axis=1).tolist() == buffer["actions"][-100:, 0].tolist()


@require_methods("awr")
def test_method_without_mask_support_raises_error():
    with pytest.raises(dt_jax.UserError, match="AWR cannot keep to allowed actions"):
        train_on_counter_data("awr")
