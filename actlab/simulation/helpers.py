"""Helper processes, from loky: they never import the user's script, so that needs no `__main__` guard."""

import atexit
import gc
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from multiprocessing import Pipe, get_context, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from loky import BrokenProcessPool, ProcessPoolExecutor

from actlab.errors import ActlabError
from actlab.simulation.blas import one_blas_thread

_TICK_SECONDS = 0.05
_ENVIRONMENT_LOCK = threading.Lock()
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",  # Apple's Accelerate, which threadpoolctl can't reach
    "PYTHONSAFEPATH": "1",  # a user's random.py in the working directory isn't the standard one
}

_work: Callable[..., Any]  # in a helper, what it does with each task...
_ticks: Connection  # ...and where its progress goes


class Helpers:
    """A pool whose tasks report their progress, stop when it is closed, and end if this process is killed."""

    def __init__(self, count: int, work: Callable[..., Any], fork: bool) -> None:
        self._ticks, ticking = Pipe(duplex=False)
        watching, self._alive = Pipe(duplex=False)
        self._reading = threading.Lock()
        arguments = work, ticking, watching
        self._pool = _forked(count, (*arguments, self._ticks, self._alive)) if fork else _spawned(count, arguments)

    def run(self, task: Any, tick: Callable[[int], None]) -> Any:
        """`work(task, tick)`, done by a helper. Call it from a thread other than the main one."""
        if os.name == "posix":  # helpers inherit this from the thread, so Ctrl-C can't catch one in its imports
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            future, finished = self._pool.submit(_serve, task), False
            while not finished:
                finished = bool(wait([future], _TICK_SECONDS).done)
                tick(self._progress())
            return future.result()
        except BrokenProcessPool as error:
            raise ActlabError(f"a worker process failed: {_cause(error)}. Try --workers 1.") from error

    def _progress(self) -> int:
        amount = 0
        with self._reading:
            while self._ticks.poll():
                amount += self._ticks.recv()
        return amount

    def close(self) -> None:
        with self._alive:  # if the wait is interrupted, closing this ends the helpers
            self._ticks.close()  # a task that is still running fails at its next tick
            self._pool.shutdown()


def _forked(count: int, arguments: tuple[Any, ...]) -> ProcessPoolExecutor:
    pool = ProcessPoolExecutor(count, context=get_context("fork"), initializer=_start, initargs=arguments)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # until the helpers ignore it
    try:
        pool.submit(int)  # the first task starts them, which must be before this process has other threads
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _spawned(count: int, arguments: tuple[Any, ...]) -> ProcessPoolExecutor:
    paths = os.pathsep.join(path for path in sys.path if isinstance(path, str) and path)
    environment = {**_ENVIRONMENT, "PYTHONPATH": paths}
    with _inherited(environment):  # by the trackers of semaphores, which are interpreters too
        if os.name == "posix":
            resource_tracker.ensure_running()  # if loky started it later, that would unblock Ctrl-C
        return ProcessPoolExecutor(count, initializer=_start, initargs=arguments, env=environment)


@contextmanager
def _inherited(environment: dict[str, str]) -> Iterator[None]:
    """Set variables for the processes that are started inside."""
    with _ENVIRONMENT_LOCK:
        before = {name: os.environ[name] for name in environment if name in os.environ}
        os.environ.update(environment)
        try:
            yield
        finally:
            for name in environment.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _cause(error: BaseException) -> str:
    if codes := re.search(r"exit codes of the workers are \{(.+?)\}", str(error)):
        hint = ", which the system sends when memory runs out" if "SIGKILL" in codes[1] else ""
        return f"it ended with {codes[1]}{hint}"
    return " ".join(str(error.__cause__ or error).strip('"\n ').splitlines()[-1].split())


def _start(work: Callable[..., Any], ticks: Connection, parent: Connection, *parents_ends: Connection) -> None:
    global _work, _ticks
    _work, _ticks = work, ticks
    for end in parents_ends:  # a forked copy would keep its pipe open after the parent closed it
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(200_000)  # imports make many objects and little garbage
    atexit.register(os._exit, 0)  # the run waits for a helper to end, and it has nothing to tidy
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: Connection) -> None:
    with suppress(EOFError, OSError):
        parent.recv()  # nothing is ever sent, so this waits until the other end is closed
    os._exit(1)


def _serve(task: Any) -> Any:
    unsent, due = 0, 0.0

    def tick(amount: int) -> None:
        nonlocal unsent, due
        unsent += amount
        if time.monotonic() > due:
            _ticks.send(unsent)
            unsent, due = 0, time.monotonic() + _TICK_SECONDS

    with one_blas_thread():
        result = _work(task, tick)
    _ticks.send(unsent)
    return result
