"""Training from a converted directory makes the very updates that the same data makes in memory."""

import dataclasses
import json
import pickle
import tarfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dt_jax
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common.batch import WindowSpec
from dt_jax.common.errors import UserError
from dt_jax.config.settings import DataConfig
from dt_jax.data import (
    discrete_actions,
    disk_format,
    memmap,
    memory_limit,
    outliers,
    sampler,
    statistics,
)
from dt_jax.data import episodes as episodes_module
from dt_jax.data.device_dataset import StepReader, StepShard, normalize_steps
from dt_jax.data.episodes import select_episodes
from dt_jax.jobs.train import run_job
from dt_jax.main import main
from dt_jax.tools.ingest.load import open_source
from experiments.common.formats import to_flat_arrays
from tests import toys
from tests.builders import (
    ROOT,
    assert_same_episodes,
    create_device_dataset,
    create_identity_normalizer,
    create_noise,
    create_random_episodes,
    create_smoke_config,
    read_saved_arrays,
)

EPISODES = create_random_episodes(np.random.default_rng(0).integers(1, 30, 60))


def limit_dataset_memory(monkeypatch, size_bytes):
    """An update's own memory is not limited, since no model would fit in so little."""
    monkeypatch.setattr(memory_limit, "_iterate_cgroup_limits", lambda: [size_bytes])
    monkeypatch.setattr("dt_jax.jobs.device_plan.get_memory_limit", lambda: 1e9)


