"""The environment and the data agree, or the run says so before it trains."""

import functools
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import dt_jax
from dt_jax import RunError, UserError
from dt_jax.envs.env_spec import inspect_env
from dt_jax.main import main
from dt_jax.tools.ingest.env_compatibility import align_to_env
from dt_jax.tools.ingest.parsing.read_context import ReadContext
from tests.builders import create_random_episodes, create_smoke_config

pytestmark = pytest.mark.usefixtures("one_device")
EPISODES = create_random_episodes([6] * 10)
EXPERT_ACTIONS = np.random.default_rng(0).integers(0, 4, 40)


class NoiseEnv(gymnasium.Env):
    """Truncates itself, with no TimeLimit wrapper."""

    def __init__(self, length=6, bound=1, get_info=lambda step: {}):
        self.observation_space = spaces.Box(-9, 9, (3,))
        self.action_space = spaces.Box(-bound, bound, (2,))
        self.length, self.get_info = length, get_info

    def observe(self):
        return self.np_random.normal(size=3)

    def compute_reward(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observe(), self.get_info(0)

    def step(self, action):
        self.step_count += 1
        reward, is_truncated = self.compute_reward(action), self.step_count == self.length
        return self.observe(), reward, False, is_truncated, self.get_info(self.step_count)


class LookupEnv(NoiseEnv):
    """State ids start at 5 and have no order."""

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space, self.action_space = spaces.Discrete(40, start=5), spaces.Discrete(4)

    def observe(self):
        self.state = self.np_random.integers(5, 45)
        return self.state

    def compute_reward(self, action):
        return float(action == EXPERT_ACTIONS[self.state - 5])


def train(env, data=EPISODES, method="dt", **changes):
    changes = {"offline__updates": 2, "eval__episodes": 3} | changes
    return dt_jax.train(create_smoke_config(method, **changes), "run", data=data, env=env)["final"]


def list_messages(make_env, episodes):
    messages = []
    align_to_env(
        inspect_env("env=Noise", make=make_env), "log", episodes, ReadContext(), messages.append
    )
    return " ".join(messages)


def test_disagreements_are_named():
    def make_env(limit=6, **options):
        return gymnasium.wrappers.TimeLimit(NoiseEnv(**options), limit)

    assert not list_messages(make_env, EPISODES)
    assert "declares no time limit" in list_messages(NoiseEnv, EPISODES)
    assert "up to 6 steps" in list_messages(functools.partial(make_env, 4), EPISODES)
    assert "limits.action_min" in list_messages(functools.partial(make_env, bound=100), EPISODES)
    in_other_units = EPISODES.map_observations(lambda rows: 60 * rows, ())
    assert "Check its units" in list_messages(make_env, in_other_units)


@pytest.mark.slow
def test_horizon_covers_internal_time_limit():
    final = train(functools.partial(NoiseEnv, 1100), create_random_episodes([1100] * 2))
    assert final["length_mean"] == 1100


@pytest.mark.slow
@pytest.mark.parametrize(("key", "rate"), [("success", 1), ("is_success", 0)])
def test_success_follows_its_convention(key, rate):
    make_env = functools.partial(NoiseEnv, get_info=lambda step: {key: step == 3})
    assert train(make_env)["success_rate"] == rate


@pytest.mark.slow
def test_single_instance_env_scores_like_parallel_ones():
    class SingleInstanceEnv(NoiseEnv):
        is_open = False

        def __init__(self):
            if type(self).is_open:
                raise RuntimeError("One license only.")
            type(self).is_open = True
            super().__init__()

        def compute_reward(self, action):
            return action[0]

        def close(self):
            type(self).is_open = False

    class ParallelEnv(NoiseEnv):
        compute_reward = SingleInstanceEnv.compute_reward

    final = train(SingleInstanceEnv)
    expected = dt_jax.evaluate("run", env=ParallelEnv)["return_mean"]
    assert (final["episodes"], final["return_mean"]) == (3, pytest.approx(expected, abs=1e-5))


@pytest.mark.slow
def test_discrete_observation_is_one_hot(optimised):
    states = np.random.default_rng(0).integers(5, 45, (200, 6))
    data = [{"obs": row, "action": EXPERT_ACTIONS[row - 5], "reward": np.ones(6)} for row in states]
    assert train(LookupEnv, data, offline__updates=1500, eval__episodes=20)["return_mean"] > 5.5

    model = dt_jax.load_model("run")
    batch = next(dt_jax.iterate_batches(model, data, batch_size=8))
    assert (batch.observations[:, -1, 1:].sum(-1) == 1).all()
    assert model.module.apply({"params": model.params}, batch).shape == (*batch.mask.shape, 4)

    assert main(["export", "--workdir=run", "--out=policy.onnx"]) == 0
    session, policy = onnxruntime.InferenceSession("policy.onnx"), dt_jax.load_policy("run")
    inputs = {"reward": np.array(0.0), "memory": np.zeros(session.get_inputs()[2].shape)}
    for state in range(5, 45):
        policy.reset()
        assert session.run(None, inputs | {"observation": np.array([state], float)})[
            0
        ] == policy.act(state)


@pytest.mark.slow
def test_minigrid_spaces_train():
    class MissionSpace(spaces.Space):
        def sample(self, mask=None, probability=None):
            return "reach the goal"

    class MissionEnv(NoiseEnv):
        max_steps = 6

        def __init__(self):
            super().__init__()
            image = spaces.Box(0, 255, (7, 7, 3), np.uint8)
            self.observation_space = spaces.Dict(
                image=image, direction=spaces.Discrete(4), mission=MissionSpace()
            )

        def observe(self):
            return self.observation_space.sample()

    observe = MissionEnv().observe
    data = [
        {"obs": [observe() for _ in range(6)], "action": e.actions, "reward": e.rewards}
        for e in EPISODES
    ]
    assert train(MissionEnv, data)["length_mean"] == 6


@pytest.mark.slow
def test_masked_policy_requires_mask():
    rows = np.arange(60)
    data = {"obs": 5 + rows % 40, "action": rows % 4, "reward": rows % 2, "episode": rows // 6}
    data["flags"] = np.ones((60, 4))
    make_env = functools.partial(LookupEnv, get_info=lambda step: {"action_mask": [1, 0, 1, 1]})
    train(make_env, data, data__columns__allowed="flags")
    with pytest.raises(RunError, match=r"no info..action_mask"):
        dt_jax.evaluate("run", env=LookupEnv)
    with pytest.raises(UserError, match="Pass allowed="):
        dt_jax.load_policy("run").act(7)
    assert main(["export", "--workdir=run", "--out=policy.onnx"]) == 0
    assert "allowed" in [i.name for i in onnxruntime.InferenceSession("policy.onnx").get_inputs()]


@pytest.mark.slow
def test_resume_before_first_checkpoint_gives_same_run():
    np.savez(
        "log.npz",
        obs=EPISODES.observations,
        action=EPISODES.actions[:, 0],
        reward=EPISODES.rewards,
        done=np.zeros(60),
        episode=np.arange(60) // 6,
    )
    changes = {"data__source": "log.npz", "env__id": "Pendulum-v1", "eval__episodes": 0}
    dt_jax.train(create_smoke_config("dt", offline__updates=2, **changes), "run")
    shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("checkpoints", "result.json"))
    assert main(["--workdir=killed"]) == 0
    first, second = (dt_jax.load_model(name).normalizer for name in ("run", "killed"))
    assert first.reset_period == second.reset_period == 6
    configs = [json.loads(Path(name, "config.json").read_text()) for name in ("run", "killed")]
    assert configs[0] == configs[1]

    assert main(["--workdir=run", "--config.eval.target_return=2"]) == 0
    assert dt_jax.load_model("run").config.eval.target_return == 2


@pytest.mark.parametrize("key", ["optimizer__batch_size", "model__context"])
def test_oversized_update_is_rejected_before_any_work(key):
    with pytest.raises(UserError, match="an update needs at least"):
        train(None, **{key: 10**9 if "batch" in key else 10**6})
    assert not Path("run").exists()


@pytest.mark.slow
def test_collect_keeps_float64_observations():
    class RoverEnv(NoiseEnv):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 1e7, (1,), np.float64)

        def observe(self):
            return np.array([5.4e6 + self.step_count / 100])

    gymnasium.register("Rover-v0", RoverEnv, max_episode_steps=6)
    assert main(["collect", "--env=Rover-v0", "--dataset=rover-v0", "--episodes=1"]) == 0
    observations = dt_jax.load_dataset("minari:rover-v0").observations
    assert observations.ravel().tolist() == [5.4e6 + step / 100 for step in range(6)]
