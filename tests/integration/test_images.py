"""Pixels: reading, stacking, streaming and encoding them, and the real Atari games."""

import dataclasses
import json
import math
from pathlib import Path

import ale_py
import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special

import dt_jax
from dt_jax.algorithms.setup import factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common.agent import Policy, TrainState
from dt_jax.common.batch import WindowSpec
from dt_jax.common.spaces import ActionSpace, ObservationSpace
from dt_jax.data.device_dataset import build_device_dataset
from dt_jax.data.episodes import compute_fingerprint
from dt_jax.data.sampler import gather_windows
from dt_jax.envs.atari import GAMES
from dt_jax.main import main
from dt_jax.models.image_encoder import ImageEncoder, as_images, with_differences
from dt_jax.rollout.actor import BatchedActor
from dt_jax.rollout.policy_step import create_empty_context
from dt_jax.runtime.devices import Replicas
from dt_jax.tools.datagen.atari_policies import RULES
from dt_jax.tools.ingest.readers import minari_datasets
from dt_jax.training.train_step import Batching, UpdatePosition, compile_updates
from experiments.common.formats import write_dqn_replay, write_hdf5
from tests import builders, toys
from tests.builders import (
    create_identity_normalizer,
    create_noise,
    create_smoke_config,
    perturb_params,
    read_saved_arrays,
    require_methods,
)
from tests.learning import load_onnx_policy

pytestmark = pytest.mark.usefixtures("one_device")


def test_encoder_matches_reference_convolutions():
    pixels = np.random.default_rng(0).integers(256, size=(2, 84, 84), dtype=np.uint8)
    encoder = ImageEncoder(ObservationSpace(84 * 84, (84, 84), stack=2), 8)
    encoded, weights = jax.jit(encoder.init_with_output)(jax.random.key(0), pixels.reshape(1, -1))
    weights, x = jax.device_get(weights["params"]), pixels.transpose(1, 2, 0) / 255
    for index, stride in enumerate((4, 2, 1)):
        layer = weights[f"convolution_{index}"]
        span, tile = (2, 2, 3)[index], (stride, stride, x.shape[-1])
        filters = layer["kernel"].T.reshape(-1, span, span, *tile).swapaxes(2, 3)
        filters = filters.reshape(-1, span * stride, span * stride, x.shape[-1])
        maps = [signal.correlate(x, each, "valid") for each in filters]
        x = np.maximum(np.concatenate(maps, -1)[::stride, ::stride] + layer["bias"], 0)
    assert x.size == 3136
    expected = np.tanh(x.ravel() @ weights["features"]["kernel"] + weights["features"]["bias"])
    chex.assert_trees_all_close(encoded[0], expected, atol=1e-5)


def test_channels_may_be_first_or_last():
    last = np.random.default_rng(0).integers(256, size=(1, 2, 40, 50, 3))
    first = np.moveaxis(last, -1, 2)
    images = [
        as_images(x.reshape(1, -1), ObservationSpace(x[0, 0].size, x.shape[2:], stack=2))
        for x in (last, first)
    ]
    chex.assert_trees_all_equal(*images, np.concatenate([last[:, 0], last[:, 1]], -1))


def test_frame_differences_zero_static_pixels_and_are_invertible():
    stack = np.random.default_rng(0).integers(256, size=(1, 1, 4, 4, 2)).repeat(3, axis=1)
    stack[0, 1, 2, 3, 1] += 5  # a speck, in one channel of the middle frame
    seen = np.asarray(with_differences(np.concatenate(stack.swapaxes(0, 1), -1), 2))
    assert np.argwhere(seen[0, ..., :4]).tolist() == [[2, 3, 1], [2, 3, 3]]
    assert seen[0, 2, 3, [1, 3]].tolist() == [40, -40]
    assert (seen[..., 4:] == stack[:, -1]).all()


