"""Files as historians, spreadsheets and other libraries write them load with their one meaning."""

import io
import json
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import dt_jax
from dt_jax import UserError
from dt_jax.main import main
from experiments.common.formats import WRITERS, to_flat_arrays, to_table_columns, write_hdf5
from tests.builders import assert_same_episodes, create_random_episodes
from tests.tools.ingest.test_validation import drop_columns, save_table

EPISODES = create_random_episodes([12] * 5)
TABLE, ROWS = to_table_columns(EPISODES), np.arange(EPISODES.steps)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_decoded(encoding):
    lines = [
        "episode;Temp. °C;action;reward",
        *(f"{i // 3};{i},5;{'arrêt' if i % 2 else 'été'};1" for i in range(6)),
    ]
    Path("log.csv").write_bytes("\r\n".join(lines).encode(encoding))
    loaded = dt_jax.load_dataset("log.csv", columns={"observations": ["Temp. °C"]})
    assert loaded.observations.ravel().tolist() == [index + 0.5 for index in range(6)]
    assert loaded.schema.action_parts[0].categories == ("arrêt", "été")


@pytest.mark.parametrize(("start", "shift"), [("2026-10-24T20:00", -60), ("2026-03-28T20:00", 60)])
def test_local_times_keep_file_order_across_clock_change(start, shift):
    minutes = 15 * ROWS
    minutes += shift * (minutes >= (7 if shift < 0 else 6) * 60)
    times = (np.datetime64(start) + minutes.astype("m8[m]")).astype(str)
    path = save_table("log.csv", {"time": times, "obs": ROWS, "action": np.sin(ROWS)})
    assert dt_jax.load_dataset(path, split_every=4).observations.ravel().tolist() == ROWS.tolist()


def test_hour_of_day_does_not_reorder_rows():
    columns = drop_columns(TABLE, "step") | {"time": (20 + TABLE["step"]) % 24}
    assert_same_episodes(dt_jax.load_dataset(save_table("log.csv", columns)), EPISODES)


def test_bands_are_categories():
    bands = np.array(["18-35", "36-64", "65+", "<18"])[ROWS % 4]
    loaded = dt_jax.load_dataset(save_table("log.csv", TABLE | {"obs_age": bands}))
    assert loaded.schema.categories == (("obs_age", ("18-35", "36-64", "65+", "<18")),)


def test_categories_that_differ_in_case_need_key():
    source = drop_columns(TABLE, "action_1") | {"action_0": np.array(["mW", "MW"])[ROWS % 2]}
    with pytest.raises(UserError, match="differ in case"):
        dt_jax.load_dataset(source)
    assert len(np.unique(dt_jax.load_dataset(source, keep="spellings").actions)) == 2
    assert len(np.unique(dt_jax.load_dataset(source, mend="spellings").actions)) == 1


def test_status_text_is_empty_once_named():
    cells = np.where(ROWS == 5, "Bad Input", TABLE["obs_0"].astype(str))
    path = save_table("log.csv", TABLE | {"obs_0": cells})
    with pytest.raises(UserError, match=r"'Bad Input' in data row 6.*na_values"):
        dt_jax.load_dataset(path, missing="previous")
    loaded = dt_jax.load_dataset(path, missing="previous", na_values=["Bad Input"])
    np.testing.assert_allclose(loaded.observations[:, 0], TABLE["obs_0"][ROWS - (ROWS == 5)], 1e-6)


def test_forward_fill_leaves_sentinel_values_alone():
    source = TABLE | {"obs_0": np.where(ROWS % 3 == 1, 999.0, 900 + ROWS)}
    loaded = dt_jax.load_dataset(source, missing="previous")
    np.testing.assert_array_equal(loaded.observations[:, 0], source["obs_0"])


def test_minari_objects_load_like_their_directory():
    import minari

    WRITERS["minari-hdf5"](EPISODES, Path("sample").resolve())
    dataset = minari.MinariDataset("sample/data")
    for source in (dataset, list(dataset.iterate_episodes())):
        assert_same_episodes(dt_jax.load_dataset(source), EPISODES)


def test_hugging_face_directory_loads():
    Path("saved").mkdir()
    table = pa.table(TABLE)
    with pa.ipc.new_stream("saved/data-00000-of-00001.arrow", table.schema) as writer:
        writer.write(table)
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    Path("saved/state.json").write_text(json.dumps(state))
    Path("saved/dataset_info.json").write_text("{}")
    assert_same_episodes(dt_jax.load_dataset("saved"), EPISODES)


def test_nested_json_skips_empty_trajectory():
    steps = [{"obs": [step, 1], "action": step / 4, "reward": 1} for step in range(3)]
    content = {"trajectories": [{"transitions": rows} for rows in (steps, [], steps[:2])]}
    Path("log.json").write_text(json.dumps(content))
    assert dt_jax.load_dataset("log.json").lengths.tolist() == [3, 2]


def test_lerobot_png_column_is_observed():
    frames, cells = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8), []
    for frame in frames:
        Image.fromarray(frame).save(stream := io.BytesIO(), "PNG")
        cells.append({"bytes": stream.getvalue(), "path": None})
    columns = {"observation.image": cells, "action": ROWS[:6] / 7, "episode_index": ROWS[:6] // 3}
    for directory in ("robot/meta", "robot/data"):
        Path(directory).mkdir(parents=True)
    pa.parquet.write_table(pa.table(columns), "robot/data/file-000.parquet")
    info = {"total_frames": 6, "features": {"observation.image": {"dtype": "image"}}}
    Path("robot/meta/info.json").write_text(json.dumps(info))
    np.testing.assert_array_equal(dt_jax.load_dataset("robot").observations, frames.reshape(6, -1))


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_small_grid_is_vector(dtype):
    grids = (np.random.default_rng(0).random((60, 10, 10, 4)) < 0.3).astype(dtype)
    source = drop_columns(to_flat_arrays(EPISODES), "next_observations") | {"observations": grids}
    np.testing.assert_array_equal(dt_jax.load_dataset(source).observations, grids.reshape(60, -1))


def test_corrupt_converted_file_raises_error():
    assert main(["convert", write_hdf5("log.hdf5", to_flat_arrays(EPISODES)), "--out=out"]) == 0
    path = Path("out/observations.npy")
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"observations.*corrupt"):
        dt_jax.load_dataset("out")


def test_error_code_repair_is_linear_in_columns():
    def measure_seconds(column_count):
        observations = np.random.default_rng(0).normal(size=(500, column_count))
        observations[7::50] = -9999
        source = {
            "obs": observations,
            "action": np.sin(np.arange(500)),
            "episode": np.arange(500) // 50,
        }
        start = time.process_time()
        assert dt_jax.load_dataset(source, mend="error_codes").observations.min() > -10
        return time.process_time() - start

    assert measure_seconds(1600) < 3 * 16 * measure_seconds(100)
