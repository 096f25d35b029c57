"""Tables, as people really save them."""

from pathlib import Path

import chex
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.data.episodes import compute_fingerprint
from experiments.common.formats import to_table_columns
from tests.builders import assert_same_episodes, create_random_episodes

EPISODES = create_random_episodes([3, 2, 4, 2])
COLUMNS = to_table_columns(EPISODES)


def text_of(columns, separator=","):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


CLEAN = text_of(COLUMNS)
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def load(content, **options):
    Path("my log.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
    return dt_jax.load_dataset("my log.CSV", **options)


def without(*names):
    return {name: values for name, values in COLUMNS.items() if name not in names}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.upper(),
        HEADER.replace("_", " ").title() + "".join(ROWS),
        HEADER.replace("episode", "episodeId").replace("obs_", "state") + "".join(ROWS),
        text_of(COLUMNS, "\t"),
        text_of(COLUMNS, " , "),
        text_of(COLUMNS, ";").replace(".", ","),
        "sep=;\n" + text_of(COLUMNS, ";"),
        "Actions, rewards and states\n\n" + CLEAN,
        "Boiler 2,,,,,,,,,\n,,,,,,,,,\n" + CLEAN + ",,,,,,,,,\n,,\n",
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        CLEAN.replace("True", "1.0").replace("False", "0"),
        text_of({"": range(11), **COLUMNS, "note": ['"a, ""b""\nc"'] * 11}),
        text_of(dict(reversed(COLUMNS.items()))),
        text_of(COLUMNS | {"action_log_prob": COLUMNS["reward"], "time": ["noon"] * 11}),
        text_of(COLUMNS | {"episode": [f"day {8 + each}" for each in COLUMNS["episode"]]}),
        text_of(COLUMNS | {"step": 10 * COLUMNS["step"] + 1}),
        HEADER + "".join(ROWS[:4]) + HEADER + "".join(ROWS[4:]),
        HEADER + ",,m,[m/s],\N{DEGREE SIGN}C,%,%,EUR,,\n" + "".join(ROWS),
        f"```csv\n{CLEAN}```\n",
        f"# {CLEAN}# End of export\n",
        CLEAN.encode("utf-16"),
        ("\ufeff" + text_of(COLUMNS, "\t").replace("\n", "\r\n")).encode("utf-16-be"),
        text_of(COLUMNS | {"Temp\xe9rature \xb0C": ["\u20ac 5"] * 11}, ";").encode("cp1252"),
        CLEAN + "Total,,1,1,1,1,1,1,2,2\n",
        text_of(without("step") | {"episode": [0] * 11}),
        text_of(COLUMNS | {'"outside\n(C)"': range(11)}),
        text_of(without("episode")),
        text_of(without("step")),
        text_of(without("episode", "step")),
        text_of(without("step") | {"time": [f"2024-05-01 10:{i:02}:00" for i in range(11)]}),
    ],
    ids=lambda _: "",
)
def test_table_variants_load_like_clean_table(content):
    assert_same_episodes(load(CLEAN), EPISODES)
    assert compute_fingerprint(load(content)) == compute_fingerprint(load(CLEAN))


@pytest.mark.parametrize("seed", range(10))
def test_shuffled_rows_are_grouped_by_id_and_ordered_by_step(seed):
    rng = np.random.default_rng(seed)
    episodes = create_random_episodes(rng.integers(1, 15, 15), seed)
    order = rng.permutation(episodes.steps)
    shuffled = {name: values[order] for name, values in to_table_columns(episodes).items()}
    assert_same_episodes(load(text_of(shuffled)), episodes)
    assert_same_episodes(dt_jax.load_dataset(shuffled), episodes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + ROWS[6], "same values, as data row 12.*mend=copies"),
        (HEADER, "no steps"),
        ("\n", "empty"),
        ("".join(ROWS), "no header"),
        (CLEAN.replace("obs_", "sensor_"), "sensor_0.*data.columns.observations"),
        (CLEAN.replace("step", "Reward"), "More than one column .* Reward, reward"),
        (CLEAN.replace("obs_1", "obs_0"), "More than one column"),
        (CLEAN.replace(ROWS[6], ""), "Episode 2 has a gap from step 0 to 2"),
        (CLEAN + "2,1,1,1,1,1,1,1,False,False\n", "Episode 2 repeats step 1"),
        (CLEAN + "4,0,1\n", "Expected 10 columns, got 3: 4,0,1"),
        (CLEAN + ",0,1,1,1,1,1,1,True,False\n", "no 'episode' in data row 12"),
        (CLEAN + "7,0,1,,1,1,1,1,True,False\n", r"observations .* episode 7, step 0, in obs_1"),
        (CLEAN + "7,0,1,1,1,left,1,1,True,False\n", "'action_0' holds 'left' in data row 12"),
        (CLEAN + '7,0,1,1,1,1,1,"1,200",True,False\n', "'1,200' .* not a number"),
        (CLEAN.replace(",", ";").replace(".", ",") + "7;0;1;1;1;1;1;1.200;True;False", "comma"),
        (text_of(without("episode", "step", "truncated")), "data.episode_length"),
    ],
    ids=lambda value: value[:20] if len(value) < 50 else "",
)
def test_invalid_table_error_names_cause(content, cause):
    with pytest.raises(UserError, match=f"my log.CSV.*{cause}"):
        load(content)


