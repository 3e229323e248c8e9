"""Running one piece of work on many tasks: on this machine's threads, or on a Dask cluster."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from distributed import Client

Task = TypeVar("Task")
Result = TypeVar("Result")

# NumPy and HDF5 release the interpreter lock only part of the time, so more would not help.
_THREADS = min(os.cpu_count() or 1, 4)
_CLUSTER_TASKS = 1024


def run_tasks(
    work: Callable[[Task], Result], tasks: Sequence[Task], client: Client | None = None
) -> Iterator[Result]:
    """Yield `work(task)` for each task, in order, so that sums do not depend on who ran what."""
    if client is not None:
        yield from _in_order(partial(client.submit, work, pure=False), tasks, _CLUSTER_TASKS)
    elif len(tasks) == 1:
        yield work(tasks[0])
    else:
        with ThreadPoolExecutor(_THREADS) as pool:
            yield from _in_order(lambda task: pool.submit(work, task), tasks, 2 * _THREADS)


def _in_order(submit: Callable[[Task], Any], tasks: Sequence[Task], ahead: int) -> Iterator[Any]:
    """Keep only `ahead` tasks in flight, which bounds the results that wait in memory."""
    futures: deque[Any] = deque()
    for task in tasks:
        futures.append(submit(task))
        if len(futures) > ahead:
            yield futures.popleft().result()
    while futures:
        yield futures.popleft().result()
