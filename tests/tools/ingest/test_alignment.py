"""Columns are matched by name on every path, so their order and their files change nothing."""

from pathlib import Path

import chex
import numpy as np
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.data.episodes import compute_fingerprint
from dt_jax.inference.saved_run import open_run
from dt_jax.main import main
from dt_jax.tools.ope import logged_data
from experiments.common.formats import to_table_columns
from tests.builders import create_random_episodes, create_smoke_config, read_saved_arrays
from tests.tools.ingest.test_validation import save_table, select_rows

NAMES = {
    "obs_0": "obs_speed",
    "obs_1": "obs_angle",
    "obs_2": "obs_load",
    "action_0": "action_steer",
    "action_1": "action_brake",
}
EPISODES = create_random_episodes([10] * 12)
TABLE = {NAMES.get(name, name): values for name, values in to_table_columns(EPISODES).items()}
TABLE["obs_road"] = np.array(["dry", "wet", "ice"])[TABLE["episode"] // 4]
REWARD_SOURCE = (
    "def compute(observations, actions, _):\n    return observations[:, 0] - actions[:, 1]\n"
)


def permute_columns(columns, seed):
    return {name: columns[name] for name in np.random.default_rng(seed).permutation(list(columns))}


def save_sources(seed):
    """Two files in a directory and one more source. All but the first have permuted columns."""
    thirds = [select_rows(TABLE, TABLE["episode"] // 4 == index) for index in range(3)]
    save_table("logs/a.csv", thirds[0])
    save_table("logs/b.csv", permute_columns(thirds[1], seed))
    return "logs," + save_table("more.csv", permute_columns(thirds[2], seed + 1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_reward_function", [False, True])
def test_split_sources_load_and_convert_like_one_file(has_reward_function, seed):
    Path("task.py").write_text(REWARD_SOURCE)
    flags = ["--config.data.reward=task.py:compute"] * has_reward_function
    reward = (lambda o, a, _: o[:, 0] - a[:, 1]) if has_reward_function else None
    expected = dt_jax.load_dataset(save_table("all.csv", TABLE), reward=reward)
    source = save_sources(seed)
    assert main(["convert", source, "--out=out", *flags]) == 0
    for actual in (dt_jax.load_dataset(source, reward=reward), dt_jax.load_dataset("out")):
        assert compute_fingerprint(actual) == compute_fingerprint(expected)
        assert (actual.fields, actual.schema) == (expected.fields, expected.schema)


@pytest.mark.slow
def test_init_from_and_estimate_match_columns_by_name(one_device):
    def train(directory, source, updates, **changes):
        config = create_smoke_config("bc", data__source=source, offline__updates=updates, **changes)
        dt_jax.train(config, directory)
        return read_saved_arrays(directory)["params"]

    save_table("all.csv", TABLE)
    save_table("reversed.csv", dict(reversed(TABLE.items())))
    train("first", "all.csv", 4)
    expected = train("same", "all.csv", 4, init_from="first")
    train("reversed", "reversed.csv", 2, init_from="first", optimizer__decay_updates=0)
    chex.assert_trees_all_equal(train("other", "reversed.csv", 4, init_from="first"), expected)
    resumed = train("reversed", "reversed.csv", 4, init_from="first", optimizer__decay_updates=0)
    straight = train("straight", "all.csv", 4, init_from="first", optimizer__decay_updates=0)
    chex.assert_trees_all_equal(resumed, straight)

    first, second = (
        logged_data.DatasetCache(source, {}).load_for_run(open_run("first"), "first")
        for source in ("all.csv", "reversed.csv")
    )
    assert compute_fingerprint(first) == compute_fingerprint(second)

    # New logs may lack a category, but other action names have no meaning in the old weights.
    train(
        "fewer",
        save_table("dry.csv", select_rows(TABLE, TABLE["episode"] < 4)),
        0,
        init_from="first",
    )
    assert open_run("fewer").schema.categories == open_run("first").schema.categories
    renamed = {name.replace("brake", "horn"): values for name, values in TABLE.items()}
    with pytest.raises(UserError, match="action_horn"):
        train("renamed", save_table("renamed.csv", renamed), 0, init_from="first")


@pytest.mark.slow
def test_reward_function_rejects_other_column_order(one_device):
    Path("task.py").write_text(REWARD_SOURCE)
    config = create_smoke_config("bc", data__reward="task.py:compute", offline__updates=0)
    dt_jax.train(config, "run", data=save_table("all.csv", TABLE))
    source = save_table("reversed.csv", dict(reversed(TABLE.items())))
    with pytest.raises(UserError, match="reward function received the columns obs_speed"):
        dt_jax.estimate_returns(["run"], data=source)


@pytest.mark.slow
def test_convert_applies_weighted_sum_beside_source_without_rewards():
    table = to_table_columns(create_random_episodes([20] * 40))
    table |= {"sold": table["obs_0"], "lost": table.pop("reward") * 0 + table["action_0"]}
    save_table("a.csv", select_rows(table, table["episode"] < 30))
    unlabeled = {name: values for name, values in table.items() if name not in ("sold", "lost")}
    save_table("b.csv", select_rows(unlabeled, table["episode"] >= 30))
    flag = "--config.data.columns.rewards=sold - 2*lost"
    assert main(["convert", "a.csv,b.csv", "--out=out", flag]) == 0
    expected = dt_jax.load_dataset("a.csv,b.csv", columns={"rewards": "sold - 2*lost"})
    assert compute_fingerprint(dt_jax.load_dataset("out")) == compute_fingerprint(expected)
