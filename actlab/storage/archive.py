"""A record as the files of its folder. docs/results.md describes the format."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actlab.config.writer import config_text
from actlab.records.experiments import (
    LoopRecord,
    Record,
    RepairRecord,
    SweepRecord,
    TrainingRecord,
    TrialRecord,
    TuningRecord,
)
from actlab.records.findings import Finding
from actlab.records.stacks import StackResult, Training
from actlab.storage.csv_tables import write_tables


def _finding(finding: Finding) -> dict[str, Any]:
    return {key: value for key, value in asdict(finding).items() if value is not None}


def _stack_summary(stack: StackResult) -> dict[str, Any]:
    return {
        "label": stack.label,
        "engine": stack.engine,
        "healthy": stack.healthy,
        "findings": list(map(_finding, stack.findings)),
        "failing_seeds": stack.failing_seeds,
        "seed_faults": stack.seed_faults,
        "notes": list(stack.notes),
        "leaves_range": stack.leaves_range,
        "description": stack.description,
        "sites": list(stack.sites),
    }


def _training_summary(training: Training) -> dict[str, Any]:
    last = {name: float(training.median(name)[-1]) for name in ("loss", "accuracy")}
    return {
        "learning_rate": training.learning_rate,
        "diverged": list(training.diverged),
        "chance": training.chance,
        **{name: None if value != value else value for name, value in last.items()},
    }


def _loss(value: float | None) -> float | str | None:
    """JSON has no NaN or infinity, so those are written as text."""
    return value if value is None or math.isfinite(value) else str(value)


def manifest_of(record: Record) -> dict[str, Any]:
    manifest: dict[str, Any] = {
        "kind": record.kind,
        "name": record.name,
        "versions": record.versions,
        "fingerprint": record.fingerprint,
        "seed": record.seed_numbers.start,
        "seeds": len(record.seed_numbers),
        "stacks": [_stack_summary(stack) for stack in record.stacks],
        "unmet": list(record.unmet),
        "notes": list(record.notes),
        "at_layers": list(record.at_layers),
    }
    match record:
        case TrainingRecord():
            for summary in manifest["stacks"]:
                summary["training"] = _training_summary(record.trained[summary["label"]])
        case TuningRecord():
            manifest |= {**record.tuning, "tuning_keys": list(record.tuning)}
        case RepairRecord():
            edits = [{**asdict(each), "change": each.change} for each in record.edits]
            manifest.update(healthy=record.healthy, edits=edits, unhandled=record.unhandled, shapes=record.shapes)
            manifest |= {"loss_before": _loss(record.loss_before), "loss_after": _loss(record.loss_after)}
        case LoopRecord():
            findings = [{"model": label, **_finding(each)} for label in record.found for each in record.found[label]]
            manifest |= {"healthy": record.healthy, "steps": record.step_counts, "findings": findings}
        case SweepRecord():
            manifest["sweep"] = {"stacks": record.labels, "axes": record.axes, "critical": record.critical}
    if isinstance(record, TrialRecord):
        manifest |= {key: getattr(record, key) for key in record.answers}
    return manifest


def data_files(record: Record, folder: Path) -> Iterator[tuple[str, Iterable[bytes]]]:
    def from_folder(path: str) -> str:
        with suppress(ValueError):  # on another drive, only the whole path will do
            return Path(os.path.relpath(path, os.path.realpath(folder))).as_posix()
        return path

    yield "config.yaml", [config_text(record.config, from_folder).encode(errors="replace")]
    for stem, tables in record.tables().items():
        yield f"{stem}.csv", write_tables(tables)
    if isinstance(record, TrainingRecord):
        yield "drawings.json", [json.dumps([each.drawings for each in record.trained.values()]).encode()]
