"""A repair's edits in words."""

from collections.abc import Sequence

from actlab.records.repairs import Edit
from actlab.wording import listing

_FEW_CHANGES = 3  # more than this for one reason are given without their numbers


def edit_summary(edits: Sequence[Edit], verbose: bool) -> list[str]:
    """Return a paragraph for each reason, which names every tensor that is edited for it."""
    paragraphs = []
    for reason in dict.fromkeys(edit.reason for edit in edits):
        same = [edit for edit in edits if edit.reason == reason]
        has_numbers = verbose or len({edit.change for edit in same}) <= _FEW_CHANGES
        changes: dict[str, list[str]] = {}
        for edit in same:
            changes.setdefault(edit.change if has_numbers else edit.kind_of_change, []).extend(edit.tensors)
        listed = "; ".join(f"{listing(names)}: {change}" for change, names in changes.items())
        paragraphs.append(f"{listed}. {reason}")
    return paragraphs
