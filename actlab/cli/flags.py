"""Flags, made from the config's keys. They stay text here, so that one parser reads them and the file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from actlab.cli.help import INPUTS, NETWORK, OUTPUT, OVERRIDES, OWN, RUN, TRAINING
from actlab.config import values
from actlab.config.entries import show_value
from actlab.config.keys import INPUT_KEYS, TRAINING_DEFAULTS, RunKeys, StackKeys, TrainKeys
from actlab.errors import ActlabError, located

Command = Callable[..., None]


@dataclass(frozen=True)
class Options:
    """The flags that aren't config keys, and the keys that were given."""

    keys: dict[str, Any]
    out: Path | None = None
    no_plots: bool = False
    format: str = "png"
    json: bool = False
    verbose: bool = False
    workers: str | None = None
    scheduler: str | None = None
    emit: str | None = None
    emit_to: str | None = None


class _Flag(NamedTuple):
    """A flag that takes a value, which `hint` describes, or a switch if there is no hint."""

    name: str
    heading: str
    meaning: str
    hint: str | None = None
    spellings: tuple[str, ...] = ()
    repeats: bool = False

    def parameter(self) -> Parameter:
        spellings = self.spellings or [f"--{self.name.replace('_', '-')}"]
        option = typer.Option(
            *spellings, help=self.meaning, metavar=self.hint, show_default=False, rich_help_panel=self.heading
        )
        kind: Any = bool if self.hint is None else list[str] | None if self.repeats else str | None
        default = None if self.hint else False
        return Parameter(self.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


_OPTIONS = (
    _Flag("verbose", OUTPUT, "Also print the tables and every detail.", None, ("--verbose", "-v")),
    _Flag("out", OUTPUT, "The result folder.  [default: results/NAME]", "DIR"),
    _Flag("no_plots", OUTPUT, "Write no figures and no report."),
    _Flag("format", OUTPUT, "Figures as png, svg or pdf.  [default: png]", "KIND"),
    _Flag("json", OUTPUT, "Print one JSON document and nothing else."),
    _Flag("workers", OWN, "Cores to use.  [default: all]", "N"),
    _Flag("scheduler", OWN, "Run a sweep on this Dask cluster.", "ADDRESS"),
    _Flag("emit", OWN, "Print only PyTorch code for the answer.", "torch"),
    _Flag("emit_to", OWN, "Write that code to this file, or - to print it.", "FILE"),
)
_SECTIONS = (
    _Flag("activations", NETWORK, "Stacks in place of the file's.", "STACK", ("--activations", "--activation"), True),
    _Flag("expect", RUN, "An expectation, as YAML.", "ENTRY", repeats=True),
    _Flag("sweep", OWN, "A key to sweep: gain=0.5:3:26 or bias_std=0,0.1.", "KEY=VALUES", ("--over", "--sweep"), True),
    _Flag("train", TRAINING, "Also train, or with false, don't.", "BOOL"),
)
_MODEL_SEEDS = _Flag("seeds", RUN, "How many times to build and probe the model.  [default: 1]", "N")
_HEADINGS = {StackKeys: NETWORK, RunKeys: RUN, TrainKeys: TRAINING}


@cache
def _key_flags(group: type, training: bool) -> list[_Flag]:
    flags = []
    for each in fields(group):
        default = TRAINING_DEFAULTS.get(each.name, each.default) if training else each.default
        meaning = each.metadata["help"] + ("" if default is None else f"  [default: {show_value(default).lower()}]")
        flag = _Flag(each.name, INPUTS if each.name in INPUT_KEYS else _HEADINGS[group], meaning, each.metadata["hint"])
        flags.append(flag._replace(spellings=("--param", "--params"), repeats=True) if each.name == "params" else flag)
        if each.name == "gradients":
            flags.append(_Flag("no_gradients", RUN, "Run the forward pass only."))
    return flags


def _yaml(text: str) -> Any:
    from actlab.config.reader import parse_yaml

    return parse_yaml(text) if text.lstrip().startswith(("{", "[")) else text


def stack_list(texts: list[str]) -> list[Any]:
    """Stacks as arguments: each is text, several with commas, or a YAML mapping with overrides."""
    found: list[Any] = []
    for text in texts:
        found += filter(None, values.split_commas(text)) if isinstance(_yaml(text), str) else _entries([text])
    return found


def _named(texts: list[str]) -> dict[str, Any]:
    parsed = [_yaml(text) for text in texts]
    pairs = values.assignments(item for item in parsed if isinstance(item, str))
    if any(isinstance(item, list) for item in parsed):
        raise ActlabError("expected NAME=VALUE")
    return pairs | {key: value for item in parsed if isinstance(item, dict) for key, value in item.items()}


def _entries(texts: list[str]) -> list[Any]:
    return [entry for item in map(_yaml, texts) for entry in (item if isinstance(item, list) else [item])]


_READERS: dict[str, Callable[[Any], Any]] = {
    "params": _named,
    "sweep": _named,
    "activations": stack_list,
    "expect": _entries,
    "train": _yaml,
}


def _options(given: dict[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value not in (None, False, [], ())}
    shared = {flag.name: given.pop(flag.name) for flag in _OPTIONS if flag.name in given}
    if given.pop("no_gradients", False):
        given["gradients"] = False
    for name in _READERS.keys() & given.keys():
        with located(name):
            given[name] = _READERS[name](given[name])
    if "out" in shared:
        shared["out"] = Path(shared["out"]).expanduser()
    return Options(given, **shared)


def _flags_of(groups: Sequence[type | str], training: bool) -> list[_Flag]:
    known = (*_OPTIONS, *_SECTIONS, *_key_flags(StackKeys, False), *_key_flags(RunKeys, False))
    single = {flag.name: flag for flag in known} | {"model_seeds": _MODEL_SEEDS}
    listed = ([single[each]] if isinstance(each, str) else _key_flags(each, training) for each in groups)
    return [flag for flags in listed for flag in flags]


def with_flags(
    command: Command, wanted: Sequence[type | str], training: bool = False, overrides: Sequence[type | str] = ()
) -> Command:
    """Give a command the flags of these groups of keys, sections and shared flags, as its `options`.

    It also gets those of `overrides`, which its help only names.
    """
    own = [each for each in signature(command).parameters.values() if each.name != "options"]
    named = [flag._replace(heading=OVERRIDES) for flag in _flags_of(overrides, training)]
    added = [flag.parameter() for flag in (*_flags_of(wanted, training), *named)]

    def wrapper(**given: Any) -> None:
        command(**{each.name: given.pop(each.name) for each in own}, options=_options(given))

    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return wrapper
