"""report.html, one file that needs no network; and a result's cell in a notebook."""

import base64
import os
from collections.abc import Mapping, Sequence
from typing import Any

from actlab.analysis.explanations import explanations
from actlab.config.entries import show_value
from actlab.config.writer import config_text
from actlab.decimals import format_number
from actlab.display import details, leads, sentences
from actlab.display.templating import fill
from actlab.records.columns import HISTORY_COLUMNS, MEASURED, PARAMETER_COLUMNS, SWEEP_COLUMNS, SWEPT
from actlab.records.experiments import MonitorRecord, ProbeRecord, Record, RepairRecord, SweepRecord, TrialRecord
from actlab.records.measurement import Histogram, Steps
from actlab.records.models import Status
from actlab.records.stacks import StackResult
from actlab.records.tables import Row

_COLUMNS = ("mean", "var", "theory_var", *(name for name in MEASURED if name not in ("mean", "var", "pre_var")))
_QUIET_STATUSES = (Status.OK, Status.FROZEN, Status.REDUNDANT, Status.UNMEASURED)
_MAX_SWEEP_ROWS = 2000


def _layer_table(record: Record, stack: StackResult) -> list[list[str]]:
    layers = list(range(stack.depth)) if stack.sites else [layer for layer in record.at_layers if layer < stack.depth]
    columns = {name: map(format_number, stack.layers[name][layers].numbers()) for name in _COLUMNS if stack.has(name)}
    if stack.sites:
        columns = {"site": map(stack.site, layers), **columns}
    return [["layer", *columns], *(list(row) for row in zip(map(str, layers), *columns.values(), strict=True))]


def _step_table(steps: Steps) -> list[list[str]]:
    known = {name: column for name, column in steps.columns.items() if not column.is_empty().all()}
    cells = (map(format_number, column.numbers()) for column in known.values())
    return [["layer", "site", *known], *map(list, zip(map(str, steps.layers), steps.sites, *cells, strict=True))]


def _parameter_table(rows: Sequence[Row]) -> list[list[str]]:
    """Those that won't simply learn come first."""
    ranked = sorted(rows, key=lambda row: row["status"] in _QUIET_STATUSES)
    cells = [[each if isinstance(each, str) else format_number(each) for each in row.values()] for row in ranked]
    return [list(PARAMETER_COLUMNS), *cells]


def _point_table(record: SweepRecord) -> list[list[str]]:
    keys = ["stack", *record.axes]
    table = [[*keys, *SWEEP_COLUMNS]]
    for row in record.rows[:_MAX_SWEEP_ROWS]:
        point = [os.path.basename(row[key]) if key == "data" else show_value(row[key]) for key in keys]
        verdict = sentences.VERDICTS[row["healthy"]] + (", with warnings" if row["healthy"] and row["finding"] else "")
        table.append([*point, *(format_number(row[name], 4) for name in SWEPT), verdict, row["finding"] or ""])
    return table


def _last_look(record: MonitorRecord, label: str) -> list[list[str]]:
    rows, names = record.rows_of("history", label), HISTORY_COLUMNS[2:]
    last = (row for row in rows if row["step"] == rows[-1]["step"])
    return [["site", *names], *([row["site"], *(format_number(row[name]) for name in names)] for row in last)]


def _tables(record: Record) -> dict[str, list[list[str]]]:
    layers = {stack.label: _layer_table(record, stack) for stack in record.stacks}
    match record:
        case SweepRecord():
            title = "Points" if len(record.rows) <= _MAX_SWEEP_ROWS else f"The first {_MAX_SWEEP_ROWS:,} points"
            return {title: _point_table(record)}
        case MonitorRecord():
            return {f"{label}, at its last look": _last_look(record, label) for label in record.labels}
        case TrialRecord():
            last = {row["rate"]: row for row in record.rows["rates"]}.values()
            cells = ([f"{row['rate']:g}", str(row["step"]), format_number(row["loss"])] for row in last)
            return {"The last loss at each rate": [["rate", "step", "loss"], *cells]}
        case ProbeRecord():
            parameters = {"Parameters": _parameter_table(record.parameters)} if record.parameters else {}
            return {"Along the trunk": layers[record.labels[0]], **parameters}
        case RepairRecord() if record.edits:
            edits = [[", ".join(each.tensors), each.change, each.reason] for each in record.edits]
            return {"Edits": [["parameter", "change", "reason"], *edits], **layers}
    return layers | {f"Inside {stack.label}": _step_table(stack.steps) for stack in record.stacks if stack.steps}


def _bars(histogram: Histogram | None) -> dict[str, Any] | None:
    if histogram is None:
        return None
    low, high = (sentences.edge(histogram, histogram.edges[end], 3) for end in (0, -1))
    return {"counts": histogram.counts.tolist(), "low": low, "high": high}


def _slider(record: Record) -> list[dict[str, Any]]:
    """For each stop of the slider, each stack's histograms of outputs and gradients."""
    stops = []
    for layer in (None, *record.at_layers) if record.stacks else ():
        shown = {"output": "input" if layer is None else "output", "gradient": "gradient"}
        bars = [{key: _bars(stack.histogram(each, layer)) for key, each in shown.items()} for stack in record.stacks]
        stops.append({"name": "input" if layer is None else record.stacks[0].site(layer), "bars": bars})
    return stops


def _meanings(record: Record) -> dict[str, str]:
    """Return what each kind of finding means, in the setting that is nearest to this record's."""
    is_model = any(stack.is_model for stack in record.stacks)
    own = {MonitorRecord.kind: "run", TrialRecord.kind: "trial"}.get(record.kind, "model" if is_model else "depth")
    return {each.kind: each.meaning for each in sorted(explanations(), key=lambda each: each.setting == own)}


def _render(template: str, record: Record, images: Mapping[str, bytes], **more: Any) -> str:
    encoded = {stem: base64.b64encode(image).decode() for stem, image in images.items()}
    words = {"say": sentences, "leads": leads, "details": details, "meanings": _meanings(record)}
    return fill(template, record=record, images=encoded, tables=_tables(record), **words, **more)


def page(record: Record, images: Mapping[str, bytes]) -> str:
    """`images` are PNG files. A data file appears by its name alone, since reports get passed on."""
    config = config_text(record.config, os.path.basename)
    return _render("report.html", record, images, slider=_slider(record), config=config)


def notebook_cell(record: Record, images: Mapping[str, bytes]) -> str:
    return _render("notebook.html", record, images)
