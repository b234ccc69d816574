"""A repair's edits in words."""

import itertools
import re
from collections.abc import Iterable, Sequence

from actlab.records.repairs import Edit
from actlab.wording import listing

_FEW_CHANGES = 3  # more than this for one reason are given without their numbers
_LAST_INDEX = re.compile(r"(.*\.|)(\d+)(\..*)")


def _spans(numbers: Iterable[int]) -> str:
    """Return '0-3,7' for 0, 1, 2, 3 and 7."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    listed = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in listed)


def _folded(names: Iterable[str]) -> list[str]:
    """Return every name, with those that differ only in an index as one: 'layers.{0-23}.weight'."""
    groups: dict[tuple[str, str], dict[int, str]] = {}
    for name in names:
        before, index, after = found.groups() if (found := _LAST_INDEX.fullmatch(name)) else (name, "0", "")
        groups.setdefault((before, after), {})[int(index)] = name
    folded: list[str] = []
    for (before, after), members in groups.items():
        folded += [f"{before}{{{_spans(members)}}}{after}"] if len(members) > 2 else members.values()
    return folded


def edit_summary(edits: Sequence[Edit], verbose: bool) -> list[str]:
    """Return a paragraph for each reason, which names every tensor that is edited for it."""
    paragraphs = []
    for reason in dict.fromkeys(edit.reason for edit in edits):
        same = [edit for edit in edits if edit.reason == reason]
        has_numbers = verbose or len({edit.change for edit in same}) <= _FEW_CHANGES
        changes: dict[str, list[str]] = {}
        for edit in same:
            changes.setdefault(edit.change if has_numbers else edit.kind_of_change, []).extend(edit.tensors)
        listed = "; ".join(f"{listing(_folded(names))}: {change}" for change, names in changes.items())
        paragraphs.append(f"{listed}. {reason}")
    return paragraphs
