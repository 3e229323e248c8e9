"""Estimators that deal the episodes into folds: episode i goes to fold i mod k."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from offline_eval.arrays import Floats, Ints, ratio, runs, sum_by
from offline_eval.data.counts import Counts, merge_counts
from offline_eval.errors import InputError, check_count
from offline_eval.estimators.base import Estimator
from offline_eval.estimators.estimate import Estimate, normal_quantile
from offline_eval.estimators.model import CountedModel, Pooling, Unseen, fit_model
from offline_eval.estimators.problem import Problem
from offline_eval.estimators.tmis import TMIS, batches
from offline_eval.tabular import recursions

MAX_FOLDS = 100


class Fit(NamedTuple):
    """A fold's own counts, and the model of the other folds with its values for K policies."""

    own: Counts
    others: Counts
    model: CountedModel
    values: Floats  # (H + 1, S + 2, K)

    def q_values(self, step: int, pairs: Ints, gamma: float) -> Floats:
        """(M, K) Q̂_t at some of the log's pairs."""
        tables = (self.model.q_table(step, own, gamma) for own in self.values[step + 1].T)
        return np.array([table.ravel()[pairs] for table in tables]).T


def cross_fit(problem: Problem, folds: int, pooling: Pooling) -> Iterator[Fit]:
    """Fit a model for each fold on the others. A single fold is fitted on itself."""
    counts = fold_counts(problem, folds)
    for fold, own in enumerate(counts):
        others = merge_counts(counts[:fold] + counts[fold + 1 :] or counts)
        model = fit_model(problem.data, problem.horizon, pooling, counts=others)
        values = recursions.state_values(model, model.choices(problem.policies), problem.gamma)
        yield Fit(own, others, model, values)


def fold_counts(problem: Problem, folds: int) -> list[Counts]:
    """The counts of each fold, up to the horizon."""
    if folds > problem.data.n_episodes:
        raise InputError(f"{folds} folds need as many episodes, not {problem.data.n_episodes}")
    return [counts.before(problem.horizon) for counts in problem.data.fold_counts(folds)]


def visited(counts: Counts) -> tuple[Ints, Floats]:
    """The keys t · S·A + s·A + a that were visited, ascending, and how often."""
    keys = counts.tally.keys // (counts.n_states + 2)
    firsts, run = runs(keys)
    return keys[firsts], sum_by(run, counts.tally.visits, 0)


@dataclass(frozen=True)
class SplitTMIS(Estimator):
    """The mean of TMIS over `folds` disjoint folds of episodes (Yin and Wang, 2020).

    It has the standard error of TMIS to first order. What splitting adds shows as its distance
    from TMIS, and the interval is wider by that much.
    """

    folds: int = 2
    pooling: Pooling = "auto"
    unseen: Unseen = "impute"

    def __post_init__(self) -> None:
        TMIS(self.pooling, self.unseen)
        check_count("folds", self.folds, most=MAX_FOLDS)

    def estimate(self, problem: Problem) -> list[Estimate]:
        models = [
            fit_model(problem.data, problem.horizon, self.pooling, self.unseen, counts)
            for counts in fold_counts(problem, self.folds)
        ]
        estimates = []
        for batch in batches(problem):
            values = np.mean([_value(batch, model) for model in models], axis=0)
            wholes = TMIS(self.pooling, self.unseen).estimate(batch)
            for value, whole in zip(values.tolist(), wholes, strict=True):
                shift = value - whole.value
                below, above = whole.interval[0] + min(shift, 0), whole.interval[1] + max(shift, 0)
                estimates.append(
                    _beside(batch, whole, self.name, value, whole.stderr, below, above)
                )
        return estimates


