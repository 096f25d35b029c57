"""Converts simulated steps back to the user's units, in which an hour is exactly 18."""

import numpy as np

from dt_jax.common.flatten import list_column_labels
from dt_jax.tools.dynamics.world_model import WorldModel


class UserUnits:
    def __init__(self, world: WorldModel) -> None:
        self.world, logs = world, world.logs
        size, action_size = logs.observations.shape[1], logs.actions.shape[1]
        self.observation_labels = logs.schema.list_observation_labels(
            logs.fields or (("observation", size),), size
        )
        self.action_labels = list_column_labels(
            logs.schema.action_fields or (("action", action_size),), action_size
        )
        self.action_categories = logs.schema.list_action_categories(action_size)
        self._is_integer = ~(logs.observations % 1).any(axis=0)
        self._levels = [np.unique(column) for column in logs.actions.T]
        self._categories = []  # each with its exact values [L, C]
        for category in world.encoding.categories:
            exact = world.units.denormalize_observations(np.zeros((len(category.values), size)))
            exact[category.find_index(world.steps.observations)] = logs.observations
            self._categories.append((category, exact[:, category.columns]))

    def decode_observations(self, states: np.ndarray) -> np.ndarray:
        """Returns the raw observations [N, O] of `states` [N, S]."""
        observations = states[:, : self.world.encoding.size]
        raw = self.world.units.denormalize_observations(observations)
        for category, exact in self._categories:
            raw[:, category.columns] = exact[category.find_index(observations)]
        return np.where(self._is_integer, raw.round(), raw)

    def decode_actions(self, actions: np.ndarray) -> np.ndarray:
        """Returns raw `actions` [..., A]. A discrete column has its nearest logged value."""
        units = self.world.units
        raw = actions * units.action_reach + units.action_middle
        for column, indices in self.world.encoding.find_action_indices(actions).items():
            raw[..., column] = self._levels[column][indices]
        return raw
