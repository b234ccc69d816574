"""Running a sweep's batches on a Dask cluster. Queueing, and retrying a lost worker's tasks, are Dask's."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from typing import Any

from actlab.errors import ActlabError, import_extra
from actlab.version import __version__

_CONNECT_SECONDS = 3
_WORKER_SECONDS = 30  # the longest wait for a worker
_WATCH_SECONDS = 1


def _check_installed(run: Callable[..., Any], place: str, module: str) -> None:
    """`run` calls a function at that place. The function is the standard library's, so it arrives without actlab."""
    try:
        run(resolve_name, f"{module}:__name__")
        found = run(resolve_name, "actlab.version:__version__")
    except ImportError as error:
        raise ActlabError(f"{place} can't import actlab ({error}). Install actlab {__version__} there") from None
    if others := set(found.values() if isinstance(found, dict) else [found]) - {__version__}:
        raise ActlabError(f"this is actlab {__version__}, but {place} has {others.pop()}")


def _await_workers(client: Any, address: str) -> set[str]:
    if not client.nthreads():
        logging.getLogger("actlab").warning(
            "Waiting up to %d s for a Dask worker to join %s.", _WORKER_SECONDS, address
        )
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            raise ActlabError(f"the scheduler has no workers. Start one with `dask worker {address}`") from None
    return set(client.nthreads())


def _results(client: Any, work: Callable[[Any], Any], tasks: Sequence[Any], address: str) -> Iterator[Any]:
    """Each result as it comes, with an eye on the workers that come and go."""
    checked: set[str] = set()

    def watch() -> None:
        if joined := _await_workers(client, address) - checked:
            with suppress(OSError):  # it has died already, and Dask will hand its tasks on
                _check_installed(client.run, "a worker", work.__module__)
                checked.update(joined)

    _check_installed(client.run_on_scheduler, "the scheduler", work.__module__)
    watch()
    finished: SimpleQueue[Any] = SimpleQueue()
    futures = client.map(work, tasks, pure=False)
    for future in futures:
        future.add_done_callback(finished.put)
    left = len(futures)
    while left:
        try:
            yield finished.get(timeout=_WATCH_SECONDS).result()
            left -= 1
        except Empty:
            watch()


def run_on_cluster(work: Callable[[Any], Any], tasks: Sequence[Any], address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", "cluster", "--scheduler")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, AssertionError) as error:
        raise ActlabError(
            f"no Dask scheduler answers at {address} ({error}). Start one with "
            "`dask scheduler --host 127.0.0.1 --dashboard-address 127.0.0.1:8787`."
        ) from None
    with client:
        try:
            yield from _results(client, work, tasks, address)
        except (ActlabError, OSError, ImportError, CancelledError, distributed.KilledWorker) as error:
            deadline = time.monotonic() + 2 * _CONNECT_SECONDS
            while client.status == "connecting" and time.monotonic() < deadline:  # to close it now logs a traceback
                time.sleep(0.1)
            cause = error if client.status == "running" else f"the scheduler at {address} stopped answering"
            raise ActlabError(f"the cluster failed: {cause}. Finished points are kept for the next try.") from None
