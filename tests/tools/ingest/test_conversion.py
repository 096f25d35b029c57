"""`dt-jax convert` gives the episodes that reading the source whole gives, or it rejects."""

import itertools
import json
import pickle
import re
from pathlib import Path

import filelock
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import dt_jax
from dt_jax.common.errors import UserError
from dt_jax.data import disk_format, memory_limit
from dt_jax.data.episodes import compute_fingerprint, get_arrays
from dt_jax.main import main
from dt_jax.tools.ingest import batches, conversion
from dt_jax.tools.ingest.readers import array_files
from experiments.common.formats import WRITERS, to_flat_arrays, to_table_columns, write_hdf5
from tests.builders import create_random_episodes, read_directory_files
from tests.tools.ingest import test_layouts
from tests.tools.ingest.test_validation import drop_columns, save_table, select_rows

EPISODES = create_random_episodes(np.random.default_rng(0).integers(5, 30, 60))
TABLE, ROWS = to_table_columns(EPISODES), np.arange(EPISODES.steps)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 20_000)


def convert(source, out="out", **keys):
    if not isinstance(source, str | Path):
        Path("log.pkl").write_bytes(pickle.dumps(source))
        source = "log.pkl"
    flags = (f"--config.data.{key}={value}" for key, value in keys.items())
    return main(["convert", str(source), f"--out={out}", *flags])


def batch_count():
    return len(disk_format.read_description(Path("out"))["batches"]["steps"]) - 1


def assert_converts(source, *, in_order=True, **keys):
    assert convert(source, **keys) == 0
    whole, stored = dt_jax.load_dataset(source, **keys), dt_jax.load_dataset("out")
    assert (stored.fields, stored.schema) == (whole.fields, whole.schema)
    assert disk_format.open_episodes(Path("out")).stored_fingerprint == compute_fingerprint(stored)
    if in_order:
        np.testing.assert_equal(get_arrays(stored), get_arrays(whole))
    assert sorted(map(compute_fingerprint, stored)) == sorted(map(compute_fingerprint, whole))


def in_files(columns, rows=100):
    for first in range(0, len(next(iter(columns.values()))), rows):
        save_table(f"logs/{first:05d}.csv", select_rows(columns, slice(first, first + rows)))
    return "logs"


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_converts_losslessly(name):
    WRITERS[name](EPISODES, Path(name).resolve())
    assert_converts(name)
    assert batch_count() > 1 or name in ("table.csv", "table.parquet", "imitation.npz")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*test_layouts.TOOLS, *test_layouts.SHAPES])
def test_every_layout_converts_losslessly(name):
    episodes = (
        create_random_episodes([*range(30, 80, 5)])
        if re.search("name|padded,? with", name)
        else EPISODES
    )
    keys = {"episode_length": 29} if "end to end" in name else {}  # which one batch may not show
    assert_converts((test_layouts.TOOLS | test_layouts.SHAPES)[name](episodes), **keys)


