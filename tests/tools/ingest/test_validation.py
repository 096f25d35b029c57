"""Each data issue raises an error, until `data.mend` or `data.keep` names it."""

import gzip
import re
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.data.episodes import compute_fingerprint
from dt_jax.tools.ingest.issues import REPAIRS
from experiments.common.formats import to_flat_arrays, to_table_columns
from tests.builders import ROOT, assert_same_episodes, create_random_episodes

EPISODES = create_random_episodes([12, 9, 14, 11, 10, 13])
FLAT, TABLE, ROWS = to_flat_arrays(EPISODES), to_table_columns(EPISODES), np.arange(EPISODES.steps)
FIRST = np.isin(ROWS, EPISODES.starts)


def drop_columns(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def select_rows(arrays, rows):
    return {name: values[rows] for name, values in arrays.items()}


def save_table(name, columns):
    Path(name).parent.mkdir(exist_ok=True)
    pa.csv.write_csv(pa.table(columns), name)
    return name


BARE = drop_columns(FLAT, "next_observations")
NO_STEPS = drop_columns(TABLE, "step")


def dummy_rows():
    return [
        {
            "obs": np.r_[each.observations, each.final_observations],
            "action": np.pad(each.actions, ((1, 0), (0, 0))),
            "reward": np.pad(each.rewards, (1, 0)),
            "terminated": each.terminated[0],
        }
        for each in EPISODES
    ]


def reset_rows():
    later = EPISODES.starts[1:]
    return {
        name: np.insert(values, later, 0.5 * (name == "actions") + 0 * values[0], 0)
        for name, values in BARE.items()
    }


def create_flag_runs():
    rows = np.repeat(ROWS, 1 + 2 * FLAT["terminals"])
    return select_rows(BARE, rows) | {
        "actions": BARE["actions"][rows] + (np.diff(rows, prepend=-1) == 0)[:, None]
    }


def save_reused_ids():
    columns = drop_columns(NO_STEPS, "terminated", "truncated")
    for day, rows in enumerate([TABLE["episode"] < 3, TABLE["episode"] >= 3]):
        save_table(
            f"days/{day}.csv", select_rows(columns | {"episode": TABLE["episode"] % 3}, rows)
        )
    return "days"


def totals():
    columns = drop_columns(NO_STEPS, "episode")
    return {k: np.append(v, v.sum() * (v.dtype != bool)) for k, v in columns.items()}


# Sources that may mean two things. Mending gives the episodes above.
AMBIGUOUS = {
    "breaks": lambda: (
        drop_columns(FLAT, "timeouts")
        | {
            "episode": TABLE["episode"] // 2 * 0 + (ROWS > 11),
            "terminals": FLAT["terminals"] & (ROWS < 12),
        }
    ),
    "copies": lambda: select_rows(BARE, np.insert(ROWS, 5, 5)),
    "dummy_rows": dummy_rows,
    "flag_runs": create_flag_runs,
    "inner_flags": lambda: NO_STEPS | {"episode": np.maximum(TABLE["episode"], 1)},
    "reset_rows": reset_rows,
    "spellings": lambda: (
        NO_STEPS
        | {
            "episode": np.array(
                [f"{'rR'[int(5 < r < 12)]}un {e}" for r, e in enumerate(TABLE["episode"])]
            )
        }
    ),
    "stray_flags": lambda: FLAT | {"timeouts": FLAT["timeouts"] | (ROWS == 5)},
    "time_order": lambda: (
        drop_columns(NO_STEPS, "episode")
        | {"T": np.random.default_rng(0).uniform(15, 25, len(ROWS))}
    ),
    "totals": totals,
}


@pytest.mark.parametrize("issue", AMBIGUOUS)
def test_ambiguous_issue_raises_error_until_key_resolves_it(issue):
    source = AMBIGUOUS[issue]()
    with pytest.raises(UserError, match=f"data.mend={issue}.*data.keep={issue}"):
        dt_jax.load_dataset(source)
    repaired, kept = (dt_jax.load_dataset(source, **{key: issue}) for key in ("mend", "keep"))
    np.testing.assert_array_equal(repaired.lengths, EPISODES.lengths)
    for name in ("observations", "actions", "rewards"):
        np.testing.assert_allclose(getattr(repaired, name), getattr(EPISODES, name), rtol=1e-6)
    assert (
        compute_fingerprint(kept)
        == compute_fingerprint(dt_jax.load_dataset(source, keep="all"))
        != compute_fingerprint(repaired)
    )


def test_reused_ids_are_ambiguous_without_terminal_flags():
    with pytest.raises(UserError, match=r"days/0\.csv.*comes back.*days/1\.csv"):
        dt_jax.load_dataset(save_reused_ids())
    assert sorted(dt_jax.load_dataset("days", mend="shared_ids").lengths) == sorted(
        EPISODES.lengths
    )
    assert len(dt_jax.load_dataset("days", keep="shared_ids")) == 3


def with_last_rows(rewards):
    """Each episode's last row holds its final observation, no action, and the flag."""
    parts = dummy_rows()
    return [
        each
        | {
            "action": np.r_[each["action"][1:], [[np.nan] * 2]],
            "reward": rewards(each["reward"][1:]),
        }
        for each in parts
    ]


# Sources with one fault, after the name of the issue that repairs it.
REPAIRABLE = {
    "breaks": lambda: FLAT | {"timeouts": FLAT["timeouts"] & (ROWS != 20)},
    "stray_flags": lambda: (
        FLAT | {"episode": TABLE["episode"], "timeouts": FLAT["timeouts"] | (ROWS == 5)}
    ),
    "copies of a row": lambda: select_rows(FLAT, np.insert(ROWS, 5, 5)),
    "copies of a step": lambda: select_rows(drop_columns(TABLE, "episode"), np.insert(ROWS, 5, 5)),
    "last_rewards in halves": lambda: with_last_rows(lambda r: np.r_[r[:-1], r[-1] / 2, r[-1] / 2]),
    "last_rewards on arrival": lambda: with_last_rows(lambda r: np.r_[0, r]),
}


@pytest.mark.parametrize("fault", REPAIRABLE)
def test_repair_runs_only_under_its_key(fault, capsys):
    name, source = fault.split()[0], REPAIRABLE[fault]()
    with pytest.raises(UserError, match=f"mend={name}"):
        dt_jax.load_dataset(source, missing="previous")
    assert_same_episodes(dt_jax.load_dataset(source, mend=name), EPISODES)
    assert f"As data.mend={name} asks" in capsys.readouterr().err


def test_machine_ids_and_labeled_total_need_no_key():
    assert_same_episodes(dt_jax.load_dataset(TABLE | {"episode": TABLE["episode"] // 3}), EPISODES)
    columns = {k: [*v.astype(str), "Total" if k == "step" else "7"] for k, v in TABLE.items()}
    assert_same_episodes(dt_jax.load_dataset(save_table("log.csv", columns)), EPISODES)


@pytest.mark.parametrize(
    ("changes", "issue"),
    [
        ({"obs_0_after": np.roll(TABLE["obs_0"], -1)}, "next_columns"),
        (
            {
                "episode": None,
                "step": None,
                "truncated": None,
                "terminated": None,
                "done": ~np.roll(FIRST, -1),
            },
            "single_steps",
        ),
        ({"episode": TABLE["episode"] + 9 * (ROWS // 4 == 2)}, "split_episodes"),
        (
            {"action_0": np.where(FIRST, -1, ROWS % 3), "action_1": None, "reward": ~FIRST},
            "dummy_rows",
        ),
    ],
)
def test_ambiguous_table_raises_error_and_can_be_kept(changes, issue):
    with pytest.raises(UserError, match=f"keep={issue}"):
        dt_jax.load_dataset(TABLE | changes)
    assert dt_jax.load_dataset(TABLE | changes, keep=issue).steps == EPISODES.steps


def test_stacked_arrays_may_have_time_axis_first():
    rng = np.random.default_rng(0)
    lanes = {"obs": rng.normal(size=(60, 4, 3)), "action": rng.normal(size=(60, 4, 2))}
    lanes["done"] = (np.arange(60)[:, None] + np.arange(4)) % 20 == 9
    with pytest.raises(UserError, match="mend=time_first"):
        dt_jax.load_dataset(lanes)
    assert dt_jax.load_dataset(lanes, mend="time_first").lengths[:4].tolist() == [10, 20, 20, 10]


def cart_pole_as_cleanrl_logs_it(steps=600):
    """`done` says that this row's observation follows a reset."""
    env, rows, done = gymnasium.make("CartPole-v1"), [], False
    observation, actions = env.reset(seed=0)[0], np.random.default_rng(0).integers(2, size=steps)
    for action in actions:
        rows.append({"obs": observation, "action": action, "reward": 1.0, "done": done})
        observation, _, done, *_ = env.step(action)
        observation = env.reset()[0] if done else observation
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_flag_on_next_episode_first_row_is_detected():
    late = cart_pole_as_cleanrl_logs_it()
    right = dt_jax.load_dataset(late | {"done": np.append(late["done"][1:], False)})
    assert np.abs(right.observations[right.starts]).max() < 0.05  # as CartPole starts
    with pytest.raises(UserError, match="mend=late_flags"):
        dt_jax.load_dataset(late)
    assert compute_fingerprint(dt_jax.load_dataset(late, mend="late_flags")) == compute_fingerprint(
        right
    )
    assert compute_fingerprint(dt_jax.load_dataset(late, keep="late_flags")) != compute_fingerprint(
        right
    )


def test_time_limit_column_is_flag_unless_it_holds_limit():
    columns = drop_columns(TABLE, "terminated", "truncated") | {"done": np.roll(FIRST, -1)}
    flagged = save_table("flags.csv", columns | {"time_limit": TABLE["truncated"]})
    assert_same_episodes(dt_jax.load_dataset(flagged), EPISODES)
    assert dt_jax.load_dataset(flagged, keep="all").terminated.all()
    limited = save_table("limit.csv", columns | {"time_limit": np.full(len(ROWS), 14)})
    assert dt_jax.load_dataset(limited).terminated.all()


def test_feather_loads_like_other_tables():
    pa.feather.write_feather(pa.table(TABLE), "log.feather")
    assert_same_episodes(dt_jax.load_dataset("log.feather"), EPISODES)
    save_table("log.csv", select_rows(TABLE, ROWS < 12))
    assert dt_jax.load_dataset("log.*").steps == 12  # beside a table, it is taken for a cache
    Path("log.feather").rename("later.feather")
    with pytest.raises(UserError, match="keep=unread_files"):
        dt_jax.load_dataset("l*")


def test_total_like_names_and_invalid_cells_lose_no_row():
    named = TABLE | {"episode": np.array(["Ann", "Bo", "Cy", "Di", "Ed", "Max"])[TABLE["episode"]]}
    assert_same_episodes(dt_jax.load_dataset(save_table("log.csv", named)), EPISODES)
    with pytest.raises(UserError, match="'max' in data row 6"):
        dt_jax.load_dataset(
            save_table(
                "log.csv",
                TABLE | {"action_0": np.where(ROWS == 5, "max", TABLE["action_0"].astype(str))},
            )
        )


def test_wrapped_ring_buffer_is_rejoined():
    read = dt_jax.load_dataset(select_rows(FLAT, np.roll(ROWS, -5)), mend="row_order")
    assert read.lengths.tolist() == np.roll(EPISODES.lengths, -1).tolist()


def test_shuffled_transitions_raise_error_unless_kept():
    shuffled = select_rows(
        drop_columns(FLAT, "timeouts"), np.random.default_rng(0).permutation(ROWS)
    )
    with pytest.raises(UserError, match="may be shuffled"):
        dt_jax.load_dataset(shuffled)
    assert len(dt_jax.load_dataset(shuffled, mend="breaks")) > 60


@pytest.mark.parametrize("name", ["state_0_next", "state_0'", "next_state_0", "State 0 (t+1)"])
@pytest.mark.parametrize("columns", [{}, {"observations": "*state*"}])
def test_next_state_is_never_an_input(name, columns):
    arrays = drop_columns(BARE, "observations") | {"state_0": FLAT["observations"][:, 0]}
    if columns:
        name = name.replace("State 0 (t+1)", "state_0_t+1")
    read = dt_jax.load_dataset(arrays | {name: FLAT["next_observations"][:, 0]}, columns=columns)
    assert read.observations.shape[1] == 1


@pytest.mark.parametrize("code", [-9999, 65535, -999.9, -200, 3.4e38])
@pytest.mark.parametrize("share", [0.02, 0.7])
@pytest.mark.parametrize("name", ["obs_1", "action_0", "reward"])
def test_error_code_is_detected_in_any_role(name, share, code):
    columns = to_table_columns(create_random_episodes([20] * 20))
    broken = (np.random.default_rng(0).random(400) < share) & (columns["step"] > 0)
    columns[name] = np.where(broken, code, columns[name])
    if code == -200 and name != "obs_1":  # which is as likely a penalty, or a chosen value
        read = dt_jax.load_dataset(columns)
        assert min(read.rewards.min(), read.actions.min()) == -200
        return
    with pytest.raises(UserError, match=re.escape(f"{name} is {code:g} in data row")):
        dt_jax.load_dataset(columns)
    if name == "obs_1":
        filled = dt_jax.load_dataset(columns, mend="error_codes").observations[:, 1]
        np.testing.assert_array_equal(filled[1:][broken[1:]], filled[:-1][broken[1:]])
        np.testing.assert_array_equal(filled[~broken], columns[name][~broken])


def test_forward_fill_skips_rewards_and_stays_within_episode():
    sparse = TABLE | {"reward": np.where(np.roll(FIRST, -1), 100, np.nan)}
    with pytest.raises(UserError, match="mend=empty_rewards"):
        dt_jax.load_dataset(sparse, missing="previous")
    assert dt_jax.load_dataset(sparse, mend="empty_rewards").returns.tolist() == [100] * 6

    late = drop_columns(NO_STEPS, "episode") | {
        "obs_2": np.where(ROWS == 12, np.nan, TABLE["obs_2"])
    }
    read = dt_jax.load_dataset(late, missing="previous")
    np.testing.assert_array_equal(read.observations, np.delete(EPISODES.observations, 12, axis=0))
    with pytest.raises(UserError, match=r"in obs_2.*No earlier value"):
        dt_jax.load_dataset(late | {"obs_2": sparse["reward"]}, missing="previous")


def stream(hours, **columns):
    times = np.datetime64("2026-01-05T00:00:00") + np.array(hours, "m8[h]")
    return {
        "time": times,
        "obs": np.sin(hours),
        "action": np.cos(hours),
        "reward": np.ones(len(hours)),
    } | columns


def test_few_missing_rows_do_not_split_stream():
    hours = np.flatnonzero(np.random.default_rng(0).random(4000) > 0.03)
    with pytest.raises(UserError, match="mend=short_gaps"):
        dt_jax.load_dataset(stream(hours), split_every=100)
    read = dt_jax.load_dataset(stream(hours), split_every=100, mend="short_gaps")
    assert (read.lengths == 100).sum() == len(hours) // 100
    assert (
        dt_jax.load_dataset(stream(hours), split_every=100, keep="gaps").lengths == 100
    ).sum() < 9


def test_streams_shorter_than_episode_raise_error_or_join():
    days = np.flatnonzero(np.arange(420) % 7 < 5)
    with pytest.raises(UserError, match=r"reach the 30 steps.*mend=gaps"):
        dt_jax.load_dataset(stream(24 * days), split_every=30)
    assert len(dt_jax.load_dataset(stream(24 * days), split_every=30, mend="gaps")) == 10
    assert len(dt_jax.load_dataset(stream(24 * days), split_every=5)) == 60


def test_slower_clock_creates_no_gaps():
    assert len(dt_jax.load_dataset(stream(np.r_[:60, 60:120:3]), split_every=20)) == 4


@pytest.mark.parametrize("row", [0, 7])
def test_respelled_id_does_not_split_stream(row):
    hours, ids = np.repeat(np.arange(24), 2), ["north", "south"] * 24
    clean = compute_fingerprint(dt_jax.load_dataset(stream(hours, episode=ids), split_every=12))
    own = ids[row]
    for spelling in (own.upper(), f"\x1b[32m{own}\x1b[0m", f"{own}\0 ", f"<b>{own}</b>"):
        ids[row] = spelling
        with pytest.raises(UserError, match="mend=spellings"):
            dt_jax.load_dataset(stream(hours, episode=ids), split_every=12)
        read = dt_jax.load_dataset(stream(hours, episode=ids), split_every=12, mend="spellings")
        assert compute_fingerprint(read) == clean


def test_duplicate_overlapping_and_rotated_files_merge():
    save_table("logs/a.csv", stream(np.arange(30)))
    clean = compute_fingerprint(
        dt_jax.load_dataset(save_table("all.csv", stream(np.arange(48))), split_every=12)
    )
    Path("logs/a - Copy.csv").write_bytes(Path("logs/a.csv").read_bytes())
    Path("logs/b.csv.1.gz").write_bytes(
        gzip.compress(Path(save_table("b.csv", stream(np.arange(20, 48)))).read_bytes())
    )
    assert compute_fingerprint(dt_jax.load_dataset("logs", split_every=12, mend="copies")) == clean
    Path("logs/a.7z").touch()
    save_table("days/day1.csv", stream(np.arange(24)))
    Path("days/day2.csv.7z").touch()
    with pytest.raises(UserError, match=r"day2\.csv\.7z seems to be a part"):
        dt_jax.load_dataset("days", split_every=12)
    Path("days/day2.csv.7z").unlink()
    save_table("days/rest.txt", stream(np.arange(24, 48)))
    with pytest.raises(UserError, match=r"rest\.txt seems to be a part"):
        dt_jax.load_dataset("days", split_every=12)


def test_rotated_files_without_clock_load_oldest_first():
    for name, first in (("log.csv", 8), ("log.csv.1", 4), ("log.csv.2", 0)):
        save_table(f"logs/{name}", {"obs": first + np.arange(4), "action": np.arange(4) / 3})
    assert dt_jax.load_dataset("logs", split_every=6).observations.ravel().tolist() == [*range(12)]


def test_two_digit_year_is_in_this_century():
    hours = np.arange(6)
    read = dt_jax.load_dataset(
        stream(hours, time=[f"01/01/26 0{h}:00" for h in hours]), split_every=3
    )
    assert "from 2026-01-01 00:00:00 to 2026-01-01 05:00:00" in " ".join(read.notes)


def test_category_typo_raises_error_or_merges():
    modes = ["cool", "defrost"] * 30
    clean = dt_jax.load_dataset(stream(np.arange(60), action=modes), split_every=6)
    slipped = stream(np.arange(60), action=["coool", *modes[1:]])
    with pytest.raises(UserError, match="'coool' only once"):
        dt_jax.load_dataset(slipped, split_every=6)
    assert compute_fingerprint(
        dt_jax.load_dataset(slipped, split_every=6, mend="spellings")
    ) == compute_fingerprint(clean)


@pytest.mark.parametrize("name", ["Blackjack-v1", "FrozenLake-v1", "CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("repeat_probability", [0, 0.8, 1])
def test_real_data_has_no_issue(name, repeat_probability):
    """Few states, a fixed start, one-step episodes and a policy that does nothing are no faults."""
    env, rng, listed = gymnasium.make(name, max_episode_steps=12), np.random.default_rng(0), []
    env.action_space.seed(0)
    for episode in range(40):
        seen, steps, action = env.reset(seed=episode)[0], [], 0 * env.action_space.sample()
        while not (steps and any(steps[-1][4:])):
            action = action if rng.random() < repeat_probability else env.action_space.sample()
            after, reward, *flags, _ = env.step(action)
            steps.append((np.ravel(seen), action, reward, np.ravel(after), *flags))
            seen = after
        listed.append(dict(zip(FLAT, map(np.array, zip(*steps, strict=True)), strict=True)))
    flat = {key: np.concatenate([each[key] for each in listed]) for key in FLAT}
    for source in (listed, flat, drop_columns(flat, "next_observations")):
        read = dt_jax.load_dataset(source)
        assert read.lengths.tolist() == [len(each["rewards"]) for each in listed]
        assert not read.warnings


def test_manual_lists_every_issue_and_unknown_name_raises_error():
    manual = (ROOT / "docs/data.md").read_text()
    assert [name for name in REPAIRS if f"| `{name}` |" not in manual] == []
    with pytest.raises(UserError, match="Did you mean 'totals'"):
        dt_jax.load_dataset(FLAT, mend="total")