@pytest.mark.parametrize(("env_id", "stack"), [("toy/Lamp-v0", 1), ("toy/Five-v0", 2)])
def test_frame_differences_require_image_stack(env_id, stack):
    config = create_smoke_config("dt", data__frame_stack=stack, data__frame_differences=True)
    with pytest.raises(dt_jax.UserError, match="needs images, and a data"):
        dt_jax.train(config, "run", data=toys.collect_random_episodes(env_id, 3))


@pytest.mark.slow
def test_atari_model_matches_mingpt():
    spec = dataclasses.replace(builders.create_dt(2, 0.0).transformer, layers=1, is_atari=True)
    agent = dataclasses.replace(
        builders.create_dt(), transformer=spec, action_space=ActionSpace.discrete(3)
    )
    params = perturb_params(builders.init_state(agent).params)
    window = builders.sample_test_windows(WindowSpec(4), 32)
    window = jax.device_get(window._replace(actions=jnp.round(window.actions[..., :1] + 1)))
    row, own = window.mask.all(1).argmax(), params["policy"]
    block = own["trunk"]["block_0"]

    def linear(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    def norm(x, layer):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * layer["scale"] + layer["bias"]

    parts = [
        linear(window.returns[row, :, None], own["return"]),
        linear(window.observations[row], own["observation"]),
        own["action"][window.actions[row, :, 0].astype(int)],
    ]
    x = np.tanh(np.stack(parts, 1)) + own["position"] + own["timestep"][window.timesteps[row, -1]]
    x = x.reshape(12, 16)
    qkv = linear(norm(x, block["attention_norm"]), block["attention"]["qkv"])
    query, key, value = qkv.reshape(12, 3, 2, 8).transpose(1, 2, 0, 3)
    weights = special.softmax(np.where(np.tri(12), query @ key.mT / 8**0.5, -np.inf), -1)
    x = x + linear(np.hstack(weights @ value), block["attention"]["out"])
    hidden = linear(norm(x, block["mlp_norm"]), block["expand"])
    x = x + linear(hidden * special.ndtr(hidden), block["contract"])
    expected = norm(x, own["trunk"]["output_norm"])[1::3] @ own["head"]["kernel"]
    logits = jax.jit(agent.predict)(params, window, create_noise(32))
    chex.assert_trees_all_close(logits[row], expected, atol=1e-4)


def test_atari_optimizer_matches_paper_schedule_and_decay():
    chosen = read_config(dt_jax.load_config("configs/dt_breakout.py:paper"))
    optimizer = factory.build_agent(chosen, create_identity_normalizer(), 10).optimizer
    epochs = np.array([0.01, 1, 3, 4.7, 5])
    expected = 6e-4 * np.maximum(0.1, (1 + np.cos(math.pi * epochs / 6)) / 2)
    chex.assert_trees_all_close(
        optimizer.compute_learning_rate(epochs * 500_000 / 128), expected, rtol=3e-3
    )
    params = {
        "policy": {"head": {"kernel": jnp.ones(1), "bias": jnp.ones(1)}, "action": jnp.ones(1)}
    }
    state = TrainState(params, {"model": optimizer.init(params)})
    moved = optimizer.step(state, "model", jax.tree.map(jnp.zeros_like, params)).params
    assert [bool(leaf[0] < 1) for leaf in jax.tree.leaves(moved)] == [False, False, True]


@pytest.mark.slow
def test_frames_are_stored_once_and_stacked_alike_in_training_and_inference():
    frames = np.arange(1, 8, dtype=np.uint8).reshape(-1, 1, 1).repeat(2, axis=2)
    episodes = dt_jax.load_dataset(
        [
            {"obs": frames[rows], "actions": np.zeros((n, 2))}
            for rows, n in ((np.s_[:3], 2), (np.s_[3:], 3))
        ]
    )
    store = build_device_dataset(episodes, create_identity_normalizer(2), "length")
    assert store.steps.observations is episodes.observations
    spec, store = WindowSpec(2, transitions=True, stack=3), jax.tree.map(jnp.asarray, store)
    window = gather_windows(store, spec, jnp.array([1]), jnp.array([2]))
    assert window.observations.dtype == window.next_observations.dtype == np.uint8
    assert window.observations[0, :, ::2].tolist() == [[0, 4, 5], [4, 5, 6]]
    assert window.next_observations[0, :, ::2].tolist() == [[4, 5, 6], [5, 6, 7]]
    policy = Policy(lambda _, seen, __: seen, 2, stack=3)
    player = BatchedActor(policy, {}, create_identity_normalizer(2), 1, jax.devices()[0])
    for episode in episodes:
        player.start_episode(0, np.uint32([0, 0]), 0)
        for frame in episode.observations:
            player.act(frame[None], np.zeros(1))
    assert (player.window.observations == window.observations).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        pytest.param(name, f"toy/{task}-v0", marks=require_methods(name))
        for name, task in (("cql", "Lamp"), ("bc", "Five"))
    ],
)
def test_host_data_gives_identical_updates(name, env_id):
    data = toys.collect_random_episodes(env_id, 100)
    for place in ("device", "host"):
        config = create_smoke_config(name, env__id=env_id, compute__data_on=place, eval__episodes=0)
        config.optimizer.batch_size, config.offline.updates = 4, 6
        config.data.frame_stack = 2
        config.eval.every_updates = 0
        dt_jax.train_seeds(config, [0, 1], place, data=data)
    for seed in ("seed0", "seed1"):
        chex.assert_trees_all_equal(
            read_saved_arrays(f"host/{seed}"), read_saved_arrays(f"device/{seed}")
        )


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("name", ["dt", pytest.param("cql", marks=require_methods("cql"))])
def test_policy_learns_from_user_images(name):
    config = create_smoke_config(
        name, env__id="toy/Lamp-v0", offline__updates=400, eval__episodes=5
    )
    config.optimizer.learning_rate = 1e-3
    data = toys.collect_random_episodes("toy/Lamp-v0", 60)  # which earns 4 of 12
    for episode in data[:40]:
        episode["actions"] = [3 + seen.sum((0, 1)).argmax() for seen in episode["obs"][:-1]]
        episode["rewards"] = [1] * 12
    assert dt_jax.train(config, "run", data=data)["final"]["return_mean"] > 11
    blue = np.zeros((20, 40, 3), np.uint8)
    blue[5:15, 10:20, 2] = 255
    assert dt_jax.load_policy("run").act(blue) == 5
    with pytest.raises(dt_jax.UserError, match="integers from 0 to 255"):
        dt_jax.load_policy("run").act(blue / 255)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_policy_uses_both_image_and_vector():
    """Either alone can earn 6 of 12."""
    data = toys.collect_random_episodes("toy/Signal-v0", 30)
    for episode in data:
        seen = episode["obs"][:-1]
        answers = [s["camera"].sum((0, 1)).argmax() + int(s["turn"][0]) for s in seen]
        episode["actions"], episode["rewards"] = 3 + np.array(answers) % 3, [1] * 12
    config = create_smoke_config(
        "rvs", env__id="toy/Signal-v0", offline__updates=600, rvs__width=32
    )
    config.optimizer.learning_rate, config.optimizer.decay_updates = 3e-3, 600
    assert dt_jax.train(config, "run", data=data)["final"]["return_mean"] > 11
    assert main(["export", "--workdir=run"]) == 0
    policy, exported = dt_jax.load_policy("run"), load_onnx_policy("run/policy.onnx")
    for seen, answer in zip(data[0]["obs"], data[0]["actions"], strict=False):
        assert policy.act(seen, 1.0) == exported(seen, 1.0) == answer


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_pdt_finetuning_on_images_beats_pretraining():
    """The logs turn the dial at random, and earn 10 of 20."""
    config = create_smoke_config(
        "pdt", env__id="toy/Gauge-v0", offline__updates=100, eval__episodes=20
    )
    config.model.context = config.model.play_context = 1
    config.optimizer.learning_rate, config.data.reward_scale = 3e-3, 10.0
    config.online.update({"env_steps": 1000, "parallel_episodes": 10, "buffer_episodes": 30})
    config.eval.every_updates = config.eval.every_env_steps = 0
    config.pdt.updates_per_episode = 2
    result = dt_jax.train(config, "run", data=toys.collect_random_episodes("toy/Gauge-v0", 50))
    assert result["offline"]["return_mean"] < 12
    assert result["final"]["return_mean"] > 15
    assert read_saved_arrays("run")["buffer"]["observations"].dtype == np.uint8


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each, marks=require_methods(each))
        for each in ("odt", "guided_dt", "guided_pdt")
    ],
)
def test_every_phase_trains_on_image_stacks_and_caches_features(name):
    settings = read_config(create_smoke_config(name, data__frame_stack=2, model__dropout=0.0))
    normalizer = create_identity_normalizer(36)._replace(
        observation_space=ObservationSpace(36, (6, 6))
    )
    agent, phases = factory.build_phases(settings, normalizer, 5, 5)
    state, policy = jax.eval_shape(agent.init, jax.random.key(0)), phases[0].policy
    assert (policy.stack, policy.latent_size % 16) == (2, 0)
    assert policy.latent_size
    pixels = dataclasses.replace(
        builders.create_random_episodes([5]),
        observations=np.zeros((5, 36), np.uint8),
        final_observations=None,
    )
    store, start = (
        build_device_dataset(pixels, normalizer, "length"),
        UpdatePosition(*np.uint32([0, 0, 0])),
    )
    block = compile_updates(phases[-1].objective, Batching(2, 2), 1, Replicas(tuple(jax.devices())))
    chex.assert_trees_all_equal_shapes(
        block.trace((state,), (store,), (start,)).out_info[0][0], state
    )
    window = jax.eval_shape(
        policy.choose, state.params, create_empty_context(policy, normalizer, 3), create_noise(3)
    )
    chex.assert_shape(window.observations, (3, policy.context, 72))


