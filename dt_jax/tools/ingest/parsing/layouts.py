"""The layouts that other tools document. To support another tool, add a row to `LAYOUTS`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from dt_jax.data.column_names import normalize_name
from dt_jax.tools.ingest.parsing import layout_adapters


class Layout(NamedTuple):
    tool: str
    signature: str  # normalized names that must be present, or with a minus absent
    names: Mapping[str, str] = {}  # by role, in place of the default names; "" for none
    # An episode of T steps may have T + 1 rows. "zeros" is whichever end has no action.
    extra_row: Literal["", "last", "zeros"] = ""
    is_stream: bool = False  # whether each set of arrays is a batch, which may stop anywhere
    # Returns other arrays or a list of episodes, or its argument if that is not this tool's.
    adapter: Callable[[dict[str, Any]], Any] | None = None


LAYOUTS = (
    Layout("d3rlpy 2", "num_episodes actions_0", adapter=layout_adapters.adapt_d3rlpy),
    Layout("imitation", "obs acts indices terminal", adapter=layout_adapters.adapt_imitation),
    Layout(
        "D4RL's AntMaze",
        "observations actions rewards terminals infos_goal infos_qpos",
        adapter=layout_adapters.adapt_ant_maze,
    ),
    Layout("Diffusion Policy", "meta_episode_ends", adapter=layout_adapters.strip_group_prefixes),
    Layout(
        "RLlib's episodes", "item -action -actions", adapter=layout_adapters.adapt_rllib_episodes
    ),
    Layout(
        "RLlib's agents",
        "multi_agent_batch",
        is_stream=True,
        adapter=layout_adapters.adapt_rllib_policy,
    ),
    Layout(
        "RLlib's JSON", "sample_batch", is_stream=True, adapter=layout_adapters.adapt_rllib_batch
    ),
    Layout("RLlib", "eps_id obs", adapter=layout_adapters.adapt_rllib_batch),
    # `terminals` ends every trajectory, and `masks` is 0 where the task is done.
    Layout(
        "OGBench's compact form",
        "observations terminals valids",
        {"episode_ends": "episode_ends", "not_terminals": "masks", "terminals": "", "masks": ""},
        extra_row="last",
        adapter=layout_adapters.adapt_ogbench_compact,
    ),
    Layout(
        "OGBench",
        "observations next_observations terminals masks -timeouts -dones -dones_float",
        {"episode_ends": "terminals", "not_terminals": "masks"},
    ),
    Layout(
        "OGBench's files",
        "observations actions terminals qpos qvel -rewards -next_observations -timeouts",
        {"episode_ends": "terminals"},
        extra_row="last",
    ),
    # The flags at the root are those of the state before the step.
    Layout(
        "TorchRL",
        "next_done done",
        {
            "rewards": "next_reward reward",
            "terminals": "next_terminated",
            "timeouts": "next_truncated",
            "dones": "next_done",
            "episode": "collector_traj_ids traj_ids episode",
            "observations": "observation observations state pixels",
        },
    ),
    Layout(
        "RLDS or Dreamer",
        "is_first is_last",
        {"episode_ends": "is_last", "observations": "observation observations obs state image"},
        extra_row="zeros",
    ),
    # `step` counts the steps that a transition spans. Sequence numbers need not be consecutive.
    Layout(
        "ReAgent",
        "mdp_id sequence_number state_features",
        {
            "episode": "mdp_id",
            "step": "",
            "time": "sequence_number",
            "observations": "state_features",
        },
    ),
    # `terminal` is the time limit, and `done` is any ending.
    Layout("SCOPE-RL", "done terminal pscore", {"timeouts": "terminal"}),
    Layout(
        "DrQ",
        "observation action reward discount -done -terminal -timeout -episode -next_observation",
        extra_row="zeros",
        adapter=layout_adapters.adapt_drq,
    ),
    Layout("Spinning Up", "obs obs2 act rew done", {"next_observations": "obs2"}),
    Layout("pandas' split form", "columns data", adapter=layout_adapters.adapt_pandas_split),
    DEFAULT_LAYOUT := Layout("", ""),
)


def detect_layout(names: Iterable[str]) -> Layout:
    present = {
        normalize_name(prefix) for name in names for prefix in (name, name.partition("/")[0])
    }
    if isinstance(names, Mapping) and isinstance(names.get("type"), str):  # as RLlib writes
        present.add(normalize_name(names["type"]))
    return next(
        layout
        for layout in LAYOUTS
        if all(
            (required.lstrip("-") in present) != (required[0] == "-")
            for required in layout.signature.split()
        )
    )
