"""Initialisers: each is a distribution and a rule for the variance of a weight."""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from actlab.errors import ActlabError, quote, unknown
from actlab.network import syntax
from actlab.network.formulas import evaluate_constant

LARGEST = 1e100


@dataclass(frozen=True)
class Fan:
    """What a weight's variance is divided by, as a function and as Python source."""

    of: Callable[[int, int], float]
    source: str


_FANS = {
    "fan_in": Fan(lambda fan_in, fan_out: fan_in, "fan_in"),
    "fan_out": Fan(lambda fan_in, fan_out: fan_out, "fan_out"),
    "fan_avg": Fan(lambda fan_in, fan_out: (fan_in + fan_out) / 2, "(fan_in + fan_out) / 2"),
    "fan_geo_avg": Fan(lambda fan_in, fan_out: math.sqrt(fan_in * fan_out), "(fan_in * fan_out) ** 0.5"),
    "fan_max": Fan(max, "max(fan_in, fan_out)"),
}
_NO_FAN = Fan(lambda fan_in, fan_out: 1.0, "1")
_CHOICES = {"mode": tuple(_FANS), "distribution": ("normal", "uniform", "truncated_normal")}


@dataclass(frozen=True)
class Initializer:
    """Var W = scale / fan(fan_in, fan_out). Biases are uniform within 1/sqrt(fan_in) if `uniform_bias`."""

    distribution: str  # normal, uniform, truncated_normal or orthogonal
    scale: float
    fan: Fan
    uniform_bias: bool = False

    def std(self, fan_in: int, fan_out: int) -> float:
        return math.sqrt(self.scale / self.fan.of(fan_in, fan_out))

    def by_fan_in(self, width: int) -> "Initializer":
        """The one in 1 / fan_in that agrees with it on a square matrix of this width."""
        return replace(self, scale=self.std(width, width) ** 2 * width, fan=_FANS["fan_in"])


@dataclass(frozen=True)
class Preset:
    """A name for an initialiser. A parameter whose default is None must be given."""

    name: str
    formula: str
    build: Callable[..., Initializer | None]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()


def _scaling(scale: float, mode: str, distribution: str) -> Initializer:
    return Initializer(distribution, scale, _FANS[mode])


def _family(name: str, scale: float, mode: str, *others: str) -> list[Preset]:
    presets = []
    for shape in ("normal", "uniform"):
        aliases = (*([name, *others] if shape == "normal" else []), *(f"{other}_{shape}" for other in others))
        formula, defaults = f"Var W = {scale:g} / {mode}", {"mode": mode, "distribution": shape}
        presets.append(Preset(f"{name}_{shape}", formula, partial(_scaling, scale), defaults, aliases))
    return presets


_SCALING_DEFAULTS = {"scale": 1.0, "mode": "fan_in", "distribution": "normal"}
_TORCH_DEFAULT = Initializer("uniform", 1 / 3, _FANS["fan_in"], uniform_bias=True)
PRESETS = (
    *_family("xavier", 1, "fan_avg", "glorot"),
    *_family("he", 2, "fan_in", "kaiming"),
    *_family("lecun", 1, "fan_in"),
    Preset("variance_scaling", "Var W = scale / mode", _scaling, _SCALING_DEFAULTS),
    Preset("normal", "Var W = std^2", lambda std: Initializer("normal", std**2, _NO_FAN), {"std": 1.0}),
    Preset("uniform", "W within +-limit", lambda limit: Initializer("uniform", limit**2 / 3, _NO_FAN), {"limit": None}),
    Preset("orthogonal", "Var W = 1 / mode", lambda mode: _scaling(1, mode, "orthogonal"), {"mode": "fan_max"}),
    Preset("torch_default", "W and biases within +-1 / sqrt(fan_in)", lambda: _TORCH_DEFAULT),
    Preset("tuned", "what `actlab tune` finds for the stack", lambda: None),
)
_NAMES = {name: preset for preset in PRESETS for name in (preset.name, *preset.aliases)}
_SQUASHED = {syntax.squash(name): preset for name, preset in _NAMES.items()}


def _argument(key: str, tree: ast.expr, params: Mapping[str, float]) -> str | float:
    if key in _CHOICES:
        word = ast.unparse(tree).strip("'")
        for choice in _CHOICES[key]:
            if syntax.squash(word) == syntax.squash(choice):
                return choice
        raise unknown(key, word, _CHOICES[key])
    value = evaluate_constant(tree, params)
    if value and not 1 / LARGEST <= value <= LARGEST:
        raise ActlabError(f"{key} must be 0 or from 1e-100 to 1e100, found {value:g}")
    return value


@lru_cache(maxsize=256)
def _read(text: str) -> tuple[Preset, dict[str, ast.expr]]:
    call = syntax.split_call(syntax.parse(text, _SQUASHED))
    if call is None or (preset := _SQUASHED.get(syntax.squash(call[0]))) is None:
        raise unknown("initialiser", call[0] if call else text, _NAMES)
    return preset, syntax.bind(preset.name, preset.parameters, *call[1:])


def names_in_arguments(text: str) -> frozenset[str]:
    """The names that an initialiser's numbers depend on."""
    return frozenset().union(*(syntax.names_in(tree) for key, tree in _read(text)[1].items() if key not in _CHOICES))


def is_initializer(name: str) -> bool:
    return syntax.squash(name) in _SQUASHED


def asks_for_tuning(text: str) -> bool:
    return _read(text)[0] is _NAMES["tuned"]


def parse_initializer(text: str, params: Mapping[str, float] | None = None) -> tuple[str, Initializer | None]:
    """The canonical name and the initialiser; None for `tuned`, which depends on the rest of the stack."""
    preset, bound = _read(text)
    values = {**preset.parameters, **{key: _argument(key, tree, params or {}) for key, tree in bound.items()}}
    for key, value in values.items():
        if value is None:
            raise ActlabError(f"{quote(text)} needs its {key}, as in {preset.name}({key}=0.05)")
    changed = ", ".join(f"{key}={value}" for key, value in values.items() if key in bound)
    return f"{preset.name}({changed})" if changed else preset.name, preset.build(**values)
