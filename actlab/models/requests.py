"""The ways in which a user names a model, and what they ask of it. Nothing here loads PyTorch until it must."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.config import values
from actlab.config.keys import RunKeys, parse_keys
from actlab.config.model import file_name
from actlab.config.writer import command_words, shell_line
from actlab.errors import ActlabError, located
from actlab.models.arguments import argument_flags, check_arguments, name_ending, read_arguments, shareable
from actlab.records.findings import Command

if TYPE_CHECKING:
    from actlab.pytorch.subjects import Subject

_MAX_SEEDS = 1000
_OLDEST_PYTORCH = (2, 6)
_NAMED_MODEL = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d]\w*")


def is_model(source: Any) -> bool:
    """Whether it is FILE.py:NAME, package.module:NAME, a function or a model, and not a config."""
    if isinstance(source, str):
        return bool(_NAMED_MODEL.fullmatch(source)) and not os.path.exists(source)
    return callable(source) or (isinstance(source, tuple) and bool(source) and callable(source[0]))


def _is_module(model: Any) -> bool:
    return hasattr(model, "named_modules") and not isinstance(model, type)


@dataclass(frozen=True)
class ModelRequest:
    """`model` is a module, a function that makes one, or the text that names such a function."""

    model: Any
    inputs: Any
    loss: Callable[[Any], Any] | None
    shape: tuple[int, ...] | None
    keys: RunKeys
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of the function that makes it

    @property
    def source(self) -> str:
        """Without a file's folder, since results get passed on."""
        if isinstance(self.model, str):
            return os.path.basename(self.model)
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def name(self) -> str:
        return str(self.keys.name)

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that a command needs, beside the model's name, to make the same model."""
        return {"input": ",".join(map(str, self.shape))} if self.shape else {}

    @property
    def file(self) -> str | None:
        """The file that a model named as FILE.py:NAME lies in."""
        place = self.model.rpartition(":")[0] if isinstance(self.model, str) else ""
        return place if place.endswith(".py") else None

    def private_paths(self) -> dict[str, str]:
        """Return each absolute path as a command gives it, with the form of it that may be passed on."""
        given = [("", self.model)] if self.file else []
        given += [(f"{name}=", value) for name, value in self.arguments.items() if isinstance(value, str)]
        paths = ((start, text) for start, text in given if os.path.isabs(text))
        return {shell_line([start + text]): shell_line([start + shareable(text)]) for start, text in paths}

    def command(self, verb: str, **options: str) -> Command:
        """How to ask `fix`, `trial` or `check` about this model."""
        if not isinstance(self.model, str):
            given = ["model" if _is_module(self.model) else self.source, *["inputs"] * (self.inputs is not None)]
            given += ["loss=loss"] * (self.loss is not None) + [f'{key}="{value}"' for key, value in options.items()]
            given += ["args=args"] * bool(self.arguments)
            return Command(f"actlab.{verb}({', '.join(given)})")
        keys = self.flags | ({"seed": self.keys.seed} if self.keys.seed else {}) | options
        return Command(shell_line([*command_words(verb, self.model, keys), *argument_flags(self.arguments)]))

    @contextmanager
    def blame(self) -> Iterator[None]:
        """An error in a named model's code is bad input. Whoever passes an object gets its own error."""
        if not isinstance(self.model, str):
            yield
            return
        with located(self.model):
            try:
                yield
            except (ActlabError, MemoryError):
                raise
            except (Exception, SystemExit) as error:
                raise ActlabError(describe_error(error)) from error

    @cached_property
    def _builder(self) -> Callable[[], Any] | None:
        """The function that makes the model, or None for a model that is already made."""
        from actlab.pytorch.subjects import find_builder

        builder = find_builder(self.model) if isinstance(self.model, str) else self.model
        if _is_module(builder) or not callable(builder):
            return None
        check_arguments(builder, self.arguments)
        return partial(builder, **self.arguments)

    @property
    def has_builder(self) -> bool:
        return isinstance(self.model, str) or (callable(self.model) and not _is_module(self.model))

    def subjects(self, may_copy: bool = True) -> Iterator["Subject"]:
        """The model for each seed, ready to run."""
        from actlab.pytorch.subjects import Subject, built, checked

        for seed in self.keys.seed_numbers:
            given = Subject(self.model, self.inputs, self.loss, seed)
            if self._builder or self.shape:
                given = built(self._builder or (lambda: self.model), given, self.shape)
            yield checked(given, may_copy)

    def rebuilt(self, seed: int) -> "Subject | None":
        """Return the model under other random draws, or None if there is no function that makes it."""
        from actlab.pytorch.redraws import rebuilt
        from actlab.pytorch.subjects import Subject, checked

        given = Subject(self.model, self.inputs, self.loss, seed)
        return checked(rebuilt(self._builder, given, self.shape), may_copy=True) if self._builder else None


