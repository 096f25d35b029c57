"""Converts the layouts that renaming cannot describe. Each adapter takes arrays by path."""

import base64
import io
import re
from collections import defaultdict
from typing import Any

import numpy as np

from dt_jax.common.errors import UserError, translate_field_errors, translate_parse_errors
from dt_jax.tools.ingest.parsing.categories import TextColumn
from dt_jax.tools.ingest.readers import safe_pickle

Arrays = dict[str, Any]

_MAX_STRIDE = 1.0  # meters. The ant covers up to a third of that in a step.
_LZ4_PREFIX = "BCJNG"  # how an LZ4 frame begins in base 64


def adapt_d3rlpy(arrays: Arrays) -> list[Arrays]:
    """Splits arrays named `actions_<episode>` and `observations_<episode>_<field>` by episode."""
    episodes: dict[int, Arrays] = defaultdict(dict)
    for name, values in arrays.items():
        if match := re.fullmatch(r"(\D+)_(\d+)(?:_(\d+))?", name):
            role, episode, field = match.groups()
            episodes[int(episode)][f"{role}/{field}" if field else role] = values
    if sorted(episodes) != list(range(declared := int(np.asarray(arrays["num_episodes"])))):
        raise UserError(f"It declares {declared} episodes and has {len(episodes)}.")
    return [episodes[index] for index in sorted(episodes)]


def adapt_imitation(arrays: Arrays) -> Arrays:
    """Converts `indices`, the first rows of later episodes, and per-episode `terminal` to flags."""
    ends = np.append(np.ravel(arrays["indices"]), [len(arrays["acts"])]).astype(int)
    if np.diff(ends, prepend=0).min() < 1 or len(ends) != np.size(arrays["terminal"]):
        raise UserError("Its 'indices' do not cut its actions into an episode for each 'terminal'.")
    rows = np.arange(1, ends[-1] + 1)
    flags = {"episode_ends": ends, "terminal": ends[np.ravel(arrays["terminal"]) != 0]}
    steps = {name: values for name, values in arrays.items() if name != "indices"}
    return steps | {name: np.isin(rows, flagged) for name, flagged in flags.items()}


def adapt_pandas_split(arrays: Arrays) -> Arrays:
    """Transposes `data`, which has a list of cells for each row."""
    names, rows = arrays["columns"], arrays["data"]
    if not (isinstance(rows, list) and all(len(row) == len(names) for row in rows)):
        raise UserError("Its 'data' does not have a cell for each of its 'columns' in every row.")
    return {str(name): [row[index] for row in rows] for index, name in enumerate(names)}


def adapt_ant_maze(arrays: Arrays) -> Arrays | list[Arrays]:
    """Splits at each reset or new goal, and ends each episode on its first terminal step.

    The ant continues after it reaches the goal, and every step there is flagged as terminal. In
    version 0 the timeout flags also drift away from the resets.
    """
    if np.shape(arrays["observations"])[1:] != (29,):  # D4RL's other mazes have the same names
        return arrays
    steps = {name: np.asarray(arrays[name]) for name in ("observations", "actions", "terminals")}
    steps["rewards"], goals = np.asarray(arrays["rewards"], np.float32), arrays["infos/goal"]
    if len({len(values) for values in (goals, *steps.values())}) > 1:
        raise UserError("Its arrays differ in their number of rows.")
    is_reset = np.abs(np.diff(steps["observations"][:, :2], axis=0)).max(axis=1) > _MAX_STRIDE
    starts = np.flatnonzero(np.append(True, is_reset | np.diff(goals, axis=0).any(axis=1)))
    arrivals = np.append(np.flatnonzero(steps["terminals"]), len(goals))
    ends = np.minimum(arrivals[np.searchsorted(arrivals, starts)] + 1, [*starts[1:], len(goals)])
    return [
        {name: values[start:end] for name, values in steps.items()}
        for start, end in zip(starts, ends, strict=True)
    ]


