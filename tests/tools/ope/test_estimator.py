"""Estimates from logs alone, on processes whose returns have a closed form."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import dt_jax
from dt_jax.inference.saved_run import open_run
from dt_jax.main import main
from dt_jax.tools.dynamics import ensemble
from dt_jax.tools.dynamics.feature_encoding import FeatureEncoding
from dt_jax.tools.dynamics.transitions import TransitionNormalizer, build_transitions
from dt_jax.tools.ope import diagnostics
from dt_jax.tools.ope.logged_data import DatasetCache
from experiments.common.formats import write_hdf5
from experiments.estimator.__main__ import summary
from tests import toys
from tests.builders import create_noise, create_smoke_config

pytestmark = pytest.mark.usefixtures("one_device")
STEPS = 6


def tank_log(path, low, high, episodes=600):
    """An inflow from `low` to `high` fills a tank that loses half of its level at each step.

    Each step pays the level, and an episode starts empty.
    """
    rng, levels = np.random.default_rng(0), np.zeros((episodes, STEPS))
    flows = rng.uniform(low, high, (episodes, STEPS))
    for step in range(1, STEPS):
        levels[:, step] = levels[:, step - 1] / 2 + flows[:, step - 1]
        levels[:, step] += rng.normal(0, 0.2, episodes)
    arrays = {"obs": levels.reshape(-1, 1), "actions": flows.reshape(-1, 1)}
    ends = np.tile(np.arange(STEPS) == STEPS - 1, episodes)
    return write_hdf5(path, arrays | {"rewards": levels.ravel(), "terminals": ends, "dones": ends})


def return_of(flow):
    return sum(2 * flow * (1 - 0.5**step) for step in range(STEPS))


@pytest.fixture(scope="module")
def tank(tmp_path_factory):
    """Logs of any flow from 0 to 1, and policies that can only hold one flow each."""
    directory = tmp_path_factory.mktemp("tank")
    for flow in (0.2, 0.7, 3.0):
        source = tank_log(directory / f"{flow}.hdf5", flow - 1e-3, flow + 1e-3, 20)
        dt_jax.train(create_smoke_config("dt", data__source=source), directory / f"flow{flow}")
    tank_log(directory / "logs.hdf5", 0, 1)
    return directory


def estimate(capsys, *arguments):
    capsys.readouterr()
    assert main(["estimate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_intervals_cover_truth_and_unlogged_action_is_untrusted(tank, capsys):
    workdirs = [str(tank / f"flow{flow}") for flow in (0.7, 3.0, 0.2)]
    Path("rules.py").write_text("def steady(seen):\n    return 0.7 + 0 * seen\n")
    entries = estimate(capsys, *workdirs, "--rule=rules.py:steady", f"--data={tank}/logs.hdf5")
    assert [entry["workdir"] for entry in entries] == [*workdirs, "rules.py:steady"]
    assert entries[3]["gain"] == pytest.approx(entries[0]["gain"], abs=0.02)
    keys = {"workdir", "return_mean", "interval", "logged_return", "trusted", "reasons"}
    assert entries[0].keys() >= keys | {"gain", "gain_interval", "verdict"}
    assert [entry["verdict"] for entry in entries] == ["better", "untrusted", "worse", "better"]
    for entry, flow in zip(entries[::2], (0.7, 0.2), strict=True):
        low, high = entry["interval"]
        assert return_of(flow) - 0.5 < low < return_of(flow) < high < return_of(flow) + 0.5
        low, high = entry["gain_interval"]
        assert low < return_of(flow) - return_of(0.5) < high < low + 0.6
        assert entry["logged_return"] == pytest.approx(return_of(0.5), abs=0.15)
        assert (entry["trusted"], entry["reasons"]) == (True, [])
    assert not entries[1]["trusted"]
    assert "an action that the logs never show" in entries[1]["reasons"][0]

    assert main(["report", str(tank), "--out=report.html"]) == 0
    page = Path("report.html").read_text()
    assert f"{entries[0]['return_mean']:.4g} [" in page
    assert "an action that the logs never show" in page
    assert page.count("Simulated time series") == page.count('"Sensitivities"') == 4
    assert page.index("Verdict") < page.index("Action error")
    assert page.count("<h3>rules.py:steady") == page.count("Estimated gains") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_metrics_baseline_and_sensitivities_match_closed_form(tank, monkeypatch, capsys):
    def steady(observation):
        return 0.7

    def feedback(observation):
        return 0.7 - 0.3 * observation

    def alternating(observation, memory):
        memory["is_high"] = not memory.get("is_high")
        return 0.3 + 0.4 * memory["is_high"]

    def level(observations, actions, next_observations):
        return observations[:, 0]

    def run_estimate():
        options = {"metrics": [level], "baseline": tank / "flow0.2"}
        return dt_jax.estimate_returns(
            [steady, feedback, alternating], tank / "logs.hdf5", **options
        )

    constant, proportional, switching = entries = run_estimate()
    low, high = constant["gain_interval"]
    assert low < return_of(0.7) - return_of(0.2) < high < low + 1.2
    low, high = constant["metrics"]["level"]["interval"]
    assert low < return_of(0.7) / STEPS < high < low + 0.2
    assert [item["mean"] for item in constant["travel"].values()] == [0]
    assert [item["mean"] for item in switching["travel"].values()] == [pytest.approx(0.4, abs=1e-4)]
    assert switching["trusted"]
    assert proportional["sensitivities"][0]["slope"] == pytest.approx(-0.3, abs=1e-3)

    monkeypatch.setattr("dt_jax.training.regression.Regression._train", None)
    assert run_estimate() == entries  # from the stored networks alone
    Path("task.py").write_text("steady = lambda _: 0.7\nlevel = lambda o, a, n: o[:, 0]\n")
    flags = "--rule=task.py:steady", "--metric=task.py:level", f"--baseline={tank}/flow0.2"
    (entry,) = estimate(capsys, *flags, f"--data={tank}/logs.hdf5")
    assert entry == constant | {"workdir": "task.py:steady"}


def test_failing_metric_raises_error_before_fitting():
    with pytest.raises(dt_jax.UserError, match="The metric bad returned NaN"):
        dt_jax.estimate_returns(
            [abs], tank_log("x.h5", 0, 1), metrics={"bad": lambda o, a, n: o[:, 0] * np.nan}
        )


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_each_check_catches_faulty_dynamics_model(tank, capsys, monkeypatch):
    step = ensemble.DynamicsEnsemble.step

    def leaking(*arguments):
        outcome = step(*arguments)
        return outcome._replace(observations=outcome.observations - 0.5)

    monkeypatch.setattr(ensemble.DynamicsEnsemble, "step", leaking)
    (entry,) = estimate(capsys, tank / "flow0.7", f"--data={tank}/logs.hdf5")
    for reason in ("than its noise explains", "its actual return is", "two estimators disagree"):
        assert reason in " ".join(entry["reasons"])


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_dynamics_model_keeps_noise_categories_and_terminals():
    """A clock of 3, a level with skewed noise, and a probability of ending that the action sets."""
    rng, episodes = np.random.default_rng(0), []
    for _ in range(1500):
        actions = rng.integers(2, size=10)
        ends = rng.random(10) < 0.3 * actions
        length = ends.argmax() + 1 if ends.any() else 10
        seen = np.c_[np.arange(11) % 3, rng.exponential(size=11)]
        episode = {"obs": seen[: length + 1], "actions": actions[:length]}
        episodes.append(episode | {"rewards": np.ones(length), "terminated": ends.any()})
    logs = dt_jax.load_dataset(episodes)
    steps = build_transitions(logs, units := TransitionNormalizer.from_data(logs))
    learnt, members = ensemble.fit_ensemble(
        FeatureEncoding.from_data(logs, steps), steps, are_endings_flagged=True
    )

    def drawn(action, rows=4000):
        given = (
            units.normalize_observations(np.tile([2, 1], (rows, 1))),
            units.normalize_actions(np.full((rows, 1), action)),
        )
        outcomes = [
            learnt.step(member, *map(jnp.asarray, given), jnp.full(rows, 2), create_noise(rows))
            for member in members
        ]
        following = np.concatenate([each.observations for each in outcomes])
        following = following * units.observation_std + units.observation_mean
        return following, np.mean([each.terminated for each in outcomes])

    following, ended = drawn(0)
    np.testing.assert_allclose(following[:, 0], 0, atol=1e-5)
    shares = [0.1, 0.5, 0.9]
    expected = -np.log1p(-np.array(shares))
    np.testing.assert_allclose(np.quantile(following[:, 1], shares), expected, atol=0.2)
    assert ended < 0.02
    assert drawn(1)[1] == pytest.approx(0.3, abs=0.05)


def test_clock_and_machine_type_are_categorical_and_goal_is_not():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(60):
        seen = np.c_[np.arange(41), np.tile([rng.integers(3), rng.random()], (41, 1))]
        episodes.append({"obs": seen, "actions": rng.random(40), "rewards": np.ones(40)})
    logs = dt_jax.load_dataset(episodes)
    coding = FeatureEncoding.from_data(
        logs, build_transitions(logs, TransitionNormalizer.from_data(logs))
    )
    assert [each.columns.tolist() for each in coding.categories] == [[0], [1]]
    assert coding.continuous.tolist() == [2]


def test_range_boundary_is_flagged_unless_data_saturates():
    angles = np.random.default_rng(0).uniform(0, np.pi, (4000, 1))
    logs = dt_jax.load_dataset([{"obs": np.c_[np.sin(angles), angles], "actions": angles}])
    logs = dataclasses.replace(logs, rewards=np.zeros(4000))
    steps = build_transitions(logs, TransitionNormalizer.from_data(logs))
    for column, reasons in ((0, 0), (1, 1)):
        visited = steps.observations[:1000].copy()
        visited[:100, column] = steps.observations[:, column].max()
        assert len(list(diagnostics.check_range_boundaries(logs, steps, visited))) == reasons


def test_policy_with_unlikely_actions_is_flagged():
    logged = np.linspace(-10, 0, 1000)
    assert not list(diagnostics.check_action_likelihood(logged[::2], logged))
    (reason,) = diagnostics.check_action_likelihood(np.array([-11, -11, -1, -1]), logged)
    assert reason.startswith("In 50% of its steps")


@pytest.mark.slow
def test_run_without_env_suggests_estimate_command(capsys):
    source = write_hdf5("dial.hdf5", toys.create_dial_data(20))
    dt_jax.train(create_smoke_config("dt", data__source=source), "my run")
    assert "dt-jax estimate 'my run'" in "".join(capsys.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (toys.create_dial_data(20), "observations of size 2"),
        (toys.create_dial_data(20, rewards=False), "has no rewards"),
    ],
)
def test_mismatched_data_raises_error_before_fitting(tank, data, message, capsys):
    assert main(["estimate", str(tank / "flow0.2"), f"--data={write_hdf5('x.h5', data)}"]) == 2
    assert message in capsys.readouterr().err


def test_benchmark_counts_coverage_and_false_positives():
    entries = [
        {
            "true_gain": truth,
            "gain": gain,
            "gain_interval": [gain - 1, gain + 1],
            "verdict": verdict,
        }
        | {"truth": truth, "return_mean": gain, "interval": [gain - 4, gain + 4]}
        for truth, gain, verdict in [(0, 0.5, "no evidence"), (-1, 2, "better"), (9, 2, "better")]
    ]
    row = summary(entries)
    assert (row["gains covered"], row["returns covered"]) == ("1 of 3", 2)
    assert (row["wrongly better"], row["beside the return's"]) == (1, "0.25")


@pytest.mark.slow
def test_estimate_from_earlier_release_is_reported(tank):
    shutil.copytree(tank / "flow0.2", "run")
    stored = {"workdir": "run", "return_mean": 1.5, "interval": [1.25, 2], "logged_return": 4}
    stored |= {"trusted": True, "reasons": [], "updates": 10**6, "profiles": []}
    Path("run/estimate.json").write_text(json.dumps(stored))
    assert main(["report", "run", "--out=report.html"]) == 0
    assert "1.5 [1.25, 2]" in Path("report.html").read_text()


@pytest.mark.slow
def test_data_of_same_name_in_other_directory_is_not_reused(monkeypatch, capsys):
    for site, high in (("here", 1), ("there", 2)):
        Path(site).mkdir()
        tank_log(Path(site, "logs.hdf5"), 0, high, 20)
    monkeypatch.chdir("here")
    dt_jax.train(create_smoke_config("bc", data__source="logs.hdf5"), "run")
    assert len(DatasetCache(None, {}).load_for_run(open_run("run"), "run")) == 20
    monkeypatch.chdir("../there")
    assert main(["estimate", "../here/run"]) == 2
    assert "logs.hdf5 is not the data that ../here/run was trained on" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_common_random_numbers_cancel_in_gain_interval():
    """Each episode has its own demand, which is most of its return. More effort adds 1 a step."""
    rng, logs = np.random.default_rng(0), []
    for demand in rng.normal(0, 5, 400):
        efforts = rng.uniform(0, 2, 5)
        paid = demand + efforts + rng.normal(0, 0.3, 5)
        logs.append({"obs": np.full(6, demand), "actions": efforts, "rewards": paid})
    harder, alike = dt_jax.estimate_returns([lambda _: 1.2, lambda _: 1.0], logs)
    assert (harder["verdict"], alike["verdict"]) == ("better", "no evidence")
    low, high = harder["gain_interval"]
    assert low < 5 * 0.2 < high < low + np.ptp(harder["interval"]) / 4
