"""A process that runs on: a store, which is paid for what it sells and pays for what it buys.

Left running, every policy earns 0 a day, less a cost of holding.
"""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import dt_jax
from dt_jax.data import bootstrap_values
from dt_jax.data.device_dataset import normalize_steps
from dt_jax.inference.saved_run import open_run
from dt_jax.main import main
from dt_jax.tools.dynamics import learned_env, world_model
from dt_jax.tools.ope.rule_policy import Rule
from tests.builders import create_smoke_config, require_methods

pytestmark = pytest.mark.usefixtures("one_device")
DAY = 10
HOLDING = 0.02


def store_stream(steps=6000, holding=HOLDING):
    rng, stock, rows = np.random.default_rng(0), 5.0, []
    for step in range(steps):
        if step % DAY == 0:
            wanted = rng.uniform(0, 10)
        action = np.clip(0.15 * (stock - wanted) + rng.normal(0, 0.4), -1, 1)
        sold = np.clip(action, stock - 10, stock)
        rows.append((step, stock, action, sold - holding * stock))
        stock -= sold
    return dict(zip(("time", "stock", "sale", "reward"), np.transpose(rows), strict=True))


def store_logs(**options):
    columns = {"observations": "stock", "actions": "sale"}
    return dt_jax.load_dataset(store_stream(**options), columns=columns, split_every=DAY)


@pytest.mark.slow
def test_returns_to_go_bootstrap_at_segment_boundary():
    logs = store_logs(holding=0)
    dt_jax.train(create_smoke_config("dt"), "run", data=logs)
    normalizer = open_run("run").normalizer
    assert logs.returns.std() > 2
    assert bootstrap_values.compute_advantages(logs, normalizer)[:-1].std() < 0.2
    # What is still to come is just the stock, which is worth its price.
    to_go = normalize_steps(logs, normalizer).returns * normalizer.reward_scale
    assert (to_go - logs.observations[:, 0])[:-DAY].std() < 0.2


def keeps_it_low(seen):
    return {"sale": np.clip(0.4 * (seen["stock"] - 2.5), -1, 1)}


def keeps_it_high(seen):
    return [np.clip(0.4 * (seen["stock"] - 7.5), -1, 1)]


def always_sells(seen):
    return 0.6


def sells_slowly(seen):
    return 0.005


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_rule_is_evaluated_in_steady_state():
    logs = store_logs()
    logs = dataclasses.replace(logs, terminated=np.arange(len(logs)) == len(logs) - 1)  # as flagged
    rules = [keeps_it_low, keeps_it_high, sells_slowly, always_sells, between_two_levels]
    low, high, slow, emptied, cycling = dt_jax.estimate_returns(rules, logs)
    for entry, stock, verdict in ((low, 2.5, "better"), (high, 7.5, "worse")):
        assert entry["verdict"] == verdict
        assert entry["return_mean"] == pytest.approx(-DAY * HOLDING * stock, abs=0.1)
        assert entry["gain"] == pytest.approx(DAY * HOLDING * (5 - stock), abs=0.15)
    assert cycling["return_mean"] == pytest.approx(-DAY * HOLDING * 4, abs=0.1)
    assert (low["workdir"], slow["verdict"]) == ("keeps_it_low", "untrusted")
    assert "has not settled in stock" in " ".join(slow["reasons"])
    assert "edge of what the logs show, mostly in stock" in " ".join(emptied["reasons"])


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda seen: seen[0], r"raised KeyError: 0\. It was given \{'stock': [\d.]+\}"),
        (lambda seen: [0, 1], r"gave \[0, 1\]\. An action has 1 numbers"),
        (lambda seen: {"sold": 1}, r"must have the fields \['sale'\]"),
        (lambda seen: None, "NaN"),
        (3, "must be a run directory or a function"),
    ],
)
def test_failing_rule_raises_error_before_model_fitting(rule, cause, capsys):
    with pytest.raises(dt_jax.UserError, match=cause):
        dt_jax.estimate_returns([rule], store_logs(steps=100))
    assert "Learning" not in capsys.readouterr().err


