"""A result in the terminal."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from actlab.decimals import format_number
from actlab.display import details, leads, sentences
from actlab.display.console import VERDICT_STYLES, Cell, Screen
from actlab.display.layer_tables import show_layers
from actlab.display.model_terminal import show_trunk
from actlab.display.sentences import colour, shorten
from actlab.display.sweep_terminal import show_sweep
from actlab.records.experiments import (
    ProbeRecord,
    Record,
    RepairRecord,
    SweepRecord,
    TrainingRecord,
    TrialRecord,
    TuningRecord,
)
from actlab.records.findings import FAULT, WARNING, Finding
from actlab.records.stacks import StackResult
from actlab.wording import listing, plural

_MOST_TOLD = 2
_SEVERITY_STYLES = {FAULT: "red", WARNING: "yellow"}


def _paragraphs(screen: Screen, texts: Sequence[str]) -> None:
    if texts:
        screen.line()
    for text in texts:
        screen.paragraph(text, hang=2)


def _next_step(screen: Screen, finding: Finding) -> None:
    if finding.has_command:
        screen.line("  Try: ", (finding.next, "cyan"))
    else:
        screen.paragraph("Next: ", (finding.next, "cyan"), indent=2, hang=2)


def _by_cause(screen: Screen, stacks: Sequence[StackResult]) -> None:
    """Show the stacks that share a verdict and a first finding together, with the next step for the first of them."""
    groups: dict[tuple[bool | None, str], list[StackResult]] = {}
    for stack in stacks:
        if stack.findings:
            groups.setdefault((stack.healthy, stack.findings[0].kind), []).append(stack)
    for (healthy, kind), same in groups.items():
        labels = (listing([stack.label for stack in same]), "bold")
        verdict = (sentences.verdict(same[0]), VERDICT_STYLES[healthy])
        screen.paragraph(labels, ": ", verdict, f", since {leads.gist(kind)} ({kind}).", hang=2)
        _next_step(screen, same[0].findings[0])


def _findings(screen: Screen, run: Sequence[Finding], verbose: bool) -> None:
    """Show findings that share their next step. The cause comes first, so the later and milder ones are only named."""
    told = run if verbose else [each for each in run if each.severity == run[0].severity][:_MOST_TOLD]
    for each in told:
        severity, kind = (each.severity, _SEVERITY_STYLES[each.severity]), (each.kind, "bold")
        screen.paragraph("- ", severity, ": ", kind, f" {sentences.place(each)}. {each.evidence}", indent=2, hang=2)
    if named := [f"{each.kind} ({each.severity})" for each in run if each not in told]:
        screen.paragraph(f"- also {listing(named)}.", indent=2, hang=2)


def _in_full(screen: Screen, stack: StackResult, index: int, verbose: bool, with_next: bool = True) -> None:
    screen.line()
    verdict = (sentences.verdict(stack), VERDICT_STYLES[stack.healthy])
    screen.paragraph((stack.label, f"bold {colour(index)}"), ": ", verdict, hang=2)
    for number, run in enumerate(sentences.by_next_step(stack.findings)):
        _findings(screen, run, verbose)
        if not number and (why := leads.why(stack)):
            screen.paragraph("Why: ", why, indent=2, hang=2)
        if with_next:
            _next_step(screen, run[0])
    for ground in leads.grounds(stack):
        screen.paragraph(ground, indent=2)
    short = stack.notes if stack.is_model else ()  # a model's notes say what its verdict covers
    for remark in [details.recipe(stack), *details.remarks(stack)] if verbose else short:
        screen.paragraph((remark, "dim"), indent=2)


def _stacks(screen: Screen, record: Record, verbose: bool) -> None:
    if verbose or (len(record.stacks) <= leads.FEW_STACKS and not isinstance(record, TrainingRecord)):
        for index, stack in enumerate(record.stacks):
            is_answered = isinstance(record, TuningRecord) and not index  # the tuned stack is its next step
            _in_full(screen, stack, index, verbose, with_next=not is_answered)
        _paragraphs(screen, details.engines(record.stacks) if verbose else ())
    elif record.findings:
        screen.line()
        _by_cause(screen, record.stacks)


def _training(screen: Screen, record: TrainingRecord) -> None:
    rows: list[list[Cell]] = [["stack", "loss", "", "accuracy", "", "dead units", ""]]
    curves = [{name: each.median(name) for name in ("loss", "accuracy", "dead")} for each in record.trained.values()]
    top = max(float(np.nan_to_num(each["loss"][0])) for each in curves) or 1.0
    for index, (stack, medians) in enumerate(zip(record.stacks, curves, strict=True)):
        row: list[Cell] = [(shorten(stack.label, screen.width - 62), colour(index))]
        for name, curve in medians.items():
            shown = curve[np.linspace(0, len(curve) - 1, min(10, len(curve))).round().astype(int)]
            last = format_number(curve[-1]) if name == "loss" or np.isnan(curve[-1]) else f"{curve[-1]:.1%}"
            row += [(screen.bars(np.maximum(shown / (top if name == "loss" else 1), 1e-6)), colour(index)), last]
        rows.append(row)
    screen.line()
    screen.paragraph((f"Training, over {plural(len(curves[0]['loss']), 'epoch')}", "bold"))
    screen.table(rows, "<<><><>")


def _tuned_entry(screen: Screen, entry: Mapping[str, Any]) -> None:
    screen.line()
    screen.line("For a config's `activations:`")
    for number, (key, value) in enumerate(entry.items()):
        screen.line((f"  {' ' if number else '-'} {key}: {json.dumps(value)}", "cyan"))
    screen.line("For PyTorch, add ", ("--emit torch", "cyan"), " to this command.")


def _proof(screen: Screen, record: Record) -> None:
    if lines := sentences.proof_lines(record):
        screen.line()
    for line in lines:
        screen.line(line)


def _repair(screen: Screen, record: RepairRecord, verbose: bool) -> None:
    if record.edits:
        _in_full(screen, record.stacks[0], 0, verbose, with_next=False)
    _in_full(screen, sentences.last_probe(record), 1, verbose)
    if conclusions := sentences.conclusions(record, verbose):
        screen.line()
    for sentence in conclusions:
        screen.paragraph("- ", sentence, hang=2)
    if record.edits:
        screen.line("For an initialize(model) to paste, add ", ("--emit torch", "cyan"), " to this command.")


def show_result(screen: Screen, record: Record, verbose: bool = False) -> None:
    """Show the verdict, its cause and the next step. `verbose` adds the table of layers, and every detail."""
    if isinstance(record, TrialRecord):
        screen.line(sentences.summary(record))
        return
    screen.paragraph((record.name, "bold"), ": ", "\n".join(sentences.heading(record)), hang=2)
    _paragraphs(screen, sentences.lead(record))
    if isinstance(record, RepairRecord):
        _repair(screen, record, verbose)
        _proof(screen, record)
        return
    if isinstance(record, SweepRecord):
        show_sweep(screen, record, verbose)
    elif verbose and isinstance(record, ProbeRecord):
        show_trunk(screen, record)
    elif verbose:
        show_layers(screen, record)
    if isinstance(record, TrainingRecord):
        _training(screen, record)
        _paragraphs(screen, sentences.conclusions(record))
    _stacks(screen, record, verbose)
    if isinstance(record, TuningRecord):
        _paragraphs(screen, sentences.conclusions(record))
    if isinstance(record, TuningRecord) and record.healthy:
        _tuned_entry(screen, record.tuning["stack"])
    if record.notes or record.unmet:
        screen.line()
    for note in record.notes:
        screen.paragraph(note, hang=2)
    for failure in record.unmet:
        screen.paragraph(("Unmet expectation: ", "bold red"), failure, hang=2)
    _proof(screen, record)
