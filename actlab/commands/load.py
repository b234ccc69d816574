"""`load`: a saved result, as it was."""

from pathlib import Path

from actlab.results.kinds import RESULT_TYPES, PathLike, Result
from actlab.storage.loading import read_record


def load(folder: PathLike) -> Result:
    """Open a result folder."""
    kind, fields = read_record(Path(folder))
    return RESULT_TYPES[kind](**fields)
