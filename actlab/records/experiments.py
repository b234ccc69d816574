"""One record for each kind of experiment."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from actlab.errors import unknown
from actlab.records.findings import Finding
from actlab.records.repairs import Edit
from actlab.records.stacks import StackResult, Training
from actlab.records.tables import Row, Table, by_bin, by_seed
from actlab.scaled import Scaled


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record:
    """A run: stacks, measured at every layer and shown at `at_layers`. Each other kind adds to it."""

    kind: ClassVar[str] = "run"

    name: str
    config: Mapping[str, Any]
    seed_numbers: range
    versions: Mapping[str, str]
    fingerprint: str | None = None  # of the config and its data; None if they can't be repeated
    notes: tuple[str, ...] = ()  # what was assumed in reading data, and what tuning chose
    stacks: tuple[StackResult, ...] = ()
    at_layers: tuple[int, ...] = ()
    unmet: tuple[str, ...] = ()  # the entries of `expect` that failed
    # The absolute paths in its findings' commands, each with the form that it takes once the result is passed on.
    private_paths: Mapping[str, str] = field(default_factory=dict)
    proof: str | None = None  # the `trial` that would put a model's verdict to the test. It isn't saved.

    def __getitem__(self, label: str) -> StackResult:
        for stack in self.stacks:
            if stack.label == label:
                return stack
        raise unknown("stack", label, self.labels)

    @property
    def labels(self) -> list[str]:
        return [stack.label for stack in self.stacks]

    @property
    def healthy(self) -> bool | None:
        """False if any stack is unhealthy, else None if any is unknown."""
        verdicts = {stack.healthy for stack in self.stacks} or {None}
        return False if False in verdicts else None if None in verdicts else True

    @property
    def findings(self) -> list[Finding]:
        return [finding for stack in self.stacks for finding in stack.findings]

    def _shared(self, finding: Finding) -> Finding:
        for path, short in self.private_paths.items():
            finding = replace(finding, next=type(finding.next)(finding.next.replace(path, short)))
        return finding

    def without_private_paths(self) -> Self:
        stacks = tuple(replace(stack, findings=tuple(map(self._shared, stack.findings))) for stack in self.stacks)
        return replace(self, stacks=stacks, private_paths={}, proof=None) if self.private_paths else self

    def tables(self) -> dict[str, Iterator[Table]]:
        """Return each CSV file by its stem, a stack at a time."""
        return {
            "layers": (Table(stack.label, _places(stack), stack.layers) for stack in self.stacks),
            "seeds": (by_seed(stack.label, self.seed_numbers, "layer", stack.seeds) for stack in self.stacks),
            "histograms": (by_bin(stack.label, stack.histograms) for stack in self.stacks),
        } | _site_tables(self.stacks)


def _site_tables(stacks: tuple[StackResult, ...]) -> dict[str, Iterator[Table]]:
    tables = [
        Table(stack.label, {"layer": np.array(steps.layers), "site": np.array(steps.sites, object)}, steps.columns)
        for stack in stacks
        if (steps := stack.steps)
    ]
    return {"sites": iter(tables)} if tables else {}


def _places(stack: StackResult) -> dict[str, Any]:
    return {"layer": np.arange(stack.depth), "site": np.array([stack.site(at) for at in range(stack.depth)], object)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainingRecord(Record):
    kind = "training"

    trained: Mapping[str, Training]  # by label

    def tables(self) -> dict[str, Iterator[Table]]:
        curves = (
            by_seed(label, self.seed_numbers, "epoch", {name: Scaled(curve) for name, curve in each.curves.items()}, 1)
            for label, each in self.trained.items()
        )
        return super().tables() | {"training": curves}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TuningRecord(Record):
    """The stack before and after, and the answer as docs/tuning.md lists it."""

    kind = "tuning"

    tuning: Mapping[str, Any]

    @property
    def healthy(self) -> bool | None:
        """The tuned stack's verdict."""
        return self.tuning["healthy"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProbeRecord(Record):
    """A model's trunk as one stack, and a row for each of its parameters."""

    kind = "probe"

    parameters: list[Row]

    def tables(self) -> dict[str, Iterator[Table]]:
        return super().tables() | _parameter_tables({self.stacks[0].label: self.parameters})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RepairRecord(Record):
    """A model before and after some edits, as two stacks."""

    kind = "repair"

    edits: list[Edit]
    unhandled: list[str]  # what couldn't be edited
    loss_before: float | None  # None where there is no loss
    loss_after: float | None
    shapes: Mapping[str, Any]  # of every parameter; for a tied one, the name that it is tied to
    parameter_tables: Mapping[str, list[Row]]  # by stack

    @property
    def healthy(self) -> bool | None:
        return self.stacks[-1].healthy

    @property
    def findings(self) -> list[Finding]:
        return list(self.stacks[-1].findings)

    @property
    def edited_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(self.shapes[name]) for edit in self.edits for name in edit.tensors}

    def tables(self) -> dict[str, Iterator[Table]]:
        return super().tables() | _parameter_tables(self.parameter_tables)


