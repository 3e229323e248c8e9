"""A test of the Markov assumption: does an episode's past predict a step's outcome?

Given the state, the action and the stretch of time, nothing earlier should. Each of a few short
summaries of the past sorts the steps of a sample into classes, and the classes are compared.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from offline_eval.arrays import Floats, Ints, group_keys, ratio, sum_by
from offline_eval.data.dataset import Dataset
from offline_eval.data.episodes import Episodes
from offline_eval.estimators.model import hidden_step, logger_worth, partition_of
from offline_eval.estimators.significance import chi_square_tail, outcome_features, tempered

FALSE_ALARMS = 0.01
CLASSES = 16
_LEAST_VISITS = 8


@dataclass(frozen=True, eq=False)
class MarkovTest:
    """The p-value of "the states are Markov", and the part of the past that tells the most."""

    p_value: float
    clue: str
    explained: float  # the share of the outcomes' variance that the clue explains
    clustering: float  # the factor by which likeness within episodes raises a variance
    sample: Episodes
    classes: Ints  # (N,) the clue at each step of the sample, below CLASSES

    @property
    def rejected(self) -> bool:
        # A small log cannot give strong evidence even of an effect that would ruin the answer.
        return self.p_value < (5 if self.explained > 0.5 else 1) * FALSE_ALARMS


def markov_test(data: Dataset, horizon: int) -> MarkovTest:
    """Test a bounded sample of the log."""
    return data.cached(("markov", horizon), lambda: _test(data, horizon))


def _test(data: Dataset, horizon: int) -> MarkovTest:
    sample = data.excerpt().clipped(horizon)
    step = sample.steps()
    stretch = np.searchsorted(partition_of(data, horizon).first_steps, np.arange(horizon), "right")
    pair = sample.states.astype(np.int64) * data.n_actions + sample.actions
    _, cell = group_keys(stretch[step] * (data.n_states * data.n_actions) + pair)
    cell = np.where(step > 0, cell + 1, 0)  # A first step has no past: cell 0 is left out.
    scores, visits = _scores(data, horizon, sample, step, cell)
    varies = np.array([sum_by(cell, row**2, len(visits)) > 0 for row in scores])
    reach = np.ones(varies.shape)
    for own, row in zip(reach, scores, strict=True):
        np.maximum.at(own, cell, abs(row))
    found = []
    for clue, classes in _clues(sample, step, pair, scores):
        keys = cell * CLASSES + classes
        size = np.bincount(keys)
        entries = np.flatnonzero(size)
        owner = entries // CLASSES
        rest = 1 - size[entries] / visits[owner]
        # A cell's only class says nothing, and a crowd of tiny classes would only add noise.
        telling = (rest > 0) & ((size[entries] > 2) | (np.bincount(owner)[owner] == 2))
        entries, owner, rest = entries[telling], owner[telling], rest[telling]
        variance = size[entries] * rest
        for row, alive, farthest in zip(scores, varies, reach, strict=True):
            excess = abs(sum_by(keys, row, 0)[entries])
            degrees = float(alive[owner] @ rest)
            gain = float(tempered(excess, variance, farthest[owner]) @ rest)
            explained = float(ratio(excess**2 @ (rest / variance) - degrees, alive @ visits))
            found.append((chi_square_tail(gain, degrees), -explained, clue, classes))
    p_value, explained, clue, classes = min(found, key=lambda x: (max(x[0], 1e-9), x[1]))
    totals = np.add.reduceat(scores[:2], sample.offsets[:-1], axis=1)
    clustering = ratio((totals**2).sum(axis=1), (scores[:2] ** 2).sum(axis=1)).max()
    # The clues and the features overlap: on Markov logs they act as a third as many tries.
    p_value = min(1.0, p_value * len(found) / 3)
    return MarkovTest(p_value, clue, max(-explained, 0), max(clustering, 1), sample, classes)


def _scores(
    data: Dataset, horizon: int, sample: Episodes, step: Ints, cell: Ints
) -> tuple[Floats, Floats]:
    """(3, N) Features of each outcome, standardised within its cell; and each cell's visits."""
    successor = sample.successors(data.n_states)
    known = successor <= data.n_states
    last = step == min(horizon, data.longest) - 1
    if hidden_step(data, horizon) is not None or not known[last].all():
        known &= ~last  # Only the terminations would be left, which is no fair sample.
    features = outcome_features(logger_worth(data, horizon))[:2].take(
        successor, axis=1, mode="clip"
    )
    scores = np.vstack([sample.rewards, features])
    visits = np.bincount(cell).astype(np.float64)
    for row, weight in zip(scores, (np.ones(len(cell)), known, known), strict=True):
        size = sum_by(cell, weight, 0)
        centre = ratio(sum_by(cell, row * weight, 0), size)
        row -= centre[cell]
        row *= weight
        variance = ratio(sum_by(cell, row**2, 0), size - 1)
        usable = (variance > (1e-11 * centre) ** 2) & (size >= _LEAST_VISITS)
        usable[0] = False
        row *= np.sqrt(ratio(usable, variance))[cell]
    return scores, visits


def _clues(sample: Episodes, step: Ints, pair: Ints, scores: Floats) -> Iterator[tuple[str, Ints]]:
    """Summaries of what came before each step, as classes."""
    start = np.arange(sample.n_steps) - step
    action = sample.actions.astype(np.int64)

    def back(values: Ints, steps: int = 1) -> Ints:
        return np.where(step >= steps, np.roll(values, steps), 0)

    def so_far(values: Floats | Ints) -> Floats:
        earlier = np.cumsum(values) - values
        return np.asarray(earlier - earlier[start])

    def hashed(values: Floats | Ints) -> Ints:
        mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        return (mixed >> np.uint64(60)).astype(np.int64)

    def sign(values: Floats) -> Ints:
        return (values > 1e-9).astype(np.int64) + 2 * (values < -1e-9)

    yield "the previous action", back(action) % CLASSES
    yield "the previous state and action", hashed(back(pair))
    yield "the two previous actions", hashed(back(action) * 1009 + back(action, 2))
    yield "the first action", np.where(step > 0, action[start], 0) % CLASSES
    yield "the first state", hashed(sample.states[start])
    yield "how often each action was taken", hashed(so_far(action**3))
    usual = sum_by(step, action, 0) / np.bincount(step)
    yield "which actions were favoured", sign(so_far(action - usual[step]))
    yield "the previous outcome", back(sign(scores[0]) * 3 + sign(scores[1]))
    yield "how well earlier steps turned out", sign(so_far(scores[0])) * 3 + sign(so_far(scores[1]))
