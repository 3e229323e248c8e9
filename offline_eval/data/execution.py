"""Running one piece of work on every part of a dataset: here, or on a Dask cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from distributed import Client

Task = TypeVar("Task")
Result = TypeVar("Result")


def run_tasks(
    work: Callable[[Task], Result], tasks: Sequence[Task], client: Client | None
) -> Iterator[Result]:
    """Yield `work(task)` for each task, in order, so that sums do not depend on who ran what."""
    if client is None:
        yield from map(work, tasks)
        return
    futures = [client.submit(work, task, pure=False) for task in tasks][::-1]
    while futures:
        yield futures.pop().result()
