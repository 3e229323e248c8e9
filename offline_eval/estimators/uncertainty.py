"""How far a value in the counted model may lie from the true one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offline_eval.arrays import Floats, ratio, sum_by
from offline_eval.estimators.coverage import Meetings
from offline_eval.estimators.estimate import normal_quantile, student_quantile
from offline_eval.estimators.model import CountedModel
from offline_eval.estimators.problem import Problem
from offline_eval.tabular import recursions
from offline_eval.tabular.recursions import Choices

# A single unseen pair that this share of episodes meets is no longer one of many small guesses.
_DECISIVE_SHARE = 0.1


class Sampling(NamedTuple):
    """The first-order sampling error of K values."""

    value: Floats  # (K,)
    influence: Floats  # (R, K) independent sources of error: the covariance is influenceᵀ influence
    variance: Floats  # (K,)
    exposure: Floats  # (K,) the discounted number of steps in a target's episode
    leverage: Floats  # (K,) how much of one such step a logged transition stands for, on average
    effective_size: Floats  # (K,)


@dataclass(frozen=True, eq=False)
class Margins:
    """What an interval adds to the sampling error of K values. Arrays are (2, K): below, above."""

    surprise: Floats  # the effect of one outcome of a kind that the log has not shown
    guesswork: Floats  # a variance, from the imputed pairs
    bias: Floats  # added in full
    n_episodes: int

    def quantile(self, confidence: float) -> float:
        return student_quantile(confidence, self.n_episodes - 1)

    def around(self, variance: Floats, confidence: float) -> Floats:
        """(2, K) How far the interval reaches below and above the value.

        An outcome that turns up z² times in an average log can be missing from this one (the
        "rule of three"), which is what keeps a rare reward from giving a zero-width interval.
        """
        missed = normal_quantile(confidence) ** 2 * self.surprise
        noise = self.quantile(confidence) * np.sqrt(variance + self.guesswork)
        return np.asarray(np.hypot(noise, missed) + self.bias)


def sampling_error(
    problem: Problem, model: CountedModel, choices: Choices, values: Floats
) -> Sampling:
    """Propagate the sampling error of every cell, and of the start, to the values.

    A cell seen N times shows only N − 1 degrees of freedom, and none at all when seen once. Each
    is given one more, with the variance that the other cells show.
    """
    n = problem.data.n_episodes
    rows = [recursions.start_residual(model, values) / np.sqrt(max(n - 1, 1))]
    unit_weights = []
    shown, freedom, exposure, load = np.zeros((4, values.shape[2]))
    visits = recursions.forward(model, choices)
    pools = recursions.sensitivities(visits, values, problem.gamma, model.stretch_at)
    for (_, dynamics, weight, residual), support in zip(pools, model.support, strict=True):
        own = [residual * np.sqrt(dynamics.prob / support[dynamics.cell])[:, None]]
        if dynamics.noise.any():
            own.append(weight * np.sqrt(dynamics.noise / support)[:, None])
        rows += own
        unit_weights.append(weight / support[:, None])
        shown += sum(_column_squares(part) for part in own)
        freedom += (support - 1) @ unit_weights[-1] ** 2
        load += support @ unit_weights[-1] ** 2
        exposure += weight.sum(axis=0)
    rows.append(np.concatenate(unit_weights) * np.sqrt(ratio(shown, freedom)))
    influence = np.concatenate(rows)
    leverage = ratio(load, exposure, 1.0)
    return Sampling(
        value=model.start @ values[0, :-1],
        influence=influence,
        variance=_column_squares(influence),
        exposure=exposure,
        leverage=leverage,
        effective_size=np.minimum(ratio(1, leverage), n),
    )


def margins(
    problem: Problem, model: CountedModel, values: Floats, sampling: Sampling, unseen: Meetings
) -> Margins:
    """Allow for outcomes that have not turned up, and for the actions that were imputed."""
    shock = _shock(problem, model, values, sampling)
    share = unseen.by_step.sum(axis=0)
    meetings = np.minimum(-np.log(np.maximum(1 - share, 1e-9)), sampling.exposure)
    # A target usually differs from the logger by being better, or worse, at most of its steps.
    logged_return, logged_steps = _logger_totals(problem)
    edge = abs(sampling.value - logged_return) / logged_steps
    decisive = np.where(unseen.by_pair >= _DECISIVE_SHARE, unseen.by_pair, 0).sum(axis=(0, 1))
    possible = problem.return_range(problem.plausible_rewards, may_end=problem.may_end)
    worst = abs(unseen.bounds(*possible) - sampling.value)
    bias = 2 * meetings * edge + _scaled(worst, ratio(decisive, share) if model.imputes else 1.0)
    concentration = np.einsum("sak,sak->k", unseen.by_pair, unseen.by_pair)
    return Margins(
        surprise=_scaled(shock, sampling.leverage),
        guesswork=_scaled(shock**2 / 4, concentration),
        bias=bias,
        n_episodes=problem.data.n_episodes,
    )


def _shock(problem: Problem, model: CountedModel, values: Floats, sampling: Sampling) -> Floats:
    """(2, K) How much worse, and better, than usual one step could turn out."""
    low, high = problem.plausible_rewards
    usual = ratio(sampling.value, sampling.exposure).clip(low, high)
    reward = np.array([usual - low, high - usual])
    middle = model.horizon // 2
    states = model.at(middle).acting
    worth = values[middle, states] if len(states) else values[middle]
    centre = worth.mean(axis=0)
    onward = np.array([centre - worth.min(axis=0), worth.max(axis=0) - centre])
    return np.asarray(np.maximum(reward, onward))


def _logger_totals(problem: Problem) -> tuple[float, float]:
    """The discounted reward, and number of steps, of the logger's average episode."""
    counts = problem.data.counts().before(problem.horizon)
    tally, size = counts.tally, counts.n_steps
    visits = sum_by(counts.step, tally.visits, size)
    ended = sum_by(counts.step, tally.visits * (counts.successor == counts.n_states), size)
    alive = np.cumprod(np.append(1, problem.gamma * (1 - ended / visits)[:-1]))
    mean_reward = sum_by(counts.step, tally.visits * tally.mean, size) / visits
    return float(alive @ mean_reward), float(alive.sum())


def _scaled(size: Floats, factor: Floats | float) -> Floats:
    """size · factor, where a factor of 0 wins over an infinite size."""
    product = np.zeros_like(size)
    np.multiply(size, factor, out=product, where=np.greater(factor, 0))
    return product


def _column_squares(matrix: Floats) -> Floats:
    return np.asarray(np.einsum("rk,rk->k", matrix, matrix))
