"""Counts and lists, as a sentence gives them."""

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: Sequence[str], most: int | None = None) -> str:
    """Return 'a', 'a and b' or 'a, b and c'. Past the `most` that are named, the rest are counted: 'a and 2 more'."""
    if most is not None and len(names) > most:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
