"""Data with one fault is read as it was meant, or the user is message."""

import dataclasses
import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import chex
import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.data import memory_limit, outliers, statistics
from experiments.common.formats import WRITERS, to_flat_arrays, to_table_columns, write_hdf5
from tests import toys
from tests.builders import assert_same_episodes, create_random_episodes


def load_with_messages(source, **options):
    """The episodes, or None if they are rejected, and all that the user is message."""
    try:
        episodes = dt_jax.load_dataset(source, **options)
    except UserError as error:
        return None, str(error)
    return episodes, " ".join(statistics.list_warnings(outliers.clip_outliers(episodes)))


def write_table(*rows, header="episode,step,obs,action,reward"):
    Path("log.csv").write_text("\n".join([header, *rows, ""]))
    return "log.csv"


def with_rewards(*cells, separator=","):
    rows = (["1", str(step), str(step + 3), str(step), cell] for step, cell in enumerate(cells))
    header = separator.join(["episode", "step", "obs", "action", "reward"])
    return write_table(*map(separator.join, rows), header=header)


@pytest.mark.parametrize(
    "cell",
    ["(2.5", '"(1,200)"', "-2.5-", "$2.5", "2.5%", "1 20", "1_200", "2.5 EUR", "[2.5", "10\u00b2"],
)
@pytest.mark.parametrize("row", [0, 2])
def test_inconsistently_formatted_number_raises_error_with_row(cell, row):
    cells = ["1.5", "2.5", "3.5"]
    cells[row] = cell
    episodes, message = load_with_messages(with_rewards(*cells))
    assert episodes is None
    assert f"{cell.strip(chr(34))!r} in data row {row + 1}" in message


@pytest.mark.parametrize("separator", ",;")
def test_ambiguous_thousands_separator_is_named(separator):
    assert (
        "'1.200', which is ambiguous"
        in load_with_messages(with_rewards("950", "1.200", separator=separator))[1]
    )


@pytest.mark.parametrize(
    ("cells", "separator", "total"),
    [
        (("950", "1.200", "0.5"), ",", 951.7),
        (("950", "1,200", "0,5"), ";", 951.7),
        (("\N{MINUS SIGN}1.5", " +2e1 "), ",", 18.5),
        (("(2.5)", "1.5-", "10"), ",", 6),
        (("1 200.5", "1'200", "\N{FULLWIDTH DIGIT THREE}"), ",", 2403.5),
        (("1.200,5", "2.000", "3"), ";", 3203.5),
        (('"$1,200.50"', "-$0.5", "($3)"), ",", 1197),
        (("2.5 kWh", "-1 kWh", "4kWh"), ",", 5.5),
    ],
)
def test_other_cells_determine_decimal_separator(cells, separator, total):
    episodes, message = load_with_messages(with_rewards(*cells, separator=separator))
    assert episodes.returns == pytest.approx([total])
    assert "ambiguous" not in message


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (['1,0,1,0,1,"a', "1,1,2,1,1,b", "2,0,3,0,2,c"], "quot"),
        (["1,0,1,0,1,a", "1,1,2,1,1e35,b"], "1e+35"),
        (["1,0,1,0,1,a", "1,1,2,1,2,b", "Check,,,,4,"], "row 3"),
        (["1,0,31/01/2024,0,1,a"], "is a date"),
    ],
)
def test_error_names_correct_row_or_value(rows, cause):
    episodes, message = load_with_messages(
        write_table(*rows, header="episode,step,obs,action,reward,note")
    )
    assert episodes is None
    assert cause in message


