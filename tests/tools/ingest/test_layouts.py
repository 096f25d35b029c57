"""Random episodes, written as each tool and each kind of user lays them out, come back the same."""

import base64
import bz2
import csv
import dataclasses
import gzip
import io
import json
import lzma
import pickle
import zipfile
from pathlib import Path

import h5py
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import tensorstore
from PIL import Image

import dt_jax
from dt_jax import UserError
from dt_jax.tools.ingest.parsing import layouts
from experiments.common.formats import WRITERS, to_flat_arrays, to_table_columns, write_hdf5
from tests.builders import assert_same_episodes, create_random_episodes


def steps(episodes, **names):
    """D4RL's arrays under other names, with `last` and `first` for each episode's rows."""
    flat = to_flat_arrays(episodes) | to_table_columns(episodes)
    flat["last"] = flat["terminals"] | flat["timeouts"]
    flat["first"], flat["going"] = np.roll(flat["last"], 1), 1.0 - flat["terminals"]
    return {name: flat[own] for name, own in names.items()}


PLAIN = {"observations": "observations", "actions": "actions", "rewards": "rewards"}
SINGULAR = {"observation": "observations", "action": "actions", "reward": "rewards"}


def with_extra_row(episode, *, first):
    """T + 1 rows, with zeros for the first or the last action and reward."""
    pad = (1, 0) if first else (0, 1)
    rows = np.arange(episode.steps + 1)
    return {
        "observation": np.r_[episode.observations, episode.final_observations],
        "action": np.pad(episode.actions, (pad, (0, 0))),
        "reward": np.pad(episode.rewards, pad),
        "discount": 1.0 - (rows == episode.steps) * episode.terminated,
        "is_first": rows == 0,
        "is_last": rows == episode.steps,
        "is_terminal": (rows == episode.steps) & episode.terminated,
    }


def end_to_end(parts, *names):
    return {name: np.concatenate([each[name] for each in parts]) for name in names or parts[0]}


def rlds(episodes, *, first=False):
    return end_to_end([with_extra_row(each, first=first) for each in episodes])


def drq(episodes):
    for index, each in enumerate(episodes):
        names = "observation", "action", "reward", "discount"
        np.savez(
            f"{index}_{each.steps}.npz", **end_to_end([with_extra_row(each, first=True)], *names)
        )
    return "*.npz"


def ogbench_compact(episodes):
    rows = rlds(episodes)
    return {plural: rows[plural[:-1]] for plural in PLAIN} | {
        "terminals": rows["is_last"] | np.roll(rows["is_last"], -1),
        "valids": 1.0 - rows["is_last"],
        "masks": rows["discount"],
    }


def ogbench_file(episodes):
    rows = rlds(episodes)
    state = dict.fromkeys(("observations", "qpos", "qvel"), rows["observation"])
    return state | {
        "actions": rows["action"] + 1 * rows["is_last"][:, None].astype("f"),
        "terminals": rows["is_last"],
    }


def torchrl(episodes):
    flags = {"done": "last", "terminated": "terminals", "truncated": "timeouts"}
    after = steps(episodes, observation="next_observations", reward="rewards", **flags)
    root = dict.fromkeys(flags, np.zeros((episodes.steps, 1), bool))
    return steps(episodes, observation="observations", action="actions") | root | {"next": after}


def parquet(columns, name="log.parquet"):
    table = pa.table(
        {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in columns.items()}
    )
    pa.parquet.write_table(table, name)
    return name


def reagent(episodes):
    names = {"state_features": "observations", "next_state_features": "next_observations"}
    columns = steps(episodes, mdp_id="episode", action="actions", reward="rewards", **names)
    columns |= steps(episodes, not_terminal="going", sequence_number="step")
    columns["sequence_number"] = columns["sequence_number"] ** 2
    columns |= {
        "step": np.ones(episodes.steps),
        "state_features_presence": episodes.observations > 9,
    }
    order = np.random.default_rng(0).permutation(episodes.steps)
    return parquet({name: values[order] for name, values in columns.items()})


def packed(values):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "lz4") as stream:
        stream.write(pickle.dumps(values))
    return base64.b64encode(sink.getvalue().to_pybytes()).decode()


def rllib_steps(episodes):
    names = {"obs": "observations", "new_obs": "next_observations", "terminateds": "terminals"}
    return steps(episodes, eps_id="episode", actions="actions", rewards="rewards", **names)


