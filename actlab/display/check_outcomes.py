"""The outcome of a check, as text, Markdown and JSON."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from actlab.decimals import format_number
from actlab.records.baselines import Change, ConfigCheck
from actlab.records.measurement import site_text
from actlab.wording import plural

if TYPE_CHECKING:
    from actlab.display.console import Screen

_MAX_LISTED = 5


def headline(check: ConfigCheck) -> str:
    parts = [f"{plural(len(check.faults), 'fault')} not accepted"] if check.faults else []
    if check.missing:
        parts.append(f"there is no baseline at {check.baseline}")
    elif check.changes:
        moved = sum(change.moved for change in check.changes)
        parts += [plural(new, "new finding")] if (new := sum(change.is_finding for change in check.changes)) else []
        parts += [f"{moved:,} of {plural(check.numbers, 'number')} moved"] if moved else []
        parts = parts or ["the network or its data has changed"]
        parts += ["other random draws were allowed for"] if check.redraws else []
    elif check.redraws:
        held = f"{check.numbers:,} numbers were held to their spread over {check.redraws} seeds"
        parts.append(f"the random draws aren't the baseline's, so {held}")
    elif check.updated:
        parts.append(f"wrote {check.baseline}")
    elif check.withheld:
        parts.append("not updated, since another config failed")
    elif check.numbers:
        spread = f"{check.by_spread:,} within their spread over seeds, the rest" if check.by_spread else "all"
        parts.append(f"{check.numbers:,} numbers match the baseline ({spread} within rounding error)")
    if check.findings and check.passed:
        parts.append(f"{'accepted' if check.baseline else 'found'}: {', '.join(check.findings)}")
    if check.expectations:
        met = f"{plural(check.expectations, 'expectation')} met"
        parts.append(f"{plural(len(check.unmet), 'expectation')} not met" if check.unmet else met)
    return "; ".join(parts) or "it runs, and has no expectations"


def _place(name: str, place: Mapping[str, Any]) -> str:
    old, new = ("empty" if place[key] is None else format_number(place[key], 7) for key in ("old", "new"))
    return f"{name} at {site_text(place['site'])}: {old} -> {new} (tolerance {place['tolerance']:.0e})"


def _capped(items: Sequence[Any]) -> tuple[Sequence[Any], list[str]]:
    return items[:_MAX_LISTED], [f"and {len(items) - _MAX_LISTED} more"] if len(items) > _MAX_LISTED else []


def details(check: ConfigCheck) -> Iterator[tuple[int, str]]:
    """Why the check failed, as lines with their depth of indentation. A stack's first column tells its story."""
    by_stack: dict[str, list[Change]] = {}
    for change in check.changes:
        if not change.is_finding:
            by_stack.setdefault(change.stack, []).append(change)
    for fault in check.faults:
        yield 0, f"new fault: {fault.kind} at {site_text(fault.site)}. {fault.evidence}"
        yield 1, f"{'Try' if fault.has_command else 'Next'}: {fault.next}"
    yield from ((0, f"{each.stack}: {each.summary}") for each in check.changes if each.is_finding)
    stacks, more = _capped(list(by_stack.values()))
    for changes in stacks:
        told = next((change for change in changes if change.places), changes[0])
        changes.remove(told)
        others = [f"{each.column} at {each.moved}" if each.column else each.summary for each in changes]
        yield 0, f"{told.stack}: {'; '.join([told.summary, *others])}"
        yield from ((1, _place(name, place)) for name, place in told.places.items())
    unmet, more_unmet = _capped(check.unmet)
    yield from ((0, line) for line in (*more, *unmet, *more_unmet))
    if check.changes:
        differences, more = _capped(check.differences)
        yield 0, "Changed since the baseline:" if differences else "The config and library versions are unchanged."
        yield from ((1, line) for line in (*differences, *more))


def accepting(check: ConfigCheck) -> str | None:
    """Return the way to accept what has changed, if anything has."""
    if not (check.baseline and (check.changes or check.missing or check.faults)):
        return None
    kinds = [each.kind for each in check.faults]
    if check.accept.startswith("actlab "):
        return check.accept + "".join(f" --accept {kind}" for kind in kinds)
    return f"{check.accept}, accept={kinds}" if kinds else check.accept


def to_text(checks: Sequence[ConfigCheck]) -> str:
    lines = []
    for check in checks:
        lines.append(f"{'PASS' if check.passed else 'FAIL'} {check.name}: {headline(check)}")
        lines += ["  " * (depth + 1) + line for depth, line in details(check)]
        lines += [f"  To accept: {command}"] if (command := accepting(check)) else []
    return "\n".join(lines)


def show_checks(screen: "Screen", checks: Sequence[ConfigCheck]) -> None:
    for check in checks:
        mark = ("PASS", "bold green") if check.passed else ("FAIL", "bold red")
        screen.paragraph(mark, " ", (check.name, "bold"), f": {headline(check)}", hang=5)
        for depth, line in details(check):
            screen.paragraph(line, indent=2 * (depth + 1), hang=2)
        if command := accepting(check):
            screen.line("  To accept: ", (command, "cyan"))


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#!~$@])", r"\\\1", text)


def to_markdown(checks: Sequence[ConfigCheck]) -> str:
    failed = sum(not check.passed for check in checks)
    lines = [f"## actlab check: {len(checks) - failed} passed, {failed} failed", ""]
    lines += ["| Config | Result | |", "|---|---|---|"]
    for check in checks:
        mark = "pass" if check.passed else "**FAIL**"
        lines.append(f"| {_escape(check.name)} | {mark} | {_escape(headline(check))} |")
    for check in checks:
        if not check.passed:
            lines += ["", f"### {_escape(check.name)}", ""]
            lines += [f"{'  ' * depth}- {_escape(line)}" for depth, line in details(check)]
            lines += ["", "To accept:", "", f"    {command}"] if (command := accepting(check)) else []
    return "\n".join(lines) + "\n"


def to_json(checks: Sequence[ConfigCheck]) -> dict[str, Any]:
    """Return plain data. A path is text, and so is a number past float64's range, which JSON readers would round."""
    configs = [{"passed": each.passed, **asdict(each), "accept": accepting(each) or each.accept} for each in checks]
    document = {"passed": all(check.passed for check in checks), "configs": configs}
    return json.loads(json.dumps(document, default=lambda each: format(each, "e" if isinstance(each, Decimal) else "")))
