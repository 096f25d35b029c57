"""Decision Transformer and Pretrained Decision Transformer in JAX.

Importing the package registers its environments with Gymnasium.
It starts no device and sets no flag.
"""

from dt_jax.checkpoints.migrations import (
    register_stored_module_paths as _register_stored_module_paths,
)
from dt_jax.common.errors import RunError, UserError
from dt_jax.envs.mujoco.mjx_environment import make_mjx_env
from dt_jax.envs.registry import register_environments as _register_all
from dt_jax.inference.model import Model, load_model, save_model
from dt_jax.inference.policy import load_policy, restore_policy
from dt_jax.inference.pure_policy import make_policy
from dt_jax.jobs.model_inputs import create_model, iterate_batches
from dt_jax.jobs.train import train, train_seeds
from dt_jax.presets import load_config
from dt_jax.reporting import write_report
from dt_jax.tools.export.api import export_policy
from dt_jax.tools.ingest.load import load_dataset
from dt_jax.tools.inspection import inspect_dataset
from dt_jax.tools.ope import estimate_returns
from dt_jax.tools.saved_evaluation import evaluate

__all__ = [
    "Model",
    "RunError",
    "UserError",
    "create_model",
    "estimate_returns",
    "evaluate",
    "export_policy",
    "inspect_dataset",
    "iterate_batches",
    "load_config",
    "load_dataset",
    "load_model",
    "load_policy",
    "make_mjx_env",
    "make_policy",
    "restore_policy",
    "save_model",
    "train",
    "train_seeds",
    "write_report",
]

_register_all()
_register_stored_module_paths()