def rllib_columns(episodes):
    columns = rllib_steps(episodes)
    return parquet(columns | {k: list(map(packed, columns[k])) for k in ("obs", "new_obs")})


def rllib_agents(episodes):
    batch = {k: packed(v) if "obs" in k else v.tolist() for k, v in rllib_steps(episodes).items()}
    content = {"type": "MultiAgentBatch", "count": 1, "policy_batches": {"only": batch}}
    Path("log.json").write_text(json.dumps(content))
    return "log.json"


def rllib_episodes(episodes):
    """Each in two pieces, of which the second looks back one step."""

    def encode(values):  # as msgpack-numpy does
        about = (
            {b"nd": True, b"kind": b"", b"shape": values.shape} if values.ndim else {b"nd": False}
        )
        return about | {b"type": values.dtype.str, b"data": values.tobytes()}

    def piece(index, each, start, stop):
        back, seen = min(start, 1), np.r_[each.observations, each.final_observations]
        kept = {
            "observations": seen[: stop + 1],
            "actions": each.actions[:stop],
            "rewards": each.rewards[:stop],
        }
        state = {k: {"data": list(v[start - back :]), "lookback": back} for k, v in kept.items()}
        has_ended = bool(each.terminated[0] and stop == each.steps)
        state |= {"id_": f"id{index}", "t_started": start, "t": stop, "is_terminated": has_ended}
        return msgpack.packb(state, default=encode)

    items = [piece(i, e, 0, 1) for i, e in enumerate(episodes)]
    return parquet({"item": items + [piece(i, e, 1, e.steps) for i, e in enumerate(episodes)]})


def zarr(episodes, driver="zarr"):
    arrays = steps(
        episodes, **{f"data/{k}": v for k, v in (SINGULAR | {"terminal": "terminals"}).items()}
    )
    for name, values in (arrays | {"meta/episode_ends": episodes.lengths.cumsum()}).items():
        spec = {"driver": driver, "kvstore": f"file://{Path.cwd()}/log.zarr/{name}/"}
        chunks = tensorstore.ChunkLayout(chunk_shape=[4, *values.shape[1:]])
        options = {
            "create": True,
            "dtype": values.dtype,
            "shape": values.shape,
            "chunk_layout": chunks,
        }
        tensorstore.open(spec, **options).result().write(values).result()
    Path("log.zarr", ".zgroup" if driver == "zarr" else "zarr.json").write_text("{}")
    return "log.zarr"


def ant_maze(episodes):
    arrays = steps(episodes, **PLAIN, terminals="terminals", goal="episode")
    seen = np.pad(episodes.observations, ((0, 0), (26, 0)))
    return arrays | {"observations": seen, "infos": {"goal": np.c_[arrays["goal"]], "qpos": seen}}


def pandas_split(episodes):
    columns = to_table_columns(episodes)
    rows = list(zip(*(each.tolist() for each in columns.values()), strict=True))
    content = {"columns": list(columns), "index": list(range(len(rows))), "data": rows}
    return saved("log.json", json.dumps(content))


def written(name):
    def write(episodes):
        WRITERS[name](episodes, Path(name).resolve())
        return name

    return write


TOOLS = {
    "d3rlpy 2": written("d3rlpy.h5"),
    "imitation": written("imitation.npz"),
    "D4RL's AntMaze": ant_maze,
    "Diffusion Policy": zarr,
    "RLlib's episodes": rllib_episodes,
    "RLlib's agents": rllib_agents,
    "RLlib's JSON": written("rllib.json"),
    "RLlib": rllib_columns,
    "OGBench's compact form": ogbench_compact,
    "OGBench": lambda e: steps(
        e, **PLAIN, next_observations="next_observations", terminals="last", masks="going"
    ),
    "OGBench's files": ogbench_file,
    "TorchRL": torchrl,
    "RLDS or Dreamer": rlds,
    "ReAgent": reagent,
    "SCOPE-RL": lambda e: steps(
        e,
        state="observations",
        action="actions",
        reward="rewards",
        done="last",
        terminal="timeouts",
        pscore="going",
    ),
    "DrQ": drq,
    "Spinning Up": lambda e: steps(
        e,
        obs="observations",
        obs2="next_observations",
        act="actions",
        rew="rewards",
        done="terminals",
    ),
    "pandas' split form": pandas_split,
    "": to_flat_arrays,
}


