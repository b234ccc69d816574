"""The arguments that a user passes to the function that makes a model."""

import ast
import inspect
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from actlab.config.model import file_name
from actlab.errors import ActlabError, located, quote, unknown

_WORDS = {"true": True, "false": False}
_LONGEST_ENDING = 40


def _value(text: str) -> Any:
    """Return the Python literal that the text spells, or else the text. A word such as `false` would count as true."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text.strip().lower(), text)


def read_arguments(given: Any, key: str = "arg") -> dict[str, Any]:
    """Return the arguments, from a mapping or from texts NAME=VALUE."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    found: dict[str, Any] = {}
    for text in given if isinstance(given, list | tuple) else [given]:
        name, equals, value = (part.strip() for part in str(text).partition("="))
        if not (equals and name.isidentifier()):
            raise ActlabError(f"{key}: expected NAME=VALUE, found {quote(text)}")
        if name in found:
            raise ActlabError(f"{key}: {name} is given twice")
        found[name] = _value(value)
    return found


def argument_flags(arguments: Mapping[str, Any]) -> list[str]:
    """Return the words of a command that passes these arguments."""
    spelt = {
        name: each if isinstance(each, str) and _value(each) == each else repr(each) for name, each in arguments.items()
    }
    return [word for name, text in spelt.items() for word in ("--arg", f"{name}={text}")]


def check_arguments(builder: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(builder).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    if (strange := arguments.keys() - named.keys()) and all(each.kind != each.VAR_KEYWORD for each in parameters):
        with located("arg"):
            raise unknown("argument", min(strange), named)
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in arguments]:
        raise ActlabError(
            f"expected a torch.nn.Module or a function that makes one, found a function of {', '.join(missing)}. "
            f"If it makes the model, give its arguments: --arg {missing[0]}=VALUE, or args= in Python. "
            "A model in JAX, or in plain functions, can't be probed."
        )


def shareable(path: str) -> str:
    """Return an absolute path in a form that may be passed on."""
    whole, here = Path(path), Path.cwd()
    return whole.relative_to(here).as_posix() if whole.is_relative_to(here) else whole.name


def as_recorded(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return each argument as a result records it: with no absolute path, and an object by its kind alone."""

    def text(value: Any) -> str:
        if isinstance(value, str | os.PathLike):
            return shareable(os.fspath(value)) if os.path.isabs(value) else os.fspath(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, Mapping):
            return text([f"{key}={text(each)}" for key, each in value.items()])
        is_plain = value is None or isinstance(value, int | float)
        return str(value) if is_plain else getattr(value, "__name__", type(value).__name__)

    return {name: text(value) for name, value in sorted(arguments.items())}


def name_ending(arguments: Mapping[str, Any]) -> str:
    """Return what tells this model's folder and baseline from those of the same function under other arguments."""
    spelt = "".join(f"-{name}-{text}" for name, text in as_recorded(arguments).items())
    is_plain = len(spelt) <= _LONGEST_ENDING and file_name(f"a{spelt}") == f"a{spelt}"
    return spelt if is_plain else f"-{zlib.crc32(spelt.encode()):08x}"
