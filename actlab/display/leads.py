"""What a result comes to: which stacks pass the input and the gradient through, and why the others don't."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actlab.analysis.rules import BY_KIND
from actlab.analysis.rules.inputs import COLLAPSED_RANK
from actlab.analysis.rules.rule import BLOW_UP, GRADIENT, INPUT, SCRAMBLE, WEAKEN
from actlab.analysis.verdict import SAFE_DEPTH
from actlab.config.entries import show_value
from actlab.decimals import format_log, format_number
from actlab.records.experiments import SweepRecord
from actlab.records.findings import FAULT
from actlab.records.stacks import StackResult
from actlab.wording import listing, plural

FEW_STACKS = 4  # more than this are listed by their cause, which the lead then leaves out
_MOST_NAMED = 8
_MOST_CAUSES = 2
# In decades. A steady drift is worth a word if it is this fast at each layer, or has gone this far.
_FAST_DRIFT, _FAR_DRIFT = math.log10(1.7), 1
_SINGULAR = {BLOW_UP: "blows up", SCRAMBLE: "scrambles"}
_STEADY = 0.25  # how far the later half's rate may be from the whole stack's, as a share


def gist(kind: str) -> str:
    return BY_KIND[kind].gist


class _Drift(NamedTuple):
    """A variance that changes by the same factor at each layer, which more depth would compound."""

    change: str  # such as 'the variance shrinks'
    log_factor: float

    @property
    def sentence(self) -> str:
        factor = _factor(abs(self.log_factor))
        return f"{self.change.capitalize()} {factor} times at each layer. At this depth, that does no harm yet."


def drift_of(stack: StackResult) -> _Drift | None:
    """Return the drift of a network that is healthy only because it is shallow. A change of width isn't one."""
    if not stack.healthy or stack.findings or stack.depth < 3 or not isinstance(stack.description["width"], int):
        return None
    steps, middle = stack.depth - 1, (stack.depth - 1) // 2
    for subject, column, direction in (("the variance", "var", 1), ("the gradient's variance", "grad_var", -1)):
        logs = stack.layers[column].log10()[::direction].tolist()
        rate, late_rate = (logs[-1] - logs[0]) / steps, (logs[-1] - logs[middle]) / (steps - middle)
        if abs(rate) > min(_FAST_DRIFT, _FAR_DRIFT / steps) and abs(late_rate / rate - 1) < _STEADY:
            return _Drift(f"{subject} {'grows' if rate > 0 else 'shrinks'}", rate)
    return None


def _factor(log: float) -> str:
    """Return a factor with enough digits to tell it from 1."""
    return format_log(log, 2 if abs(log) > 0.1 else 3 if abs(log) > 0.01 else 4)


class _Outcome(NamedTuple):
    """Stacks with the same outcome share a sentence. What is neither passed nor lost wasn't measured."""

    passed: tuple[str, ...]
    weak: tuple[str, ...]  # those that pass with a warning that they fade
    lost: tuple[tuple[str, str], ...]  # each with the harm that it comes to
    healthy: bool | None
    is_warned: bool
    causes: tuple[str, ...]
    drift: str | None


def _outcome(stack: StackResult, most_causes: int) -> _Outcome:
    kinds = [each.kind for each in stack.findings]
    faults = [each.kind for each in stack.findings if each.severity == FAULT]
    faults.sort(key=lambda kind: not BY_KIND[kind].blocks)  # those that explain what is lost come first
    harms = {each: BY_KIND[kind].harm for kind in reversed(faults) for each in BY_KIND[kind].blocks}
    fading = {each for kind in kinds if BY_KIND[kind].harm == WEAKEN for each in BY_KIND[kind].blocks}
    ends = {INPUT: stack.layers["signal_var"].number(-1), GRADIENT: stack.layers["grad_var"].number(0)}
    passed = tuple(name for name, end in ends.items() if name not in harms and (stack.healthy or end))
    return _Outcome(
        passed=passed,
        weak=tuple(name for name in passed if name in fading),
        lost=tuple((name, harms[name]) for name in ends if name in harms),
        healthy=stack.healthy,
        is_warned=bool(kinds) and not faults,
        causes=tuple(map(gist, (faults or kinds)[:most_causes])),
        drift=drift.change if (drift := drift_of(stack)) else None,
    )


def _passage(outcome: _Outcome, is_one: bool) -> str | None:
    if not outcome.passed:
        return None
    said = f"{'passes' if is_one else 'pass'} {listing(outcome.passed)} through"
    if outcome.weak == outcome.passed:
        return f"{said}, but only weakly"
    return said + "".join(f", but {each} only weakly" for each in outcome.weak)