def some_episodes(seed):
    rng = np.random.default_rng(seed)
    return create_random_episodes(rng.integers(2, 12, rng.integers(3, 9)), seed)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tool", [layout.tool for layout in layouts.LAYOUTS])
def test_every_tool_layout_round_trips(tool, seed):
    episodes = some_episodes(seed)
    read = dt_jax.load_dataset(TOOLS[tool](episodes))
    if tool == "D4RL's AntMaze":
        read = dataclasses.replace(read, observations=read.observations[:, 26:])
    if tool == "OGBench's files":  # which hold no task
        episodes = dataclasses.replace(episodes, rewards=None, terminated=episodes.lengths < 0)
    assert_same_episodes(read, episodes)
    assert (f"It is laid out as by {tool}." in read.notes) == bool(tool)
    assert not read.warnings


def each_of(episodes):
    return [steps(each, **PLAIN, terminals="terminals") for each in episodes]


def padded(episodes, mode="constant", **fill):
    width = episodes.lengths.max()
    parts = [
        {
            k: np.pad(v, [(0, width - len(v))] + [(0, 0)] * (v.ndim - 1), mode, **fill)
            for k, v in e.items()
        }
        for e in each_of(episodes)
    ]
    return {name: np.stack([each[name] for each in parts]) for name in parts[0]}


def is_real(episodes):
    return np.arange(episodes.lengths.max()) < episodes.lengths[:, None]


def as_steps(episodes, **extra):
    arrays = steps(episodes, **SINGULAR, terminated="terminals", **extra)
    return [{k: v[row].tolist() for k, v in arrays.items()} for row in range(episodes.steps)]


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def csv_of(episodes):
    pa.csv.write_csv(pa.table(to_table_columns(episodes)), stream := io.BytesIO())
    return stream.getvalue()


def zipped(episodes):
    with zipfile.ZipFile("log.csv.zip", "w") as archive:
        archive.writestr("log.csv", csv_of(episodes))
    return "log.csv.zip"


def file_each(episodes, write, suffix):
    for index, each in enumerate(each_of(episodes)):
        write(f"episode_{index}.{suffix}", each)
    return f"episode_*.{suffix}"


def workbook(name, sheets):
    """The least that a spreadsheet program reads."""
    base = "http://schemas.openxmlformats.org"
    main, link = f"{base}/spreadsheetml/2006/main", f"{base}/officeDocument/2006/relationships"

    def links(kind, targets):
        each = (
            f'<Relationship Id="r{i}" Type="{link}/{kind}" Target="{t}"/>'
            for i, t in enumerate(targets)
        )
        space = f"{base}/package/2006/relationships"
        return f'<Relationships xmlns="{space}">{"".join(each)}</Relationships>'

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{float(value)!r}</v></c>"

    with zipfile.ZipFile(name, "w") as book:
        listed = "".join(
            f'<sheet name="s{i}" sheetId="{i + 1}" r:id="r{i}"/>' for i in range(len(sheets))
        )
        book.writestr("_rels/.rels", links("officeDocument", ["xl/workbook.xml"]))
        book.writestr(
            "xl/_rels/workbook.xml.rels",
            links("worksheet", [f"{i}.xml" for i in range(len(sheets))]),
        )
        book.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns="{main}" xmlns:r="{link}"><sheets>{listed}</sheets></workbook>',
        )
        for index, rows in enumerate(sheets):
            content = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(
                f"xl/{index}.xml",
                f'<worksheet xmlns="{main}"><sheetData>{content}</sheetData></worksheet>',
            )
    return name


def two_sheets(episodes):
    header, *rows = [
        list(columns := to_table_columns(episodes)),
        *zip(*columns.values(), strict=True),
    ]
    return workbook(
        "log.xlsx", [[["Notes"], ["Rig 2"]], [["Monday"], header, *rows[:5]], [header, *rows[5:]]]
    )


def object_arrays(episodes):
    np.savez(
        "log.npz",
        **{
            k: np.array([e[k] for e in each_of(episodes)] + [None], object)[:-1]
            for k in (*PLAIN, "terminals")
        },
    )
    return "log.npz"


