"""Figures. Each is listed as a function that draws it, so that only those asked for cost anything."""

from functools import partial
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actlab.config.model import file_name
from actlab.display.figures import depth, distributions, histograms, runs, sweeps, training, trials, trunk, verdict
from actlab.display.figures.canvas import Drawing, for_editing, own_style, render
from actlab.display.figures.gallery import gallery_figures
from actlab.display.figures.overlaps import uncovered
from actlab.errors import ActlabError, unknown
from actlab.records.experiments import (
    MonitorRecord,
    ProbeRecord,
    Record,
    RepairRecord,
    SweepRecord,
    TrainingRecord,
    TrialRecord,
    TuningRecord,
)

__all__ = ["figure", "gallery_figures", "headline_figures", "histogram_figures", "render"]

_ON_REQUEST = ("signal_share", "rank", "saturated", "dead", "failing_seeds")  # for the verdict's figure


def _stems(labels: list[str]) -> list[str]:
    """A file name for each label, distinct even where case doesn't count."""
    stems = [file_name(label) for label in labels]
    folded = [stem.casefold() for stem in stems]
    return [stem if folded.count(stem.casefold()) == 1 else f"{stem}--{index}" for index, stem in enumerate(stems)]


def _sweep_figures(record: SweepRecord) -> dict[str, Drawing]:
    if len(record.axes) != 2:
        return {"sweep": partial(sweeps.curves, record)}
    stems = zip(_stems(record.labels), record.labels, strict=True)
    return {f"phase-{stem}": partial(sweeps.phase_diagram, record, label) for stem, label in stems}


def _training_figures(record: TrainingRecord) -> dict[str, Drawing]:
    found: dict[str, Drawing] = {"training": partial(training.curves, record)}
    if any(each.drawings["regions"] for each in record.trained.values()):
        found["regions"] = partial(training.regions, record)
    return found | {"descent": partial(training.descent, record)}


def _depth_figures(record: Record) -> dict[str, Drawing]:
    has_several_panels = record.config["batch"] > 1 or depth.is_measured(record, "grad_var")
    found: dict[str, Drawing] = {"verdict": partial(verdict.explained, record)} if has_several_panels else {}
    for column, names in depth.NAMES.items():
        if column in ("var", "mean") or (column not in _ON_REQUEST and depth.is_measured(record, column)):
            found[names.stem] = partial(depth.against_depth, record, column)
    return found | {"distributions": partial(distributions.against_depth, record)}


def headline_figures(record: Record) -> dict[str, Drawing]:
    """The figures that the report shows, the most telling first."""
    match record:
        case SweepRecord():
            return _sweep_figures(record)
        case TrainingRecord():
            return _training_figures(record) | _depth_figures(record)
        case ProbeRecord() | RepairRecord():
            return {"trunk": partial(trunk.along_the_trunk, record)}
        case MonitorRecord():
            stems = zip(_stems(record.labels), record.labels, strict=True)
            maps = {f"depth-{stem}": partial(runs.depth_against_time, record, label) for stem, label in stems}
            return {"loss": partial(runs.loss_against_steps, record), **maps}
        case TrialRecord():
            found: dict[str, Drawing] = {"rates": partial(trials.loss_by_rate, record)}
            return {"scaling": partial(trials.change_by_size, record), **found} if record.rows["scaling"] else found
        case TuningRecord():
            return {"tuning": partial(depth.before_and_after, record)} | _depth_figures(record)
    return _depth_figures(record)


def histogram_figures(record: Record) -> dict[str, Drawing]:
    return {
        f"{prefix}-{stem}": partial(histograms.grid, record, index, quantities)
        for index, stem in enumerate(_stems(record.labels) if record.stacks else [])
        for prefix, quantities in (("histograms", ("input", "output")), ("gradient-histograms", ("gradient",)))
        if any(each.quantity in quantities for each in record.stacks[index].histograms)
    }


def figure(record: Record, name: str | None, axes: Axes | None) -> Figure:
    """The figure whose file has this stem, or the first; or one statistic against depth, on the user's axes."""
    columns = {names.stem: column for column, names in depth.NAMES.items() if depth.is_measured(record, column)}
    if axes is not None:
        if name not in columns:
            listed = ", ".join(columns) or "this result has none"
            raise ActlabError(f"on axes of your own, name a statistic against depth: {listed}")
        depth.on_axes(axes, record, columns[name])
        return cast(Figure, axes.figure)
    drawings = headline_figures(record) | histogram_figures(record)
    for stem, column in columns.items():
        drawings.setdefault(stem, partial(depth.against_depth, record, column))
    if name is not None and name not in drawings:
        raise unknown("figure", name, drawings)
    with own_style(under_users=True):
        return for_editing(uncovered(drawings[name or next(iter(drawings))]()))
