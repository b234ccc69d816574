"""The words that the terminal, the figures and the report share."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from actlab.analysis.rules import BY_KIND
from actlab.config.entries import show_value
from actlab.config.keys import StackKeys
from actlab.decimals import UNBOUNDED, as_number, format_number
from actlab.display import leads
from actlab.display.edits import edit_summary
from actlab.records.experiments import (
    LoopRecord,
    MonitorRecord,
    ProbeRecord,
    Record,
    RepairRecord,
    SweepRecord,
    TrainingRecord,
    TrialRecord,
    TuningRecord,
)
from actlab.records.findings import Finding
from actlab.records.measurement import Histogram, site_name, site_text
from actlab.records.stacks import StackResult, Training
from actlab.wording import listing, plural

# Okabe and Ito's palette, then Paul Tol's muted one: both are safe for colour-blind readers.
_COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#999933",
    "#882255", "#44AA99", "#AA4499", "#117733", "#CC6677", "#777777",
)  # fmt: skip
VERDICTS = {True: "healthy", False: "not healthy", None: "no verdict"}
_HEADED_KEYS = ("init", "gain", "block", "norm", "residual", "dropout")


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def colour_round(index: int) -> int:
    """How many stacks before this one have its colour."""
    return index // len(_COLOURS)


def shorten(label: str, length: int) -> str:
    return label if len(label) <= length else label[: length - 3] + "..."


def shorten_start(site: str, length: int) -> str:
    """A site's end says most."""
    return site if len(site) <= length else "..." + site[3 - length :]


def edge(histogram: Histogram, value: float, digits: int = 2) -> str:
    """A position on a histogram's axis, at its true scale."""
    return format_number(as_number(UNBOUNDED.scaleb(UNBOUNDED.create_decimal(value), histogram.exponent)), digits)


def setting(record: Record, batch: bool = True, seeds: bool = True) -> str:
    """What the stacks have in common, such as 'depth 1000, width 500, batch 8, medians of 8 seeds'."""
    if isinstance(record, LoopRecord):
        return "; ".join(f"{plural(count, 'step')} of `{label}`" for label, count in record.step_counts.items())
    parts = [f"measured at {plural(stack.depth, 'place')}" for stack in record.stacks[:1] if stack.is_model]
    for key in () if parts else ("depth", "width"):
        values = {str(stack.description[key]) for stack in record.stacks} or {str(record.config[key])}
        if len(values) == 1 and not (isinstance(record, SweepRecord) and key in record.axes):
            parts.append(f"{key} {shorten(values.pop(), 24)}")
    if batch:
        parts.append(f"batch {record.config['batch']}")
    if seeds:
        parts.append(f"medians of {count} seeds" if (count := len(record.seed_numbers)) > 1 else "1 seed")
    return ", ".join(parts)


def _shared_keys(record: Record) -> Iterator[str]:
    """Yield the initialiser, and what was added to a plain layer. A stack's own keys are in its label."""
    entries = record.config.get("activations", ())
    for key in _HEADED_KEYS:
        value, labels = record.config.get(key), [entry["label"] for entry in entries if key not in entry]
        is_default = key != "init" and value in (None, getattr(StackKeys, key))
        if labels and not is_default and key not in record.config.get("sweep", ()):
            said = f"{'initialiser' if key == 'init' else key} {shorten(show_value(value), 40)}"
            yield said if len(labels) == len(entries) else f"{said} for {listing(labels, 3)}"


def heading(record: Record) -> list[str]:
    """Return the `setting`, and then any line on how the stacks are built and trained."""
    built = list(_shared_keys(record))
    if is_trained := isinstance(record, TrainingRecord):
        train = record.config["train"]
        built.append(f"trained by {train['optimizer']} on batches of {train['batch_size']}")
    return [setting(record, batch=not is_trained), *filter(None, [", ".join(built)])]


def verdict_word(stack: StackResult) -> str:
    return VERDICTS[stack.healthy] + (", with warnings" if stack.healthy and stack.findings else "")


def verdict(stack: StackResult) -> str:
    if stack.healthy is not None:
        return verdict_word(stack)
    if stack.description.get("unseen"):
        return "no verdict (some layers weren't seen)"
    return f"no verdict (that needs {'a larger batch' if stack.has('grad_var') else 'gradients'})"


def place(finding: Finding, models: Sequence[str] = ()) -> str:
    """Return where a finding lies. In a run, a site that is one of the `models` goes without saying."""
    site = site_text(finding.site)
    if finding.step is not None:
        return f"{'' if finding.site in models else f'at {site}, '}from step {finding.step:,}"
    is_numbered = finding.site == site_name((), finding.layer)
    if finding.kind not in BY_KIND or not BY_KIND[finding.kind].runs_backward:
        return f"{'from' if is_numbered else 'at'} {site}"
    if not finding.layer:
        return f"at {site}"
    return f"in layers 0 to {finding.layer}" if is_numbered else f"at {site} and the layers before it"


