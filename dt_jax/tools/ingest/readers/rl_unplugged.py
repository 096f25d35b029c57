"""RL Unplugged's Atari data (Gulcehre et al., 2020), which is DQN Replay cut into episodes.

A shard is a gzipped TFRecord file with a `tf.train.Example` for each episode, and a PNG for each
frame. Only the episodes that are taken have their frames decoded.
"""

import contextlib
import gzip
import heapq
import io
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from PIL import Image

from dt_jax.common.errors import (
    UserError,
    prefix_errors,
    translate_field_errors,
    translate_parse_errors,
)
from dt_jax.common.images import ATARI_SHAPE
from dt_jax.common.progress import ProgressFactory
from dt_jax.data.episodes import Episodes
from dt_jax.data.memory_limit import check_memory_limit

_SHARD = re.compile(r"run_(\d+)-\d+-of-(\d+)(\.gz)?")  # a browser may add the ending
_HEADER, _CHECKSUM = struct.Struct("<QI"), 4  # gzip's own checksum covers the whole shard


class _Episode(NamedTuple):
    priority: float  # drawn at random; the highest are taken
    number: int
    frames: list[bytes]
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


def find_shards(path: Path) -> list[Path]:
    """Returns `path` if it is a shard, and otherwise the shards of the directory's first run."""
    paths = [path] if path.is_file() else sorted(path.glob("run_*"))
    runs = {shard: int(match[1]) for shard in paths if (match := _SHARD.fullmatch(shard.name))}
    return [shard for shard, run in runs.items() if run == min(runs.values())]


def read_shards(shards: Sequence[Path], steps: int, start_progress: ProgressFactory) -> Episodes:
    """Samples complete episodes uniformly, until there are `steps` steps or no more episodes.

    The sample is fixed, so that every seed of an experiment has the same data.
    """
    example, rng = _create_example_class(), np.random.default_rng(0)
    selected: list[_Episode] = []
    step_count = episode_count = 0
    with contextlib.closing(start_progress("Reading shards", len(shards), "shards")) as progress:
        for done, shard in enumerate(shards, 1):
            with prefix_errors(shard.name):
                for record in _iterate_records(shard):
                    priority, episode_count = rng.random(), episode_count + 1
                    if step_count < steps or priority > selected[0].priority:
                        heapq.heappush(
                            selected,
                            new := _parse_episode(example, record, priority, episode_count),
                        )
                        step_count += len(new.frames)
                        while step_count - len(selected[0].frames) >= steps:
                            step_count -= len(heapq.heappop(selected).frames)
            progress.update(done)
    if not selected:
        raise UserError("It holds no episode.")

    selected.sort(key=lambda episode: episode.number)
    check_memory_limit(step_count, step_count * ATARI_SHAPE[0] * ATARI_SHAPE[1], is_image=True)
    observations = np.empty((step_count, *ATARI_SHAPE), np.uint8)
    with translate_parse_errors("RL Unplugged"):
        for row, frame in enumerate(frame for episode in selected for frame in episode.frames):
            observations[row] = np.asarray(Image.open(io.BytesIO(frame), formats=["PNG"]))
    shard_count = int(shards[0].stem.rpartition("-")[2])
    return Episodes(
        observations.reshape(step_count, -1),
        np.concatenate([episode.actions for episode in selected])[:, None],
        np.concatenate([episode.rewards for episode in selected]),
        np.array([len(episode.frames) for episode in selected]),
        np.array([episode.terminated for episode in selected]),
        image_shape=ATARI_SHAPE,
        notes=(
            (
                f"Took {len(selected):,} of {episode_count:,} episodes, from {len(shards)} of the "
                f"run's {shard_count} shards. Rewards are clipped, as logged."
            ),
        ),
    )


def _iterate_records(shard: Path) -> Iterator[bytes]:
    with translate_parse_errors("RL Unplugged"), gzip.open(shard) as file:
        if not shard.stat().st_size:
            raise EOFError("it is empty")
        while header := file.read(_HEADER.size):
            size, _ = _HEADER.unpack(header)
            if len(record := file.read(size + _CHECKSUM)) < size + _CHECKSUM:
                raise EOFError("it ends within an episode")
            yield record[:size]


def _parse_episode(example: Any, record: bytes, priority: float, number: int) -> _Episode:
    with translate_parse_errors("RL Unplugged"):
        entries = example.FromString(record).features.entries
    features = {entry.key: entry.value for entry in entries}
    with translate_field_errors("an RL Unplugged record"):
        frames, actions = (
            list(features["observations"].texts.values),
            features["actions"].integers.values,
        )
        rewards = features["clipped_rewards"].floats.values
        is_terminated = features["discounts"].floats.values[-1] == 0
    if not len(frames) == len(actions) == len(rewards):
        raise UserError(
            f"An episode has {len(frames)} frames, {len(actions)} actions and {len(rewards)} "
            "rewards. The three counts must be equal."
        )
    columns = np.array(actions, np.float32), np.array(rewards, np.float32)
    return _Episode(priority, number, frames, *columns, is_terminated)


def _create_example_class() -> Any:
    """Returns `tf.train.Example`, declared here so that TensorFlow is not needed."""
    descriptor: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    lists = {
        "Texts": descriptor.TYPE_BYTES,
        "Floats": descriptor.TYPE_FLOAT,
        "Integers": descriptor.TYPE_INT64,
    }
    messages: dict[str, list[dict[str, Any]]] = {
        name: [{"name": "values", "type": field_type, "label": descriptor.LABEL_REPEATED}]
        for name, field_type in lists.items()
    } | {
        "Feature": [{"name": name.lower(), "type_name": name} for name in lists],
        "Entry": [
            {"name": "key", "type": descriptor.TYPE_STRING},
            {"name": "value", "type_name": "Feature"},
        ],
        "Features": [{"name": "entries", "type_name": "Entry", "label": descriptor.LABEL_REPEATED}],
        "Example": [{"name": "features", "type_name": "Features"}],
    }
    for name, fields in messages.items():
        numbered = [descriptor(number=number, **field) for number, field in enumerate(fields, 1)]
        file.message_type.add(name=name, field=numbered)
    return message_factory.GetMessages([file])["Example"]
