"""Bounds and rate limits hold alike in rollouts, `act`, `make_policy` and the export."""

import pickle

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import dt_jax
from dt_jax import UserError
from dt_jax.algorithms.setup.limits import create_action_limits
from dt_jax.common.action_limits import UNLIMITED, ActionLimits
from dt_jax.common.batch import WindowSpec
from dt_jax.common.spaces import ActionSpace
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import Settings
from tests.builders import create_random_episodes, create_smoke_config, sample_test_windows

pytestmark = pytest.mark.usefixtures("one_device")
LOW, HIGH, MAX_CHANGE = np.array([[40, -0.9], [70, 0.9], [0.3, 0.001]])
LIMITS = {
    "limits__action_min": "40,-0.9",
    "limits__action_max": [70, 0.9],
    "limits__max_action_change": "0.3, 0.001",
}
RNG = np.random.default_rng(0)
STREAM = {
    "obs": RNG.normal(size=(300, 3)),
    "action": RNG.uniform([0, -1], [100, 1], (300, 2)),
    "reward": RNG.random(300),
}


def resolve_limits(space, **keys):
    settings = override_settings(Settings(), {f"limits.{k}": v for k, v in keys.items()})
    return create_action_limits(settings.limits, space)


def assert_within_limits(actions):
    actions = np.array(actions, float)
    assert ((actions >= LOW) & (actions <= HIGH)).all()
    assert (np.abs(np.diff(actions, axis=0)) <= MAX_CHANGE).all()


def test_sequence_ramps_at_the_rate_limit():
    limits = ActionLimits((-UNLIMITED,), (0.5,), (0.2,))
    targets = np.array([[1.0], [1], [1], [-1]])
    np.testing.assert_allclose(
        limits.clip_sequence(targets, np.zeros(1))[:, 0], [0.2, 0.4, 0.5, 0.3]
    )
    assert limits.clip(np.array([-1.0]), np.array([np.nan])) == -1
    assert limits.clip(np.array([-1.0]), np.array([2.0])) == 0.5  # the bound takes precedence


def test_sampled_window_holds_previous_actions():
    window = sample_test_windows(WindowSpec(4, previous_actions=True), 32)
    has_previous = np.asarray(window.timesteps > 0)
    assert np.isnan(window.previous_actions[~has_previous]).all()
    inner = has_previous[:, 1:]
    np.testing.assert_array_equal(
        window.previous_actions[:, 1:][inner], window.actions[:, :-1][inner]
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_action_change": "0.1,0.2,0.3"}, "each of the action's 2 columns"),
        ({"max_action_change": "fast"}, "must be one number"),
        ({"max_action_change": 0}, "cannot move"),
        ({"action_min": 2}, "cannot move"),
        ({"max_action_change": "0.1,1"}, "column 1 is discrete"),
    ],
)
def test_invalid_limits_raise_error(keys, message):
    with pytest.raises(UserError, match=message):
        resolve_limits(ActionSpace.mixed(0, 3), **keys)


def test_one_number_limits_only_continuous_columns():
    limits = resolve_limits(ActionSpace.mixed(0, 3), max_action_change=0.1)
    assert limits == resolve_limits(ActionSpace.mixed(0, 3), max_action_change="0.1,inf")
    assert limits.max_change == (pytest.approx(0.1, rel=1e-4), UNLIMITED)