@dataclass(frozen=True)
class DoubleRL(Estimator):
    """Double reinforcement learning (Kallus and Uehara, 2020): DR with marginal ratios for w_t,

        mean(V̂_0(s_0)) + Σ_t γ^t mean(d̂_t^π(s_t,a_t) / d̂_t^μ(s_t,a_t) · δ_t),

    where δ_t = r_t + γ V̂_{t+1}(s_{t+1}) − Q̂_t(s_t,a_t). Each fold takes Q̂ and the ratio from the
    other folds; the ratio is 0 where they have no visit.
    """

    pooling: Pooling = "auto"
    folds: int = 2

    def __post_init__(self) -> None:
        TMIS(self.pooling)
        check_count("folds", self.folds, most=MAX_FOLDS)

    def estimate(self, problem: Problem) -> list[Estimate]:
        fold_counts(problem, self.folds)
        return [each for batch in batches(problem) for each in self._run(batch)]

    def _run(self, problem: Problem) -> Iterator[Estimate]:
        n = problem.data.n_episodes
        fits = cross_fit(problem, self.folds, self.pooling)
        totals, scatters = np.sum([_corrected(problem, fit) for fit in fits], axis=0)
        quantile = normal_quantile(problem.confidence)
        for k, whole in enumerate(TMIS(self.pooling).estimate(problem)):
            # Where the ratios are 0 the model's own error is left, so TMIS's is a floor.
            value, stderr = totals[k] / n, max(math.sqrt(scatters[k]) / n, whole.stderr)
            shift, extra = value - whole.value, quantile * (stderr - whole.stderr)
            low, high = whole.interval[0] + shift - extra, whole.interval[1] + shift + extra
            yield _beside(problem, whole, self.name, float(value), stderr, low, high)


def _value(problem: Problem, model: CountedModel) -> Floats:
    values = recursions.state_values(model, model.choices(problem.policies), problem.gamma)
    return np.asarray(model.start @ values[0, :-1])


def _corrected(problem: Problem, fit: Fit) -> tuple[Floats, Floats]:
    """(K,) each: the sum of a fold's terms, and the sum of their squared errors."""
    gamma, n_pairs = problem.gamma, problem.data.n_states * problem.data.n_actions
    # The fold's own steps, as a model: it settles the next states that went unrecorded.
    own = fit_model(problem.data, fit.own.n_steps, "none", counts=fit.own)
    size = fit.own.starts.sum()
    total = size * (own.start @ fit.values[0, :-1])
    scatter = size * np.sum(recursions.start_residual(own, fit.values) ** 2, axis=0)
    keys, visits = visited(fit.others)
    forward = recursions.forward(fit.model, fit.model.choices(problem.policies))
    for seen, dynamics, visit in zip(own.visits, own.stretches, forward, strict=False):
        step, pairs = visit.step, dynamics.pairs[:-1]
        at = keys.searchsorted(step * n_pairs + pairs).clip(max=len(keys) - 1)
        logged = visits[at] * (keys[at] == step * n_pairs + pairs) / fit.others.starts.sum()
        chosen = np.array([policy.at(step).ravel()[pairs] for policy in problem.policies]).T
        weight, q = np.zeros((2, dynamics.n_cells, len(total)))
        flow = visit.occupancy[dynamics.state[:-1]] * chosen
        weight[:-1] = gamma**step * ratio(flow, logged[:, None])
        q[:-1] = fit.q_values(step, pairs, gamma)
        residual = dynamics.reward[:, None] + gamma * fit.values[step + 1, dynamics.successor]
        residual -= q[dynamics.cell]
        total += seen @ (weight * dynamics.expectation(residual))
        scatter += seen @ (
            weight**2 * (dynamics.expectation(residual**2) + dynamics.noise[:, None])
        )
    return total, scatter


def _beside(
    problem: Problem,
    whole: Estimate,
    name: str,
    value: float,
    stderr: float,
    low: float,
    high: float,
) -> Estimate:
    """An estimate that shares TMIS's gaps and notes, and is not identified where TMIS is not."""
    if not whole.identified:
        return replace(whole, estimator=name)
    interval = problem.feasible(low, high, value)
    return replace(whole, estimator=name, value=value, stderr=stderr, interval=interval)
