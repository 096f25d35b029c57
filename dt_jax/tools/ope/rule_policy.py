"""A user's function from one observation to one action, rolled out in the dynamics model."""

import contextlib
import copy
import functools
import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from dt_jax.common.errors import UserError
from dt_jax.common.flatten import split_by_field
from dt_jax.data.episodes import MAX_MAGNITUDE, Episodes
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.runtime.plugin_loader import translate_user_code_errors
from dt_jax.tools.dynamics.ensemble import EnsembleMember
from dt_jax.tools.dynamics.world_model import WorldModel
from dt_jax.tools.ope.candidates import BellmanInputs, RolloutSpec
from dt_jax.tools.ope.rule_memory import Memory, encode_memories
from dt_jax.tools.ope.user_units import UserUnits

_SNAPSHOTS_PER_MEMBER, _NEIGHBOR_COUNT = 3000, 32
_PROBES, _LAGS = 3000, 24  # logged steps, and distances between them, that are searched for state
_CERTAINTY = 4.5  # standard deviations, beyond which a pattern is no chance


class _Snapshot(NamedTuple):
    """A simulated step in the world's units, and the rule's memory after it."""

    observation: np.ndarray
    action: np.ndarray
    timestep: int
    memory: Memory


@dataclass(frozen=True)
class Rule:
    name: str
    function: Callable[..., Any]

    @functools.cached_property
    def _parameters(self) -> Mapping[str, Any]:
        with contextlib.suppress(ValueError):  # a built-in function may have no signature
            return inspect.signature(self.function).parameters
        return {}

    def simulate(
        self, units: UserUnits, rollouts: RolloutSpec
    ) -> tuple[list[Trajectories], BellmanInputs]:
        logs, snapshots = units.world.logs, list[_Snapshot]()
        before, again = (self._act_on_first_steps(logs) for _ in range(2))
        records = [self._run_member(units, rollouts, m, snapshots) for m in units.world.members]
        # A latch may trip only in a state that the logs lack.
        if np.array_equal(before, again) and (before != self._act_on_first_steps(logs)).any():
            raise self._create_hidden_state_error()
        if snapshots:
            return records, self._build_bellman_inputs(units.world, snapshots)
        actions, states = self.predict_logged_actions(logs), np.zeros((logs.steps, 1))
        return records, BellmanInputs.from_steps(actions, states, logs.starts)

    def _run_member(
        self,
        units: UserUnits,
        rollouts: RolloutSpec,
        member: EnsembleMember,
        snapshots: list[_Snapshot],
    ) -> Trajectories:
        """Steps `member` from the host, and samples the memories of its first episodes."""
        world, live = units.world, np.arange(rollouts.episodes)
        state = jax.vmap(world.reset)(rollouts.starts)
        sizes = state.features.shape[-1], world.logs.actions.shape[1]
        trajectories = Trajectories.allocate(*rollouts, *sizes, mask_size=world.mask_size)
        trajectories.observations[:, 0] = state.features[:, 0]
        memories: list[Memory] = [{} for _ in live]
        rng = np.random.default_rng(len(snapshots))
        probability = _SNAPSHOTS_PER_MEMBER / (rollouts.episodes * world.encoding.horizon)
        for time in range(rollouts.steps):
            states, masks = trajectories.observations[live, time], None
            if world.mask_size:
                masks = trajectories.allowed[live, time] = states[:, -world.mask_size :] > 0
            actions = self._compute_actions(
                world.logs, units.decode_observations(states), masks, [memories[i] for i in live]
            )
            trajectories.actions[live, time] = world.units.normalize_actions(actions)
            if "memory" in self._parameters and time < world.encoding.horizon:
                snapshots += (
                    _Snapshot(
                        trajectories.observations[i, time, : world.encoding.size],
                        trajectories.actions[i, time],
                        time,
                        self._copy_memory(memories[i]),
                    )
                    for i in live[rng.random(len(live)) < probability]
                )
            state, outcome = _step_world(world, member, state, trajectories.actions[:, time])
            trajectories.observations[:, time + 1] = outcome.observations
            trajectories.rewards[:, time] = outcome.rewards
            trajectories.lengths[live] += 1
            trajectories.terminated[live] = np.asarray(outcome.terminated)[live]
            if not len(live := live[~trajectories.terminated[live]]):
                break
        return trajectories

    def _build_bellman_inputs(self, world: WorldModel, snapshots: list[_Snapshot]) -> BellmanInputs:
        """Pairs each logged step with a memory that the rule had in a similar simulated step.

        A memory does not affect the process, so any pairing is a valid transition. One that ran
        along the logs would be far from the rule's own: an integral would wind up against another
        controller's errors.
        """
        logs, steps, horizon = world.logs, world.steps, world.encoding.horizon
        observations, actions, timesteps, stored = zip(*snapshots, strict=True)
        simulated = np.column_stack([observations, actions, np.array(timesteps) / horizon])
        logged = np.column_stack([steps.observations, steps.actions, steps.timesteps / horizon])
        count = min(_NEIGHBOR_COUNT, len(stored))
        neighbors = KDTree(simulated).query(logged, range(1, count + 1), eps=1)[1]
        rows = np.arange(logs.steps)
        selected = neighbors[rows, np.random.default_rng(0).integers(count, size=logs.steps)]
        memories = [stored[index] for index in selected]
        next_memories = list(map(self._copy_memory, memories))
        first_memories: list[Memory] = [{} for _ in logs.starts]
        next_actions = self._act_on_logged_steps(logs, np.roll(rows, -1), next_memories)
        first_actions = self._act_on_logged_steps(logs, logs.starts, first_memories)
        states, next_states, first_states = np.split(
            encode_memories([*memories, *next_memories, *first_memories]),
            [len(rows), 2 * len(rows)],
        )
        return BellmanInputs(states, next_actions, next_states, first_actions, first_states)

    def _copy_memory(self, memory: Memory) -> Memory:
        with translate_user_code_errors(f"Copying the memory of the rule {self.name}"):
            return copy.deepcopy(memory)

    def predict_logged_actions(self, episodes: Episodes) -> np.ndarray:
        """Each episode or segment begins with an empty memory."""
        memories: list[Memory] = [{} for _ in episodes.lengths]
        by_step = [memories[i] for i in np.repeat(range(len(episodes)), episodes.lengths)]
        return self._act_on_logged_steps(episodes, np.arange(episodes.steps), by_step)

    def _act_on_first_steps(self, episodes: Episodes) -> np.ndarray:
        rows = np.arange(min(episodes.steps, _PROBES))
        return self._act_on_logged_steps(episodes, rows, [{} for _ in rows])

    def _create_hidden_state_error(self) -> UserError:
        return UserError(
            f"The rule {self.name} keeps a state between its calls, and many episodes run in "
            "parallel. Give it a parameter `memory`, and keep the state in that dict, which is "
            "empty at the start of each episode."
        )

    def check_stateless(self, episodes: Episodes) -> None:
        """Rejects, before any work, a rule that fails on logged steps or has a hidden state.

        Without one, the order of the calls does not matter, and any random choices are independent.
        """
        rows = np.arange(min(episodes.steps, _PROBES))

        def act_in_order(order: np.ndarray) -> np.ndarray:
            actions = self._act_on_logged_steps(episodes, order, [{} for _ in order])
            return actions[np.argsort(order)]

        # Typical steps come first, so that the rule is seen before an extreme one can trip a latch.
        probes = episodes.observations[rows].astype(float)
        distances = np.abs(probes - probes.mean(axis=0)) / (probes.std(axis=0) + 1e-30)
        initial = act_in_order(np.argsort(distances.max(axis=1)))
        extremes = np.r_[episodes.observations.argmin(0), episodes.observations.argmax(0)]
        self._act_on_logged_steps(episodes, extremes, [{} for _ in extremes])
        first, again, shuffled = map(
            act_in_order, (rows, rows, np.random.default_rng(0).permutation(rows))
        )
        has_latched = np.array_equal(first, again) and not np.array_equal(initial, first)
        changes = np.sign(again - first)
        is_further = np.sign(np.abs(shuffled - first) - np.abs(again - first))
        patterns = [is_further, *(changes[lag:] * changes[:-lag] for lag in range(1, _LAGS + 1))]
        if has_latched or any(
            (item.sum(0) > _CERTAINTY * np.abs(item).sum(0) ** 0.5).any() for item in patterns
        ):
            raise self._create_hidden_state_error()

    def _act_on_logged_steps(
        self, episodes: Episodes, rows: np.ndarray, memories: list[Memory]
    ) -> np.ndarray:
        masks = None if episodes.allowed is None else episodes.allowed[rows]
        return self._compute_actions(
            episodes, episodes.observations[rows].astype(float), masks, memories
        )

    def _compute_actions(
        self,
        episodes: Episodes,
        observations: np.ndarray,
        masks: np.ndarray | None,
        memories: Sequence[Memory],
    ) -> np.ndarray:
        """Actions [N, A] for raw observations [N, O]."""
        parameters = self._parameters
        actions = np.empty((len(observations), episodes.actions.shape[1]))
        for row, observation in enumerate(_unflatten_observations(observations, episodes)):
            more: dict[str, Any] = {"memory": memories[row]} if "memory" in parameters else {}
            if "allowed" in parameters and masks is not None:
                more["allowed"] = masks[row].copy()
            try:
                action = self.function(observation, **more)
            except Exception as error:  # a user's code may raise anything
                raise UserError(
                    f"The rule {self.name} raised {type(error).__name__}: {error}. It was given "
                    f"{observation!r}."
                ) from error
            try:
                actions[row] = _flatten_action(action, episodes)
            except (TypeError, ValueError, UserError) as error:
                cause = str(error).replace("executed", "It")
                raise UserError(
                    f"The rule {self.name} gave {reprlib.repr(action)}. {cause}"
                ) from error
        if not (np.abs(actions) < MAX_MAGNITUDE).all():
            raise UserError(f"The rule {self.name} gave an action that holds NaN or infinity.")
        return actions


@functools.partial(jax.jit, static_argnums=0)
def _step_world(world: WorldModel, member: EnsembleMember, *states_and_actions: Any) -> Any:
    return jax.vmap(world.step, (None, 0, 0))(member, *states_and_actions)


def _unflatten_observations(observations: np.ndarray, episodes: Episodes) -> list[Any]:
    """Each of `observations` [N, O] as a dict if its fields have names, and else as a vector."""
    if not episodes.fields:
        return list(observations)
    categories = dict(episodes.schema.categories)
    columns: dict[str, Any] = {}
    for name, block in split_by_field(observations, episodes.fields).items():
        if name in categories:
            columns[name] = [categories[name][item] for item in block.argmax(axis=1)]
        else:
            columns[name] = list(block) if block.shape[1] > 1 else block[:, 0].tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _flatten_action(action: Any, episodes: Episodes) -> np.ndarray:
    """[A], of an action in any form that `act` returns."""
    schema, size = episodes.schema, episodes.actions.shape[1]
    if schema.action_parts and isinstance(action, Mapping | str):
        action = schema.flatten_actions(action, 1)
    if len(values := np.asarray(action, float).ravel()) != size:
        raise ValueError(f"An action has {size} numbers.")
    return values
