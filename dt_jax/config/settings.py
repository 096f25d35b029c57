"""The config keys that every method has. The defaults are the DT paper's."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from dt_jax.config.columns import ColumnsConfig
from dt_jax.config.validation import (
    Count,
    Fraction,
    JsonObject,
    NonNegative,
    Number,
    NumberList,
    Percent,
    Positive,
    Seed,
    Size,
)
from dt_jax.runtime.devices import Parallelism

Backend = Literal["auto", "mujoco", "mjx", "jax", "gymnasium"]


@dataclass(frozen=True)
class DataConfig:
    source: str = ""  # a file, directory, pattern or dataset name, or several with commas between
    reward: str = ""  # FILE.py:NAME, a function that gives every step its reward
    columns: ColumnsConfig = dataclasses.field(default_factory=ColumnsConfig)
    episode_length: Size | None = None  # the time limit, for data that does not mark it
    split_every: Size | None = None  # cuts a stream into episodes of this many steps
    missing: Literal["refuse", "previous"] = "refuse"  # what to do with an empty cell
    na_values: str = ""  # texts and numbers that stand for an empty cell, comma-separated
    mend: str = ""  # the data issues to repair, comma-separated
    keep: str = ""  # the data issues to ignore, or "all"
    actions: Literal["auto", "continuous", "discrete"] = "auto"  # auto follows the data
    builtin_steps: Size = 100_000  # the size of built-in MuJoCo or Atari data
    builtin_episodes: Size | None = None  # the size of a small task's data
    replay_steps: Size = 500_000  # how much of DQN Replay to take
    top_percent: Percent = 100.0  # trains on the best episodes only, as %BC does
    frame_stack: Size = 1  # observations seen side by side
    memory: Count | None = 0  # the history length; None selects it from the data
    frame_differences: bool = False  # show the encoder the changes between frames
    reward_scale: Positive | None = None  # divides the rewards; None derives it from the data
    clip_rewards: bool = False  # to -1 and 1
    delay_rewards: bool = False  # moves an episode's rewards to its last step
    achieved_goal: str = ""  # the fields that say which goal has been reached
    desired_goal: str = ""  # the fields, or the numbers, that say which to reach
    goal_radius: Positive = 0.15  # within which a goal is reached, in standard deviations


@dataclass(frozen=True)
class EnvConfig:
    id: str = ""  # Gymnasium's, or "learnt"; empty means that there is no simulator
    backend: Backend = "auto"  # what steps the simulator
    max_steps: Size | None = None  # the longest episode; None is the environment's limit
    kwargs: JsonObject = ""  # for gymnasium.make


@dataclass(frozen=True)
class LimitsConfig:
    """In the user's units: one number for all continuous action columns, or one for each column."""

    action_min: NumberList | None = None
    action_max: NumberList | None = None
    max_action_change: NumberList | None = None  # from one step to the next


LIMIT_KEYS = tuple(f"limits.{key}" for key in vars(LimitsConfig()))


@dataclass(frozen=True)
class ModelConfig:
    layers: Size = 3  # transformer blocks
    heads: Size = 1  # of attention
    width: Size = 128  # of a token
    dropout: Fraction = 0.1  # of embeddings, attention weights and residuals
    context: Size = 20  # K, the steps in a training window
    play_context: Size = 20  # the context length at inference


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "lamb", "sgd"] = "adamw"  # sgd has a momentum of 0.9
    batch_size: Size = 64  # windows in one update, over all devices
    learning_rate: NonNegative = 1e-4  # after the warm-up and before any decay
    weight_decay: NonNegative = 1e-4  # decoupled, as in AdamW
    clip_norm: NonNegative = 0.25  # the gradient's largest global norm; 0 is no limit
    warmup_updates: Count = 10_000  # of a linear rise from 0
    decay_updates: Count | None = 0  # of a cosine; 0 is none, and None the offline budget
    decay_follows_budget: bool = False  # decay over the online updates too
    decay_floor: Fraction = 0.1  # the fraction of the rate at which the cosine ends
    decay_cutoff: Fraction = 0.0  # the minimum fraction of the rate
    beta2: Fraction = 0.999  # Adam's
    epsilon: Positive = 1e-8  # Adam's
    weight_decay_on: Literal["all", "kernels"] = "all"  # which tensors decay
    average_rate: Fraction = 0.0  # if above 0, the rate of the deployed weights' EMA


@dataclass(frozen=True)
class OfflineConfig:
    updates: Count | None = 100_000  # None follows the size of the data
    reference_updates: Size = 100_000  # what that gives a million steps


@dataclass(frozen=True)
class OnlineConfig:
    env_steps: Count = 0  # the budget, with the warm-up; 0 skips online training
    episodes: Size | None = None  # ends fine-tuning, if this many come first
    warmup_steps: Size = 10_000  # collected before learning begins
    parallel_episodes: Size = 1  # collected in parallel
    buffer_episodes: Size = 1000  # the replay buffer's capacity
    buffer_steps: Size = 1_000_000  # likewise


@dataclass(frozen=True)
class EvalConfig:
    episodes: Count = 100  # in each evaluation; 0 skips it
    target_return: Number | None = None  # None is the data's best
    random_return: Number | None = None  # scores 0; None is the dataset's or the environment's
    expert_return: Number | None = None  # scores 100; likewise
    every_updates: Count = 10_000  # offline; 0 evaluates only at the end
    every_env_steps: Count = 10_000  # online; likewise


@dataclass(frozen=True)
class ComputeConfig:
    parallelism: Parallelism = "shard_map"  # how an update is shared among devices
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is by device
    kernels: Literal["auto", "fused", "xla"] = "xla"  # auto is fused where that is supported
    micro_batch_size: Size | None = None  # windows that a device takes at a time
    data_on: Literal["auto", "device", "host"] = "auto"  # host streams the steps
    save_every_seconds: NonNegative = 60.0  # between checkpoints
    keep_checkpoints: Count = 2  # the newest, and one to fall back on; 0 keeps all


@dataclass(frozen=True)
class Settings:
    """A method adds its own keys in a subclass, as groups that are frozen dataclasses too."""

    method: str = ""
    name: str = "run"
    scale: str = ""
    seed: Seed = 0
    init_from: str = ""
    data: DataConfig = DataConfig()
    env: EnvConfig = EnvConfig()
    limits: LimitsConfig = LimitsConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    offline: OfflineConfig = OfflineConfig()
    online: OnlineConfig = OnlineConfig()
    eval: EvalConfig = EvalConfig()
    compute: ComputeConfig = ComputeConfig()

    @property
    def transformer(self) -> ModelConfig | None:
        """The size of the method's transformer, if it has one."""
        return None


@dataclass(frozen=True)
class TransformerSettings(Settings):
    """With the `model` keys."""

    model: ModelConfig = ModelConfig()

    @property
    def transformer(self) -> ModelConfig | None:
        return self.model
