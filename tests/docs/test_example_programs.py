"""The programs in `examples/`, at smoke scale."""

import runpy
import sys
from pathlib import Path

import chex
import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest

import dt_jax
from dt_jax.main import main
from tests.builders import create_smoke_config

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_optax_loop_lowers_loss_and_saves_trained_params(run_example):
    names = run_example("train_dt_with_optax.py", "smoke")
    inputs = next(names["batches"]), jax.random.key(0)
    losses = [names["compute_loss"](p, *inputs) for p in (names["params"], names["model"].params)]
    assert losses[0] < losses[1]
    chex.assert_trees_all_equal(dt_jax.load_model("runs/dt_optax").params, names["params"])
    assert np.isfinite(names["evaluation"]["normalized_score"])


@pytest.mark.usefixtures("own_registry")
def test_rotary_variant_trains_and_deploys_its_block(run_example):
    names = run_example("rotary_dt.py", "smoke")
    model = dt_jax.load_model("runs/rotary_dt")
    assert model.module.block is names["RotaryBlock"]
    base = dt_jax.create_model(create_smoke_config("dt_hopper"))
    assert model.normalizer.reward_scale == base.normalizer.reward_scale

    assert main(["export", "--workdir=runs/rotary_dt", "--out=rotary.onnx"]) == 0
    assert onnxruntime.InferenceSession("rotary.onnx").get_outputs()
    batch = next(dt_jax.iterate_batches(model, model.config.data.source, batch_size=2))
    rotary, plain = (
        module.apply({"params": model.params}, batch)
        for module in (model.module, model.module.clone(block=base.module.block))
    )
    assert not np.allclose(rotary, plain, atol=1e-7, rtol=0)


def test_mjx_returns_match_gymnasium(run_example):
    dt_jax.save_model(dt_jax.create_model(create_smoke_config("dt_hopper")), "run")
    names = run_example("mjx_rollouts.py", "run", "5")
    assert len(set(names["returns"].tolist())) == 16
    policy, env = dt_jax.load_policy("run"), gymnasium.make("dt_jax/Hopper-D4RL-v0").unwrapped
    keys = jax.random.split(jax.random.key(0), 16)
    for key, actual in zip(keys[:4], names["returns"], strict=False):
        state, observation = jax.device_get(names["env"].reset(jax.random.split(key)[1]))
        assert np.abs(state.position - env.init_qpos).max() <= 0.005
        env.reset(seed=0)
        env.set_state(state.position.astype(float), state.velocity.astype(float))
        policy.reset()
        rewards = [0.0]
        for _ in range(5):
            observation, reward, *_ = env.step(policy.act(observation, rewards[-1]))
            rewards.append(reward)
        assert float(actual) == pytest.approx(sum(rewards), abs=2e-3)


def test_attention_figure_is_written(run_example):
    dt_jax.save_model(dt_jax.create_model(create_smoke_config("pdt_hopper")), "run")
    names = run_example("plot_attention_and_latents.py", "run")
    assert names["latents"].shape == (256, names["model"].config.pdt.latent_size)
    assert Path("attention_and_latents.png").read_bytes().startswith(b"\x89PNG")


def test_pdt_finetunes_from_its_pretrained_run(run_example):
    names = run_example("pretrain_and_finetune_pdt.py", "smoke")
    assert names["pretrained"]["env_steps"] == 0 < names["finetuned"]["env_steps"]
    assert names["finetuned"]["pretraining"]["updates"] == names["pretrained"]["updates"]


def test_checkpoint_evaluation_agrees_with_gymnasium_loop(run_example):
    dt_jax.save_model(dt_jax.create_model(create_smoke_config("dt_hopper")), "run")
    names = run_example("evaluate_checkpoint.py", "run", "4")
    assert names["evaluation"]["episodes"] == 4
    assert names["episode_return"] == pytest.approx(names["evaluation"]["return_mean"], rel=0.5)


def test_pmap_step_matches_whole_batch_on_one_device(run_example, monkeypatch):
    config = create_smoke_config("dt_hopper", model__dropout=0.0)
    monkeypatch.setattr(dt_jax, "load_config", lambda name: config)
    names = run_example("train_dt_with_pmap.py", "smoke")
    model, params, shards = (names[name] for name in ("model", "params", "shards"))
    assert names["device_count"] == 8
    batch = jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), shards)

    def compute_loss(params):
        actions = model.module.apply({"params": params}, batch)
        return jax.numpy.square(actions - batch.actions).mean(where=batch.mask[..., None])

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(params)
    _, state, actual = names["train_step"](params, names["optimizer"].init(params), shards, 0)
    chex.assert_trees_all_close(actual, loss, rtol=1e-5)
    first_moments = jax.tree.map(lambda gradient: 0.1 * gradient, gradients)
    chex.assert_trees_all_close(state[0].mu, first_moments, atol=1e-6)


def test_mjx_config_and_mjx_env_argument_give_same_evaluation():
    config = create_smoke_config("dt_hopper_mjx")
    final = dt_jax.train(config, "run")["final"]
    assert final["backend"] == "mjx"
    env = dt_jax.make_mjx_env(config.env.id)
    assert dt_jax.train(create_smoke_config("dt_hopper"), "copy", env=env)["final"] == final
