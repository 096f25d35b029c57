"""AdamW, LAMB and SGD with momentum, over named groups of parameters."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dt_jax.common.agent import TrainState
from dt_jax.common.types import Params
from dt_jax.optimizers.packing import map_leaves, pack, unpack

MOMENT_KEYS = ("mu", "nu")  # the entries of a group's state that have its parameters' shapes
_MOMENTUM = 0.9


@dataclass(frozen=True)
class Optimizer:
    """Moves only the groups that it is given a gradient for, as PyTorch does.

    A zero gradient would not do: LAMB rescales pure weight decay to a full-sized step. Each group
    also counts its own steps, so one that joins late gets the right bias correction. LAMB's trust
    ratio applies whatever the weight decay, where ODT's code falls back on Adam without any.
    """

    learning_rate: float
    kind: Literal["adamw", "lamb", "sgd"] = "adamw"
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # of all given gradients together; 0 is no clipping
    warmup_updates: int = 0
    decay_updates: int = 0  # the length of a cosine decay; 0 is no decay
    decay_floor: float = 0.1  # the fraction of the learning rate at which it ends
    decay_cutoff: float = 0.0  # the minimum fraction of the learning rate
    beta2: float = 0.999
    weight_decay_on: Literal["all", "kernels"] = "all"
    epsilon: float = 1e-8

    def with_update_interval(self, interval: int) -> "Optimizer":
        """Returns an optimizer that steps once in `interval` updates, on a schedule scaled to
        match.
        """
        warmup, decay = (
            -(-length // interval) for length in (self.warmup_updates, self.decay_updates)
        )
        return replace(self, warmup_updates=warmup, decay_updates=decay)

    def init(self, groups: Params) -> dict[str, Any]:
        """Returns the state of `groups`, as plain dicts so that checkpoints name no optax class."""
        adam = optax.scale_by_adam()
        moments = {name: adam.init(group)._asdict() for name, group in groups.items()}
        return {"count": jnp.zeros((), jnp.int32), "moments": moments}

    def compute_learning_rate(self, count: Array) -> Array:
        """Returns the learning rate at step `count`, from 0."""
        rate = self.learning_rate * jnp.minimum((count + 1) / max(self.warmup_updates, 1), 1)
        if self.decay_updates:
            fraction = optax.cosine_decay_schedule(1.0, self.decay_updates, self.decay_floor)(count)
            rate *= jnp.maximum(fraction, self.decay_cutoff)
        return rate

    def step(self, state: TrainState, name: str, gradients: Params) -> TrainState:
        """Applies one optimizer step.

        Args:
            state: The parameters and the optimizer states.
            name: The key of this optimizer's state in `state.optimizers`.
            gradients: A gradient for each parameter group to update.

        Returns:
            The new state. Groups without a gradient are unchanged.
        """
        # The barrier keeps the many kernels that make a gradient out of the few that read it.
        packed = jax.lax.optimization_barrier({group: pack(g) for group, g in gradients.items()})
        if self.clip_norm:
            packed = _update_stateless(optax.clip_by_global_norm(self.clip_norm), packed)
        count, moments = state.optimizers[name]["count"], dict(state.optimizers[name]["moments"])
        params = dict(state.params)
        for group, gradient in packed.items():
            like, weights, stored = params[group], pack(params[group]), moments[group]
            adam: Any = optax.ScaleByAdamState(
                stored["count"], pack(stored["mu"]), pack(stored["nu"])
            )
            direction, adam = self._compute_direction(gradient, adam)
            direction = optax.tree.add_scale(
                direction, self.weight_decay, self._select_decayed(weights, like)
            )
            if self.kind == "lamb":
                scale = functools.partial(_update_stateless, optax.scale_by_trust_ratio())
                direction = map_leaves(scale, like, direction, weights)
            params[group] = unpack(
                optax.tree.add_scale(weights, -self.compute_learning_rate(count), direction), like
            )
            moments[group] = adam._replace(
                mu=unpack(adam.mu, stored["mu"]), nu=unpack(adam.nu, stored["nu"])
            )._asdict()
        return TrainState(
            params, {**state.optimizers, name: {"count": count + 1, "moments": moments}}
        )

    def _compute_direction(self, gradient: Any, moments: Any) -> tuple[Any, Any]:
        if self.kind == "sgd":
            velocity, _ = optax.trace(_MOMENTUM).update(gradient, optax.TraceState(moments.mu))
            return velocity, moments._replace(count=moments.count + 1, mu=velocity)
        return optax.scale_by_adam(b2=self.beta2, eps=self.epsilon).update(gradient, moments)

    def _select_decayed(self, weights: list[Array], like: Params) -> list[Array]:
        """Returns the packed `weights`, with zeros in place of those that do not decay."""
        if self.weight_decay_on == "all":
            return weights

        def create_mask(path: tuple[Any, ...], leaf: Array) -> Array:
            return jnp.full(leaf.size, bool(path and path[-1].key == "kernel"))

        return optax.tree.mul(weights, pack(jax.tree.map_with_path(create_mask, like)))


def _update_stateless(
    transformation: optax.GradientTransformation, updates: Any, params: Any = None
) -> Any:
    return transformation.update(updates, optax.EmptyState(), params)[0]
