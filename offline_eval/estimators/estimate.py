"""What every estimator returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist


@dataclass(frozen=True)
class Gap:
    """A state and action at which the target acts and the log has little or nothing."""

    state: str
    action: str | None  # None: the log has no action at all in this state
    share: float  # of the target's episodes that go through it, at most 1
    visits: int
    never_taken: bool = False  # the logger evidently never does this

    def __str__(self) -> str:
        return f"state {self.state}" + ("" if self.action is None else f", action {self.action}")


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
