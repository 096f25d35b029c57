"""What a run works out from its data and environment, before it trains."""

import dataclasses

import chex
import numpy as np
import pytest

import dt_jax
from dt_jax import UserError
from dt_jax.algorithms import registry
from dt_jax.algorithms.setup import fit_normalizer
from dt_jax.algorithms.setup.config_checks import read_config
from dt_jax.data import statistics
from dt_jax.jobs import task
from tests import toys
from tests.builders import create_random_episodes, create_smoke_config


def derive(data, name="dt", **changes):
    settings = read_config(create_smoke_config(name, data__source="given", **changes))
    found = task.load_task(settings, print, dt_jax.load_dataset(data))
    method = registry.get_method(settings.method)
    normalizer = fit_normalizer.fit_normalizer(method, settings.data, found)
    return found, normalizer, fit_normalizer.derive_target(method, None, found, normalizer)


def with_returns(returns):
    return create_random_episodes([1] * len(returns), rewards=returns)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9, -1.0])
def test_reward_scale_and_target_follow_returns(unit):
    returns = np.linspace(1, 2, 30) * unit
    _, normalizer, target = derive(with_returns(returns))
    assert 2 < np.abs(returns).max() / normalizer.reward_scale < 4
    assert target == pytest.approx(returns.max(), rel=0.1)
    assert target <= returns.max() + 1e-6 * abs(unit)


def test_outlier_sets_neither_scale_nor_target_but_single_success_does():
    outlier = with_returns([*range(1, 20), 1e6])
    assert (
        statistics.compute_reward_scale(outlier),
        statistics.find_best_return(outlier.returns),
    ) == (6, 19)
    assert "far above the rest" in statistics.list_warnings(outlier)[-1]
    sparse = with_returns([0] * 19 + [3])
    assert (
        statistics.compute_reward_scale(sparse),
        statistics.find_best_return(sparse.returns),
    ) == (1, 3)


def test_unbounded_actions_take_bounds_from_data():
    episodes = create_random_episodes([50] * 4)
    actions = episodes.actions * [1000, 0] + [5, 0.5]
    normalizer = derive(dataclasses.replace(episodes, actions=actions))[1]
    inside = normalizer.action_space.encode(actions)
    chex.assert_trees_all_close(
        np.array([inside[:, 0].min(), inside[:, 0].max()]), np.array([-1, 1.0])
    )
    chex.assert_trees_all_close(normalizer.action_space.decode(inside), actions)


@pytest.mark.parametrize(
    "stored", [[3, 5, 9, 5], [3.0, 5.0, 9.0, 5.0], [[3], [5], [9], [5]], [[0, 1], [2, -1]] * 2]
)
def test_discrete_actions_are_detected_in_any_dtype(stored):
    normalizer = derive([{"observations": np.arange(4), "actions": stored, "rewards": [1] * 4}])[1]
    rows = np.reshape(stored, (4, -1))
    back = normalizer.action_space.decode(normalizer.action_space.encode(rows))
    assert (back.tolist(), back.dtype.kind) == (rows.tolist(), "i")
    assert normalizer.action_space.choices == len(np.unique(rows, axis=0))


def test_action_type_can_be_overridden():
    def choices(actions, kind):
        data = [{"observations": [0, 1], "actions": actions, "rewards": [1, 1]}]
        return derive(data, data__actions=kind)[1].action_space.choices

    assert (choices([0, 1], "continuous"), choices([0.25, 0.5], "discrete")) == (0, 2)


def test_table_columns_match_dict_space_by_name():
    table = {"obs_noise_0": [0.25], "obs_cue": [4], "obs_noise_1": [0.5], "action": [3]}
    found = derive(table | {"reward": [0], "done": [1]}, env__id="toy/Match-v0")[0]
    assert found.episodes.observations.tolist() == [[4, 0.25, 0.5]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": np.zeros(12)}, "from 0 to 0; toy/Match-v0 takes integers from 3 to 5"),
        ({"observations": {"clue": np.ones(12), "noise": np.ones((12, 2))}}, "clue.*; .*has cue"),
        ({"observations": {"cue": np.ones(12)}}, r"size 1 \[cue\].*3 \[cue, noise \(2\)\]"),
    ],
)
def test_mismatched_data_error_names_both_spaces(change, cause):
    with pytest.raises(UserError, match=cause):
        derive(
            [toys.collect_random_episodes("toy/Match-v0", 1)[0] | change], env__id="toy/Match-v0"
        )


def test_harmful_data_properties_give_warnings():
    episodes = create_random_episodes([2] * 5, rewards=np.arange(10))
    assert statistics.list_warnings(episodes, 20) == []
    assert "far outside" in statistics.list_warnings(episodes, 100)[0]
    flat = dataclasses.replace(
        episodes, observations=episodes.observations * [1, 0, 1], rewards=np.ones(10)
    )
    constant, alike = statistics.list_warnings(flat)
    assert constant.endswith("constant: [1].")
    assert "alike" in alike