def _parameter_tables(by_stack: Mapping[str, list[Row]]) -> dict[str, Iterator[Table]]:
    tables = [table_of_rows([{"stack": label, **row} for row in rows]) for label, rows in by_stack.items() if rows]
    return {"parameters": iter(tables)} if tables else {}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SweepRecord(Record):
    """A row for each stack and point, and the theory's critical line for each stack that has one."""

    kind = "sweep"

    axes: Mapping[str, list[Any]]
    rows: list[Row]
    critical: Mapping[str, list[list[float]]]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(row["stack"] for row in self.rows))

    def tables(self) -> dict[str, Iterator[Table]]:
        for_stacks = ([row for row in self.rows if row["stack"] == label] for label in self.labels)
        return {"sweep": map(table_of_rows, for_stacks)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopRecord(Record):
    """What some training showed. Its tables' `stack` is the model, and `step_counts` has every model that trained."""

    step_counts: Mapping[str, int]
    found: Mapping[str, tuple[Finding, ...]]  # by model
    verdict: bool | None
    rows: Mapping[str, list[Row]]  # by the table's stem

    @property
    def labels(self) -> list[str]:
        return list(self.step_counts)

    @property
    def healthy(self) -> bool | None:
        return self.verdict

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.found.values() for finding in findings]

    def without_private_paths(self) -> Self:
        found = {label: tuple(map(self._shared, findings)) for label, findings in self.found.items()}
        return replace(self, found=found, private_paths={})

    def rows_of(self, stem: str, label: str) -> list[Row]:
        return [row for row in self.rows.get(stem, ()) if row["stack"] == label]

    def tables(self) -> dict[str, Iterator[Table]]:
        by_model = {stem: [self.rows_of(stem, label) for label in self.labels] for stem in self.rows}
        return {stem: map(table_of_rows, filter(None, parts)) for stem, parts in by_model.items() if any(parts)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MonitorRecord(LoopRecord):
    """A user's own training run."""

    kind = "monitor"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrialRecord(LoopRecord):
    """A model's copy, trained on one batch. It has a rate only if it learns."""

    kind = "trial"
    answers: ClassVar[tuple[str, ...]] = ("learns", "rate", "rate_range", "carries_over")  # as run.json holds them

    learns: bool | None  # None if the trial was too short to tell
    rate: float | None
    rate_range: tuple[float, float] | None
    carries_over: bool | None  # None if no argument was varied

    @property
    def step_count(self) -> int:
        return sum(self.step_counts.values())


def table_of_rows(rows: list[Row]) -> Table:
    columns = {key: np.fromiter((row[key] for row in rows), object) for key in rows[0] if key != "stack"}
    return Table(rows[0]["stack"], columns, {})
