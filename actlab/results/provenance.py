"""What a result came from: the libraries, and the config with its data."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable

from actlab.config.builder import Builder
from actlab.config.model import BUILT_IN_DATA, Config, map_data_paths
from actlab.version import __version__


def versions() -> dict[str, str]:
    loaded: dict[str, str] = {
        name: str(sys.modules[name].__version__) for name in ("numpy", "scipy", "torch") if name in sys.modules
    }
    return {"actlab": __version__, "python": platform.python_version(), **loaded}


def _checksums(builder: Builder, name_of: Callable[[str], str]) -> dict[str, str]:
    """A name that stands for several readings has each one's checksum, in the order of the stacks."""
    found: dict[str, list[str]] = {}
    for (path, *_), dataset in builder.datasets.items():
        if path not in BUILT_IN_DATA:
            found.setdefault(name_of(path), []).append(dataset.checksum)
    return {name: " ".join(checksums) for name, checksums in found.items()}


def data_checksums(builder: Builder) -> dict[str, str]:
    """For each data file that the builder has read, its name and a checksum of its rows."""
    return _checksums(builder, os.path.basename)


def fingerprint(config: Config, builder: Builder) -> str | None:
    """Equal for two runs of one config on the same data. A Python callable can't be compared."""
    if not all(isinstance(entry.activation, str) for entry in config.entries):
        return None
    checksums = _checksums(builder, str)
    plain = map_data_paths(config.to_dict(), lambda path: checksums.get(path, ""))
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:16]