BY_TIME = np.lexsort([TABLE["episode"] % 4, TABLE["step"], TABLE["episode"] // 4])
LOGS = {
    "ids and steps": TABLE,
    "ids alone": drop_columns(TABLE, "step", "terminated", "truncated"),
    "steps alone": drop_columns(TABLE, "episode", "terminated", "truncated"),
    "flags alone": drop_columns(TABLE, "episode", "step"),
    "four environments in turn": select_rows(TABLE, BY_TIME),
    "machines with flags": drop_columns(TABLE, "step")
    | {"episode": TABLE["episode"] // 20, "time": ROWS},
    "dummy first rows": {
        name: np.insert(
            values.astype(float),
            EPISODES.starts,
            {"episode": np.arange(60), "obs": 0.5, "action": np.nan}.get(name.split("_")[0], 0),
        )
        for name, values in drop_columns(TABLE, "step").items()
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOGS)
def test_episode_spanning_files_stays_whole(name):
    assert_converts(in_files(LOGS[name]), in_order="turn" not in name)
    assert batch_count() > 2


def test_vector_env_reset_rows_are_found_in_every_batch():
    flat = drop_columns(to_flat_arrays(EPISODES), "next_observations")
    resets = {name: np.insert(each, EPISODES.starts[1:], 0, 0) for name, each in flat.items()}
    assert_converts(resets, mend="reset_rows")
    assert dt_jax.load_dataset("out").steps == EPISODES.steps


def test_large_parquet_is_read_in_row_groups():
    pa.parquet.write_table(pa.table(TABLE), "log.parquet", row_group_size=50)
    assert_converts("log.parquet")
    assert batch_count() > 2


def test_stream_segments_match_in_memory_loading():
    columns = drop_columns(TABLE, "terminated", "truncated") | {
        "episode": ROWS % 3,
        "step": ROWS // 3,
    }
    assert_converts(in_files(columns), in_order=False, split_every=12)
    assert batch_count() > 2


def test_duplicate_file_is_dropped_at_batch_boundary():
    in_files(drop_columns(TABLE, "episode", "step"))
    for path in list(Path("logs").iterdir())[1:5]:
        path.with_stem(f"{path.stem}copy").write_bytes(path.read_bytes())
    assert_converts("logs", mend="copies")


def test_duplicate_in_distant_batch_is_found(capsys):
    in_files(drop_columns(TABLE, "episode", "step"))
    Path("logs/backup.csv").write_bytes(Path("logs/00000.csv").read_bytes())
    assert convert("logs") == 2
    assert "backup.csv is a copy of logs/00000.csv" in capsys.readouterr().err
    assert_converts("logs", mend="copies")
    assert batch_count() > 2


def test_minari_dataset_with_missing_steps_raises_error(capsys):
    WRITERS["minari-hdf5"](EPISODES, Path("minari").resolve())
    (path,) = Path("minari").rglob("metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_steps": EPISODES.steps + 1}))
    assert convert("minari") == 2
    assert "but the dataset declares" in capsys.readouterr().err


def test_episode_with_distant_rows_raises_error(capsys):
    late = (TABLE["episode"] == 1) & (TABLE["step"] > 2)
    assert convert(in_files(select_rows(TABLE, np.argsort(late, kind="stable")))) == 2
    assert "(id '1') also has rows much earlier" in capsys.readouterr().err


def test_error_names_row_in_file(capsys):
    arrays = to_flat_arrays(EPISODES)
    assert (
        convert(
            write_hdf5(
                "log.hdf5", arrays | {"terminals": np.where(ROWS == 700, 2.0, arrays["terminals"])}
            )
        )
        == 2
    )
    assert "data row 701 of log.hdf5 has 2" in capsys.readouterr().err


def test_late_categories_and_rewards_apply_to_all_batches():
    sky = np.array(["sun", "rain", "fog"])[ROWS % (1 + ROWS // 400)]
    lamp = np.array(["on", "off", "dim"])[ROWS % (1 + ROWS // 400)]
    assert_converts(in_files(TABLE | {"obs_sky": sky, "action_lamp": lamp}))
    assert dt_jax.load_dataset("out").schema.categories == (("obs_sky", ("fog", "rain", "sun")),)

    write_hdf5("play.hdf5", to_flat_arrays(create_random_episodes([9] * 40, 1)) | {"rewards": None})
    write_hdf5("paid.hdf5", to_flat_arrays(EPISODES))
    assert convert("play.hdf5,paid.hdf5", "both") == 0
    labelled = disk_format.open_episodes(Path("both")).labelled[:]
    assert labelled.tolist() == [False] * 360 + [True] * EPISODES.steps


@pytest.mark.slow
@pytest.mark.parametrize("source", ["logs", "files"])
def test_killed_conversion_resumes(source, monkeypatch):
    in_files(LOGS["four environments in turn"])
    Path("files").mkdir()
    for number in range(4):
        write_hdf5(f"files/{number}.h5", to_flat_arrays(create_random_episodes([17] * 20, number)))
    assert convert(source, "unbroken") == 0

    opened, hdf5 = [], array_files.open_hdf5
    monkeypatch.setitem(
        array_files.OPENERS, "hdf5", lambda path: opened.append(path.name) or hdf5(path)
    )

    def kill_in(name, every):
        act, calls = getattr(conversion, name), itertools.count()

        def dying(*given, **more):
            if next(calls) % every == 0:
                raise KeyboardInterrupt
            return act(*given, **more)

        monkeypatch.setattr(conversion, name, dying)

    for name, every in (("_save_batch", 2), ("_write_rows", 41), ("compute_fingerprint", 2)):
        kill_in(name, every)
    for _ in range(60):
        if not convert(source):
            break
        with pytest.raises(UserError, match="conversion is incomplete"):
            dt_jax.load_dataset("out")
    broken, whole = (
        {p.name: v for p, v in read_directory_files(each).items()} for each in ("out", "unbroken")
    )
    assert broken == whole
    assert "0.h5" not in opened[len(opened) // 2 :]


def test_corrupt_or_newer_directory_raises_error():
    convert(to_flat_arrays(EPISODES))
    for path in Path("out").glob("*.npy"):
        content = path.read_bytes()
        for damage in (path.unlink, lambda: path.write_bytes(content[:-1])):  # noqa: B023
            damage()
            with pytest.raises(UserError, match=f"{path.name} is missing or corrupt"):
                dt_jax.load_dataset("out")
        path.write_bytes(content)
    description = Path("out", disk_format.DESCRIPTION)
    description.write_text(json.dumps(json.loads(description.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        dt_jax.load_dataset("out")


def test_existing_output_is_not_overwritten(capsys):
    source = in_files(TABLE)
    assert convert(source) == 0
    save_table("mine/notes.csv", TABLE)
    before = read_directory_files(".")
    assert convert(source) == 0
    for out, keys, refusal in (
        ("out", {"split_every": 5}, "under other keys"),
        ("mine", {}, "not empty"),
        ("logs/out", {}, "within the source"),
        ("mine/notes.csv", {}, "must be a directory"),
        ("new", {"top_percent": 5}, "when you train"),
    ):
        assert convert(source, out, **keys) == 2
        assert refusal in capsys.readouterr().err
    assert convert("lgos", "new") == 2
    with filelock.FileLock("out/.lock"):
        assert convert(source) == 2
    assert read_directory_files(".") == before


def test_rejected_source_converts_once_key_resolves_issue():
    costs = {"cost" if name == "reward" else name: values for name, values in TABLE.items()}
    source, keys = in_files(costs), {"columns.rewards": "cost"}
    assert convert(source, **keys) == 2
    assert convert(source, mend="cost", **keys) == 0
    np.testing.assert_allclose(dt_jax.load_dataset("out").rewards, -EPISODES.rewards, rtol=1e-6)


def test_oversized_source_error_names_convert_command(monkeypatch):
    write_hdf5("log.hdf5", to_flat_arrays(EPISODES))
    monkeypatch.setattr(memory_limit, "_iterate_cgroup_limits", lambda: [60_000])
    with pytest.raises(UserError, match=r"`dt-jax convert log\.hdf5 --out=DIR`"):
        dt_jax.load_dataset("log.hdf5")
    assert convert("log.hdf5") == main(["inspect", "out"]) == 0
    with pytest.raises(UserError, match=r"must be in memory.*some of its episodes"):
        dt_jax.load_dataset("out")


def test_forward_fill_crosses_batches():
    slow = np.where(ROWS % 5 == 0, TABLE["obs_0"], np.nan)
    columns = drop_columns(TABLE, "terminated", "truncated", "episode") | {
        "step": ROWS,
        "obs_0": slow,
    }
    assert_converts(in_files(columns), split_every=12, missing="previous")
    assert batch_count() > 2


def test_empty_rewards_become_zero_in_all_empty_batch():
    rare = np.where(ROWS[-1] == ROWS, 1, np.nan).astype(np.float32)
    assert_converts(to_flat_arrays(EPISODES) | {"rewards": rare}, mend="empty_rewards")
    assert batch_count() > 2
