"""What can be estimated: a run's policy, or a rule that is written in Python."""

import dataclasses
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from dt_jax.common.agent import Policy
from dt_jax.common.normalization import Normalizer
from dt_jax.common.types import Params
from dt_jax.data.episodes import Episodes
from dt_jax.inference.checkpoint_selection import get_deployed_normalizer
from dt_jax.inference.saved_run import SavedRun
from dt_jax.rollout.actor import EpisodeSeeds
from dt_jax.rollout.device_rollout import run_rollout
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.tools.dynamics.ensemble import EnsembleMember
from dt_jax.tools.dynamics.world_model import MemberEnv, WorldModel
from dt_jax.tools.ope import logged_actions
from dt_jax.tools.ope.user_units import UserUnits


class RolloutSpec(NamedTuple):
    """Every candidate meets the same starts and the same noise, in every simulator."""

    episodes: int
    steps: int

    @property
    def starts(self) -> np.ndarray:
        return np.arange(self.episodes, dtype=np.uint32)[:, None]


class BellmanInputs(NamedTuple):
    """What fitted Q evaluation needs of a candidate, at the N logged steps and E episode starts.

    A candidate's state [M] is what it carries to the next step, after it has chosen an action.
    """

    states: np.ndarray  # [N, M], paired with the logged actions
    next_actions: np.ndarray  # [N, A], at the next logged step, in the user's units
    next_states: np.ndarray  # [N, M]
    first_actions: np.ndarray  # [E, A]
    first_states: np.ndarray  # [E, M]

    @classmethod
    def from_steps(cls, actions: np.ndarray, states: np.ndarray, starts: np.ndarray) -> Self:
        """For a candidate whose `actions` [N, A] and `states` [N, M] follow the logged history."""
        following = np.roll(actions, -1, axis=0), np.roll(states, -1, axis=0)
        return cls(states, *following, actions[starts], states[starts])


class Candidate(Protocol):
    def simulate(
        self, units: UserUnits, rollouts: RolloutSpec
    ) -> tuple[list[Trajectories], BellmanInputs]:
        """Returns each ensemble member's rollouts, of whole states in the world's units."""

    def predict_logged_actions(self, episodes: Episodes) -> np.ndarray:
        """Returns its actions [N, A] at the logged steps, in the user's units."""


def run_policy_rollouts(
    world: WorldModel,
    rollouts: RolloutSpec,
    policy: Policy,
    weights: list[Params],
    normalizer: Normalizer,
    target: float = 0.0,
) -> list[Trajectories]:
    """With one of `weights` in each simulator."""
    keys = EpisodeSeeds.from_seed(0, "estimate", range(rollouts.episodes)).policy

    @jax.jit
    def run_member(member: EnsembleMember, params: Params, *episodes: Any) -> Trajectories:
        env = MemberEnv(world, member)
        return run_rollout(env, policy, rollouts.steps, params, normalizer, *episodes)

    episodes = rollouts.starts, keys, np.float32(target)
    pairs = zip(world.members, weights, strict=True)
    return [jax.device_get(run_member(*pair, *episodes)) for pair in pairs]


@dataclasses.dataclass(frozen=True)
class TrainedCandidate:
    run: SavedRun

    def simulate(
        self, units: UserUnits, rollouts: RolloutSpec
    ) -> tuple[list[Trajectories], BellmanInputs]:
        run, world = self.run, units.world
        normalizer = world.units.adapt_normalizer(get_deployed_normalizer(run))
        weights = [run.state.params] * len(world.members)
        records = run_policy_rollouts(
            world, rollouts, run.policy, weights, normalizer, run.target_return or 0.0
        )
        states = np.zeros((world.logs.steps, 1))
        if run.target_return is not None:  # its state is the return-to-go
            earned = logged_actions.compute_cumulative_rewards(run, world.logs)
            states[:, 0] = (earned - earned.mean()) / (earned.std() or 1)
        actions = self.predict_logged_actions(world.logs)
        return records, BellmanInputs.from_steps(actions, states, world.logs.starts)

    def predict_logged_actions(self, episodes: Episodes) -> np.ndarray:
        return logged_actions.predict_logged_actions(self.run, episodes)