WITH_FLAG = PLAIN | {"terminals": "terminals"}
SHAPES = {
    "Dreamer's first row": lambda e: rlds(e, first=True),
    "RLDS's nested steps": lambda e: [{"steps": with_extra_row(each, first=False)} for each in e],
    "zarr 3": lambda e: zarr(e, "zarr3"),
    "a dict of episodes": lambda e: dict(enumerate(each_of(e))),
    "episodes by name": lambda e: {"abcdefghij"[i]: each for i, each in enumerate(each_of(e))},
    "episodes under a key": lambda e: {"episodes": each_of(e), "about": {"robot": "arm"}},
    "lists of steps": lambda e: [as_steps(each) for each in e],
    "a list for each array": lambda e: {k: [each[k] for each in each_of(e)] for k in WITH_FLAG},
    "arrays of objects": object_arrays,
    "a row an episode": lambda e: parquet(
        {k: [x[k].tolist() for x in each_of(e)] for k in WITH_FLAG}
    ),
    "an HDF5 file an episode": lambda e: file_each(e, write_hdf5, "hdf5"),
    "a table an episode": lambda e: file_each(e, lambda name, each: parquet(each, name), "parquet"),
    "ends as rows": lambda e: steps(e, **WITH_FLAG) | {"episode_ends": e.lengths.cumsum()},
    "last rows": lambda e: steps(e, **WITH_FLAG) | {"episode_ends": e.lengths.cumsum() - 1},
    "starts as rows": lambda e: steps(e, **WITH_FLAG) | {"episode_starts": e.starts},
    "lengths": lambda e: steps(e, **WITH_FLAG) | {"traj_lengths": e.lengths},
    "padded, with a mask": lambda e: padded(e, "wrap") | {"mask": is_real(e)},
    "padded, with masks": lambda e: padded(e) | {"masks": 1.0 * is_real(e)},
    "padded, with lengths": lambda e: padded(e, "wrap") | {"lengths": e.lengths},
    "padded, with flags of that": lambda e: padded(e, "wrap") | {"is_pad": ~is_real(e)},
    "padded, and end to end": lambda e: {
        name: values.reshape(-1, *values.shape[2:])
        for name, values in (padded(e) | {"mask": is_real(e)}).items()
    },
    "not_done": lambda e: steps(e, **PLAIN, next_state="next_observations", not_done="going"),
    "masks beside dones": lambda e: steps(e, **PLAIN, dones="last", masks="going"),
    "a discount": lambda e: (
        steps(e, **PLAIN, episode="episode") | {"discount": 0.99 * steps(e, d="going")["d"]}
    ),
    "pandas's JSON": lambda e: saved(
        "log.json",
        json.dumps({k: dict(enumerate(v.tolist())) for k, v in to_table_columns(e).items()}),
    ),
    "jaxrl": lambda e: steps(e, **PLAIN, dones_float="last", masks="going"),
    "s, a, r, s'": lambda e: steps(
        e,
        s="observations",
        a="actions",
        r="rewards",
        terminal="terminals",
        **{"s'": "next_observations"},
    ),
    "JSON lines": lambda e: saved(
        "log.jsonl", "\n".join(map(json.dumps, as_steps(e, episode="episode")))
    ),
    "JSON, compressed": lambda e: saved(
        "log.json.gz", gzip.compress(json.dumps(as_steps(e, step="step"), indent=1).encode())
    ),
    "rows of text": lambda e: list(csv.DictReader(csv_of(e).decode().splitlines())),
    "gzip": lambda e: saved("log.csv.gz", gzip.compress(csv_of(e))),
    "bzip2": lambda e: saved("log.csv.bz2", bz2.compress(csv_of(e))),
    "xz": lambda e: saved("log.csv.xz", lzma.compress(csv_of(e))),
    "zstd": lambda e: saved("log.csv.zst", pa.compress(csv_of(e), "zstd", asbytes=True)),
    "zip": zipped,
    "sheets": two_sheets,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", SHAPES)
def test_every_source_structure_round_trips(shape, seed):
    episodes = some_episodes(seed)
    assert_same_episodes(dt_jax.load_dataset(SHAPES[shape](episodes)), episodes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("mode", "is_list"), [("constant", False), ("edge", False), ("constant", True)]
)
def test_padding_without_mask_needs_key(mode, is_list, seed):
    episodes = some_episodes(seed)
    source = padded(episodes, mode)
    if is_list:
        source = [{name: rows[i] for name, rows in source.items()} for i in range(len(episodes))]
    with pytest.raises(UserError, match="mend=padding"):
        dt_jax.load_dataset(source)
    assert_same_episodes(dt_jax.load_dataset(source, mend="padding"), episodes)


def test_vector_env_buffer_has_time_axis_first():
    episodes = create_random_episodes([4, 6, 7, 3, 2, 8])
    lanes = {
        k: v.reshape(3, 10, *v.shape[1:]).swapaxes(0, 1)
        for k, v in to_flat_arrays(episodes).items()
    }
    assert_same_episodes(dt_jax.load_dataset(lanes), episodes)
    in_turn = {name: values.reshape(30, *values.shape[2:]) for name, values in lanes.items()}
    with pytest.raises(UserError, match="3 environments seem to be interleaved"):
        dt_jax.load_dataset(in_turn)
    assert_same_episodes(dt_jax.load_dataset(in_turn, mend="row_order"), episodes)


@pytest.mark.parametrize("separator", [",", " "])
def test_headerless_table_loads_by_column_index(separator):
    values = np.random.default_rng(0).random((12, 3))
    np.savetxt("rig.txt", values, delimiter=separator)
    with pytest.raises(UserError, match="no header, but 3 columns"):
        dt_jax.load_dataset("rig.txt")
    read = dt_jax.load_dataset(
        "rig.txt", columns={"observations": "2,0", "actions": "1"}, split_every=4
    )
    np.testing.assert_array_equal(np.c_[read.observations, read.actions], values[:, [2, 0, 1]])


@pytest.mark.parametrize("kept_as", ["padded rows", "strings", "ragged rows", "parquet", "lists"])
def test_image_files_are_decoded(kept_as):
    frames, files = np.random.default_rng(0).integers(0, 256, (6, 8, 9, 3), np.uint8), []
    for frame in frames:
        Image.fromarray(frame).save(stream := io.BytesIO(), "PNG")
        files.append(stream.getvalue())
    arrays = {"action": np.arange(6) / 7, "done": np.arange(6) % 3 == 2}
    rows = [np.frombuffer(each, np.uint8) for each in files]
    if kept_as == "parquet":
        source = parquet(arrays | {"obs": [{"bytes": each, "path": None} for each in files]})
    elif kept_as == "lists":
        source = parquet(arrays | {"obs": list(map(list, files))})
    elif kept_as == "ragged rows":
        with h5py.File(source := write_hdf5("log.h5", arrays), "a") as file:
            stored = file.create_dataset("obs", (6,), h5py.vlen_dtype(np.uint8))
            for index, row in enumerate(rows):
                stored[index] = row
    else:
        padded_rows = np.stack([np.pad(row, (0, 500 - len(row))) for row in rows])
        source = write_hdf5(
            "log.h5", arrays | {"obs": np.array(files) if kept_as == "strings" else padded_rows}
        )
    read = dt_jax.load_dataset(source)
    assert read.image_shape == (8, 9, 3)
    np.testing.assert_array_equal(read.observations, frames.reshape(6, -1))


def test_depth_maps_are_vectors_and_leading_frames_are_one_image():
    rng = np.random.default_rng(0)
    seen = {
        "depth": rng.random((6, 4, 5, 1)),
        "hand": rng.integers(0, 256, (6, 2, 4, 5, 3), np.uint8),
    }
    read = dt_jax.load_dataset({"obs": seen, "action": rng.random(6), "done": np.arange(6) == 5})
    assert (read.fields, read.schema.images) == (
        (("depth", 20), ("hand", 120)),
        (("hand", (8, 5, 3)),),
    )
    np.testing.assert_allclose(
        read.observations, np.hstack([v.reshape(6, -1) for v in seen.values()])
    )


HEATER = {"columns": {"observations": "2", "actions": "1", "time": "0"}, "split_every": 571}


@pytest.mark.parametrize(
    ("name", "options", "totals"),
    [
        ("pusht/pusht.zarr", {}, (206, 25_650, 5, 0)),
        ("other-tools/reagent_dqn", {}, (18, 323, 4, 18)),
        ("other-tools/heater_step_test.xlsx", HEATER, (1, 571, 1, 0)),
    ],
)
def test_real_files_match_totals_without_warning(name, options, totals, real_data):
    read = dt_jax.load_dataset(real_data / name, **options)
    assert (len(read), read.steps, read.observations.shape[1], read.terminated.sum()) == totals
    assert not read.warnings
