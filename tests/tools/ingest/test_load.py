"""Flat files, real datasets, the downloader and the built-in data."""

import dataclasses
import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import chex
import gymnasium
import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

import dt_jax
from dt_jax import UserError
from dt_jax.algorithms.baselines.sac import GaussianActor
from dt_jax.data import statistics
from dt_jax.data.episodes import compute_fingerprint, get_arrays
from dt_jax.envs.mujoco.locomotion import LOCOMOTION_TASKS
from dt_jax.tools.datagen import builtin, paced_walker, sac_actors
from experiments.common.formats import to_flat_arrays, write_hdf5
from tests.builders import create_random_episodes

EPISODES = create_random_episodes([3, 1, 4, 2])
CLEAN = to_flat_arrays(EPISODES)


def load(**changes):
    return dt_jax.load_dataset(write_hdf5("data set.hdf5", CLEAN | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"timeouts": None},
        {"terminals": CLEAN["terminals"] | np.isin(np.arange(10), [1, 5, 6])},
        {"terminals": CLEAN["terminals"] | (np.arange(10) == 6), "timeouts": None},
        {"timeouts": None, "episode_starts": np.isin(np.arange(10), EPISODES.starts)},
        {"terminals": CLEAN["terminals"].astype(np.float32)[:, None]},
        {"timeouts": CLEAN["timeouts"].astype(np.int64), "rewards": CLEAN["rewards"][:, None]},
        {"observations": CLEAN["observations"].astype(np.float64)},
        {"actions": CLEAN["actions"].astype(">f4")},
        {"timeouts": CLEAN["timeouts"] & (np.arange(10) < 9)},
        {"infos/qpos": np.zeros((10, 4)), "metadata/algorithm": "SAC", "version": "1.0"},
        {
            "timeouts": None,
            "episode_terminals": CLEAN["terminals"] | CLEAN["timeouts"],
            "terminals": CLEAN["terminals"] | (np.arange(10) == 1),
        },
    ],
)
def test_flat_file_variants_give_same_episodes(changes):
    chex.assert_trees_all_equal(get_arrays(load(**changes)), get_arrays(EPISODES))


def test_episode_length_replaces_timeouts():
    arrays = {
        "observations": np.arange(11),
        "actions": np.zeros(11),
        "terminals": np.arange(11) == 5,
    }
    episodes = dt_jax.load_dataset(arrays, episode_length=4)
    assert episodes.lengths.tolist() == [4, 2, 4, 1]
    assert episodes.terminated.tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"actions": None}, "no 'actions'"),
        ({"rewards": np.zeros(9)}, "differ in their number of rows.*rewards 9"),
        ({"rewards": np.where(np.arange(10) == 6, np.nan, 0)}, "rewards.*episode 2, step 2"),
        ({"observations": np.full((10, 3), np.inf)}, "observations.*episode 0, step 0"),
        ({"next_observations": np.full((10, 3), np.nan)}, "final_observations.*episode 0"),
        ({"next_observations": np.zeros((10, 2))}, "next_observations.*size 2"),
        ({"observations": np.zeros((10, 64, 64, 3))}, "Images must be uint8"),
        ({"observations": np.zeros((12, 3))}, "observations 12"),
        ({"rewards": 1.0}, "rewards is not an array"),
        ({"terminals": np.full(10, 0.5)}, "0 or 1"),
        ({"timeouts": None, "next_observations": None}, "cannot be told apart.*episode_length"),
        ({name: values[:0] for name, values in CLEAN.items()}, "no steps"),
    ],
)
def test_invalid_file_error_names_file_and_cause(changes, cause):
    with pytest.raises(UserError, match=f"data set.hdf5.*{cause}"):
        load(**changes)


def test_statistics_handle_large_offset_and_constant_column():
    episodes = create_random_episodes([100_000] * 2)
    shifted = episodes.observations * np.array([1, 1e-2, 0]) + np.array([0, 1e8, 5])
    mean, std = statistics.compute_observation_moments(
        dataclasses.replace(episodes, observations=shifted)
    )
    chex.assert_trees_all_close(mean, np.array([0, 1e8, 5]), atol=0.01, rtol=0)
    chex.assert_trees_all_close(std, np.array([1, 1e-2, 1]), rtol=0.01)


