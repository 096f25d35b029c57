"""The tuned model against Hugging Face's and against a plain one."""

import functools

import chex
import jax
import numpy as np
import pytest

from dt_jax.algorithms.dt import DTAgent
from dt_jax.common.batch import Window, WindowSpec
from dt_jax.models.transformer import TransformerConfig
from dt_jax.optimizers.optimizer import Optimizer
from dt_jax.tools.huggingface.weight_names import from_torch_weights
from experiments.common import plain_dt
from tests import builders
from tests.builders import (
    CONTEXT,
    ROOT,
    create_noise,
    create_spaces,
    init_state,
    perturb_params,
    sample_test_windows,
)


class TestDecisionTransformer(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_hugging_face_weights_give_same_actions(self):
        for heads in (1, 2):
            with np.load(ROOT / "tests/fixtures/hugging_face_dt.npz") as file:
                recorded = {name[2:]: file[name] for name in file if name.startswith(f"{heads}/")}
            mask = recorded["attention_mask"] == 1
            returns, timesteps = recorded["returns_to_go"][..., 0], recorded["timesteps"]
            window = Window(recorded["states"], recorded["actions"], returns, timesteps, mask)
            spec = TransformerConfig(2, heads, 16, 0.0)
            agent = DTAgent(*create_spaces(5, 3), spec, Optimizer(0.0), 6, 6, 12)
            params = spec.fold_params(from_torch_weights(recorded, 2))

            training = self.variant(agent.predict)(params, window)
            inference = self.variant(functools.partial(agent.predict, playing=True))(params, window)
            expected = recorded["predicted"]
            chex.assert_trees_all_close(training[mask], expected[mask], atol=1e-5, rtol=0)
            chex.assert_trees_all_close(inference, expected[:, -1:], atol=1e-5, rtol=0)


def mean_loss(agent, params, window, *, fold):
    params = agent.transformer.fold_params(params) if fold else params
    return agent.loss(params, window, create_noise(len(window.mask)))[0].mean(where=window.mask)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 4])
def test_loss_and_gradient_match_reference_model(heads):
    agent, window = builders.create_dt(heads, dropout=0.0), sample_test_windows(WindowSpec(CONTEXT))
    params = perturb_params(init_state(agent).params)
    tuned = jax.jit(jax.value_and_grad(lambda p: mean_loss(agent, p, window, fold=True)))
    plain = jax.jit(jax.value_and_grad(lambda p: plain_dt.loss(p["policy"], window, heads)))
    chex.assert_trees_all_close(tuned(params), plain(params), atol=2e-6, rtol=1e-4)


@pytest.mark.slow
def test_folding_is_exact_with_dropout():
    agent, window = builders.create_dt(dropout=0.3), sample_test_windows(WindowSpec(CONTEXT))
    params = perturb_params(init_state(agent).params)
    folded, unfolded = (
        jax.jit(jax.value_and_grad(lambda p, fold=fold: mean_loss(agent, p, window, fold=fold)))
        for fold in (True, False)
    )
    chex.assert_trees_all_close(folded(params), unfolded(params), atol=2e-6, rtol=1e-4)


def test_attention_is_causal():
    agent, now = builders.create_dt(dropout=0.0), 2
    params = agent.transformer.fold_params(perturb_params(init_state(agent).params))
    window = sample_test_windows(WindowSpec(CONTEXT))
    window = window._replace(mask=window.mask | True)
    predict = jax.jit(lambda window: agent.predict(params, window, create_noise(8))[:, now])
    for field in ("returns", "observations", "actions"):
        for step in range(CONTEXT):
            changed = window._replace(**{field: getattr(window, field).at[:, step].add(1)})
            is_read = step < now or (step == now and field != "actions")
            moved = (predict(changed) != predict(window)).any(axis=1)
            chex.assert_trees_all_equal(moved, np.full(8, is_read))


@pytest.mark.slow
def test_paper_dt_has_original_size_and_initial_scales():
    agent = DTAgent(
        *create_spaces(11, 3), TransformerConfig(3, 1, 128, 0.1), Optimizer(0.0), 20, 20, 1000
    )
    policy = init_state(agent).params["policy"]
    assert sum(leaf.size for leaf in jax.tree.leaves(policy)) == 726_019
    stds = [
        policy["timestep"].std(),
        policy["trunk"]["block_0"]["expand"]["kernel"].std(),
        policy["return"]["bias"].std(),
        policy["observation"]["kernel"].std(),
    ]
    chex.assert_trees_all_close(np.array(stds), np.array([1, 0.02, 3**-0.5, 33**-0.5]), rtol=0.15)
