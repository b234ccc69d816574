"""Writing emitted code where the user asks: to a file, through a link, or into a device or pipe."""

import errno
import itertools
import os
import shutil
import time
from pathlib import Path

from actlab.errors import ActlabError
from actlab.storage.folder import writing

_READER_SECONDS = 10  # how long a pipe may take to find its reader


def is_same_file(path: Path, other: str | int) -> bool:
    """Return whether a path leads to the same file as another path or a file descriptor."""
    try:
        return os.path.samestat(os.stat(path), os.stat(other))
    except (OSError, ValueError):
        return False


def check_writable(path: Path, is_named_as_a_folder: bool) -> None:
    """Refuse, before any work, a place that can't take a file."""
    with writing(path):
        real = Path(os.path.realpath(path))
        nearest = next(each for each in (real, *real.parents) if each.exists()) if not path.exists() else path
        if is_named_as_a_folder or path.is_dir():
            raise ActlabError(f"can't write {path}: it is a folder. Name a file, such as {path / 'initial.py'}.")
        if nearest != path and not nearest.is_dir():
            raise ActlabError(f"can't write {path}: {nearest.name} is a file, not a folder")
        if not os.access(nearest, os.W_OK):
            raise ActlabError(f"can't write {path}: {os.strerror(errno.EACCES)}")


def _open_pipe(path: Path) -> int:
    deadline = time.monotonic() + _READER_SECONDS
    while time.monotonic() < deadline:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            time.sleep(0.05)
        else:
            os.set_blocking(descriptor, True)
            return descriptor
    raise ActlabError(f"can't write {path}: it is a pipe, and nothing reads from it")


def write_code(path: Path, code: bytes) -> Path | None:
    """Write the code into whatever is at the path. Return where other content was kept: NAME.1, NAME.2, ..."""
    kept = None
    with writing(path):
        if not path.exists():
            Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
        elif path.is_file() and path.read_bytes() not in (code, b""):
            names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
            kept = next(name for name in names if not os.path.lexists(name))
            shutil.copy2(path, kept)
        with open(_open_pipe(path) if path.is_fifo() else path, "wb") as file:
            file.write(code)
    return kept