def _losses(outcome: _Outcome, is_one: bool) -> Iterator[str]:
    passes, does = ("passes", "does") if is_one else ("pass", "do")
    for harm, group in itertools.groupby(outcome.lost, lambda each: each[1]):
        names = [name for name, _ in group]
        if harm != WEAKEN:
            yield f"{_SINGULAR[harm] if is_one else harm} {listing(names)}"
        elif len(names) == 2:
            yield f"{passes} neither {INPUT} nor {GRADIENT} through"
        else:
            yield f"{does} not pass {names[0]}{'' if outcome.passed else ' through'}"


def _sentence(labels: Sequence[str], outcome: _Outcome) -> str:
    be, has = ("is", "has") if len(labels) == 1 else ("are", "have")
    if outcome.lost:
        joint, judgement = "but", " and ".join(_losses(outcome, len(labels) == 1))
    elif outcome.healthy is False:
        joint, judgement = "but", f"{be} not healthy"
    elif outcome.weak:
        joint, judgement = "", ""
    elif outcome.is_warned:
        joint, judgement = "but", f"{has} warnings"
    elif outcome.healthy is None:
        joint, judgement = "but", f"{has} no verdict"
    elif outcome.drift:
        joint, judgement = "but", f"{outcome.drift} at every layer, so a deeper stack may not"
    else:
        joint, judgement = "and", f"{be} healthy"
    said = f", {'and' if outcome.weak else joint} ".join(filter(None, [_passage(outcome, len(labels) == 1), judgement]))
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
        if warned := sum(bool(row["finding"]) for row in healthy):
            said += f" ({warned:,} with warnings)"
        others = [(gist(kind), count) for kind, count in faults.most_common()]
        if len(others) > _MOST_CAUSES + 1:
            others[_MOST_CAUSES:] = [("there are other faults", sum(count for _, count in others[_MOST_CAUSES:]))]
        others.append(("there is no verdict", len(rows) - len(healthy) - faults.total()))
        yield f"{said}." + "".join(f" At {plural(count, 'point')}, {what}." for what, count in others if count)


def why(stack: StackResult) -> str | None:
    """Return the cause of a plain stack's worst findings, if they are about its gradient or its rank."""
    if not (stack.findings and stack.description.get("weight_factor")) or stack.depth < 2:
        return None
    return _why_of_gradient(stack) or _why_of_rank(stack)


def _why_of_rank(stack: StackResult) -> str | None:
    about = stack.description
    is_deep = stack.depth > SAFE_DEPTH * about["width"]
    if stack.findings[0].kind != COLLAPSED_RANK.kind or not is_deep or "orthogonal" in about["init"]:
        return None
    return (
        "Each random matrix stretches some directions more than others, and that adds up in a stack "
        "that is this deep for its width."
    )


def _why_of_gradient(stack: StackResult) -> str | None:
    """Split the gradient's factor into the weights' part and the activation's."""
    weights = stack.description["weight_factor"]
    found = [each for each in stack.findings if BY_KIND[each.kind].blocks == (GRADIENT,)]
    if not any(each.severity == stack.findings[0].severity for each in found):
        return None
    first, last = stack.layers["grad_var"].log10()[[0, -1]].tolist()
    if not math.isfinite(layer := (first - last) / 2 / (stack.depth - 1)):
        return None
    of_weights = math.log10(weights)
    return (
        f"Each layer multiplies the size of the gradient, and of any small change in the input, by about "
        f"{_factor(layer)}: {weights:.3g} from the weights, times the activation's typical slope of "
        f"{_factor(layer - of_weights)}. So it multiplies their variance by {_factor(2 * layer)}."
    )


def failing_seeds(stack: StackResult) -> str | None:
    """Return '1 of 8 seeds fails', where single seeds fail and the verdict doesn't say so."""
    seeds = len(stack.seeds["var"].values)
    if stack.healthy is False or seeds == 1 or not stack.failing_seeds:
        return None
    count = round(stack.failing_seeds * seeds)
    return f"{count:,} of {seeds:,} seeds {'fails' if count == 1 else 'fail'}"


def _both_ends(stack: StackResult) -> str:
    first, last = (format_number(stack.layers["var"].number(at)) for at in (0, -1))
    said = f"The variance goes from {first} in the first layer to {last} in the last."
    start, end = (format_number(stack.layers["grad_var"].number(at)) for at in (-1, 0))
    return f"{said} Going back, the gradient's goes from {start} to {end}." if stack.has("grad_var") else said


def grounds(stack: StackResult) -> list[str]:
    """Return what a verdict with no fault rests on, and what it leaves out: a drift, and seeds that fail."""
    said = [] if stack.findings or stack.depth < 2 else [_both_ends(stack)]
    if drift := drift_of(stack):
        said.append(drift.sentence)
    if (failing := failing_seeds(stack)) and not any(each.kind == "failing_seeds" for each in stack.findings):
        cause = "".join(f": {gist(kind)} ({kind})" for kind in list(stack.seed_faults)[:1])
        said.append(f"This is the median over random draws of the weights. Taken alone, {failing}{cause}.")
    return said