def strip_group_prefixes(arrays: Arrays) -> Arrays:
    return {re.sub("^(data|meta)/", "", name): values for name, values in arrays.items()}


def adapt_ogbench_compact(arrays: Arrays) -> Arrays:
    """Ends an episode on each row that is not valid, which holds the final observation."""
    return arrays | {"episode_ends": np.asarray(arrays["valids"]) == 0}


def adapt_drq(arrays: Arrays) -> Arrays:
    """Marks each episode's leading row of zeros. V-D4RL joins many episodes, with `step_type`."""
    if "action" not in arrays or np.any(arrays["action"][:1]):
        return arrays
    starts = np.append(True, np.ravel(arrays.get("discount", ()))[:-1] == 0)
    if "step_type" in arrays:
        starts = np.ravel(arrays["step_type"]) == 0
    return arrays | {"episode_starts": starts}


def adapt_rllib_policy(arrays: Arrays) -> Arrays:
    paths = [name.split("/", 2) for name in arrays if name.startswith("policy_batches/")]
    if len(policies := {policy for _, policy, _ in paths}) > 1:
        raise UserError(f"It has the steps of several policies: {', '.join(sorted(policies))}.")
    return adapt_rllib_batch({path[2]: arrays["/".join(path)] for path in paths})


def adapt_rllib_batch(arrays: Arrays) -> Arrays:
    """Decompresses the observations, which RLlib pickles by the batch or by the step."""
    if len(np.unique(arrays.get("agent_index", 0))) > 1:
        raise UserError("It has the steps of several agents. Keep those of one agent_index.")
    return {
        name: _decompress_values(values)
        for name, values in arrays.items()
        if not name.startswith("infos")
    }


def _decompress_values(values: Any) -> Any:
    if isinstance(values, TextColumn) and values.names[0].startswith(_LZ4_PREFIX):
        distinct = list(map(_decompress_values, values.names))
        return [distinct[code] if code >= 0 else None for code in values.codes]
    if not (isinstance(values, str) and values.startswith(_LZ4_PREFIX)):
        return values
    import pyarrow as pa  # slow to import

    with translate_parse_errors("RLlib"):
        stream = pa.CompressedInputStream(pa.BufferReader(base64.b64decode(values)), "lz4")
        return safe_pickle.load_safely(io.BytesIO(stream.read()))


def adapt_rllib_episodes(arrays: Arrays) -> Arrays | list[Arrays]:
    """Decodes msgpack items, each a chunk of an episode that may follow some lookback steps."""
    import msgpack

    def decode_array(packed: dict[Any, Any]) -> Any:  # as the package msgpack-numpy writes one
        if b"nd" not in packed or packed.get(b"kind") or "O" in packed[b"type"]:
            return packed
        return np.frombuffer(packed[b"data"], packed[b"type"]).reshape(packed.get(b"shape", ()))

    def drop_lookback(buffer: Any) -> Any:
        return buffer["data"][buffer["lookback"] :] if isinstance(buffer, dict) else buffer

    def decode_chunk(item: bytes) -> Arrays:
        with translate_parse_errors("RLlib's msgpack"):
            state = msgpack.unpackb(item, object_hook=decode_array, strict_map_key=False)
        observations, steps = (
            drop_lookback(state["observations"]),
            np.arange(state["t_started"], state["t"]),
        )
        has_ended = state.get("is_terminated", state.get("terminated"))
        return {
            "episode": [state["id_"]] * len(steps),
            "step": steps,
            "obs": observations[:-1],
            "next_obs": observations[1:],
            "actions": drop_lookback(state["actions"]),
            "rewards": drop_lookback(state["rewards"]),
            "terminated": (steps == state["t"] - 1) & bool(has_ended),
        }

    if not isinstance(next(iter(arrays["item"]), None), bytes):
        return arrays
    with translate_field_errors("an RLlib episode"):
        return [chunk for chunk in map(decode_chunk, arrays["item"]) if len(chunk["step"])]
