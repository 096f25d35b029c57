"""A run's network as a Flax module with its parameters, to load, change and save."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from dt_jax.algorithms.setup import factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.wrappers.history import HistoryAgent
from dt_jax.algorithms.wrappers.limits import LimitedAgent
from dt_jax.algorithms.wrappers.one_hot import OneHotAgent, OneHotEncoding
from dt_jax.checkpoints.storage import Checkpoint
from dt_jax.common.agent import Policy
from dt_jax.common.batch import Window
from dt_jax.common.errors import UserError
from dt_jax.common.normalization import Normalizer
from dt_jax.common.rng import Noise
from dt_jax.common.types import Params
from dt_jax.config.overrides import override_settings
from dt_jax.config.settings import Settings
from dt_jax.inference.checkpoint_selection import open_deployed_run
from dt_jax.inference.saved_run import SavedRun, save_new_run
from dt_jax.models import DecisionTransformer, PretrainedDecisionTransformer


class PolicyModule(nn.Module):
    """The policy of a method that is neither a DT nor a PDT. It can be applied, not initialized."""

    policy: Policy = dataclasses.field(compare=False)

    @nn.nowrap  # the policy builds its own modules, which must not become submodules
    def __call__(self, window: Window, *, train: bool = False) -> Array:
        """Returns the action [B, 1, A] of the last step. A policy that samples has a fixed key."""
        policy = self.policy
        if policy.latent_size:
            window = window._replace(latents=jnp.zeros((*window.mask.shape, policy.latent_size)))
        noise = Noise.from_key(jax.random.key(0), jnp.arange(len(window.mask)))
        params = policy.prepare(dict(self.variables["params"]))
        return policy.choose(params, window, noise).actions[:, -1:]


@dataclass(frozen=True, eq=False)
class Model:
    """A Flax module, with the parameters and the normalization that make it a policy.

    Attributes:
        module: The network. Call it as `module.apply({"params": params}, batch)`.
        params: Its parameters.
        normalizer: Converts between the user's units and the module's.
        config: The run's settings, read-only.
    """

    module: nn.Module
    params: Params = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)
    config: Settings = dataclasses.field(repr=False)
    _run: SavedRun = dataclasses.field(repr=False)  # holds the rest: critics, schema and progress

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with other `params`, or any other field."""
        return dataclasses.replace(self, **changes)

    @classmethod
    def from_run(cls, run: SavedRun) -> Self:
        module, params = build_module(run)[0], run.state.params
        if isinstance(module, DecisionTransformer):
            params = params["policy"]
        elif isinstance(module, PretrainedDecisionTransformer):
            params = {name: params[name] for name in module.create_submodules()}
        arrays = {name: run.checkpoint.arrays[name] for name in ("params", "scaling")}
        without_optimizers = SavedRun(run.number, Checkpoint(arrays, run.checkpoint.record))
        return cls(module, jax.device_put(params), run.normalizer, run.settings, without_optimizers)

    def to_run(self) -> SavedRun:
        """Returns the model as a checkpoint, from which its policy can be rebuilt."""
        stored = self._run.state.params
        params = (
            {"policy": self.params} if isinstance(self.module, DecisionTransformer) else self.params
        )
        params = stored | dict(params)
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, stored):
            raise UserError("model.params must keep the names and shapes that it was created with.")
        arrays = {"params": params, "scaling": self.normalizer.to_arrays()}
        run = SavedRun(self._run.number, self._run.checkpoint._replace(arrays=arrays))
        run = run.with_settings(read_config(self.config))
        if self.module != build_module(run)[0]:
            raise UserError(
                f"model.module is not the module that the method {run.settings.method!r} builds "
                "from model.config, so its policy cannot be rebuilt. Register it with "
                "dt_jax.extend.create_variant, and create the model from that method."
            )
        return run


def build_module(run: SavedRun) -> tuple[nn.Module, OneHotEncoding | None]:
    """Returns the run's module, and any encoding that a window needs before that is applied."""
    settings = override_settings(run.settings, {"compute.precision": "float32"})
    agent: Any = factory.build_agent(
        settings, run.normalizer, run.checkpoint.record["longest_episode"]
    )
    encoding = None
    while isinstance(agent, LimitedAgent | HistoryAgent):
        agent = agent.agent
    if isinstance(agent, OneHotAgent):
        agent, encoding = agent.agent, agent.encoding
    network = getattr(agent, "network", None)
    if isinstance(network, DecisionTransformer | PretrainedDecisionTransformer):
        return network, encoding
    return PolicyModule(run.policy), None


def as_run(model: Model | str | os.PathLike[str]) -> SavedRun:
    """Returns the checkpoint of a model, or the deployed one of a run directory."""
    return model.to_run() if isinstance(model, Model) else open_deployed_run(model)


def load_model(workdir: str | os.PathLike[str], *, last: bool = False) -> Model:
    """Loads a run's network.

    Args:
        workdir: The run directory.
        last: As for `load_policy`.

    Returns:
        The model, which computes in float32.

    Raises:
        UserError: If `workdir` holds no readable checkpoint.
    """
    return Model.from_run(open_deployed_run(workdir, last=last))


def save_model(model: Model, workdir: str | os.PathLike[str]) -> None:
    """Writes a run directory that `eval`, `export`, `load_policy` and `init_from` accept.

    It has no optimizer state and no scores, so it cannot be resumed or reported.

    Args:
        model: The model.
        workdir: A directory that holds no run.

    Raises:
        UserError: If `workdir` holds a run, or `model.params` are not finite or do not fit.
    """
    arrays, record = model.to_run().checkpoint
    arrays = jax.tree.map(np.asarray, arrays)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays["params"])):
        raise UserError("model.params holds NaN or infinity.")
    history = record["history"] | {"scores": {}, "standing": None, "metric_rows": 0, "saves": 1}
    save_new_run(workdir, Checkpoint(arrays, record | {"history": history}))
