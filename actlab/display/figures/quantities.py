"""The quantities that the rules weigh, and which of them a result's findings are about."""

from typing import Any, NamedTuple

from matplotlib.lines import Line2D

from actlab.analysis.rules import BY_KIND
from actlab.records.experiments import Record
from actlab.records.findings import FAULT, WARNING, Finding
from actlab.records.stacks import StackResult

DECADES = 6  # the least height of a log scale, so that a harmless drift doesn't look like a fall
MARKS: dict[str, dict[str, Any]] = {
    FAULT: {"marker": "X", "markersize": 11, "markeredgecolor": "black", "linestyle": ""},
    WARNING: {"marker": "^", "markersize": 9, "markeredgecolor": "black", "linestyle": ""},
}


class Panel(NamedTuple):
    title: str
    shades: tuple[str, float, float | None]  # for strips: a colour map, and its ends
    needs_a_finding: bool = False


_AROUND_ONE = "RdBu_r", -DECADES, DECADES
_BAD_SHARE = "Reds", 0, 1
PANELS = {
    "var": Panel("variance", _AROUND_ONE),
    "grad_var": Panel("gradient\nvariance", _AROUND_ONE),
    "signal_share": Panel("share that depends\non the input", ("Blues_r", -4, 0)),
    "rank": Panel("rank\n(1 is a line)", ("Blues_r", 1, None)),
    "token_corr": Panel("cosine between\ntokens", _BAD_SHARE),
    "sensitivity": Panel("sensitivity\n(1 is linear)", ("Reds", 0, DECADES), needs_a_finding=True),
    "attention_entropy": Panel("attention entropy\n(0 is one-hot)", ("Blues_r", 0, 1), needs_a_finding=True),
    "saturated": Panel("share of values\nwith no slope", _BAD_SHARE, needs_a_finding=True),
    "dead": Panel("share of units\nthat are dead", _BAD_SHARE, needs_a_finding=True),
    "failing_seeds": Panel("share of seeds\nthat fail", _BAD_SHARE, needs_a_finding=True),
}


def column_of(stack: StackResult, finding: Finding) -> str | None:
    """Return the statistic that shows a finding. Too small a batch can't count dead units, but shows their values."""
    column = BY_KIND[finding.kind].column
    column = "saturated" if column == "dead" and not stack.has(column) else column
    return column if column and (column in ("var", "signal_share") or stack.has(column)) else None


def findings_in(stack: StackResult, column: str | None) -> list[Finding]:
    return [finding for finding in stack.findings if column_of(stack, finding) == column]


def shown_columns(record: Record) -> list[str]:
    def is_shown(stack: StackResult, column: str) -> bool:
        if PANELS[column].needs_a_finding:
            return bool(findings_in(stack, column))
        return record.config["batch"] > 1 if column == "signal_share" else column == "var" or stack.has(column)

    return [column for column in PANELS if any(is_shown(stack, column) for stack in record.stacks)]


def mark_keys(record: Record) -> list[Line2D]:
    severities = {each.severity for stack in record.stacks for each in stack.findings if column_of(stack, each)}
    marks = ((severity, mark) for severity, mark in MARKS.items() if severity in severities)
    return [Line2D([], [], color="white", label=f"a {severity} starts", **mark) for severity, mark in marks]