def test_rounded_action_keeps_to_fractional_limit():
    space = ActionSpace(np.zeros(1), np.full(1, 100.0), integer_mask=np.ones(1, bool))
    limits = resolve_limits(space, max_action_change=2.7)
    assert (
        space.decode(np.asarray(limits.clip(np.ones(1), space.normalize(np.array([50.0]))))) == 52
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dt", "guided_dt", "flow_pdt"])
def test_limits_hold_in_every_interface(method):
    dt_jax.train(create_smoke_config(method, data__split_every=10, **LIMITS), "run", data=STREAM)
    policy, pure = dt_jax.load_policy("run"), dt_jax.make_policy("run")
    session = onnxruntime.InferenceSession(dt_jax.export_policy("run"))
    state, memory = pure.init(jax.random.key(0)), np.zeros(session.get_inputs()[2].shape)
    step, seed = jax.jit(pure.step), {"seed": np.array(0.0)} if method == "flow_pdt" else {}
    overrides = {0: [69.0, -0.5], 13: [41.0, 0.8], 20: [55.5, 0.0]}  # it resets at 10 and 20
    previous = None
    for index, observation in enumerate(3 * STREAM["obs"][:25]):
        executed = {"executed": np.array(overrides[index])} if index in overrides else {}
        policy = pickle.loads(pickle.dumps(policy)) if index == 5 else policy
        action = policy.act(observation, 0.5, **executed)
        state, pure_action = step(state, observation, 0.5, **executed)
        inputs = {"observation": observation, "reward": np.array(0.5), "memory": memory}
        exported, memory, _ = session.run(None, inputs | executed | seed)
        np.testing.assert_allclose(exported, action, atol=1e-3)
        actions = [action, exported, pure_action]
        for interface, value in enumerate(actions):
            assert_within_limits([executed["executed"] if executed else previous[interface], value])
        previous = actions

    # With no previous action, the first one is not rate-limited.
    policy.reset()
    assert (np.abs(policy.act(observation) - action) > MAX_CHANGE).any()


@pytest.mark.slow
def test_batched_policy_limits_only_slots_with_previous_action():
    dt_jax.train(create_smoke_config("bc", data__split_every=10, **LIMITS), "run", data=STREAM)
    policy, observations = dt_jax.load_policy("run", batch=2), STREAM["obs"][:2]
    unlimited = policy.act(observations)
    policy.reset()
    actions = policy.act(observations, executed=[[69, 0.8], [np.nan, np.nan]])
    assert_within_limits([[69, 0.8], actions[0]])
    np.testing.assert_array_equal(actions[1], unlimited[1])

    for _ in range(2):  # a retrained policy inherits the limits, and resumes with them
        config = create_smoke_config(
            "bc", data__split_every=10, init_from="run", offline__updates=0
        )
        dt_jax.train(config, "retrained", data=STREAM)
    assert dt_jax.load_model("retrained").config.limits == dt_jax.load_model("run").config.limits


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pdt", "sac", "guided_dt"])
def test_online_rollouts_keep_to_limits(method):
    episodes = []

    class RecordingEnv(gymnasium.Env):
        observation_space = spaces.Box(-9, 9, (3,))
        action_space = spaces.Box(np.float32([-1000, -1]), np.float32([1000, 1]))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.actions = []
            episodes.append(self.actions)
            return self.np_random.normal(size=3), {}

        def step(self, action):
            self.actions.append(action)
            return self.np_random.normal(size=3), 1.0, False, len(self.actions) == 10, {}

    config = create_smoke_config(method, online__env_steps=60, env__max_steps=10, **LIMITS)
    data = None if method == "sac" else STREAM | {"episode": np.arange(300) // 10}
    dt_jax.train(config, "run", data=data, env=RecordingEnv)
    assert len(episodes) > 5
    for actions in filter(None, episodes):
        assert_within_limits(actions)
    # The network's range shrinks to what the limits and the data need.
    assert dt_jax.load_model("run").normalizer.action_space.high[0] <= 100


@pytest.mark.slow
def test_export_takes_executed_discrete_action():
    episodes = create_random_episodes([8] * 12)
    data = [
        {"obs": e.observations, "action": 10 * (e.actions[:, 0] > 0), "reward": e.rewards}
        for e in episodes
    ]
    dt_jax.train(create_smoke_config("dt"), "run", data=data)
    session = onnxruntime.InferenceSession(dt_jax.export_policy("run"))
    inputs = {"observation": np.ones(3), "reward": np.array(0.0)}
    action, memory, _ = session.run(
        None, inputs | {"memory": np.zeros(session.get_inputs()[2].shape)}
    )

    def step(**executed):
        arrays = {name: np.array([value], float) for name, value in executed.items()}
        return session.run(None, inputs | {"memory": memory} | arrays)

    np.testing.assert_array_equal(step(executed=action)[1], step()[1])
    assert (step(executed=10 - action)[1] != step()[1]).any()
    assert step(executed=7)[0] == -(2**31)
