"""Progress bars on standard error: only on a terminal, and only once work has run a second."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by some units."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=description, total=total, unit=f" {unit}", unit_scale=True, delay=1.0, leave=False
    ) as bar:
        yield bar.update
