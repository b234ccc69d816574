"""Text as people type it, to Python syntax trees. Nothing here is ever executed."""

import ast
import re
import threading
import unicodedata
import warnings
from collections.abc import Iterable
from functools import lru_cache

from actlab.errors import ActlabError, quote

WARNINGS_LOCK = threading.RLock()  # the filters of warnings belong to the process, so threads change them in turn
MAX_LENGTH = 4000
MAX_NESTING = 150

_SYMBOLS = str.maketrans({"^": "**", "−": "-", "–": "-", "×": "*", "·": "*", "π": "pi", "²": "**2", "³": "**3"})
_MODULE = re.compile(r"\b(?:(?:torch|nn|functional|init|F|np|numpy|jax|jnp|math)\.)+")
_LEADING_NAME = re.compile(r"[A-Za-z][\w -]*(?=\(|$)")
_LEADING_ZEROS = re.compile(r"(?<![\w.])0+(?=\d)")


def squash(name: str) -> str:
    """The form in which names are compared, so that Leaky-ReLU is leaky_relu."""
    return re.sub(r"[\s_-]", "", name).lower()


def parse(text: str, names: Iterable[str] = ()) -> ast.expr:
    """Parse one expression. It may open with any of `names` (squashed), spelt with hyphens or spaces."""
    if len(text) > MAX_LENGTH:
        raise ActlabError(f"{len(text):,} characters is over the limit of {MAX_LENGTH:,} for a formula")
    clean = " ".join(unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).split())
    clean = _LEADING_ZEROS.sub("", _MODULE.sub("", clean))
    if (head := _LEADING_NAME.match(clean)) and squash(head[0]) in names:
        clean = re.sub(r"[ -]+", "_", head[0].strip()) + clean[head.end() :]
    try:
        if "#" in clean:
            raise SyntaxError("'#' has no meaning here")
        with WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(clean, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        hint = " Write products with *, as in 2 * x." if re.search(r"\d ?[a-df-z(]", clean) else ""
        raise ActlabError(f"can't read {quote(text)}: {getattr(error, 'msg', 'too involved')}.{hint}") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
            return tree
    raise ActlabError(f"{quote(text)} is nested over the limit of {MAX_NESTING} operations deep")


@lru_cache(maxsize=4096)
def names_in(tree: ast.AST) -> frozenset[str]:
    """The names whose values an expression uses. Those that it calls aren't among them."""
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in called)


def split_call(tree: ast.expr) -> tuple[str, list[ast.expr], list[ast.keyword]] | None:
    """The name and arguments of `name` or `name(...)`; None for anything else."""
    match tree:
        case ast.Name(id=name):
            return name, [], []
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            return name, args, keywords
    return None


def bind(
    name: str, parameters: Iterable[str], args: list[ast.expr], keywords: list[ast.keyword]
) -> dict[str, ast.expr]:
    """Match a call's arguments to parameter names."""
    names = list(parameters)
    takes = f"{name} takes {', '.join(names) or 'no parameters'}"
    if len(args) > len(names):
        raise ActlabError(f"too many arguments: {takes}")
    bound = dict(zip(names, args, strict=False))
    for keyword in keywords:
        key = (keyword.arg or "**").lower()
        key = "alpha" if key == "negative_slope" else key  # PyTorch's name for it
        if key not in names:
            raise ActlabError(f"unknown parameter {key!r}: {takes}")
        if key in bound:
            raise ActlabError(f"{name} is given {key} twice")
        bound[key] = keyword.value
    return bound
