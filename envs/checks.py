"""Checks of the options that several environments take."""

import math
import numbers

from offline_eval.errors import InputError


def check_number(
    name: str, value: object, least: float = -math.inf, most: float = math.inf
) -> float:
    """Return `value` as a finite float within the limits. `True` is a mistake here, not 1."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(value) if real else math.nan  # type: ignore[arg-type]
    if not (math.isfinite(number) and least <= number <= most):
        limits = f" from {least:g} to {most:g}" if math.isfinite(least) else ""
        raise InputError(f"{name} must be a finite number{limits}, not {value!r}")
    return number


def check_flag(name: str, value: object) -> bool:
    """Return `value` if it is true or false. Any other text would pass for true."""
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return bool(value)