def between_two_levels(seen, memory):
    """It sells down to 3, and then buys up to 5, so it holds 4 on average."""
    if not 3 < seen["stock"] < 5:
        memory["sale"] = 0.4 if seen["stock"] >= 5 else -0.4
    return memory.get("sale", 0.4)


def integrates(seen, memory):
    memory["error"] = memory.get("error", 0) + seen["stock"] - 4
    return 1e-4 * memory["error"]


def every_seventh_step(seen, memory):
    memory["steps"] = memory.get("steps", 0) + 1
    return memory["steps"] % 7 == 0


@pytest.mark.parametrize("rule", [between_two_levels, integrates, every_seventh_step])
def test_rule_may_keep_state_only_in_its_memory_argument(rule):
    logs, hidden = store_logs(steps=1000), {}
    Rule("open", rule).check_stateless(logs)
    with pytest.raises(dt_jax.UserError, match="parameter `memory`"):
        dt_jax.estimate_returns([lambda seen: rule(seen, hidden)], logs)


@pytest.mark.parametrize("chance", [0.01, 0.3, 1])
def test_stochastic_rule_is_not_reported_as_stateful(chance):
    rng, logs = np.random.default_rng(0), store_logs(steps=1000)
    rule = Rule("noisy", lambda seen: seen["stock"] / 10 + (rng.random() < chance) * rng.normal())
    rule.check_stateless(logs)
    varied = rule.predict_logged_actions(logs)[:, 0] != logs.observations[:, 0].astype(float) / 10
    assert varied.mean() == pytest.approx(chance, abs=0.05)


def test_rule_without_run_requires_data(capsys):
    Path("rules.py").write_text("def idle(seen):\n    return 0\n")
    assert main(["estimate", "--rule=rules.py:idle"]) == 2
    assert "needs logs" in capsys.readouterr().err
    assert main(["estimate", "--rule=rules.py:idel", "--data=x.csv"]) == 2
    assert "Did you mean 'idle'" in capsys.readouterr().err


@require_methods("guided_dt")
@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_finetuning_runs_in_learned_env(capsys):
    """With no offline update, all that the policy learns is from the learned simulators."""
    config = dt_jax.load_config("guided_dt.py:small")
    config.env.id, config.offline.updates, config.online.env_steps = "learnt", 0, 12_000
    config.online.warmup_steps, config.data.memory, config.guidance.ramp_updates = 2000, 0, 500
    result = dt_jax.train(config, "run", data=store_logs(holding=0.1))
    assert "no estimate" in result["note"]
    policy, stock = dt_jax.load_policy("run"), 8.0
    for _ in range(60):
        stock -= np.clip(policy.act([stock])[0], stock - 10, stock)
    assert stock < 2.5

    capsys.readouterr()
    assert main(["eval", "--workdir=run"]) == 2
    assert "dt-jax estimate" in capsys.readouterr().err
    before = json.loads(Path("run/config.json").read_text())
    assert before["online"]["parallel_episodes"] > 2


def test_offline_method_learns_no_dynamics_model():
    with pytest.raises(dt_jax.UserError, match="cannot be learnt"):
        dt_jax.train(create_smoke_config("dt", env__id="learnt"), "run", data=store_logs(steps=100))


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_ensemble_disagreement_lowers_reward():
    """The logged action follows the level, so its opposite was never tried. Rewards are noise."""
    rng = np.random.default_rng(0)
    levels = rng.uniform(-1, 1, (1500, 2))
    actions = levels[:, 0] + rng.normal(0, 0.1, 1500)
    levels[:, 1] = np.sin(3 * levels[:, 0]) * actions + rng.normal(0, 0.02, 1500)
    paid = rng.normal(size=(1500, 1))
    logs = [
        {"obs": o, "actions": [a], "rewards": r}
        for o, a, r in zip(levels, actions, paid, strict=True)
    ]
    env = learned_env.create_learned_env(
        world_model.fit_world_model(dt_jax.load_dataset(logs), learned_env.SEED)
    )
    states, seen = jax.vmap(env.reset)(np.arange(1000, dtype=np.uint32)[:, None])
    step = jax.jit(jax.vmap(env.step))
    usual, untried = (step(states, sign * seen)[1].rewards.mean() for sign in (1, -1))
    assert abs(usual) < 0.2
    assert untried < -0.5
