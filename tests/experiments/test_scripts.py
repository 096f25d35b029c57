"""The scripts behind the published figures run, and their arithmetic is right."""

import json
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import dt_jax
from dt_jax import presets
from dt_jax.algorithms.setup import factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.common.batch import create_empty_window
from experiments import push_t, replay_dataset, twin
from experiments.benchmark import baselines, hlo, kernels, workloads
from experiments.common import plain_dt
from experiments.estimator import best, processes, truth
from experiments.estimator.tasks import tasks
from tests import builders
from tests.builders import (
    create_identity_normalizer,
    launch_process,
    require_methods,
    run_script,
    wait_for_process,
)


@pytest.mark.slow
def test_benchmark_prints_tables_and_writes_json():
    flags = ["--scale=smoke", "--repeats=1", "--out=out.json", "--only", "dt_update", "action"]
    flags += ["converted_update", "flow_action"]
    output = wait_for_process(launch_process(*flags, module="experiments.benchmark"))
    report = json.loads(Path("out.json").read_text())
    assert "| plain JAX |" in output
    assert 0 < report["dt_update"]["dt_jax"]["share"] < 1
    assert report["action"]["dt_jax"]["ms"] > 0 < report["flow_action"]["dt_jax"]["ms"]
    assert report["converted_update"]["dt, on disk"]["same_weights"]


@pytest.mark.slow
def test_accelerator_command_stops_at_deadline_and_resumes(real_data):
    flags = [f"--policies={real_data}/d4rl-policies", "--scale=smoke", "--root=.", "--seeds", "0"]
    flags += ["--set", "eval.episodes=1", "--only", "dt_hopper"]
    stopped = launch_process(*flags, "--minutes=0.002", module="experiments.accelerator")
    assert "Still to do: dt_hopper" in wait_for_process(stopped, status=3)
    output = wait_for_process(launch_process(*flags, module="experiments.accelerator"))
    result = json.loads(Path("smoke/dt_hopper/seed0/result.json").read_text())
    assert f"| averaged, seed 0 | {result['final']['normalized_score']:.3g} |" in output
    assert Path("smoke/tables.md").read_text() in output


def test_loop_kernels_include_branches_and_count_only_sliced_bytes():
    program = """
%fused (p: f32[100]) -> f32[10] {
  %p = f32[100]{0} parameter(0)
  ROOT %s = f32[10]{0} slice(%p), slice={[0:10]}
}
%due (p: f32[100]) -> f32[10] {
  %p = f32[100]{0} parameter(0)
  ROOT %a = f32[10]{0} fusion(%p), kind=kLoop, calls=%fused
}
%body (p: pred[4,8]) -> f32[10] {
  %p = pred[4,8]{1,0} parameter(0)
  %b = (bf16[200]{0}, s8[4096]{0}) custom-call(%p), custom_call_target="gemm"
  %c = f32[100]{0} bitcast(%b)
  ROOT %d = f32[10]{0} conditional(%c), branch_computations={%due}
}
ENTRY %main (p: f32[100]) -> f32[10] {
  %p = f32[100]{0} parameter(0)
  %e = f32[10]{0} fusion(%p), kind=kLoop, calls=%fused
  ROOT %f = f32[10]{0} while(%e), condition=%test, body=%body
}"""
    assert hlo.list_loop_kernels(program) == [("custom-call", 32 + 400), ("fusion", 40 + 40)]


def test_counted_flops_match_xla_minus_skipped_work():
    agent = factory.build_agent(read_config({}), create_identity_normalizer(17, 6), 1000)
    params = jax.eval_shape(agent.init, jax.random.key(0)).params["policy"]
    gradient = jax.jit(jax.grad(plain_dt.loss), static_argnums=2)
    plain = gradient.lower(params, create_empty_window(64, 20, 17, 6), 1).cost_analysis()["flops"]
    # Two thirds of the last layer's queries, and the half of attention that is masked.
    skipped = 6 * 64 * (40 * 10 * 128**2 + 128 * (180 * 120 - 140 * 61))
    counted = workloads.count_update_flops(read_config({}), folded=False)
    assert counted == pytest.approx(plain - skipped, rel=0.04)
    assert counted < plain - skipped


@pytest.mark.parametrize("method", baselines.METHODS)
def test_baseline_flops_are_most_of_xla_count(method):
    step = kernels.get_last_step(settings := read_config(presets.experiment(method, None, "paper")))
    window, noise = jax.eval_shape(
        lambda: (transitions(step.batch), builders.create_noise(step.batch))
    )

    def flops(objective):
        def loss(trained, params, window, noise):
            means = [{"value_size": 1.0}] * bool(objective.statistics)
            return objective.loss(params | trained, window, noise, *means)[0].sum()

        trained = {name: step.state.params[name] for name in objective.trains}
        lowered = jax.jit(jax.grad(loss)).lower(trained, step.state.params, window, noise)
        later = flops(objective.then) / objective.then_every if objective.then else 0
        return lowered.cost_analysis()["flops"] + later

    # XLA also counts the first and last layers, the activations, and a twin that is not read.
    assert 0.8 < baselines.update_flops(settings) / flops(step.objective) < 1