@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("hopper_medium", (21, 9013, 1327.38)),
        ("hopper_medium_replay", (50, 8491, 444.90)),
        ("hopper_medium_expert", (16, 11186, 2421.86)),
        ("walker2d_medium", (11, 8761, 2605.67)),
        ("walker2d_medium_replay", (39, 10392, 659.83)),
        ("walker2d_medium_expert", (21, 20062, 4013.60)),
        ("halfcheetah_medium", (9, 8982, 4865.83)),
        ("halfcheetah_medium_replay", (10, 9980, 2988.28)),
        ("halfcheetah_medium_expert", (9, 8982, 6728.86)),
    ],
)
def test_real_d4rl_files_match_totals(real_data, name, totals):
    episodes = dt_jax.load_dataset(real_data / f"d4rl-samples/{name}-v2.sample.hdf5")
    assert (len(episodes), episodes.steps, round(episodes.returns.mean(), 2)) == totals


def test_real_minari_data_matches_totals_by_id_and_path(real_data):
    root = shutil.copytree(real_data / "minari", os.environ["MINARI_DATASETS_PATH"])
    for source in ("minari:D4RL/door/human-v2", f"{root}/D4RL/door/human-v2"):
        door = dt_jax.load_dataset(source)
        assert (len(door), door.steps, round(door.returns.mean(), 2)) == (25, 6729, 802.81)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_recording_round_trips(data_format):
    import minari

    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    env, rewards = minari.DataCollector(env, data_format=data_format), []
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(7):
            last, reward, *_ = env.step(np.float32([0.5]))
            rewards.append(reward)
    env.create_dataset("test/swing-v0")
    episodes = dt_jax.load_dataset("minari:test/swing-v0")
    assert (episodes.lengths.tolist(), episodes.env_id) == ([7, 7, 7], "Pendulum-v1")
    chex.assert_trees_all_close(episodes.rewards, np.array(rewards))
    chex.assert_trees_all_equal(episodes.final_observations[-1], last)


class Hub(http.server.BaseHTTPRequestHandler):
    """As much of Hugging Face's server as a download needs."""

    def do_HEAD(self):
        status, body = self.server.reply
        if failures := self.server.failures[self.command]:
            status, body = failures.pop(), b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1234"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        self.server.requests.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.failures = [], {"HEAD": [], "GET": []}
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        # The library reads these when it is imported, so each test starts a process.
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("hub").resolve()))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "10")
        yield server
        server.shutdown()


def inspected(source):
    command = [sys.executable, "-m", "dt_jax.main", "inspect", source]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.slow
def test_d4rl_downloads_once_and_drops_unfinished_tail(hub):
    unfinished = CLEAN | {"timeouts": CLEAN["timeouts"] & (np.arange(10) < 9)}
    hub.reply = 200, Path(write_hdf5("served.hdf5", unfinished)).read_bytes()
    assert inspected("d4rl:hopper-full-replay-v2").returncode == 0
    assert dt_jax.load_dataset("d4rl:hopper-full-replay-v2").lengths.tolist() == [3, 1, 4]
    files = [path for path in hub.requests if not path.startswith("/api/")]
    assert len(files) == 1
    assert re.fullmatch(r"/datasets/imone/D4RL/resolve/\w{40}/hopper_full_replay-v2.hdf5", files[0])
    kept = Path(os.environ["D4RL_DATASET_DIR"]).iterdir()
    assert [path.name for path in kept] == ["hopper_full_replay-v2.hdf5"]


@pytest.mark.slow
def test_d4rl_download_retries_after_429_and_503(hub):
    hub.reply = 200, Path(write_hdf5("served.hdf5", CLEAN)).read_bytes()
    hub.failures = {"HEAD": [429, 503], "GET": [503]}
    assert inspected("d4rl:hopper-full-replay-v2").returncode == 0
    assert hub.failures == {"HEAD": [], "GET": []}


@pytest.mark.slow
def test_d4rl_download_with_wrong_totals_is_rejected(hub):
    hub.reply = 200, Path(write_hdf5("served.hdf5", CLEAN)).read_bytes()
    result = inspected("d4rl:hopper-medium-v2")
    assert result.returncode == 2
    assert "10 steps, but D4RL's file has 2,186 and 999,906" in result.stderr
    assert not list(Path(os.environ["D4RL_DATASET_DIR"]).iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "cause"), [((404, b""), "404"), ((200, b"<html>"), "HDF5"), (None, "refused")]
)
def test_failed_download_gives_hint_and_leaves_no_file(hub, reply, cause, monkeypatch):
    hub.reply = reply
    if reply is None:
        monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    done = inspected("d4rl:hopper-medium-v2")
    assert done.returncode == 2
    assert re.search(f"(?s){cause}.*Put the file at .*medium-v2.hdf5.*py:small", done.stderr)
    assert "Retrying" not in done.stderr
    assert not list(Path(os.environ["D4RL_DATASET_DIR"]).iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "d4rl"), [("hopper", 44), ("walker2d", 62), ("halfcheetah", 41)])
