"""What a result comes to: which stacks pass the input and the gradient through, and why the others don't."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actlab.analysis.rules import BY_KIND
from actlab.analysis.rules.rule import GRADIENT, INPUT
from actlab.config.entries import show_value
from actlab.decimals import format_log, format_number
from actlab.records.experiments import SweepRecord
from actlab.records.findings import FAULT
from actlab.records.stacks import StackResult
from actlab.wording import listing, plural

FEW_STACKS = 4  # more than this get a line each, and the lead leaves the causes to those lines
_MOST_NAMED = 8
_MOST_CAUSES = 2
# In decades. A drift is worth a word if it is fast, or if it has gone far and still goes on in the later half.
_FAST_DRIFT, _FAR_DRIFT, _LATE_DRIFT = math.log10(1.4), 1, math.log10(1.5)
_EVEN = 0.25  # how far the later half's rate may be from the whole stack's, as a share, for one rate to describe it


def gist(kind: str) -> str:
    return BY_KIND[kind].gist


class Drift(NamedTuple):
    """A steady change of a variance from layer to layer."""

    subject: str
    verb: str
    amount: str


def _drift(stack: StackResult) -> Drift | None:
    """Return the change that a stack with no finding only just bears, if there is one."""
    if stack.findings or stack.is_model or stack.depth < 3 or not isinstance(stack.description["width"], int):
        return None
    for subject, column, step in (("the variance", "var", 1), ("the gradient's variance", "grad_var", -1)):
        logs, middle = stack.layers[column].log10()[::step].tolist(), (stack.depth - 1) // 2
        whole, late = logs[-1] - logs[0], logs[-1] - logs[middle]
        rate, late_rate = whole / (stack.depth - 1), late / (stack.depth - 1 - middle)
        is_fast = min(abs(rate), abs(late_rate)) > _FAST_DRIFT
        if (
            math.isfinite(whole)
            and whole * late > 0
            and (is_fast or (abs(whole) > _FAR_DRIFT and abs(late) > _LATE_DRIFT))
        ):
            amount = f"{format_log(abs(whole), 2)} times in all"
            if is_fast and abs(late_rate / rate - 1) < _EVEN:
                amount = f"{format_log(abs(rate), 2)} times at each layer, and {amount}"
            return Drift(subject, "grows" if whole > 0 else "shrinks", amount)
    return None


class _Outcome(NamedTuple):
    """Stacks with the same outcome share a sentence. What is neither passed nor lost wasn't measured."""

    passed: tuple[str, ...]
    lost: tuple[str, ...]
    healthy: bool | None
    causes: tuple[str, ...]
    is_warned: bool
    drift: str | None


def _outcome(stack: StackResult, most_causes: int) -> _Outcome:
    faults = [each.kind for each in stack.findings if each.severity == FAULT]
    blocked = {each for kind in faults for each in BY_KIND[kind].blocks}
    ends = {INPUT: stack.layers["signal_var"].number(-1), GRADIENT: stack.layers["grad_var"].number(0)}
    passed = tuple(name for name, end in ends.items() if name not in blocked and (stack.healthy or end))
    causes = tuple(map(gist, (faults or [each.kind for each in stack.findings])[:most_causes]))
    drift = (found := _drift(stack)) and f"{found.subject} {found.verb}"
    is_warned = bool(stack.findings) and not faults
    return _Outcome(passed, tuple(name for name in ends if name in blocked), stack.healthy, causes, is_warned, drift)


def _passage(outcome: _Outcome, is_one: bool) -> str | None:
    passes, does = ("passes", "does") if is_one else ("pass", "do")
    if outcome.passed:
        return f"{passes} {listing(outcome.passed)} through" + "".join(f", but not {each}" for each in outcome.lost)
    if len(outcome.lost) == 2:
        return f"{passes} neither {INPUT} nor {GRADIENT} through"
    return f"{does} not pass {outcome.lost[0]} through" if outcome.lost else None