def by_next_step(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Runs of findings that share their next step, which is then given once."""
    return [list(run) for _, run in itertools.groupby(findings, lambda finding: finding.next)]


def _first_cause(findings: Sequence[Finding], models: Sequence[str] = ()) -> str:
    return f"The first cause is {findings[0].kind} {place(findings[0], models)}."


def _model_lead(model: StackResult) -> str:
    if not model.findings:
        if drift := leads.drift_of(model):
            return f"This model is healthy, but {drift.change} at every layer, so a deeper one may not be."
        return "Nothing measured is wrong with this model."
    outlook = "won't learn as it stands" if model.healthy is False else "should learn, but not as well as it could"
    return f"This model {outlook}: {leads.gist(model.findings[0].kind)}. {_first_cause(model.findings)}"


def _run_lead(record: MonitorRecord) -> str:
    if not record.step_counts:
        return "No training was seen: no backward pass reached a model's parameters."
    if not record.findings:
        return "Nothing measured is wrong with this run." if record.healthy else "The run wasn't seen whole."
    outlook = "goes wrong" if record.healthy is False else "trains, but not as well as it could"
    return f"This run {outlook}. {_first_cause(record.findings, record.labels)}"


def _trial_lead(record: TrialRecord) -> str:
    if record.learns is None:
        return "It isn't shown whether it learns: a probe finds no fault, but it needs more steps than a trial has."
    if not (record.rate and record.rate_range):
        return f"It doesn't learn at any rate within the trial. {_first_cause(record.findings, record.labels)}"
    low, high = record.rate_range
    lead = f"It learns: with {record.config['optimizer']}, use a rate of {record.rate:g} ({low:g} to {high:g} work)"
    for argument, values in record.config.get("over", {}).items():
        outlook = "carries over" if record.carries_over else "doesn't carry over"
        lead += f", which {outlook} from {argument} {values[0]:g} to {values[-1]:g}"
    return f"{lead}."


def _repair_lead(record: RepairRecord) -> str:
    if not record.edits:
        return "There is no edit to offer." if record.findings else "The model needs no edit."
    edited = plural(len(record.edited_shapes), "tensor")
    lead = f"With edits to {edited}, the model is {verdict_word(record.stacks[-1])}."
    if record.loss_before is None or record.loss_after is None:
        return lead
    losses = record.loss_before, record.loss_after
    before, after = ("NaN" if math.isnan(each) else format_number(each) for each in losses)
    return f"{lead} Its loss goes from {before} to {after}."


def _training_leads(record: TrainingRecord) -> list[str]:
    said = [f"{label} {training_outcome(training)}." for label, training in record.trained.items()]
    if any(training.diverged for training in record.trained.values()):
        is_searched = record.config["train"]["learning_rate"] == "auto"
        said.append(f"Next: lower the learning rate{'' if is_searched else ', or leave it out to have several tried'}.")
    return said


def lead(record: Record) -> list[str]:
    """Return what the result comes to, with a sentence or two for each outcome."""
    if isinstance(record, SweepRecord):
        return list(leads.sweep_leads(record))
    if isinstance(record, TrialRecord):
        return [_trial_lead(record)]
    if isinstance(record, MonitorRecord):
        return [_run_lead(record)]
    if isinstance(record, ProbeRecord):
        return [_model_lead(record.stacks[0])]
    if isinstance(record, RepairRecord):
        return [_repair_lead(record)]
    if isinstance(record, TrainingRecord):
        return _training_leads(record)
    return leads.stack_leads(record.stacks)


def comparison(record: Record) -> str:
    return " ".join(lead(record))


def training_outcome(training: Training) -> str:
    seeds, accuracy = len(training.curves["loss"]), training.median("accuracy")[-1]
    rate = f"at a rate of {training.learning_rate:g}"
    diverged = f"diverged in {len(training.diverged)} of {plural(seeds, 'seed')}"
    if np.isnan(accuracy) or 2 * len(training.diverged) > seeds:
        return f"{diverged} {rate}"
    outcome = f"reached {accuracy:.1%} held-out accuracy {rate} (the best blind guess gets {training.chance:.0%})"
    return f"{outcome}, but {diverged}" if training.diverged else outcome


def conclusions(record: Record, verbose: bool = False) -> list[str]:
    """Return what follows the lead: the verdicts before training, a repair's edits, or what tuning found."""
    match record:
        case TrainingRecord():
            return [f"Before training, {each}" for each in leads.stack_leads(record.stacks)]
        case RepairRecord():
            return [*edit_summary(record.edits, verbose), *record.unhandled]
        case TuningRecord():
            return list(record.tuning["explanation"])
    return []


def _wrapped(text: str, lead: str = "") -> str:
    wrapper = textwrap.TextWrapper(79, lead, " " * len(lead), break_on_hyphens=False, break_long_words=False)
    return wrapper.fill(text)


def _finding_lines(stack: StackResult) -> list[str]:
    return [f"{stack.label}: {verdict(stack)}", *lines_of(stack.findings)]


def run_verdict(record: MonitorRecord) -> str:
    return VERDICTS[record.healthy] + (", with warnings" if record.healthy and record.findings else "")


def _run_summary(record: MonitorRecord) -> str:
    if not record.step_counts:
        return "\n".join([f"{record.name}: {_run_lead(record)}", *map(_wrapped, record.notes)])
    lines = [f"{record.name}: {run_verdict(record)} ({setting(record)})"]
    for label, findings in record.found.items():
        lines += [f"In `{label}`:"] * (len(record.found) > 1 and bool(findings)) + lines_of(findings, [label])
    return "\n".join([*lines, *map(_wrapped, record.notes)])


def lines_of(findings: Sequence[Finding], models: Sequence[str] = ()) -> list[str]:
    lines = []
    for run in by_next_step(findings):
        lines += [
            _wrapped(f"{each.severity}: {each.kind} {place(each, models)}. {each.evidence}", "  - ") for each in run
        ]
        lines.append(f"  Try: {run[0].next}" if run[0].has_command else _wrapped(run[0].next, "  Next: "))
    return lines


def last_probe(record: RepairRecord) -> StackResult:
    """Return the model after the edits. With none, it has no before and after."""
    return record.stacks[-1] if record.edits else replace(record.stacks[-1], label="as it stands")


def proof_lines(record: Record) -> list[str]:
    """Return the lines that point to a trial, for a model with no fault left."""
    if not record.proof or record.healthy is False:
        return []
    first = []
    if isinstance(record, RepairRecord):
        is_named = record.proof.startswith("actlab ")  # a shell's command, which makes the model anew
        apply = "have your function call initialize(model)" if is_named else "apply the edits to the model"
        give = ("return" if record.edits else "have your function return") + " a loss as its third value"
        first += [apply] if record.edits else []
        first += [give if is_named else "pass a loss"] if record.loss_before is None else []
    opening = f"First {', and '.join(first)}. Then, to" if first else "To"
    return [_wrapped(f"{opening} test whether it learns, and find its rate:"), f"  Try: {record.proof}"]


def repair_summary(record: RepairRecord) -> str:
    """Return the edits as plain text, with the findings that they leave."""
    left = _finding_lines(last_probe(record)) if record.findings else []
    edits = [_wrapped(each, "  - ") for each in conclusions(record)]
    return "\n".join([*left, _wrapped(_repair_lead(record)), *edits, *proof_lines(record)])


def summary(record: Record) -> str:
    """The verdicts and findings as plain text."""
    if isinstance(record, TrialRecord):
        return "\n".join([_wrapped(_trial_lead(record)), *lines_of(record.findings), *map(_wrapped, record.notes)])
    if isinstance(record, MonitorRecord):
        return _run_summary(record)
    if isinstance(record, RepairRecord):
        before = _finding_lines(record.stacks[0]) if record.edits else []
        return "\n".join([*before, repair_summary(record)])
    lines = [] if record.stacks else [_wrapped(f"{record.name}: {comparison(record)}")]
    for stack in record.stacks:
        lines += _finding_lines(stack)
        lines += [_wrapped(ground, "  ") for ground in leads.grounds(stack) if not stack.is_model]
        lines += [_wrapped(drift.sentence, "  ")] if stack.is_model and (drift := leads.drift_of(stack)) else []
        lines += [_wrapped(note, "  ") for note in stack.notes if stack.is_model]
    if isinstance(record, TrainingRecord):
        return "\n".join([*map(_wrapped, lead(record)), "Before training:", *lines, *map(_wrapped, record.notes)])
    return "\n".join([*lines, *map(_wrapped, (*conclusions(record), *record.notes))])


def one_line(record: Record) -> str:
    """Return the verdict and findings in few enough letters for pytest to show them whole."""
    if not (record.stacks or isinstance(record, LoopRecord)):
        return ", ".join(record.labels)
    is_model = bool(record.stacks) and record.stacks[-1].is_model
    named = verdict(record.stacks[-1]) if is_model else f"{', '.join(record.labels)}: {VERDICTS[record.healthy]}"
    findings = "; ".join(f"{each.kind} {place(each, record.labels)}" for each in record.findings)
    return f"{named}: {findings}. {record.findings[0].evidence}" if findings else named