def test_configured_columns_load_and_unused_are_reported():
    content = CLEAN.replace("obs_0", "Speed [m/s]").replace("obs_", "angle ").replace("rew", "")
    named = {"observations": "speed [m/s], Angle*", "rewards": "ard", "timeouts": "none"}
    episodes = load(content, columns=named)
    assert_same_episodes(episodes, EPISODES)
    assert [name for name, _ in episodes.fields] == ["Speed [m/s]", "angle 1", "angle 2"]
    assert episodes.notes[0].endswith("Not read: truncated.")
    with pytest.raises(UserError, match=r"names 'angel 1'.*Did you mean 'angle 1'"):
        load(content, columns={"observations": "angel 1"})


def test_numbered_columns_sort_numerically():
    columns = {f"obs_{index}": [index] for index in sorted(range(12), key=str)}
    episodes = load(text_of(columns | {"action": [0], "done": [1]}))
    assert episodes.observations.tolist() == [list(range(12))]
    assert episodes.rewards is None


def test_observation_only_last_row_ends_episode():
    rows = [
        f"{i},{n},{a},{b},{c},,,,,\n"
        for i, (n, (a, b, c)) in enumerate(
            zip(EPISODES.lengths, EPISODES.final_observations, strict=True)
        )
    ]
    episodes = load(CLEAN + "".join(rows))
    assert_same_episodes(episodes, EPISODES)
    chex.assert_trees_all_close(episodes.final_observations, EPISODES.final_observations)


def test_cells_may_hold_lists_and_structs():
    rest = {name: values for name, values in COLUMNS.items() if "_" not in name}
    observations, actions = EPISODES.observations, EPISODES.actions
    spaced = [np.array2string(row, floatmode="unique", precision=20) for row in actions]
    cells = {"obs": [f'"{row.tolist()}"' for row in observations], "action": spaced}
    assert_same_episodes(load(text_of(rest | cells)), EPISODES)

    structs = [{"speed": row[2], "goal": list(row[:2])} for row in observations]
    columns = rest | {"observation": structs, "action": list(actions), "photo": [b"\xff"] * 11}
    pa.parquet.write_table(pa.table(columns), "log.parquet", row_group_size=4)
    episodes = dt_jax.load_dataset("log.parquet")
    assert_same_episodes(episodes, EPISODES)
    assert episodes.fields == (("goal", 2), ("speed", 1))


@pytest.mark.parametrize("cell", ["-0.5", "\N{MINUS SIGN}0.5", "(0.5)"])
def test_batched_large_file_matches_small_file(cell, monkeypatch):
    monkeypatch.setattr("dt_jax.tools.ingest.readers.csv_files._BATCH_BYTES", 300)
    episodes = create_random_episodes([40, 70, 25], rewards=np.r_[np.arange(134) / 8, -0.5])
    columns = to_table_columns(episodes)
    Path("logs").mkdir()
    header, *rows = text_of(columns | {"reward": [*episodes.rewards[:-1], cell]}).splitlines(True)
    for name, own in (("a", rows[:1]), ("b", rows[1:])):
        Path(f"logs/{name}.csv").write_text(header + "".join(own))
    for source in ("logs", "logs/b.csv"):
        read = dt_jax.load_dataset(source)
        chex.assert_trees_all_close(read.rewards, episodes.rewards[-read.steps :])
    assert_same_episodes(dt_jax.load_dataset("logs"), episodes)