@pytest.mark.parametrize("ids", [("1", "1.0"), ("A", "a"), ("7", "007"), ("a b", "a  b")])
def test_respelled_ids_merge_by_step_or_raise_error(ids):
    rows = [(ids[step // 2], step, step, step % 2, 1) for step in range(4)]
    numbered = write_table(*(",".join(map(str, row)) for row in rows))
    assert "differ only in spelling" in load_with_messages(numbered)[1]
    assert dt_jax.load_dataset(numbered, mend="spellings").lengths.tolist() == [4]
    unnumbered = write_table(
        *(f"{i},{o},{a},{r}" for i, _, o, a, r in rows), header="episode,obs,action,reward"
    )
    assert "differ only in spelling" in load_with_messages(unnumbered)[1]


def test_repeated_first_row_is_not_an_episode():
    path = write_table(
        "0,1,0,1", "0,1,0,1", "1,2,1,1", "0,3,1,2", "1,4,0,2", header="step,obs,action,reward"
    )
    assert "repeated in data row 2" in load_with_messages(path)[1]


@pytest.mark.parametrize(
    "times",
    [
        ("3", "2", "1"),
        ("11:00", "10:30", "10:00"),
        ("01/02/2024 09:00", "31/01/2024 11:00", "31/01/2024 10:00"),
        ("2/1/2024 9:00 AM", "1/31/2024 1:00 PM", "1/31/2024 10:00 AM"),
        ("01/02/26 09:00", "31/01/26 11:00", "31/01/26 10:00"),
        ("Feb 1 2024 9:00", "Jan 31 2024 10:00:00.5", "Jan 31 2024 10:00:00.25"),
        ("2024-02-01T09:00:00", "2024-01-31T11:00:00", "2024-01-31T10:00:00"),
    ],
)
def test_reverse_order_loads_under_headers_with_units(times):
    rows = (f"a,{time},{3 - index},0,{index}" for index, time in enumerate(times))
    path = write_table(*rows, header="episode,time (s),obs [m],action,reward (EUR)")
    has_dates = len(times[0]) > 5
    if not has_dates:  # it may count down
        assert "keep=time_order" in load_with_messages(path)[1]
    episodes = dt_jax.load_dataset(path, keep="" if has_dates else "time_order")
    assert (episodes.observations.ravel().tolist(), episodes.returns.tolist()) == ([1, 2, 3], [3])


def test_locale_dependent_dates_raise_error():
    path = write_table(
        "a,01/02/2024,1,0,0", "a,02/01/2024,2,1,0", header="episode,time,obs,action,reward"
    )
    assert "whether the day or the month comes first" in load_with_messages(path)[1]


def create_episodes(seed):
    rng = np.random.default_rng(seed)
    return rng, create_random_episodes(rng.integers(3, 9, rng.integers(3, 7)), seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITERS)
def test_clean_file_has_no_warning(name, seed):
    WRITERS[name](create_episodes(seed)[1], Path(name).resolve())
    assert load_with_messages(name)[1] == ""


def without_a_flag(rows, flags, rng):
    row = rng.choice(np.flatnonzero(sum(rows[flag] for flag in flags))[:-1])
    return rows | {flag: rows[flag] & (np.arange(len(rows[flag])) != row) for flag in flags}


def with_a_stray_flag(rows, flags, rng):
    row = rng.choice(np.flatnonzero(sum(rows[flag] for flag in flags) == 0))
    return rows | {flags[0]: rows[flags[0]] | (np.arange(len(rows[flags[0]])) == row)}


def inner_row(rows, flags, rng):
    """Neither an episode's first nor its last: without those, what is left is still an episode."""
    ends = sum(rows[flag] for flag in flags)
    return rng.choice(np.flatnonzero(ends + np.roll(ends, 1) == 0))


def without_a_row(rows, flags, rng):
    row = inner_row(rows, flags, rng)
    return {name: np.delete(values, row, axis=0) for name, values in rows.items()}


def with_a_row_twice(rows, flags, rng):
    row = inner_row(rows, flags, rng)
    return {name: np.insert(values, row, values[row], axis=0) for name, values in rows.items()}


def wrapped_round(rows, flags, rng):
    row = inner_row(rows, flags, rng)
    return {name: np.roll(values, -row, axis=0) for name, values in rows.items()}


def with_nan(rows, flags, rng):
    name = "rewards" if "rewards" in rows else "reward"
    steps = np.arange(len(rows[name]))
    return rows | {name: np.where(steps == rng.choice(steps), np.nan, rows[name])}


FLAT_WRITERS = {
    "log.npz": lambda rows: np.savez("log.npz", **rows),
    "log.hdf5": lambda rows: write_hdf5("log.hdf5", rows),
    "log.pkl": lambda rows: Path("log.pkl").write_bytes(pickle.dumps(rows)),
    "log.csv": lambda rows: pa.csv.write_csv(pa.table(rows), "log.csv"),
    "log.parquet": lambda rows: pa.parquet.write_table(pa.table(rows), "log.parquet"),
}
FAULTS = [without_a_flag, without_a_row, with_a_row_twice, wrapped_round, with_nan]


@pytest.mark.parametrize("name", FLAT_WRITERS)
@pytest.mark.parametrize("fault", [*FAULTS, with_a_stray_flag])
def test_faulty_rows_load_unchanged_or_warn(fault, name):
    for seed in range(8):
        rng, clean = create_episodes(seed)
        if name in ("log.csv", "log.parquet"):
            rows, flags = to_table_columns(clean), ("terminated", "truncated")
        else:
            rows, flags = to_flat_arrays(clean), ("terminals", "timeouts")
        FLAT_WRITERS[name](fault(rows, flags, rng))
        episodes, message = load_with_messages(name)
        if not message:  # a table's episodes come in the order in which their ids first appear
            read, expected = (sorted(each.returns) for each in (episodes, clean))
            assert read == pytest.approx(expected)


@pytest.mark.parametrize("fault", FAULTS[1:3])
def test_faulty_listed_episode_is_reported(fault):
    for seed in range(8):
        rng, clean = create_episodes(seed)
        listed = [to_flat_arrays(each) for each in clean]
        listed[1] = fault(listed[1], ("terminals", "timeouts"), rng)
        assert "of episode 1" in load_with_messages(listed)[1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_env_reset_rows_are_detected(mode):
    envs = gymnasium.make_vec("CartPole-v1", 1, "sync", {"autoreset_mode": mode})
    envs.action_space.seed(0)
    seen, rows = envs.reset(seed=0)[0], []
    for _ in range(150):
        after, *outcome, _ = envs.step(action := envs.action_space.sample())
        rows.append([each[0] for each in (seen, action, *outcome)])
        seen = after
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    log = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    assert ("vector environment" in load_with_messages(log)[1]) == (mode == "NextStep")


def test_dummy_first_row_is_detected():
    listed = [
        {"obs": each.observations, "action": np.r_[[[0, 0]], each.actions[1:]]}
        for each in create_episodes(0)[1]
    ]
    assert "dummy" in load_with_messages(listed)[1]


def test_sticky_terminal_flag_ends_one_episode():
    rows, step = to_flat_arrays(create_random_episodes([30] * 3)), np.arange(90) % 30
    del rows["next_observations"]
    rows |= {"terminals": step > 25, "timeouts": step == 29}
    episodes, message = dt_jax.load_dataset(rows, mend="flag_runs"), load_with_messages(rows)[1]
    assert (episodes.lengths.tolist(), episodes.terminated.all()) == ([27] * 3, True)
    assert "stays on in data row 28" in message


def test_steps_load_as_tuples_or_batches():
    clean = create_episodes(0)[1]
    flat = to_flat_arrays(clean)
    order = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    steps = list(zip(*(flat[name] for name in order), strict=True))
    assert "dict(zip(" in load_with_messages(steps)[1]
    named = [dict(zip(order, step, strict=True)) for step in steps]
    assert_same_episodes(dt_jax.load_dataset(named), clean)
    pairs = [
        {"obs": [(row[0], row[1:]) for row in e.observations], "act": e.actions} for e in clean
    ]
    chex.assert_trees_all_equal(dt_jax.load_dataset(pairs).observations, clean.observations)
    flat["eps_id"] = to_table_columns(clean)["episode"]
    batches = [{k: v[row : row + 7] for k, v in flat.items()} for row in range(0, clean.steps, 7)]
    assert_same_episodes(dt_jax.load_dataset(batches), clean)


@pytest.mark.parametrize(
    ("name", "totals"),
    [("rllib_batch.json", (3, 200, 128.0)), ("imitation_pendulum.npz", (56, 11_200, -189.40))],
)
def test_third_party_files_match_totals(name, totals, real_data):
    episodes = dt_jax.load_dataset(real_data / "other-tools" / name)
    found = len(episodes), episodes.steps, episodes.returns.mean()
    assert found == pytest.approx(totals, abs=0.01)


def test_lerobot_directory_loads_without_videos():
    clean, columns = (episodes := create_episodes(0)[1]), to_table_columns(episodes)
    rows = pa.table(
        {
            "observation.state": clean.observations.tolist(),
            "action": clean.actions.tolist(),
            "next.reward": clean.rewards,
            "episode_index": columns["episode"],
            "frame_index": columns["step"],
            "timestamp": columns["step"] / 30,
            "index": np.arange(clean.steps),
        }
    )
    for directory in ("robot/meta", "robot/data/chunk-000"):
        Path(directory).mkdir(parents=True)
    for index, part in enumerate([rows[:5], rows[5:]]):
        pa.parquet.write_table(part, f"robot/data/chunk-000/file-00{index}.parquet")
    info = {"total_frames": clean.steps, "features": {"observation.images.top": {"dtype": "video"}}}
    Path("robot/meta/info.json").write_text(json.dumps(info))
    read = dt_jax.load_dataset("robot")
    chex.assert_trees_all_close(
        *((each.observations, each.actions, each.returns) for each in (read, clean))
    )
    assert "will not see observation.images.top" in " ".join(read.notes)
    Path("robot/data/chunk-000/file-001.parquet").unlink()
    assert "has 5 of the" in load_with_messages("robot")[1]


def test_suggested_stable_baselines_snippet_converts_buffer(monkeypatch):
    module = types.ModuleType("stable_baselines3")
    members = {"__module__": module.__name__, "size": lambda self: len(self.dones)}
    module.ReplayBuffer = type("ReplayBuffer", (), members)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    clean, buffer = create_episodes(0)[1], module.ReplayBuffer()
    flat = to_flat_arrays(clean)
    flat["dones"] = flat.pop("terminals") | flat["timeouts"]
    vars(buffer).update({k: np.roll(v, 4, 0)[:, None].astype("f") for k, v in flat.items()}, pos=4)
    buffer.action_space = gymnasium.spaces.Box(0, 4, (2,))
    clean = dataclasses.replace(clean, actions=2 * clean.actions + 2)
    Path("buffer.pkl").write_bytes(pickle.dumps(buffer))
    lines = load_with_messages("buffer.pkl")[1].splitlines()[1:]
    exec("\n".join(map(str.strip, lines)), {"np": np, "pickle": pickle})
    assert_same_episodes(dt_jax.load_dataset("buffer.npz"), clean)


@pytest.mark.parametrize(("name", "wild"), [("actions", 1e9), ("observations", -1e12)])
def test_single_outlier_is_named_and_clipped_only_on_request(name, wild):
    log = toys.create_dial_data(40)
    clean = dt_jax.load_dataset(log)
    log[name] = log[name].copy()
    log[name][17, -1] = wild
    if name == "actions":
        assert "1e+09 in data row 18" in load_with_messages(log)[1]
    else:
        assert "mend=outliers" in load_with_messages(log)[1]
    episodes, message = load_with_messages(log, keep="error_codes")
    assert getattr(episodes, name)[17, -1] == pytest.approx(wild, rel=1e-7)
    assert f"hold {wild:.0f} at episode 3, step 2" in message
    spreads = (getattr(each, name).std(0) for each in (outliers.clip_outliers(episodes), clean))
    chex.assert_trees_all_close(*spreads, rtol=0.03)


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_rescaled_column_normalizes_to_same_values(unit, offset):
    def scaled(log):
        episodes = dt_jax.load_dataset(log)
        mean, scale = statistics.compute_observation_moments(episodes)
        return (episodes.observations - mean) / scale

    log = toys.create_dial_data(40)
    other = log | {"observations": unit * log["observations"] + offset}
    chex.assert_trees_all_close(scaled(other), scaled(log), atol=1e-4)


def test_size_limit_counts_all_arrays_before_reading():
    with h5py.File("log.h5", "w") as file:
        for episode in range(40):
            for name, shape in {"obs": (10**6, 10**4), "actions": (10**6, 2)}.items():
                file.create_dataset(f"data/demo_{episode}/{name}", shape, "f4", compression="gzip")
    assert "GB of arrays" in load_with_messages("log.h5")[1]


def test_cgroup_memory_limit_is_respected(monkeypatch):
    Path("groups/job/step").mkdir(parents=True)
    Path("own").write_text("0::/job/step\n")
    Path("groups/job/step/memory.max").write_text("max\n")
    monkeypatch.setattr(memory_limit, "_PROCESS_CGROUPS", Path("own"))
    monkeypatch.setattr(memory_limit, "_CGROUP_ROOT", Path("groups"))
    assert load_with_messages(toys.create_dial_data(40))[0] is not None
    Path("groups/job/memory.max").write_text("2000\n")
    assert "GB of arrays" in load_with_messages(toys.create_dial_data(40))[1]


def test_interrupted_minari_download_restarts(monkeypatch):
    import minari

    clean, calls = create_episodes(0)[1], []

    def download(dataset_id, force_download):
        calls.append(force_download)
        shutil.rmtree(directory := minari.storage.get_dataset_path(dataset_id), ignore_errors=True)
        WRITERS["minari-hdf5"](create_random_episodes([2]) if len(calls) == 1 else clean, directory)
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(minari, "download_dataset", download)
    with pytest.raises(KeyboardInterrupt):
        dt_jax.load_dataset("minari:sample-v0")
    for _ in range(2):
        assert_same_episodes(dt_jax.load_dataset("minari:sample-v0"), clean)
    assert calls == [False, True]
