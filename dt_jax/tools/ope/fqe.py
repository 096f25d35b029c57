"""Fitted Q evaluation: a second opinion on a policy, which needs no simulator.

A critic is regressed on the reward plus its own value of the policy's next action. A policy's own
state, such as a controller's integral, is part of the critic's input.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
from jax import Array

from dt_jax.common.types import ArrayLike, Params
from dt_jax.tools.dynamics.feature_encoding import FeatureEncoding
from dt_jax.tools.dynamics.transitions import TransitionNormalizer, Transitions
from dt_jax.tools.ope.candidates import BellmanInputs
from dt_jax.training.regression import Regression, RegressionNetwork, Rows

_CRITICS, _UPDATES, _TARGET_RATE = 2, 5000, 0.05
_EFFECTIVE_HORIZON = (
    50  # steps. Errors add up with each, so a longer episode's later rewards are discounted.
)
_MAX_VALUE = 10  # in root mean squares of the logged returns about their baseline


def choose_discount(horizon: int) -> float:
    return 1.0 if horizon <= _EFFECTIVE_HORIZON else 1 - 1 / _EFFECTIVE_HORIZON


class FittedQ:
    def __init__(self, encoding: FeatureEncoding, steps: Transitions) -> None:
        self._encoding, self._steps, self._network = encoding, steps, RegressionNetwork(1, layers=2)
        self._regression = Regression("fitted Q", self._network, self._loss, _UPDATES, _TARGET_RATE)
        self._inputs = jax.jit(self._build_inputs)

        # The critic learns how a value differs from that of earning the mean reward to the horizon.
        gamma, timesteps = choose_discount(encoding.horizon), steps.timesteps
        remaining = np.pad(np.cumsum(gamma ** np.arange(encoding.horizon))[::-1], (0, 1))
        self._baseline = remaining * steps.rewards.mean(dtype=float)
        self._first_rows = np.flatnonzero(timesteps == 0)
        episode_rewards = np.split(steps.rewards.astype(float), self._first_rows[1:])
        to_go = np.concatenate(
            [scipy.signal.lfilter([1], [1, -gamma], r[::-1])[::-1] for r in episode_rewards]
        )
        self._scale = np.sqrt(np.square(to_go - self._baseline[timesteps]).mean()) or 1.0
        self.logged_values = to_go[self._first_rows]

        is_over = steps.ends | (timesteps == encoding.horizon - 1)
        self._discounts = gamma * ~is_over
        self._is_usable = is_over | (np.roll(timesteps, -1) > 0)  # else the logs stop there

    def _build_inputs(
        self, steps: Transitions, actions: ArrayLike, policy_states: ArrayLike
    ) -> Array:
        parts = (
            self._encoding.encode_observations(steps.states),
            self._encoding.encode_actions(actions),
            4 * steps.timesteps[:, None] / self._encoding.horizon - 2,
            policy_states,
        )
        return jnp.concatenate(parts, axis=-1)

    def _compute_value(self, network: Params, inputs: ArrayLike) -> Any:
        outputs: Any = self._network.apply(network, inputs)
        return outputs[:, 0].clip(-_MAX_VALUE, _MAX_VALUE)

    def _loss(self, params: Params, rows: Rows) -> Array:
        target = rows["rewards"] + rows["discounts"] * self._compute_value(
            params["target"], rows["next"]
        )
        return jnp.square(self._compute_value(params["network"], rows["inputs"]) - target)

    def estimate_values(self, policy: BellmanInputs, units: TransitionNormalizer) -> np.ndarray:
        """Returns each critic's mean value at the logged starts."""
        steps, baseline = self._steps, self._baseline
        next_steps = jax.tree.map(lambda field: np.roll(field, -1, axis=0), steps)
        first_steps = jax.tree.map(lambda field: field[self._first_rows], steps)
        next_actions, first_actions = map(
            units.normalize_actions, (policy.next_actions, policy.first_actions)
        )
        gained = self._discounts * baseline[steps.timesteps + 1] - baseline[steps.timesteps]
        rows = {
            "inputs": self._inputs(steps, steps.actions, policy.states),
            "next": self._inputs(next_steps, next_actions, policy.next_states),
            "rewards": (steps.rewards + gained) / self._scale,
            "discounts": self._discounts,
        }
        weights = steps.sample_weights(_CRITICS, hold_out=False) * self._is_usable[:, None]
        critics = self._regression.fit(rows, weights)
        first_inputs = self._inputs(first_steps, first_actions, policy.first_states)
        means = [float(self._compute_value(critic, first_inputs).mean()) for critic in critics]
        return baseline[0] + self._scale * np.array(means)
