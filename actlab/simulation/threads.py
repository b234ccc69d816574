"""Running tasks on threads, each with one BLAS thread, with progress and a prompt stop."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from actlab.results import Progress

T = TypeVar("T")
R = TypeVar("R")


class _Stopped(Exception):
    """Raised inside a task whose result is no longer wanted."""


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _prepare() -> Any:
    # Freeing one large block teaches glibc to keep freed memory. Otherwise each layer's arrays go back
    # to the system, and page faults cost as much as the arithmetic.
    np.empty(31 * 2**20, np.uint8)
    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS threads would change the rounding, and fight ours for the cores."""
    with _prepare().limit(limits=1, user_api="blas"):
        yield


def run_tasks(
    work: Callable[[T, Callable[[int], None]], R],
    tasks: Sequence[T],
    workers: int,
    total: int,
    progress: Progress | None,
) -> Iterator[R]:
    """Yield `work(task, tick)` for each task, in order. The ticks add up to `total`."""
    done, lock, stop = 0, threading.Lock(), threading.Event()

    def tick(amount: int) -> None:
        nonlocal done
        if stop.is_set():
            raise _Stopped
        if progress:
            with lock:
                done += amount
                progress(done, total)

    with one_blas_thread():
        if workers == 1 or len(tasks) == 1:
            yield from (work(task, tick) for task in tasks)
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(workers) as pool:
            try:
                yield from pool.map(lambda task: work(task, tick), tasks)
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
