"""The pieces that the tests of stationarity and of the Markov assumption share."""

import math

import numpy as np

from offline_eval.arrays import Floats


def outcome_features(worth: Floats) -> Floats:
    """(3, S + 1) The features of each successor: its worth, and two arbitrary functions."""
    return np.vstack([worth, np.random.default_rng(0).random((2, len(worth)))])


def tempered(excess: Floats, variance: Floats, reach: Floats) -> Floats:
    """excess² / variance, the χ² of a sum whose terms lie within ±reach.

    Rare outcomes give that a far heavier tail than χ² has, so large values are cut down to what
    Bennett's inequality vouches for.
    """
    gain = excess**2 / variance
    large = gain > 6
    scale = (variance / reach**2)[large]
    u = excess[large] / reach[large] / scale
    gain[large] = np.maximum(6, 2 * scale * ((1 + u) * np.log1p(u) - u))
    return gain


def chi_square_tail(statistic: float, degrees: float) -> float:
    """P(χ² > statistic), by the cube-root approximation of Wilson and Hilferty."""
    if degrees <= 0 or statistic <= 0:
        return 1.0
    variance = 2 / (9 * degrees)
    z = ((statistic / degrees) ** (1 / 3) - 1 + variance) / math.sqrt(variance)
    return math.erfc(z / math.sqrt(2)) / 2
