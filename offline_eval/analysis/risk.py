"""The distribution of a policy's return, from a true model or from a log."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offline_eval.analysis.distribution import Errors, ReturnDistribution
from offline_eval.analysis.rewards import common_unit, fit_rewards
from offline_eval.analysis.setting import over_horizon
from offline_eval.analysis.spectrum import Lattice, Returns, split
from offline_eval.arrays import Floats, Ints, ratio
from offline_eval.data.dataset import Dataset
from offline_eval.errors import check_count, check_fraction
from offline_eval.estimators.tmis import TMIS as Default
from offline_eval.estimators.estimate import Estimate
from offline_eval.estimators.model import CountedModel
from offline_eval.estimators.problem import Problem, pose
from offline_eval.tabular import recursions
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import PolicyLike

MAX_POINTS = 1 << 22
# Budgets, in numbers touched: lattice points times `Returns.widths`, summed over the steps.
_EXACT_WORK = 2e10
_MODEL_WORK = 3e8
_LOG_WORK = 2e7
_ERROR_ENTRIES = 1 << 22  # outcomes that are followed for the standard errors, times points
_NEGLIGIBLE = 1e-13  # a share of episodes


class _Survey(NamedTuple):
    """What one forward pass shows of the returns."""

    returns: Returns  # over the steps that episodes reach
    flows: list[Floats]  # (M,) a step: the chance of each outcome
    span: tuple[float, float]  # holds all but a negligible share of them
    unit: float | None  # of which they are all multiples


def return_distribution(
    source: Dataset | TabularMDP,
    policy: PolicyLike,
    gamma: float = 1.0,
    horizon: int | None = None,
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float] | None = None,
    points: int | None = None,
) -> ReturnDistribution:
    """The distribution of Σ γ^t r_t under `policy`: in a true model, or as a log shows it.

    It is exact where the discounted rewards are multiples of one unit. Otherwise it lies on a
    grid of about `points` returns (by default, as many as are cheap) and states its error.
    """
    if points is not None:
        points = check_count("points", points, least=16, most=MAX_POINTS)
    if isinstance(source, Dataset):
        problem = pose(
            source,
            [policy],
            gamma=gamma,
            horizon=horizon,
            confidence=confidence,
            reward_range=reward_range,
        )
        return distribution_from_log(problem, Default().estimate(problem)[0], points)
    mdp = over_horizon(source, horizon)
    check_fraction("confidence", confidence, closed=False)
    choices = recursions.policy_choices(mdp, [mdp.check_policy(policy)])
    survey = _survey(Returns(mdp, choices, check_fraction("gamma", gamma)))
    lattice = _lattice(survey, points or _affordable(survey.returns, _MODEL_WORK, 1024))
    return _distribution(survey, lattice, mdp.value(policy, gamma), mdp.horizon)


def distribution_from_log(
    problem: Problem, estimate: Estimate, points: int | None = None
) -> ReturnDistribution:
    """The distribution for a problem's first policy, whose default `estimate` is at hand."""
    least, most = (float(side[0]) for side in problem.return_range())
    if not estimate.identified or estimate.pooling is None:
        nothing, nan = np.empty(0), math.nan
        errors = Errors(nothing, nothing, nothing, nan, (least, most))
        return ReturnDistribution(
            nothing, nothing, nan, nan, nan, problem.horizon, problem.gamma, estimate, errors
        )
    model, rounding = fit_rewards(problem.data, problem.horizon)
    survey = _survey(Returns(model, model.choices(problem.policies[:1]), problem.gamma))
    lattice = _lattice(survey, points or _affordable(survey.returns, _LOG_WORK, 512))
    found = _distribution(survey, lattice, estimate.value, problem.horizon, rounding)
    limits = min(least, found.quantile(0)), max(most, found.quantile(1))
    errors = _errors(survey, lattice, model, estimate, limits)
    return replace(found, estimate=estimate, errors=errors)


def _distribution(
    survey: _Survey, lattice: Lattice, mean: float, horizon: int, binning: float = 0.0
) -> ReturnDistribution:
    process, gamma = survey.returns.process, survey.returns.gamma
    probs = survey.returns.probabilities(lattice)
    support, probs = lattice.points[probs > 0], probs[probs > 0]
    # Rounding up or down at random keeps the mean, and adds a variance that is known.
    rounding = noise = binned = 0.0
    for step, flow in enumerate(survey.flows):
        dynamics = process.at(step)
        binned += binning * gamma ** (2 * step) * flow.sum()
        if lattice.spacing != survey.unit:
            up = split(gamma**step * dynamics.reward, lattice.spacing)[1]
            rounding += flow @ (up * (1 - up)) * lattice.spacing**2
            noise = max(noise, float(flow @ dynamics.reward_variance > 0) * lattice.spacing**2 / 6)
    variance = float(probs @ (support - probs @ support) ** 2 - rounding - binned)
    error = math.sqrt(rounding + noise + binned)
    return ReturnDistribution(support, probs, mean, max(variance, 0.0), error, horizon, gamma)


def _survey(returns: Returns) -> _Survey:
    flows, paid = [], []
    low, high, least, most, noise = math.inf, -math.inf, 0.0, 0.0, 0.0
    for step, dynamics, occupancy, flow in recursions.forward(returns.process, returns.choices):
        if occupancy.sum() < _NEGLIGIBLE:
            break
        flows.append(flow[dynamics.cell, 0] * dynamics.prob)
        possible = flows[-1] > 0
        rewards = returns.gamma**step * dynamics.reward[possible]
        paid.append(np.unique(rewards))
        noise += returns.gamma ** (2 * step) * dynamics.reward_variance[possible].max()
        low, high = min(low, least + paid[-1][0]), max(high, most + paid[-1][-1])
        if len(going_on := rewards[~dynamics.terminal[possible]]):
            least, most = least + going_on.min(), most + going_on.max()
    returns = replace(returns, process=replace(returns.process, horizon=len(flows)))
    unit = None if noise else common_unit(np.concatenate(paid))
    reach = 8 * math.sqrt(noise)
    return _narrowed(_Survey(returns, flows, (low - reach, high + reach), unit))


