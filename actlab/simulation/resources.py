"""How an experiment is carried out. None of it changes a number."""

from dataclasses import dataclass
from pathlib import Path

from actlab.config.values import whole
from actlab.errors import located
from actlab.records.measurement import Progress
from actlab.simulation.workers import ALL_CORES


@dataclass(frozen=True)
class Resources:
    workers: int  # or ALL_CORES
    progress: Progress | None = None
    partial: Path | None = None  # where a sweep keeps its finished points
    scheduler: str | None = None


def worker_count(workers: int | str | None) -> int:
    with located("workers"):
        return ALL_CORES if workers is None else int(whole(1, 1024)(workers))
