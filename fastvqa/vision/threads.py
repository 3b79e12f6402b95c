"""Pools of threads that work ahead of whoever reads their results."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order, while the pool works on at most `ahead` of the next ones.

    The pool is shut down at the end. If the reader stops early, work that has not started is dropped.
    """
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def single_core_workers() -> ThreadPoolExecutor:
    """Return a pool with a worker for each of torch's threads. A worker runs torch's operators alone."""
    threads = torch.get_num_threads()
    return ThreadPoolExecutor(threads, initializer=_use_one_core, initargs=(threads,))


def _use_one_core(default_threads: int) -> None:
    """Make torch run this thread's operators on this thread alone, and leave all other threads as they are."""
    torch.get_num_threads()  # a thread's first use of torch gives it the default, which would undo the next line
    torch.set_num_threads(1)
    # That call also set the default for threads that start later, such as a server's. Another thread puts it back.
    restoring = threading.Thread(target=torch.set_num_threads, args=[default_threads])
    restoring.start()
    restoring.join()
