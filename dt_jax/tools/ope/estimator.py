"""Estimates how much policies would gain over the logging one, with intervals and checks."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.stats

from dt_jax.data import segments
from dt_jax.data.episodes import Episodes
from dt_jax.rollout.trajectories import Trajectories
from dt_jax.tools.dynamics import world_model as worlds
from dt_jax.tools.dynamics.transitions import FOLDS
from dt_jax.tools.dynamics.validation import compute_rollout_errors
from dt_jax.tools.ingest.reward_functions import Reward
from dt_jax.tools.ope import diagnostics, explanation, fqe, return_estimates, step_metrics
from dt_jax.tools.ope.behavior_policy import BehaviorPolicy
from dt_jax.tools.ope.candidates import BellmanInputs, Candidate, run_policy_rollouts
from dt_jax.tools.ope.diagnostics import Visits
from dt_jax.tools.ope.user_units import UserUnits

SEED = 0  # of its simulators. Those of `env.id=learnt` have another.
_VISITS = 8192  # of the simulated steps, this many are checked
# Of a gain: the bias that all members share, which their disagreement cannot show.
_SHARED_ERROR = 0.05


Entry = dict[str, Any]  # as `dt-jax estimate --json` prints it


class Simulation(NamedTuple):
    records: list[Trajectories]  # of each ensemble member
    returns: np.ndarray  # [members, rollouts]
    reasons: list[str]  # why it is not trusted, if it is not


class Estimator:
    """Fits the dynamics model and the behavior policy once, for any number of candidates."""

    def __init__(self, dataset: Episodes, metrics: Mapping[str, Reward]) -> None:
        self._logged_return = float(
            np.mean(np.asarray(segments.select_full_length(dataset).returns))
        )
        self.world = world = worlds.fit_world_model(dataset, SEED)
        steps, logged = world.steps, np.asarray(segments.select_full_length(world.logs).returns)
        self._rollouts, self._logged = return_estimates.plan_rollouts(world), logged
        self._fitted_q = fqe.FittedQ(world.encoding, steps)

        behavior = BehaviorPolicy(world.encoding)
        clones = behavior.fit_members(steps)
        self._log_density = functools.partial(jax.jit(behavior.log_density), clones)
        self._logged_density = self._log_density(steps.states, steps.timesteps, steps.actions)
        normalizer = behavior.create_normalizer(steps.states.shape[1])
        records = run_policy_rollouts(world, self._rollouts, behavior.policy, clones, normalizer)
        returns = return_estimates.compute_returns(world, records)
        noise = np.hypot(
            self._compute_standard_error(returns),
            _compute_batched_standard_error(logged, world.logs.are_segments),
        )
        miss = returns.mean() - logged.mean()
        # What it gets wrong about the one policy whose return is known, it may about any other.
        self._bias = np.sqrt(max(miss**2 - noise**2, 0))
        resimulated = compute_rollout_errors(
            world.ensemble, world.members, steps, diagnostics.REPLAY_STEPS
        )
        reasons = [
            *diagnostics.check_episode_count(len(logged)),
            *diagnostics.check_rollout_errors(world.logs, *resimulated),
            *diagnostics.check_behavior_return(returns.mean(), noise, logged),
        ]
        self._behavior = Simulation(records, returns, reasons)
        self._units, self._metrics = UserUnits(world), metrics
        self._logged_travel = step_metrics.compute_logged_travel(self._units)
        self._logged_metrics = step_metrics.compute_logged_metrics(world.logs, metrics)
        self._behavior_metrics = step_metrics.compute_metrics(self._units, records, metrics)

    def simulate(self, candidate: Candidate) -> Simulation:
        """Rolls `candidate` out in each ensemble member, and checks the result."""
        world = self.world
        records, bellman_inputs = candidate.simulate(self._units, self._rollouts)
        returns = return_estimates.compute_returns(world, records)
        reasons = list(self._check_state_coverage(records))
        if return_estimates.is_continuing(world):
            gain = returns.mean() - self._behavior.returns.mean()
            reasons += diagnostics.check_stationarity(world, records, gain, self._logged)
        reasons += self._check_against_fqe(bellman_inputs, records)
        return Simulation(records, returns, reasons)

    def estimate(self, candidate: Candidate, baseline: Simulation | None = None) -> Entry:
        """Returns the candidate's entry. The default `baseline` is the behavior policy."""
        records, returns, reasons = self.simulate(candidate)
        reasons = [*self._behavior.reasons, *reasons]
        reasons += (f"Of the baseline: {reason}" for reason in baseline.reasons) if baseline else ()
        gains = returns - (baseline or self._behavior).returns
        # The shared error grows with the distance of either policy from the logs.
        distance = max(abs(gains.mean()), abs((returns - self._behavior.returns).mean()))
        bias = np.hypot(self._bias, _SHARED_ERROR * distance)
        low, high = self._compute_interval(gains, bias)
        verdict = "better" if low > 0 else "worse" if high < 0 else "no evidence"
        return {
            "return_mean": float(returns.mean()),
            "interval": self._compute_interval(returns, bias),
            "logged_return": self._logged_return,
            "trusted": not reasons,
            "reasons": reasons,
            "gain": float(gains.mean()),
            "gain_interval": [low, high],
            "verdict": "untrusted" if reasons else verdict,
            "metrics": self._estimate_metrics(records),
            "travel": {
                label: self._summarize_values(values, self._logged_travel[label], 0.0)
                for label, values in step_metrics.compute_travel(self._units, records).items()
            },
            "sensitivities": explanation.compute_sensitivities(self._units, candidate),
            "time_series": explanation.build_time_series(
                self._units, records[0], self._behavior.records[0]
            ),
        }

    def _estimate_metrics(self, records: list[Trajectories]) -> dict[str, Entry]:
        """As for the return, the model's error on the behavior policy widens each interval."""
        results = {}
        for name, values in step_metrics.compute_metrics(
            self._units, records, self._metrics
        ).items():
            logged, simulated = self._logged_metrics[name], self._behavior_metrics[name].mean()
            bias = np.hypot(simulated - logged, _SHARED_ERROR * (values.mean() - simulated))
            results[name] = self._summarize_values(values, logged, bias)
        return results

    def _summarize_values(self, values: np.ndarray, logged: float, bias: float) -> Entry:
        interval = self._compute_interval(values, bias)
        return {"mean": float(values.mean()), "interval": interval, "logged": logged}

    def _compute_standard_error(self, returns: np.ndarray) -> float:
        """Of the mean of `returns` [members, rollouts]. Episodes have only the logged starts."""
        starts = np.inf if return_estimates.is_continuing(self.world) else len(self._logged)
        return float(returns.mean(axis=0).std() / min(returns.shape[1], starts) ** 0.5)

    def _compute_half_width(self, returns: np.ndarray, bias: float = 0.0) -> float:
        model_uncertainty = scipy.stats.t.ppf(0.975, FOLDS - 1) * returns.mean(axis=1).std(ddof=1)
        noise = scipy.stats.norm.ppf(0.975) * np.hypot(self._compute_standard_error(returns), bias)
        return float(np.hypot(model_uncertainty, noise))

    def _compute_interval(self, values: np.ndarray, bias: float) -> list[float]:
        mean, half_width = float(values.mean()), self._compute_half_width(values, bias)
        return [mean - half_width, mean + half_width]

    def _check_state_coverage(self, records: list[Trajectories]) -> Iterator[str]:
        dataset, encoding = self.world.logs, self.world.encoding
        simulated: Trajectories = jax.tree.map(lambda *fields: np.concatenate(fields), *records)
        episodes, times = np.nonzero(np.arange(self._rollouts.steps) < simulated.lengths[:, None])
        sample_indices = np.random.default_rng(0).integers(len(episodes), size=_VISITS)
        where = episodes[sample_indices], times[sample_indices]
        visits = Visits(
            simulated.observations[where], where[1] % encoding.horizon, simulated.actions[where]
        )
        yield from list(diagnostics.check_action_support(dataset, encoding, visits.actions)) or (
            diagnostics.check_action_likelihood(
                np.asarray(self._log_density(*visits)), self._logged_density
            )
        )
        if simulated.allowed is not None:
            yield from diagnostics.check_action_masks(
                self.world, visits.actions, simulated.allowed[where]
            )
        yield from diagnostics.check_range_boundaries(
            dataset, self.world.steps, visits.states[:, : encoding.size]
        )
        if not dataset.are_segments:
            yield from diagnostics.check_horizon(
                dataset, (simulated.lengths == encoding.horizon).mean()
            )

    def _check_against_fqe(
        self, inputs: BellmanInputs, records: list[Trajectories]
    ) -> Iterator[str]:
        world = self.world
        fitted = self._fitted_q.estimate_values(inputs, world.units)
        gamma = fqe.choose_discount(world.encoding.horizon)
        returns = return_estimates.compute_first_episode_returns(world, records, gamma)
        half_width = self._compute_half_width(returns)
        logged = self._fitted_q.logged_values[segments.is_full_length(world.logs)]
        return diagnostics.check_estimator_agreement(
            returns.mean(), half_width, fitted, logged, gamma
        )


def _compute_batched_standard_error(returns: np.ndarray, are_consecutive: bool) -> float:
    """Consecutive segments of a stream are correlated, so this uses batch means."""
    if are_consecutive and len(returns) >= 100:
        returns = np.array([batch.mean() for batch in np.array_split(returns, 30)])
    return float(scipy.stats.sem(returns, ddof=0))
