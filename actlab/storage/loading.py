"""A folder of any released format as the fields of its record."""

import itertools
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from actlab.config.model import map_data_paths
from actlab.errors import ActlabError
from actlab.records import columns
from actlab.records.experiments import TrialRecord
from actlab.records.findings import Command, Finding
from actlab.records.measurement import Histogram, Steps
from actlab.records.repairs import Edit
from actlab.records.stacks import StackResult, Training
from actlab.records.tables import Row
from actlab.scaled import Scaled
from actlab.storage.csv_tables import Cells, as_text, read_scaled, read_tables, read_value
from actlab.storage.folder import FORMAT, MANIFEST, read_manifest
from actlab.storage.migrations import migrate

Fields = dict[str, Any]


@dataclass(frozen=True)
class _Folder:
    path: Path
    manifest: Mapping[str, Any]

    def read(self, name: str) -> bytes:
        content = (self.path / Path(name).name).read_bytes().replace(b"\r\n", b"\n")  # as git may check it out
        if zlib.crc32(content) != self.manifest["files"][name]:
            raise ValueError(f"{name} has changed since it was written")
        return content

    @cached_property
    def _tables(self) -> dict[str, dict[str, Cells]]:
        return {name: read_tables(self.read(name)) for name in self.manifest["files"] if name.endswith(".csv")}

    def cells(self, stem: str, label: str) -> Cells:
        return self._tables[f"{stem}.csv"][as_text(label)]

    def has(self, stem: str, label: str) -> bool:
        return as_text(label) in self._tables.get(f"{stem}.csv", ())

    def numbers(self, stem: str, label: str, names: Sequence[str], *shape: int) -> dict[str, Scaled]:
        cells = self.cells(stem, label)
        return {name: read_scaled(cells[name]).reshape(*shape, -1) for name in names}


def _histograms(cells: Cells) -> tuple[Histogram, ...]:
    found = []
    places = list(zip(cells["quantity"], cells["layer"], strict=True))
    for (quantity, layer), group in itertools.groupby(range(len(places)), places.__getitem__):
        rows = list(group)
        edges = np.array([cells["left"][rows[0]], *(cells["right"][row] for row in rows)], float)
        counts = np.array([int(cells["count"][row]) for row in rows])
        found.append(Histogram(quantity, int(layer) if layer else None, edges, counts, int(cells["exponent"][rows[0]])))
    return tuple(found)


def _steps(folder: _Folder, label: str) -> Steps | None:
    if not folder.has("sites", label):
        return None
    cells = folder.cells("sites", label)
    return Steps(
        tuple(map(int, cells["layer"])), tuple(cells["site"]), folder.numbers("sites", label, columns.SITE_COLUMNS)
    )


def _finding(written: Mapping[str, Any]) -> Finding:
    step = written["next"]
    return Finding(**{**written, "next": Command(step) if step.startswith(("actlab ", "actlab.")) else step})


def _stack(folder: _Folder, summary: Mapping[str, Any]) -> StackResult:
    label = summary["label"]
    return StackResult(
        label,
        summary["engine"],
        summary["description"],
        folder.numbers("layers", label, columns.LAYER_COLUMNS),
        folder.numbers("seeds", label, columns.SEED_COLUMNS, folder.manifest["seeds"]),
        _histograms(folder.cells("histograms", label)),
        summary["healthy"],
        tuple(map(_finding, summary["findings"])),
        tuple(summary["notes"]),
        summary["leaves_range"],
        tuple(summary["sites"]),
        _steps(folder, label),
        summary.get("seed_faults", {}),
    )


def _training(folder: _Folder) -> Fields:
    trained = {}
    for stack, drawings in zip(folder.manifest["stacks"], json.loads(folder.read("drawings.json")), strict=True):
        numbers = folder.numbers("training", stack["label"], columns.TRAINING_COLUMNS, folder.manifest["seeds"])
        curves, summary = {name: column.floats() for name, column in numbers.items()}, stack["training"]
        diverged = tuple(summary["diverged"])
        trained[stack["label"]] = Training(summary["learning_rate"], curves, diverged, summary["chance"], drawings)
    return {"trained": trained}


def _parameters(folder: _Folder, label: str) -> list[Row]:
    if "parameters.csv" not in folder.manifest["files"]:
        return []
    cells = folder.cells("parameters", label)
    rows = zip(*(cells[column] for column in columns.PARAMETER_COLUMNS), strict=True)
    read = ((name.removeprefix("'"), shape, *map(read_value, sizes), status) for name, shape, *sizes, status in rows)
    return [dict(zip(columns.PARAMETER_COLUMNS, row, strict=True)) for row in read]


