"""From a watched training run to its findings, as they arise, and to its result at any moment."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from actlab.analysis.rules.parameters import DETACHED
from actlab.analysis.run_rules import WIRING_KINDS, in_order_of_cause, judge_run
from actlab.display import sentences
from actlab.errors import ActlabError
from actlab.models.probing import judged_result
from actlab.models.requests import describe_error, model_request
from actlab.pytorch.examination import examine
from actlab.pytorch.learning import what_has_learned
from actlab.pytorch.loops.observer import Observer
from actlab.pytorch.loops.watch import Watch
from actlab.pytorch.passes import Pass, Setup
from actlab.pytorch.process_state import trim_heap
from actlab.pytorch.subjects import Subject
from actlab.records.columns import HISTORY_COLUMNS
from actlab.records.findings import FAULT, Finding
from actlab.records.models import Learning
from actlab.records.runs import Look, Step
from actlab.records.tables import Row
from actlab.results.kinds import MonitorResult, ProbeResult
from actlab.results.provenance import versions

_MOST_PROBED_WEIGHTS = 2**17  # in a larger model, the first batch's probe runs forward only, to spare the memory
_MOST_NOTES = 3


class RunStopped(SystemExit):
    """Ends a run at its first fault. No `except Exception` in the loop can catch it."""


def _measured(look: Look) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield each site and parameter with its known numbers."""
    for site, state in look.sites.items():
        yield site, {name: value for name, value in state._asdict().items() if value is not None}
    for each, size, update in zip(look.weights.parameters, look.weights.size, look.weights.update, strict=True):
        yield each.name, {"size": float(size), "update": float(update)}


def _history(label: str, looks: list[Look]) -> Iterator[Row]:
    for look in looks:
        for site, numbers in _measured(look):
            yield {"stack": label, **dict.fromkeys(HISTORY_COLUMNS), "step": look.step, "site": site, **numbers}


def _learning_if_it_matters(run: Pass, result: ProbeResult) -> Learning:
    """Of a probe's findings, a run shows only faults and mistakes of wiring."""
    matters = any(each.severity == FAULT or each.kind in WIRING_KINDS for each in result.findings)
    return what_has_learned(run) if matters else Learning()


def _to_the_logger(text: str | None) -> None:
    if text and (logger := logging.getLogger("actlab")).hasHandlers():  # else logging itself would print it
        logger.warning("%s", text)


class Monitor:
    """Watches while its `with` block runs. It has all the attributes of a result, for the run so far."""

    def __init__(
        self,
        model: Any,
        log: Callable[[dict[str, float], int], Any] | None,
        stop: bool,
        name: str,
        tell: Callable[[str | None], None] = _to_the_logger,
    ) -> None:
        """`tell` hears of each judging, with the text of any news."""
        self._tell = tell
        self._model, self._log, self._stops, self._name = model, log, stop, name
        self._observer: Observer | None = None
        self._notes: list[str] = []
        self._is_whole = True
        self.fingerprint = os.urandom(8).hex()  # so that a later save of this run replaces an earlier one

    def __enter__(self) -> "Monitor":
        if self._observer:
            raise ActlabError("a monitor watches one run. Call actlab.monitor() again for another.")
        self._observer = Observer(self, self._model, self._stops)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        assert self._observer
        self._stops, self._model = False, None
        if error is not None and not isinstance(error, SystemExit):
            self._note(f"The run was cut short by {type(error).__name__}.")
        self._observer.stop()
        for watch in self._observer.watches:
            try:
                self.on_news(watch)
            except Exception as own:
                self.on_error(own)
        return isinstance(error, RunStopped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "_repr_html_":
            raise AttributeError(name)
        return getattr(self.result(), name)

    def __str__(self) -> str:
        return str(self.result())

    def __repr__(self) -> str:
        return repr(self.result())

    @property
    def _trained(self) -> list[Watch]:
        """The models that took a step with gradients, or that have a finding."""
        watches = self._observer.watches if self._observer else []
        return [
            each
            for each in watches
            if each.log.findings or each.log.has_moved or (each.log.blocks and each.log.has_optimiser)
        ]

    @property
    def findings(self) -> list[Finding]:
        return [finding for each in self._trained for finding in in_order_of_cause(list(each.log.findings.values()))]

    @property
    def healthy(self) -> bool | None:
        if any(each.severity == FAULT for each in self.findings):
            return False
        return (self._is_whole and bool(self._trained)) or None

    def result(self) -> MonitorResult:
        logs = [each.log for each in self._trained]
        steps = {each.log.label: [*each.log.steps.all(), *each.waiting_steps()] for each in self._trained}
        rows = {
            "steps": [{"stack": label, **step._asdict()} for label, each in steps.items() for step in each],
            "history": [row for each in logs for row in _history(each.label, each.looks)],
        }
        return MonitorResult(
            name=self._name,
            config={"monitor": self._name},
            seed_numbers=range(1),
            versions=versions(),
            fingerprint=self.fingerprint,
            notes=tuple(self._notes),
            step_counts={each.label: each.step for each in logs},
            found={each.label: tuple(in_order_of_cause(list(each.findings.values()))) for each in logs},
            verdict=self.healthy,
            rows=rows,
        )

    @property
    def steps_taken(self) -> int:
        return sum(each.log.step for each in self._trained)

    def _note(self, note: str) -> None:
        if note not in self._notes and len(self._notes) < _MOST_NOTES:
            self._notes.append(note)

    def on_error(self, error: Exception) -> None:
        self._is_whole = False
        self._note(f"Part of the run went unseen, after an error in the monitor: {describe_error(error)}")

    def on_first_batch(self, watch: Watch, subject: Subject) -> None:
        is_small = sum(each.numel() for each in subject.model.parameters()) <= _MOST_PROBED_WEIGHTS
        setup = Setup(backward=is_small, keeps_values=is_small)
        try:
            request = model_request(subject.model, {}, subject.inputs)
            found = judged_result([examine(subject, setup)], request, _learning_if_it_matters).findings
        except Exception as error:
            self._note(f"The first batch of {watch.log.label} couldn't be probed: {describe_error(error)}")
        else:
            watch.log.first_findings += tuple(each for each in found if each.kind != DETACHED.kind or setup.backward)
        trim_heap()

    def on_look(self, watch: Watch, look: Look, step: Step) -> None:
        if self._log is None:
            return
        numbers = {name: value for name, value in step._asdict().items() if name != "step" and value is not None}
        numbers |= {f"{name}/{site}": value for site, known in _measured(look) for name, value in known.items()}
        prefix = f"{watch.log.label}/" if self._observer and watch is not self._observer.watches[0] else ""
        try:
            self._log({prefix + name: value for name, value in numbers.items() if math.isfinite(value)}, step.step)
        except Exception as error:
            self._note(f"`log` failed, and wasn't called again: {describe_error(error)}")
            self._log = None

    def on_news(self, watch: Watch) -> None:
        before, watch.log.findings = watch.log.findings, judge_run(watch.log)
        now, label = watch.log.findings, watch.log.label
        new = in_order_of_cause([each for kind, each in now.items() if before.get(kind) != each])
        lines = [f"actlab: while training `{label}`:", *sentences.lines_of(new, [label])] if new else []
        for kind in before.keys() - now.keys():
            lines.append(f"actlab: for `{label}`, {kind} is taken back at step {watch.log.step:,}: the run learns.")
        self._tell("\n".join(lines) or None)
        if self._stops and any(each.severity == FAULT for each in new):
            self._note(f"The run was stopped at step {watch.log.step:,}, at its first fault.")
            raise RunStopped(1)
