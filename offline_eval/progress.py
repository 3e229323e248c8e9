"""Progress bars on standard error: only on a terminal, and only once work has run a second."""

from typing import NoReturn

from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str) -> "tqdm[NoReturn]":
    """Return a bar to use as a context manager and advance with `update`."""
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        delay=1.0,
        leave=False,
        disable=None,
    )
