"""Running blocking jobs on several cores, with the results and errors of a sequential loop."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from operator import call
from typing import NoReturn

_MAX_THREADS = 4
"""Bounds the memory of the pending results. A reader has two such stages, which overlap."""


def run_in_order[T](jobs: Iterable[Callable[[], T]]) -> Generator[T]:
    """Yield the result of each of `jobs`, while threads run the next few.

    A single job runs in the calling thread, so a small input starts no thread. An error of `jobs`
    itself is raised after the results of the earlier jobs. Closing the generator waits for the
    running jobs. Only jobs that release the GIL, as Arrow's functions do, run in parallel.
    """
    jobs = _defer_error(jobs)
    first_jobs = list(islice(jobs, 2))
    if len(first_jobs) < 2:
        yield from map(call, first_jobs)
        return
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS)
    executor = ThreadPoolExecutor(thread_count, "packtrain-file")
    try:
        futures = map(executor.submit, chain(first_jobs, jobs))
        pending = deque(islice(futures, thread_count))
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield result
    finally:
        executor.shutdown(cancel_futures=True)


def _defer_error[T](jobs: Iterable[Callable[[], T]]) -> Iterator[Callable[[], T]]:
    """Yield `jobs`, and then a job that raises any error of their iteration."""
    try:
        yield from jobs
    except Exception as error:
        yield partial(_raise_error, error)


def _raise_error(error: Exception) -> NoReturn:
    raise error