def _narrowed(survey: _Survey) -> _Survey:
    """Most of the span is far too unlikely to matter. Coarse passes find the part that is not."""
    while True:
        low, high = survey.span
        lattice = _grid(survey, 64)
        if survey.unit is not None and high - low <= 2 * lattice.size * survey.unit:
            return survey
        cumulative = survey.returns.probabilities(lattice).cumsum()
        ends = lattice.points[cumulative.searchsorted([_NEGLIGIBLE, cumulative[-1] - _NEGLIGIBLE])]
        span = max(low, ends[0] - lattice.spacing), min(high, ends[1] + lattice.spacing)
        survey = survey._replace(span=span)
        if span[1] - span[0] >= (high - low) / 3:
            return survey


def _affordable(returns: Returns, work: float, least: int) -> int:
    return int(np.clip(work / returns.widths.sum(), least, 1 << 15))


def _lattice(survey: _Survey, points: int) -> Lattice:
    """The returns' own lattice if they have one that is not too large, or else a grid."""
    if survey.unit is not None:
        size = (survey.span[1] - survey.span[0]) / survey.unit
        if size <= max(min(MAX_POINTS, _EXACT_WORK / survey.returns.widths.sum()), points):
            return _covering(survey.span, survey.unit, 0)
    return _grid(survey, points)


def _grid(survey: _Survey, points: int) -> Lattice:
    low, high = survey.span
    # Each step's rounding moves a return by less than one point, either way (Hoeffding).
    steps = survey.returns.process.horizon
    margin = min(steps + 8, math.ceil(4 * math.sqrt(steps)) + 8)
    spacing = max(high - low, 1e-9 * max(abs(low), abs(high))) / max(points, 2 * margin) or 1.0
    # Whole rewards then need no rounding, and the ends of their range stay sharp.
    return _covering(survey.span, 1 / (1 // spacing) if spacing < 1 else spacing // 1, margin)


def _covering(span: tuple[float, float], spacing: float, margin: int) -> Lattice:
    from scipy.fft import next_fast_len

    first, last = math.floor(span[0] / spacing) - margin, math.ceil(span[1] / spacing) + margin
    return Lattice(spacing, first, next_fast_len(last - first + 1, real=True))


def _errors(
    survey: _Survey,
    lattice: Lattice,
    model: CountedModel,
    estimate: Estimate,
    limits: tuple[float, float],
) -> Errors:
    """Carry the sampling error of each cell, and of the start, to the masses (the delta method)."""
    points = _affordable(survey.returns, _LOG_WORK / 4, 256)
    if lattice.size > (2 if lattice.spacing != survey.unit else 8) * points:
        lattice = _grid(survey, points)
    outcomes, starts, weights = _sources(survey, model, estimate, _ERROR_ENTRIES // lattice.size)
    moves = survey.returns.residuals(lattice, outcomes, starts)
    centred = lattice.points - estimate.value
    # The mean's own standard error also allows for cells too thin to show their variance.
    weights *= max(float(ratio(estimate.stderr**2, weights @ (moves @ centred) ** 2 + 1e-20)), 1)
    cdf = moves.cumsum(axis=1)
    shortfall = (cdf.cumsum(axis=1) - cdf) * lattice.spacing
    variance = math.sqrt(weights @ (moves @ centred**2) ** 2)
    return Errors(
        lattice.points, np.sqrt(weights @ cdf**2), np.sqrt(weights @ shortfall**2), variance, limits
    )


def _sources(
    survey: _Survey, model: CountedModel, estimate: Estimate, room: int
) -> tuple[list[Ints], Ints, Floats]:
    """The outcomes of each stretch and the start states to follow, and the weight of each.

    Where there are too many, a systematic sample stands for them all, favouring those that the
    policy leans on and those with an unusual reward.
    """
    weights, sizes = [], []
    stops = (*model.first_steps[1:], model.horizon)
    for first, stop, dynamics, support in zip(
        model.first_steps, stops, model.stretches, model.support, strict=True
    ):
        if first < len(survey.flows):
            weights.append(dynamics.prob / support[dynamics.cell])
            use = sum(survey.flows[first:stop]) / dynamics.prob
            odd = (dynamics.reward - dynamics.mean_reward[dynamics.cell]) ** 2
            importance = weights[-1] * use**2 * (dynamics.prob < 1)
            sizes.append(importance * (1 + ratio(odd * importance.sum(), odd @ importance)))
    weights.append(model.start / estimate.n_episodes)
    sizes.append(weights[-1])
    size = np.sqrt(np.concatenate(sizes))
    room = min(max(room, 256), 2048)
    chance = 1.0 * (size > 0)
    if chance.sum() > room:
        chance = np.minimum(size * room / size.sum(), 1)
    chosen = np.flatnonzero((chance == 1) | (np.diff((chance % 1).cumsum() // 1, prepend=0) > 0))
    edges = np.cumsum([0, *map(len, sizes)])
    parts = np.split(chosen, chosen.searchsorted(edges[1:-1]))
    *outcomes, starts = (part - edge for part, edge in zip(parts, edges, strict=False))
    return outcomes, starts, np.concatenate(weights)[chosen] / chance[chosen]
