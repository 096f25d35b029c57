"""The data and the environment of a job."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from dt_jax.common.flatten import Fields
from dt_jax.common.spaces import ObservationSpace
from dt_jax.data.episodes import Episodes
from dt_jax.envs.env_spec import EnvSpec


@dataclass(frozen=True)
class Task:
    env_spec: EnvSpec | None
    episodes: Episodes | None  # to train on
    held_out: Episodes | None  # only without a simulator
    data: dict[str, Any] | None  # the source, its size and its fingerprint
    longest_episode: int  # of the data and the simulator
    dynamics_data: Episodes | None = None  # the data for `env.id=learnt`

    @property
    def datasets(self) -> list[Episodes]:
        return [episodes for episodes in (self.episodes, self.held_out) if episodes is not None]

    @property
    def horizon(self) -> int:
        """The maximum length of a rollout, with or without data."""
        return self.env_spec.horizon if self.env_spec else self.longest_episode

    @property
    def fields(self) -> Fields:
        described = self.episodes or self.env_spec
        return described.fields if described else ()

    @property
    def observation_space(self) -> ObservationSpace:
        source = self.episodes or self.env_spec
        if source is None:
            return ObservationSpace(0)
        if isinstance(source, Episodes):
            space = ObservationSpace(source.observations.shape[1], source.image_shape)
        else:
            space = source.observation_space
        starts = self._get_field_starts()
        image_parts = sorted((starts[name], shape) for name, shape in source.schema.images)
        return dataclasses.replace(space, image_parts=tuple(image_parts))

    @property
    def discrete_columns(self) -> np.ndarray | None:
        """[D, 3]: the index, first value and value count of each Discrete observation column."""
        if not (self.env_spec and (fields := self.env_spec.discrete_fields)):
            return None
        starts = {"": 0} | self._get_field_starts()
        return np.array([(starts[name], first, count) for name, first, count in fields])

    def _get_field_starts(self) -> dict[str, int]:
        starts = itertools.accumulate((count for _, count in self.fields), initial=0)
        return dict(zip(dict(self.fields), starts, strict=False))

    @property
    def has_images(self) -> bool:
        return self.observation_space.has_images
