"""Valid episodes with awkward values load exactly, in every layout."""

import string
from dataclasses import replace

import numpy as np
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.data.episodes import concatenate_episodes
from experiments.common.formats import WRITERS, to_table_columns
from tests.builders import assert_same_episodes, create_random_episodes
from tests.tools.ingest.test_layouts import SHAPES, TOOLS, written
from tests.tools.ingest.test_validation import drop_columns, save_table

# These two keep only a part of an episode, as their tools specify.
LOSSY_LAYOUTS = ("D4RL's AntMaze", "OGBench's files")
LAYOUTS = TOOLS | SHAPES | {name: written(name) for name in WRITERS}
LAYOUTS = {name: write for name, write in LAYOUTS.items() if name not in LOSSY_LAYOUTS}


def add_constant_tails(episodes, rng):
    """The policy reaches a goal and stays there, and is rewarded at each step."""
    for start, length in zip(episodes.starts, episodes.lengths, strict=True):
        tail = slice(start + rng.integers(1, length), start + length)
        episodes.observations[tail], episodes.actions[tail], episodes.rewards[tail] = 0.5, 0, 1
    return replace(episodes, final_observations=np.full_like(episodes.final_observations, 0.5))


def add_zeros(episodes, rng):
    for values in (episodes.observations, episodes.actions, episodes.rewards):
        values[rng.random(len(values)) < 0.3] = 0
    return episodes


def add_nines(episodes, rng):
    episodes.observations[:, 0] = rng.integers(0, 1000, episodes.steps)
    episodes.observations[rng.random(episodes.steps) < 0.2, 0] = 999
    episodes.rewards[episodes.last_indices[0]] = 999
    return episodes


def repeat_episodes(episodes, rng):
    listed = list(episodes)
    return concatenate_episodes([listed[index] for index in np.sort(rng.integers(0, 3, 8))])


def add_terminal_rewards(episodes, rng):
    episodes.rewards[episodes.last_indices] = rng.choice([-9999, -1000, 9999, 1e6], len(episodes))
    return episodes


def round_to_grid(episodes, rng):
    names = "observations", "actions", "final_observations"
    return replace(episodes, **{name: np.abs(getattr(episodes, name)).round() for name in names})


TRANSFORMS = [
    add_constant_tails,
    add_zeros,
    add_nines,
    repeat_episodes,
    add_terminal_rewards,
    round_to_grid,
]
# The only errors allowed. A `mask` that is 0 on one last row may mark padding or a terminal step.
AMBIGUITIES = {"padded, with a mask": "keep=padding"}
# These mark a timeout only by a jump in the observations, which a few integer states may lack.
UNMARKED_TIMEOUTS = ("Spinning Up", "not_done", "s, a, r, s'")


def create_awkward_episodes(transform, seed):
    rng = np.random.default_rng(seed)
    return transform(create_random_episodes(rng.integers(4, 16, rng.integers(4, 9)), seed), rng)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_awkward_episodes_load_exactly(layout, tmp_path, monkeypatch):
    for seed, transform in enumerate(2 * TRANSFORMS):
        if layout in UNMARKED_TIMEOUTS and transform is round_to_grid:
            continue
        (directory := tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(directory)
        episodes = create_awkward_episodes(transform, seed)
        try:
            loaded = dt_jax.load_dataset(LAYOUTS[layout](episodes))
        except UserError as error:
            if layout not in AMBIGUITIES or AMBIGUITIES[layout] not in str(error):
                raise
        else:
            assert_same_episodes(loaded, episodes)


IDS = ["Max", "min", "Mean", "count", "007", "7b", "run 1", "Run-2", "NA", "None", "x,y", "1e3"]
NAMES = ["hour", "T", "time", "step", "max", "level, top", "mask", "valid", "count", "a+b", "t2"]


@pytest.mark.parametrize("seed", range(30))
def test_column_and_id_names_change_no_value(seed):
    rng = np.random.default_rng(seed)
    episodes = create_awkward_episodes(TRANSFORMS[seed % len(TRANSFORMS)], seed)
    columns = drop_columns(to_table_columns(episodes), "step")
    ids = rng.permutation([*IDS, *string.ascii_letters[:3]])[: len(episodes)]
    columns["episode"] = ids[columns["episode"]]
    names = rng.permutation(NAMES)[:5].tolist()
    renames = dict(zip(["obs_0", "obs_1", "obs_2", "action_0", "action_1"], names, strict=True))
    path = save_table("log.csv", {renames.get(name, name): v for name, v in columns.items()})
    loaded = dt_jax.load_dataset(path, columns={"observations": names[:3], "actions": names[3:]})
    actual, expected = (  # since episodes are sorted by id
        concatenate_episodes(sorted(item, key=lambda episode: episode.rewards.tolist()))
        for item in (loaded, episodes)
    )
    assert_same_episodes(actual, expected)