def _sentence(labels: Sequence[str], outcome: _Outcome) -> str:
    be, has = ("is", "has") if len(labels) == 1 else ("are", "have")
    if outcome.lost:
        joint, judgement = "", None
    elif outcome.healthy is False:
        joint, judgement = "but", f"{be} not healthy"
    elif outcome.is_warned:
        joint, judgement = "but", f"{has} warnings"
    elif outcome.healthy is None:
        joint, judgement = "but", f"{has} no verdict"
    elif outcome.drift:
        joint, judgement = "but", f"{outcome.drift} with depth, so a deeper stack may not"
    else:
        joint, judgement = "and", f"{be} healthy"
    said = f", {joint} ".join(filter(None, [_passage(outcome, len(labels) == 1), judgement]))
    causes = f": {', and '.join(outcome.causes)}" if outcome.causes else ""
    return f"{listing(labels, _MOST_NAMED)} {said}{causes}."


def stack_leads(stacks: Sequence[StackResult]) -> list[str]:
    """Return a sentence for each outcome, from the best to the worst."""
    groups: dict[_Outcome, list[str]] = {}
    for stack in stacks:
        groups.setdefault(_outcome(stack, _MOST_CAUSES if len(stacks) <= FEW_STACKS else 0), []).append(stack.label)
    ranked = sorted(groups, key=lambda each: (not each.healthy, -len(each.passed), each.is_warned, bool(each.drift)))
    return [_sentence(groups[outcome], outcome) for outcome in ranked]


def sweep_leads(record: SweepRecord) -> Iterator[str]:
    """Yield for each stack where it is healthy, and what most often goes wrong elsewhere."""
    for label, group in itertools.groupby(record.rows, lambda row: row["stack"]):
        rows = list(group)
        healthy = [row for row in rows if row["healthy"]]
        faults = Counter(row["finding"] for row in rows if row["healthy"] is False)
        if not (healthy or faults):
            yield f"{label} has no verdict: that needs gradients, and a larger batch."
            continue
        said = f"{label} is healthy at {len(healthy) or 'none'} of {plural(len(rows), 'point')}"
        if len(record.axes) == 1 and faults and 0 < len(healthy) <= _MOST_NAMED:
            (key,) = record.axes
            said += f", where {key} is {' or '.join(show_value(row[key]) for row in healthy)}"
        commonest = (f" At {count:,}, {gist(kind)}." for kind, count in faults.most_common(_MOST_CAUSES))
        yield f"{said}.{''.join(commonest)}"


def why(stack: StackResult) -> str | None:
    """Split a plain stack's gradient finding into the weights' part and the activation's."""
    weights = stack.description.get("weight_factor")
    found = [each for each in stack.findings if BY_KIND[each.kind].blocks == (GRADIENT,)]
    if not weights or stack.depth < 2 or not any(each.severity == stack.findings[0].severity for each in found):
        return None
    first, last = stack.layers["grad_var"].log10()[[0, -1]].tolist()
    if not math.isfinite(layer := (first - last) / 2 / (stack.depth - 1)):
        return None
    digits = 2 if abs(layer) > 0.03 else 4  # a factor near 1 must not be rounded to it
    return (
        f"On average, each layer multiplies the gradient, and any small change in the input, by "
        f"{format_log(layer, digits)}. The weights give a factor of {format_number(weights, digits)}, and the "
        f"activation's slope {format_log(layer - math.log10(weights), digits)}."
    )


def failing_seeds(stack: StackResult) -> str | None:
    """Return '1 of 8 seeds has collapsed_rank', where single seeds fail and the verdict doesn't say so."""
    seeds = len(stack.seeds["var"].values)
    if stack.healthy is False or seeds == 1 or not stack.failing_seeds:
        return None
    count = round(stack.failing_seeds * seeds)
    kinds = " or ".join(list(stack.seed_faults)[:_MOST_CAUSES]) or "a fault"
    return f"{count:,} of {seeds:,} seeds {'has' if count == 1 else 'have'} {kinds}"


def caveats(stack: StackResult) -> list[str]:
    """Return what a stack's verdict leaves out: a drift that is still within the limits, and seeds that fail."""
    said = []
    if drift := _drift(stack):
        said.append(f"{drift.subject.capitalize()} {drift.verb} {drift.amount}. At this depth that does no harm yet.")
    if (failing := failing_seeds(stack)) and not any(each.kind == "failing_seeds" for each in stack.findings):
        said.append(f"The verdict is for the median seed (random draw of the weights), but {failing}.")
    return said