def transitions(rows):
    window = create_empty_window(rows, 1, 17, 6)
    return window._replace(
        rewards=window.returns, next_observations=window.observations, terminals=window.mask
    )


@pytest.mark.slow
def test_large_data_command_converts_and_trains():
    flags = "--gigabytes=0.002", "--files=3", "--format=parquet", "--config=dt.py:smoke"
    assert "| 0.002 GB | 20832 |" in wait_for_process(
        launch_process(*flags, module="experiments.large_data")
    )


@pytest.mark.slow
def test_scores_match_run_results(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # so that one run is compiled just as a user's is
    flags = ["--config=configs/dt_hopper.py:smoke", "eval.episodes=1", "--seeds", "4"]
    output = wait_for_process(launch_process(*flags, module="experiments.scores"))
    (path,) = Path("runs/scores").glob("*/seed4/result.json")
    result = json.loads(path.read_text())
    assert (result["seed"], result["final"]["episodes"]) == (4, 1)
    assert f"| {result['final']['normalized_score']:.3g} |" in output


@pytest.mark.slow
def test_regenerated_dataset_matches_d4rl_return(real_data, monkeypatch):
    policy_file = real_data / "d4rl-policies/hopper_medium-v2.hdf5"
    monkeypatch.setattr("sys.argv", ["twin", str(policy_file), "--out=twin.hdf5", "--steps=20000"])
    twin.main()
    episodes = dt_jax.load_dataset("twin.hdf5")
    assert 20_000 <= episodes.steps < 21_000
    assert episodes.returns.mean() == pytest.approx(1422, rel=0.12)  # the whole real set's mean


@pytest.mark.slow
@require_methods("guided_dt")
def test_guided_scripts_list_run_scores(one_device):
    written = run_script("guided.small_tasks", Path.cwd(), "--datasets=gamble")
    assert list(written["numbers"]) == ["gamble, guided_dt", "gamble, dt"]
    for row in written["numbers"].values():
        (directory,) = row["score"]["runs"]
        final = json.loads(Path(directory, "result.json").read_text())["final"]
        assert row["by seed"] == f"{final['return_mean']:.3g}"


@pytest.mark.parametrize(
    ("name", "rule"),
    [("warehouse", processes.reorder_level), ("turbine", processes.services_on_vibration)],
)
def test_optimal_policy_beats_rule_on_common_seeds(name, rule):
    task = tasks(None)[name]
    most = truth.measure_steady_state(getattr(best, name)(), task, 100)
    assert most > 1.02 * truth.measure_rule(rule, task, 100) > 0


def test_push_t_return_is_maximum_reward():
    rewards = iter([0.2, 0.7, 0.4, 0.8, 0.1])
    pendulum = gymnasium.make("Pendulum-v1")
    env = push_t.BestSoFar(gymnasium.wrappers.TransformReward(pendulum, lambda _: next(rewards)))
    env.reset(seed=0)
    assert sum(env.step([0.0])[1] for _ in range(5)) == pytest.approx(0.8)


def test_replay_dataset_continues_until_whole_buffer_has_replay_return():
    returns = np.repeat([300.0, 1500.0], [1000, 200])
    assert not replay_dataset.has_reached_returns(returns[:1100], "hopper")  # a mean of 409
    assert replay_dataset.has_reached_returns(returns, "hopper")  # 500


@pytest.mark.slow
@pytest.mark.usefixtures("one_device")
def test_replay_dataset_is_the_buffer_up_to_the_medium_return(monkeypatch, capsys):
    stop_return = 25.0  # random actions earn about 18
    monkeypatch.setitem(replay_dataset.MEDIUM_RETURNS, "hopper", stop_return)
    statistics = replay_dataset.REPLAY_STATISTICS["hopper"]._replace(mean_return=0)
    monkeypatch.setitem(replay_dataset.REPLAY_STATISTICS, "hopper", statistics)
    arguments = ["hopper", "--scale=smoke", "--out=replay.hdf5", "--set", "online.warmup_steps=500"]
    arguments += ["online.env_steps=20000", "online.parallel_episodes=1"]
    monkeypatch.setattr(sys, "argv", ["replay_dataset", *arguments])
    replay_dataset.main()
    returns = dt_jax.load_dataset("replay.hdf5").returns
    moving_means = np.convolve(returns, np.full(20, 1 / 20), "valid")
    assert moving_means[-1] >= stop_return > moving_means[:-1].max()
    assert f"| regenerated | {len(returns)} |" in capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["replay.hdf5"]