def _edit(written: dict[str, Any]) -> Edit:
    del written["change"]
    details = {key: tuple(each) if isinstance(each, list) else each for key, each in written["details"].items()}
    written.update(rows=written["rows"] and tuple(written["rows"]), details=details)
    return Edit(**written)


def _repair(folder: _Folder) -> Fields:
    manifest = folder.manifest
    losses = {key: manifest.get(key) for key in ("loss_before", "loss_after")}
    return {
        **{key: None if value is None else float(value) for key, value in losses.items()},
        "edits": [_edit(each) for each in manifest["edits"]],
        "unhandled": manifest["unhandled"],
        "shapes": manifest["shapes"],
        "parameter_tables": {stack["label"]: _parameters(folder, stack["label"]) for stack in manifest["stacks"]},
    }


def _sweep(folder: _Folder) -> Fields:
    summary, rows = folder.manifest["sweep"], []
    for label in summary["stacks"]:
        cells = folder.cells("sweep", label)
        for index, point in enumerate(itertools.product(*summary["axes"].values())):
            measured = {name: read_value(cells[name][index]) for name in (*columns.SWEEP_COLUMNS, *columns.SWEEP_BANDS)}
            rows.append({"stack": label, **dict(zip(summary["axes"], point, strict=True)), **measured})
    return {"axes": summary["axes"], "rows": rows, "critical": summary["critical"]}


def _run_rows(folder: _Folder, stem: str, label: str) -> list[Row]:
    def value(name: str, cell: str) -> Any:
        return (
            cell.removeprefix("'") if name == "site" else None if not cell else (int if name == "step" else float)(cell)
        )

    names = columns.RUN_TABLES[stem]
    rows = zip(*(folder.cells(stem, label)[name] for name in names), strict=True) if folder.has(stem, label) else ()
    return [
        {"stack": label, **{name: value(name, cell) for name, cell in zip(names, row, strict=True)}} for row in rows
    ]


def _loop(folder: _Folder) -> Fields:
    steps, found = folder.manifest["steps"], [dict(each) for each in folder.manifest["findings"]]
    models = [each.pop("model") for each in found]
    by_model = {label: [each for each, model in zip(found, models, strict=True) if model == label] for label in steps}
    return {
        "step_counts": steps,
        "found": {label: tuple(map(_finding, written)) for label, written in by_model.items()},
        "verdict": folder.manifest["healthy"],
        "rows": {
            stem: [row for label in steps for row in _run_rows(folder, stem, label)] for stem in columns.RUN_TABLES
        },
    }


def _trial(folder: _Folder) -> Fields:
    own = {key: folder.manifest[key] for key in TrialRecord.answers}
    return _loop(folder) | own | {"rate_range": own["rate_range"] and tuple(own["rate_range"])}


def _own_fields(folder: _Folder) -> Fields:
    """Return the fields that this kind of record adds to a run's."""
    manifest = folder.manifest
    if manifest["kind"] == "tuning":
        return {"tuning": {key: manifest[key] for key in manifest["tuning_keys"]}}
    if manifest["kind"] == "probe":
        return {"parameters": _parameters(folder, manifest["stacks"][0]["label"])}
    readers = {"training": _training, "repair": _repair, "sweep": _sweep, "monitor": _loop, "trial": _trial}
    return {} if manifest["kind"] == "run" else readers[manifest["kind"]](folder)


def _shared(folder: _Folder) -> Fields:
    manifest, config = folder.manifest, yaml.safe_load(folder.read("config.yaml"))
    return {
        "name": manifest["name"],
        "config": map_data_paths(config, lambda path: os.path.abspath(folder.path.resolve() / path)),
        "seed_numbers": range(manifest["seed"], manifest["seed"] + manifest["seeds"]),
        "versions": manifest["versions"],
        "fingerprint": manifest["fingerprint"],
        "unmet": tuple(manifest["unmet"]),
        "notes": tuple(manifest["notes"]),
        "stacks": tuple(_stack(folder, summary) for summary in manifest["stacks"]),
        "at_layers": tuple(manifest.get("at_layers", ())),
    }


def read_record(path: Path) -> tuple[str, Fields]:
    """The kind of record that the folder holds, and its fields."""
    manifest = read_manifest(path)
    if manifest is None or "stacks" not in manifest:
        raise ActlabError(f"{path} isn't the result of an actlab run: it has no readable {MANIFEST} with stacks")
    if manifest["format"] not in range(1, FORMAT + 1):
        raise ActlabError(
            f"{path} is in format {manifest['format']!r}, and this actlab reads up to {FORMAT}. Upgrade actlab."
        )
    try:
        migrate(manifest)
        folder = _Folder(path, manifest)
        return manifest["kind"], _shared(folder) | _own_fields(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ActlabError(f"{path} is damaged: {error}") from None
