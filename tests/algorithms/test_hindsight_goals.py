"""Hindsight goals: what is drawn, how goals are named, and a task with a known answer."""

import dataclasses
import pickle

import chex
import jax
import numpy as np
import pytest

import dt_jax
from dt_jax.algorithms import registry
from dt_jax.algorithms.setup import factory
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.algorithms.setup.goals import create_goal_spec, resolve_goal_columns
from dt_jax.common.batch import WindowSpec, create_empty_window
from dt_jax.common.normalization import GoalColumns
from dt_jax.common.spaces import ActionSpace
from dt_jax.config.settings import DataConfig
from dt_jax.data.device_dataset import build_device_dataset
from dt_jax.main import main
from dt_jax.rollout.policy_step import create_empty_context
from dt_jax.runtime.devices import Replicas
from dt_jax.training.train_step import Batching, UpdatePosition, compile_updates
from tests import builders, toys
from tests.builders import create_smoke_config, require_methods
from tests.learning import load_onnx_policy, train_and_evaluate

FIELDS = (("goal", 2), ("place", 2), ("speed", 1))

pytestmark = pytest.mark.usefixtures("one_device")


def test_goal_is_uniform_over_later_observations():
    episodes = dataclasses.replace(
        builders.create_random_episodes([4, 4]),
        observations=np.float32([0, 1, 2, 3, 10, 11, 12, 13])[:, None].repeat(3, 1),
        final_observations=np.float32([[4] * 3, [14] * 3]),
    )
    spec = WindowSpec(2, hindsight=True)
    window = builders.jitted_sample(
        builders.create_device_dataset(episodes), spec, builders.create_noise(8000)
    )
    now, later = (
        np.int32(each[:, -1, 0]) for each in (window.observations, window.later_observations)
    )
    assert ((now < later) & (later <= now // 10 * 10 + 4)).all()
    shares = np.bincount(later[now == 11])[12:] / np.sum(now == 11)
    chex.assert_trees_all_close(shares, np.full(3, 1 / 3), atol=0.05)


def test_near_and_random_goals_have_their_fractions():
    places = np.arange(200, dtype=np.float32)[:, None].repeat(3, 1)
    episodes = dataclasses.replace(
        builders.create_random_episodes([100, 100]),
        observations=places,
        final_observations=places[99::100],
    )

    def drawn(**shares):
        spec, store = (
            WindowSpec(1, hindsight=True, **shares),
            builders.create_device_dataset(episodes),
        )
        window = builders.jitted_sample(store, spec, builders.create_noise(8000))
        return window.observations[:, 0, 0], window.later_observations[:, 0, 0]

    now, later = drawn(random_goal_fraction=0.4)
    assert np.mean(now // 100 != later // 100) == pytest.approx(0.2, abs=0.02)
    now, later = drawn(near_goal_fraction=1.0)
    is_early = now % 100 < 10  # with about 95 steps left, half of the goals are within 9
    assert np.mean((later - now)[is_early] < 10) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("achieved", "desired"), [("place", "goal"), ("2, 3", "goal[0],goal[1]"), ("place", "7,-2")]
)
def test_desired_goal_uses_achieved_goal_units(achieved, desired):
    columns = resolve_goal_columns(
        DataConfig(achieved_goal=achieved, desired_goal=desired), FIELDS, 5
    )
    normalizer = builders.create_identity_normalizer(5)._replace(
        observation_mean=np.arange(5.0), observation_std=np.arange(1.0, 6), goal=columns
    )
    away, there = normalizer.normalize_observations(np.array([[7, -2, 0, 0, 0], [0, 0, 7, -2, 0]]))
    window = create_empty_window(1, 1, 5, 1)._replace(observations=away[None, None])
    in_hindsight = window._replace(later_observations=there[None, None])
    chex.assert_trees_all_close(
        *map(create_goal_spec(normalizer, 0.1).get_goals, (window, in_hindsight)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("name", "achieved", "desired", "cause"),
    [
        ("rvs", "plaec", "goal", "names 'plaec'.*Did you mean 'place'"),
        ("rvs", "place", "1,2", "names 1 numbers"),
        ("rvs", "", "goal", "needs data.achieved_goal"),
        ("rvs", "achieved", "goal", "add it to data.columns.observations"),
        ("pdt", "place", "goal", "PDT takes no goal"),
        ("path_dt", "place", "goal", "one goal is the end"),
    ],
)
def test_invalid_goal_config_raises_error(name, achieved, desired, cause):
    config = create_smoke_config(name, data__achieved_goal=achieved, data__desired_goal=desired)
    with pytest.raises(dt_jax.UserError, match=cause):
        dt_jax.train(config, "run", data=toys.collect_random_episodes("toy/Errand-v0", 3))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=require_methods(n)) for n in ("rvs", "guided_dt", "dt", "iql")]
)
def test_reward_free_random_walks_teach_goal_reaching(name):
    data = toys.collect_random_episodes("toy/Errand-v0", 400)
    assert np.mean([sum(each["rewards"]) for each in data]) < 1.5
    for episode in data:
        del episode["rewards"]
    keys = {"data__achieved_goal": "place", "data__desired_goal": "goal"}
    more = {"guidance__average_rate": 0.05} if name == "guided_dt" else {}
    assert train_and_evaluate(name, "toy/Errand-v0", data, **keys, **more) > 2.5


def create_random_walks(desired=None, count=150):
    """Walks in a plane, with no rewards. An observation is nested, and may name a goal."""
    rng, logs = np.random.default_rng(0), []
    for _ in range(count):
        moves = np.clip(rng.uniform(-1, 1, 2) + 0.3 * rng.normal(size=(20, 2)), -1, 1)
        path = np.vstack([rng.uniform(-50, 50, 2), 5 * moves]).cumsum(0)
        logs.append({"observations": create_observations(path, desired), "actions": moves})
    return logs


