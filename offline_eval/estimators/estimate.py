"""What every estimator returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from offline_eval.arrays import Floats


@dataclass(frozen=True)
class Gap:
    """A state and action that the target takes and the log has not seen."""

    state: str
    action: str
    share: float  # of the target's episodes, for which it is the first such pair
    never_taken: bool = False  # the logger evidently never does this

    def __str__(self) -> str:
        return f"state {self.state}, action {self.action}"


@dataclass(frozen=True)
class Estimate:
    """A policy's estimated value, E[Σ γ^t r_t] over t < horizon, and how far to trust it.

    `stderr` is the sampling error. `interval` also allows for what the log has not shown, so it
    can be wider than value ± z·stderr, and lopsided. Where the log cannot identify the value,
    `value` and `stderr` are NaN, `interval` is the worst case, and `gaps` says what is missing.
    """

    value: float
    stderr: float
    interval: tuple[float, float]
    estimator: str
    confidence: float
    horizon: int
    gamma: float
    n_episodes: int
    effective_sample_size: float  # in on-policy episodes
    pooling: str | None = None  # "all", "none" or "stretches", where a model was counted
    stretches: tuple[int, ...] = ()  # the first step of each stretch that shares counts
    unseen_share: float | None = None  # of the target's episodes that meet something unseen
    worst_case: tuple[float, float] | None = None  # the value if the unseen went worst and best
    gaps: tuple[Gap, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def identified(self) -> bool:
        return not math.isnan(self.value)


def normal_quantile(confidence: float) -> float:
    """The z for which a standard normal lies within ±z with this probability."""
    return -NormalDist().inv_cdf((1 - confidence) / 2)


def student_quantile(confidence: float, degrees: Floats) -> Floats:
    """The same for Student's t, by its expansion in 1 / degrees (SciPy is slow to import)."""
    z, inverse = normal_quantile(confidence), 1 / np.maximum(degrees, 1)
    terms = (z**2 + 1) / 4, (5 * z**4 + 16 * z**2 + 3) / 96
    third = (3 * z**6 + 19 * z**4 + 17 * z**2 - 15) / 384
    return z * (1 + inverse * (terms[0] + inverse * (terms[1] + inverse * third)))