def baseline_name(model: Any) -> str | None:
    """Return FILE-NAME for a function that makes a model, however it is named or passed; None for any other model."""
    file: str | None
    if isinstance(model, str):
        place, _, name = model.rpartition(":")
        file = place if place.endswith(".py") else f"{place.replace('.', '/')}.py"
    elif inspect.isfunction(model := inspect.unwrap(model) if inspect.isfunction(model) else model):
        file, name = model.__globals__.get("__file__"), model.__name__
    elif inspect.isclass(model):
        file, name = getattr(sys.modules.get(model.__module__), "__file__", None), model.__name__
    else:
        return None
    if not file:  # it was typed into a notebook
        return None
    path = Path(file)
    return file_name(f"{path.parent.name if path.stem == '__init__' else path.stem}-{name}")


def describe_error(error: BaseException) -> str:
    """The error in one line, with the last place in the user's own code."""
    ours = os.path.dirname(os.path.dirname(__file__)), f"{os.sep}torch{os.sep}", "<frozen", "contextlib.py", "importlib"
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not any(part in each.filename for part in ours)
    ]
    place = f" at {os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())[:600]}"


def require_pytorch() -> None:
    from importlib import metadata

    if find_spec("torch") is None:
        raise ActlabError("a model needs PyTorch. Install it with: pip install torch")
    found = str(sys.modules["torch"].__version__) if "torch" in sys.modules else metadata.version("torch")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_PYTORCH:
        needed = "PyTorch {}.{} or later".format(*_OLDEST_PYTORCH)
        raise ActlabError(f"a model needs {needed}, and this is {found}. Upgrade it with: pip install --upgrade torch")


def model_request(
    model: Any, keys: Mapping[str, Any], inputs: Any = None, loss: Any = None, input: Any = None, args: Any = None
) -> ModelRequest:
    require_pytorch()
    if isinstance(model, tuple) and 2 <= len(model) <= 3:
        model, inputs, loss = (*model, loss)[:3]
    with located("input"):
        sizes = None if input is None else values.several(values.whole(1, 2**30))(input)
    if args and _is_module(model):
        raise ActlabError("args: a model that is already made takes none. Give the function that makes it.")
    request = ModelRequest(model, inputs, loss, sizes, RunKeys(), read_arguments(args))
    name = file_name(re.sub(r"(\.py)?:", "-", request.source)) if isinstance(model, str) else request.source
    parsed = parse_keys(
        RunKeys, {"seeds": 1, **keys, "name": keys.get("name") or name + name_ending(request.arguments)}
    )
    if parsed["seeds"] > _MAX_SEEDS:
        raise ActlabError(f"seeds: {parsed['seeds']:,} is over the limit of {_MAX_SEEDS:,} for a model")
    if parsed["seeds"] > 1 and _is_module(model):
        raise ActlabError("seeds: a model that is already made has one. Give the function that makes it.")
    return replace(request, keys=RunKeys(**parsed))