def convert_arrays(arrays, *flags):
    Path("log.pkl").write_bytes(pickle.dumps(arrays))
    assert main(["convert", "log.pkl", "--out=out", *flags]) == 0
    return disk_format.open_episodes(Path("out"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_sampled_rows_cover_every_window(seed):
    rng = np.random.default_rng(seed)
    steps, stack, ahead = rng.integers(1, 5, 3).tolist()
    future, transitions, to_the_end, has_goals = (rng.random(4) < 0.5).tolist()
    spec = WindowSpec(steps, future, transitions, "length", stack, to_the_end, future_steps=ahead)
    spec, store = spec.with_goals() if has_goals else spec, create_device_dataset(EPISODES)

    @jax.jit
    def both():
        rows = sampler.get_sampled_rows(store.episode_index, spec, create_noise(3))
        rows = jnp.unique(rows, size=rows.size, fill_value=EPISODES.steps)
        share = StepShard(jax.tree.map(lambda field: field[rows], store.steps), rows)
        partial = store.with_returns(None).with_shard(share)
        return [sampler.sample_windows(each, spec, create_noise(3)) for each in (partial, store)]

    chex.assert_trees_all_equal(*both())


@pytest.mark.parametrize("changes", [{}, {"reward_limit": 1.0}, {"reward_delay": True}])
def test_on_disk_subset_matches_in_memory_statistics_and_steps(changes):
    seen = EPISODES.observations * [1, 1e-4, 0] + [1e3, 0, 7]
    seen[40, 0] = 2345.6
    wild = dataclasses.replace(EPISODES, observations=seen, rewards=4 * EPISODES.rewards - 2)
    arrays, chosen = to_flat_arrays(wild), np.arange(60) % 5 < 4
    stored, whole = (
        select_episodes(outliers.clip_outliers(each), chosen)
        for each in (
            convert_arrays(arrays, "--config.data.keep=all"),
            dt_jax.load_dataset(arrays, keep="all"),
        )
    )
    assert stored.is_on_disk and stored.warnings == whole.warnings != ()
    mean, std = statistics.compute_observation_moments(stored)
    np.testing.assert_equal((mean, std), statistics.compute_observation_moments(whole))
    np.testing.assert_allclose(mean, whole.observations.mean(0), rtol=1e-12)
    np.testing.assert_allclose(std[:2], whole.observations.std(0)[:2], rtol=1e-5)
    normalizer = create_identity_normalizer()._replace(
        observation_mean=mean, observation_std=std, **changes
    )
    read = StepReader(stored, normalizer)(np.arange(stored.steps))
    np.testing.assert_equal(tuple(read), tuple(normalize_steps(whole, normalizer)))


def test_stored_examples_cover_rare_actions():
    rng = np.random.default_rng(0)
    actions = np.c_[rng.random(50_000), rng.integers(3, size=50_000), np.arange(50_000.0)]
    actions[45_000, 1:] = 7, 0.5
    examples = discrete_actions.select_example_actions(actions)
    assert len(examples) < 15_000
    assert set(examples[:, 1]) == {0, 1, 2, 7} and 0.5 in examples[:, 2]


def create_stream_data():
    arrays = toys.create_dial_data(60)
    return {name: arrays[name] for name in ("observations", "actions", "rewards")}


def create_discrete_data():
    arrays = to_flat_arrays(EPISODES)
    actions = (arrays["actions"][:, :1] > 0).astype(int)
    allowed = (actions == np.arange(3)) | (arrays["observations"] > 0)
    return arrays | {"actions": actions, "allowed": allowed}


def create_ant_data():
    """Without the columns of zeros that the robot's observation ends with."""
    arrays = to_flat_arrays(EPISODES)
    wide = {name: np.tile(arrays[name], 9) for name in ("observations", "next_observations")}
    return arrays | wide | {"actions": np.tile(arrays["actions"], 4)}


ONLINE = {"env__id": "toy/Dial-v0", "online__env_steps": 20, "online__buffer_steps": 50}
RUNS = {
    "dt": (
        lambda: to_flat_arrays(EPISODES),
        {"data__top_percent": 50.0, "data__clip_rewards": True},
    ),
    "pdt": (lambda: to_flat_arrays(EPISODES), {"compute__parallelism": "pmap"}),
    "iql": (lambda: toys.create_dial_data(60), ONLINE),
    "cql": (create_discrete_data, {"data__columns__allowed": "allowed"}),
    "guided_dt": (create_stream_data, {"data__split_every": 7}),
    "bc": (lambda: toys.collect_random_episodes("toy/Lamp-v0", 100), {"data__frame_stack": 2}),
    "rvs": (lambda: toys.create_desk_data(60), {"env__id": "toy/Desk-v0"}),
    "td3_bc": (create_ant_data, {"env__id": "dt_jax/Ant-D4RL-v0", "eval__episodes": 0}),
    "flow_pdt": (lambda: to_flat_arrays(EPISODES), {"data__achieved_goal": "0"}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    RUNS,
)
def test_converted_dataset_gives_same_params_as_source(method, monkeypatch):
    make, changes = RUNS[method]
    keys = [k for k in changes if k.startswith(("data__split", "data__columns"))]
    convert_arrays(make(), *(f"--config.{k.replace('__', '.')}={changes[k]}" for k in keys))
    seeds = [0, 1] if method == "guided_dt" else [0]
    results = run_job(
        read_config(create_smoke_config(method, data__source="log.pkl", **changes)), "memory", seeds
    )
    limit_dataset_memory(monkeypatch, 15_000)  # too little to load it
    monkeypatch.setattr(memmap, "_MAX_RESIDENT_BYTES", 0)
    more = run_job(
        read_config(create_smoke_config(method, **changes)), "disk", seeds, data=Path("out")
    )
    for seed in seeds:
        chex.assert_trees_all_equal(
            *(read_saved_arrays(f"{r}/seed{seed}") for r in ("memory", "disk"))
        )
    assert results[0]["held_out"] == more[0]["held_out"]


@pytest.mark.slow
def test_startup_reads_only_sample_of_steps(monkeypatch):
    convert_arrays(to_flat_arrays(create_random_episodes([50] * 2000)))
    counts, read = [], memmap._read_rows
    monkeypatch.setattr(
        memmap, "_read_rows", lambda f, rows: counts.append(len(rows)) or read(f, rows)
    )
    monkeypatch.setattr(episodes_module, "_EXCERPT_BYTES", 12_000)
    monkeypatch.setattr(outliers, "_SAMPLE_SIZE", 1000)
    dt_jax.train(create_smoke_config("dt", data__source="out", offline__updates=0), "run")
    assert sum(counts) < 20_000  # of four arrays with 100,000 rows


def test_in_memory_feature_raises_error_above_limit(monkeypatch):
    convert_arrays(toys.create_dial_data(60))
    limit_dataset_memory(monkeypatch, 8000)
    for config, reason in (
        (create_smoke_config("dt", data__memory=2), "data.memory"),
        (create_smoke_config("iql", env__id="learnt"), "env.id=learnt"),
        (create_smoke_config("dt", data__split_every=3), "another data.split_every"),
    ):
        with pytest.raises(UserError, match=reason):
            dt_jax.train(config, "run", data="out")
    with pytest.raises(UserError, match=r"not converted with this --config\.data\.reward"):
        dt_jax.train(
            create_smoke_config("dt"), "run", data="out", reward=lambda seen, *_: seen[:, 0]
        )


def test_dataset_stays_on_disk_with_its_reward_function():
    Path("task.py").write_text("def paid(seen, taken, following):\n    return seen[:, 0]\n")
    convert_arrays(to_flat_arrays(EPISODES), "--config.data.reward=task.py:paid")
    same = open_source("out", DataConfig(reward="task.py:paid"))
    other = open_source("out", DataConfig(), lambda seen, *_: seen[:, 1])
    assert same.is_on_disk and not other.is_on_disk
    np.testing.assert_equal([same.rewards[:], other.rewards], EPISODES.observations.T[:2])


def test_version_1_dataset_opens():
    with tarfile.open(ROOT / "tests/fixtures/converted_1.tar.xz") as archive:
        archive.extractall(filter="data")
    expected, stored = (
        create_random_episodes([3, 1, 4]),
        disk_format.open_episodes(Path("converted_1")),
    )
    assert_same_episodes(dt_jax.load_dataset("converted_1"), expected)
    read = StepReader(stored, create_identity_normalizer())(np.arange(8))
    np.testing.assert_equal(
        tuple(read), tuple(normalize_steps(expected, create_identity_normalizer()))
    )
    np.testing.assert_allclose(*map(statistics.compute_observation_moments, (stored, expected)))


def test_inspect_output_matches_source(capsys):
    convert_arrays(to_flat_arrays(EPISODES))
    facts = []
    for source in ("out", "log.pkl"):
        capsys.readouterr()
        assert main(["inspect", source, "--json"]) == 0
        facts.append(json.loads(capsys.readouterr().out) | {"source": ""})
    assert facts[0] == facts[1]