def test_builtin_variants_rise_to_d4rl_medium(name, d4rl):
    low, high = LOCOMOTION_TASKS[name].reference_returns
    scores = []
    for kind, steps in (("random", 2000), ("medium-replay", 8000), ("medium", 25_000)):
        episodes = dt_jax.load_dataset(f"builtin:{name}-{kind}", builtin_steps=steps)
        assert episodes.steps >= steps
        scores.append(100 * (episodes.returns.mean() - low) / (high - low))
    assert abs(scores[0]) < 3
    assert scores == sorted(scores)
    assert scores[2] == pytest.approx(d4rl, abs=10)
    recorded = json.loads((sac_actors.ACTORS / f"{name}.json").read_text())["snapshots"]
    assert len(recorded) == len(builtin.load_snapshots(LOCOMOTION_TASKS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOCOMOTION_TASKS)
def test_builtin_experts_match_recorded_scores(name):
    low, high = LOCOMOTION_TASKS[name].reference_returns
    episodes = dt_jax.load_dataset(f"builtin:{name}-medium-expert", builtin_steps=24_000)
    scores = 100 * (episodes.returns[episodes.starts > 13_000] - low) / (high - low)
    expert, medium = (
        json.loads((sac_actors.ACTORS / f"{name}{each}.json").read_text())
        for each in ("_expert", "")
    )
    assert scores.mean() == pytest.approx(expert["score"], abs=12)
    # What was played here, and not only what was recorded, is above the medium actor.
    assert scores.mean() > medium["snapshots"][-1]["score"] + 5
    expert_play = dt_jax.load_dataset(f"builtin:{name}-expert", builtin_steps=500)
    noisy, steady = (
        sac_actors.SnapshotActor(weights, 1, 1).compute_distribution(expert_play.observations)
        for weights in (
            builtin.load_snapshots(LOCOMOTION_TASKS[name])[-1],
            builtin.load_expert(LOCOMOTION_TASKS[name]),
        )
    )
    # Its actions are draws about the expert's mean, and not about the medium actor's.
    errors = [np.square(np.tanh(mean) - expert_play.actions).mean() for mean, _ in (steady, noisy)]
    assert errors[0] < 0.9 * errors[1]


def test_builtin_data_is_seeded_and_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("DT_JAX_CACHE", str(tmp_path))
    make = functools.partial(dt_jax.load_dataset, "builtin:hopper-medium", builtin_steps=500)
    first = compute_fingerprint(make())
    (cached,) = tmp_path.glob("datasets/*")
    cached.write_bytes(cached.read_bytes()[:100])
    monkeypatch.setattr("dt_jax.runtime.devices.count_cores", lambda: 1)
    assert compute_fingerprint(make()) == first
    monkeypatch.delattr(builtin, "collect_episodes")
    assert compute_fingerprint(make()) == first


@pytest.mark.slow
def test_paced_walker_rarely_falls_and_is_independent_of_cores(monkeypatch):
    monkeypatch.setattr(paced_walker, "_AT_ONCE", 8)
    walks = paced_walker.generate_walker_data(builtin.PACED_WALKS, 6000)
    assert walks.terminated.mean() < 0.2
    forward_velocities = [walk.observations[200:, 8] for walk in walks if walk.steps == 400]
    paces = np.mean(forward_velocities, axis=1)
    slowest, fastest = paced_walker.PACES
    assert slowest - 0.3 < paces.min() < paces.max() - 0.3 < fastest
    monkeypatch.setattr("dt_jax.runtime.devices.count_cores", lambda: 1)
    assert compute_fingerprint(
        paced_walker.generate_walker_data(builtin.PACED_WALKS, 6000)
    ) == compute_fingerprint(walks)


def test_snapshot_matches_its_sac_actor():
    weights = builtin.load_snapshots(LOCOMOTION_TASKS["hopper"])[-1]
    observations = np.random.default_rng(0).normal(size=(8, 11))
    apply = jax.jit(GaussianActor(256, 3).apply)
    mean, log_std = apply({"params": unflatten_dict(weights, sep=".")}, observations).base
    ours = sac_actors.SnapshotActor(weights, 8, 3).compute_distribution(observations)
    chex.assert_trees_all_close(ours, (mean, np.exp(log_std)), atol=1e-4, rtol=1e-4)
