"""The result of comparing policies on one log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from offline_eval.arrays import Floats
from offline_eval.errors import InputError
from offline_eval.estimators.estimate import Estimate

LOGGER = "logging policy"


@dataclass(frozen=True)
class Difference:
    """The value of `first` minus the value of `second`."""

    first: str
    second: str
    value: float
    stderr: float
    interval: tuple[float, float]

    @property
    def significant(self) -> bool:
        """Whether the interval settles which of the two is better."""
        return self.interval[0] > 0 or self.interval[1] < 0


@dataclass(frozen=True, eq=False)
class Comparison:
    """Policies ranked by estimated value, beside the logging policy's own mean return.

    All its intervals, of values and of differences, hold at once with probability `confidence`.
    """

    estimates: Mapping[str, Estimate]  # best first; those that are not identified come last
    logger: Estimate
    confidence: float
    # (4, K + 1, K + 1): value, stderr, low and high of row minus column. The logger is last.
    _pairs: Floats = field(repr=False)

    @property
    def ranking(self) -> tuple[str, ...]:
        return tuple(self.estimates)

    @property
    def differences(self) -> tuple[Difference, ...]:
        """Each policy minus each that ranks below it."""
        names = self.ranking
        return tuple(self._at(i, j) for i in range(len(names)) for j in range(i + 1, len(names)))

    @property
    def improvements(self) -> tuple[Difference, ...]:
        """Each policy minus the logging policy."""
        return tuple(map(self.difference, self.estimates))

    def difference(self, first: str, second: str = LOGGER) -> Difference:
        """One policy minus another, by default the logging policy."""
        return self._at(self._position(first), self._position(second))

    def __getitem__(self, name: str) -> Estimate:
        return (*self.estimates.values(), self.logger)[self._position(name)]

    def _position(self, name: str) -> int:
        names = (*self.estimates, LOGGER)
        if name not in names:
            raise InputError(f"there is no policy {name!r} among {names}")
        return names.index(name)

    def _at(self, row: int, column: int) -> Difference:
        names = (*self.estimates, LOGGER)
        value, stderr, low, high = self._pairs[:, row, column].tolist()
        return Difference(names[row], names[column], value, stderr, (low, high))
