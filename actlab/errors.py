"""The one error that bad input raises, and the means to say where and why."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

_MOST_CHOICES = 40


class ActlabError(ValueError):
    """Input that actlab can't use, or a place it can't write. The message names the cause."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place: ` before the message of any ActlabError raised inside."""
    try:
        yield
    except ActlabError as error:
        raise ActlabError(f"{place}: {error}" if place else str(error)) from None


def quote(value: object) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 70 else text[:67] + "..."


def unknown(kind: str, name: object, choices: Iterable[str], otherwise: str = "") -> ActlabError:
    """The error for a name that isn't among `choices`, with the nearest one that is, or else a hint or a list."""
    from difflib import get_close_matches

    names = list(choices)
    if nearest := get_close_matches(str(name).lower()[:200], names, n=1, cutoff=0.55):
        hint = f" Did you mean {nearest[0]!r}?"
    elif otherwise:
        hint = f" {otherwise}"
    else:
        more = f", and {len(names) - _MOST_CHOICES:,} more" if len(names) > _MOST_CHOICES else ""
        hint = f" Choose from: {', '.join(names[:_MOST_CHOICES])}{more}." if names else ""
    return ActlabError(f"unknown {kind} {quote(name)}.{hint}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise ActlabError(
            f"{purpose} needs the '{extra}' extra. Install it with: pip install 'actlab[{extra}]' "
            f"(in a clone: pip install '.[{extra}]')"
        ) from None