@require_methods("flow_pdt")
@pytest.mark.slow
def test_flow_pdt_trains_and_acts_on_images():
    pixels = np.random.default_rng(0).integers(256, size=(40, 12, 12), dtype=np.uint8)
    steps = {"obs": pixels, "actions": np.arange(40) % 3, "rewards": pixels[:, 0, 0] / 255}
    config = create_smoke_config("flow_pdt", offline__updates=2, critics__updates=2)
    assert dt_jax.train(config, "run", data=steps | {"episode": np.arange(40) // 8})["updates"] == 4
    assert dt_jax.load_policy("run").act(pixels[0]) in range(3)


@require_methods("cql")
@pytest.mark.slow
def test_images_train_without_env_from_any_format(capsys):
    pixels = np.random.default_rng(0).integers(256, size=(40, 3, 36, 36), dtype=np.uint8)
    arrays = {"obs": pixels, "actions": pixels[:, 0, 0, :2] / 255, "rewards": np.ones(40)}
    arrays |= {"dones": np.arange(40) % 4 == 3}
    np.savez("log.npz", **arrays)
    sources = arrays, "log.npz", write_hdf5("log.hdf5", arrays)
    assert len({compute_fingerprint(dt_jax.load_dataset(each)) for each in sources}) == 1
    assert main(["inspect", "log.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["image_shape"] == [3, 36, 36]
    config = create_smoke_config(
        "cql", data__source="log.npz", data__frame_stack=2, offline__updates=2
    )
    assert 0 < dt_jax.train(config, "run")["held_out"]["action_rmse"] < 1


@pytest.mark.parametrize(
    ("name", "env_id", "more", "cause"),
    [
        ("sac_hopper", "toy/Lamp-v0", {}, "SAC cannot learn from images. These can: DT"),
        ("dt", "dt_jax/Pong-v0", {}, "images of 20 x 40 x 3; dt_jax/Pong-v0 has images of 84 x 84"),
        ("dt", "toy/Five-v0", {"obs_speed": np.zeros(13)}, r"images of shapes \[\(20, 40, 3\)\]"),
    ],
)
def test_invalid_images_raise_error(name, env_id, more, cause):
    data = toys.collect_random_episodes("toy/Lamp-v0", 2)
    data = [{"obs_camera": each.pop("obs")} | each | more for each in data]
    with pytest.raises(dt_jax.UserError, match=cause):
        dt_jax.train(create_smoke_config(name, env__id=env_id), "run", data=data)
    assert not Path("run").exists()


def numbered_games(*lengths):
    """Each frame, action and reward holds its episode's length."""
    return [(np.full((n, 84, 84), n), np.full(n, n), np.full(n, n)) for n in lengths]


def test_dqn_replay_gives_whole_episodes_without_padding(monkeypatch, tmp_path):
    directory = tmp_path / "Pong/1/replay_logs"
    write_dqn_replay(directory, 0, numbered_games(4, 5), rows=30)  # not yet full
    write_dqn_replay(directory, 1, numbered_games(6, 7, 8), rows=25)  # 8 wraps round, over 6
    write_dqn_replay(directory, 10, numbered_games(9, 10, 11, 2), rows=22)  # 9 and 10 are gone
    monkeypatch.setenv("DQN_REPLAY_DIR", str(tmp_path))
    episodes = dt_jax.load_dataset("dqn:pong")
    assert (episodes.lengths.tolist(), episodes.image_shape) == ([4, 5, 7, 11, 2], (84, 84))
    for values in (episodes.observations.T, episodes.actions.T, episodes.rewards):
        assert (values == np.repeat(episodes.lengths, episodes.lengths)).all()
    some = dt_jax.load_dataset(directory, replay_steps=8)
    assert 8 <= some.steps < episodes.steps

    path = directory / "$store$_observation_ckpt.1.gz"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(dt_jax.UserError, match="Failed to parse it as DQN Replay"):
        dt_jax.load_dataset(directory)
    (directory / "$store$_terminal_ckpt.0.gz").unlink()
    with pytest.raises(dt_jax.UserError, match=r"terminal_ckpt\.0\.gz is missing"):
        dt_jax.load_dataset(directory)
    with pytest.raises(dt_jax.UserError, match="Qbert holds no Atari data"):
        dt_jax.load_dataset("dqn:Qbert")


def test_minari_atari_screens_are_resized():
    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Breakout-v5")
    screens = np.stack([env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(3))])
    log = dt_jax.load_dataset([{"obs": screens, "actions": [0, 0, 0], "rewards": [0, 1, 0]}])
    minari_datasets.write_minari("atari/breakout/test-v0", log, env, "idle")
    read = dt_jax.load_dataset("minari:atari/breakout/test-v0")
    ours, _ = gymnasium.make("dt_jax/Breakout-v0").reset(seed=0)
    assert (read.image_shape, read.steps, read.returns[0]) == ((84, 84), 3, 1)
    assert np.abs(read.observations[-1] - ours.ravel().astype(int)).mean() < 3


def random_game(env, seed):
    frames, actions = [env.reset(seed=seed)[0]], np.random.default_rng(0).integers(4, size=60)
    return np.stack(frames + [env.step(action)[0] for action in actions])


def test_game_is_determined_by_seed_and_sticky_actions():
    env, sticky = (gymnasium.make(f"dt_jax/Breakout{each}-v0") for each in ("", "-Sticky"))
    first, _, again = (random_game(env, seed) for seed in (0, 1, 0))
    assert (first == again).all()
    assert (first != random_game(sticky, 0)).any()


@pytest.mark.parametrize("name", GAMES)
def test_scripted_policy_beats_random_policy(name):
    env, rng, earned = (
        gymnasium.make(GAMES[name].get_env_id()).unwrapped,
        np.random.default_rng(0),
        [],
    )
    for follows_rule in (False, True):
        env.reset(seed=0)
        before, total = env.ale.getRAM().astype(int), 0
        for _ in range(700):
            ram = env.ale.getRAM().astype(int)
            action = (
                RULES[name](ram, before, rng) if follows_rule else rng.integers(env.action_space.n)
            )
            before, total = ram, total + env.step(action)[1]
        earned.append(total)
    assert earned[1] > earned[0]
