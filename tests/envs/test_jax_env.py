"""A user's JAX environment, with a gymnax task as the example."""

import gymnasium
import numpy as np
import pytest

import dt_jax
from tests.builders import create_smoke_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


class GymnaxCartPole:
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    max_steps = 100

    def __init__(self):
        import gymnax

        self.env, self.params = gymnax.make("CartPole-v1")

    def reset(self, key):
        observation, state = self.env.reset(key, self.params)
        return (key, state), observation

    def step(self, state, action):
        key, state = state  # its dynamics are deterministic, so the key is not split
        observation, state, reward, done, _ = self.env.step_env(key, state, action, self.params)
        return (key, state), observation, reward, done


def test_policy_cloned_from_controller_balances_gymnax_pole():
    observations = np.random.default_rng(0).normal(0, [0.3, 0.3, 0.05, 0.3], (20, 100, 4))
    episodes = [
        {"observations": states, "actions": (states @ [0, 0, 5, 1] > 0).astype(int)}
        for states in observations
    ]
    config = create_smoke_config("bc", offline__updates=400, eval__episodes=8)
    env = GymnaxCartPole()
    assert dt_jax.evaluate(dt_jax.create_model(config, episodes), env=env)["length_mean"] < 70
    final = dt_jax.train(config, "run", data=episodes, env=env)["final"]
    assert (final["backend"], final["length_mean"], final["return_mean"]) == ("jax", 100, 100)