def create_observations(places, desired=None):
    named = {"at": places} | ({} if desired is None else {"to": 0 * places + desired})
    return {name: {"x": each[..., 0], "y": each[..., 1]} for name, each in named.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "desired"),
    [
        pytest.param(name, desired, marks=require_methods(name))
        for name, desired in (("flow_pdt", ""), ("guided_dt", "3,4"), ("rvs", "to"), ("iql", ""))
    ],
)
def test_policy_accepts_goal_in_any_form(name, desired):
    logged = np.array([3.0, 4.0]) if desired == "to" else None
    config = create_smoke_config(name, data__achieved_goal="at", data__desired_goal=desired)
    dt_jax.train(config, "run", data=create_random_walks(logged, 10))
    seen, batch = create_observations(np.ones(2), logged), dt_jax.load_policy("run", batch=2)

    def action(**given):
        policy = dt_jax.load_policy("run")
        policy.reset(**given)
        return pickle.loads(pickle.dumps(policy)).act(seen)

    there = action(goal=[900, -400])
    assert not np.allclose(there, action(goal=[-900, 400]))
    for form in ({"y": -400, "x": 900}, {"at": {"x": 900, "y": -400}}):
        chex.assert_trees_all_equal(action(goal=form), there)
    batch.reset(goal={"x": [900, 3], "y": [-400, 4]})
    chex.assert_trees_all_close(batch.act([seen, seen])[0], there, atol=1e-5)
    for wrong in ([1], [1, 2, 3, 4], [1, np.nan], {"x": 1}, {"x": 1, "z": 2}, "north"):
        with pytest.raises(dt_jax.UserError, match="2 finite numbers, for at/x, at/y"):
            action(goal=wrong)

    assert main(["export", "--workdir=run"]) == 0
    exported = load_onnx_policy("run/policy.onnx")
    chex.assert_trees_all_close(exported(seen, 0, goal=[900, -400]), there, atol=1e-4)
    unaimed = load_onnx_policy("run/policy.onnx")(seen, 0)
    if desired:
        chex.assert_trees_all_close(action(), action(goal=[3, 4]), unaimed, atol=1e-4)
        return
    assert np.isnan(unaimed).all()
    with pytest.raises(dt_jax.UserError, match="needs a goal"):
        action()


@pytest.mark.slow
def test_missing_or_unsupported_goal_raises_error():
    data = toys.collect_random_episodes("toy/Errand-v0", 3)
    with pytest.raises(dt_jax.UserError, match=r"data\.desired_goal is required"):
        config = create_smoke_config("rvs", data__achieved_goal="place", env__id="toy/Errand-v0")
        dt_jax.train(config, "run", data=data)
    dt_jax.train(create_smoke_config("rvs"), "run", data=data)
    with pytest.raises(dt_jax.UserError, match="learned no goals"):
        dt_jax.load_policy("run").reset(goal=[1])


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_constant_desired_goal_generalizes_to_other_goals():
    changes = {"offline__updates": 600, "rvs__width": 64, "optimizer__batch_size": 64}
    config = create_smoke_config(
        "rvs", data__achieved_goal="at", data__desired_goal="to", **changes
    )
    config.optimizer.learning_rate = 3e-3
    error = dt_jax.train(config, "run", data=create_random_walks(np.array([10.0, -10.0])))[
        "held_out"
    ]
    assert error["action_rmse"] < 0.7 * error["mean_action_rmse"]
    policy = dt_jax.load_policy("run", batch=20)
    places, goals = np.random.default_rng(1).uniform(-50, 50, (2, 20, 2))
    for _ in range(20):
        places += 5 * policy.act(create_observations(places, goals))
    assert np.linalg.norm(places - goals, axis=1).mean() < 15  # standing still leaves about 50


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["odt", "cql", "bear", "brac", "td3_bc", "rebrac", "qr_dqn", "rem"]
)
def test_every_phase_of_reward_based_method_accepts_goals(name):
    """Only the shapes are checked, with stacked observations where the method takes them."""
    method = registry.get_method(name)
    changes = {"data__frame_stack": 1 + method.takes_images, "data__achieved_goal": "0,2"}
    settings = read_config(create_smoke_config(name, **changes))
    normalizer = builders.create_identity_normalizer()._replace(goal=GoalColumns(np.array([0, 2])))
    episodes = builders.create_random_episodes([5])
    if not method.takes_continuous:
        normalizer = builders.create_identity_normalizer(action_size=1)._replace(
            goal=normalizer.goal, action_space=ActionSpace.discrete(2)
        )
        episodes = dataclasses.replace(episodes, actions=np.ones((5, 1)))
    agent, phases = factory.build_phases(settings, normalizer, 5, 5)
    state, store = (
        jax.eval_shape(agent.init, jax.random.key(0)),
        build_device_dataset(episodes, normalizer, "length"),
    )
    for phase in phases:
        block = compile_updates(phase.objective, Batching(2, 2), 1, Replicas(tuple(jax.devices())))
        after = block.trace((state,), (store,), (UpdatePosition(*np.uint32([0, 0, 0])),)).out_info[
            0
        ][0]
        chex.assert_trees_all_equal_shapes(after, state)
        memory = create_empty_context(phase.policy, normalizer, 3)
        chosen = jax.eval_shape(phase.policy.choose, state.params, memory, builders.create_noise(3))
        chex.assert_trees_all_equal_shapes(chosen, memory)
