"""Every config key, with its default, its parser and its help. Flags and docs tests come from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from actlab.config import values
from actlab.config.values import choice, or_formula, real, whole
from actlab.data.marks import DECIMAL_MARKS, SEPARATORS
from actlab.errors import located

MAX_DEPTH = 1_000_000
MAX_WIDTH = 1_000_000
MAX_TOKENS = 65_536
MAX_STACKS = 1000
READING_KEYS = ("target", "columns", "ignore", "header", "skip_rows", "separator", "decimal", "keep_labels")
INPUT_KEYS = ("input_features", "input_corr", "data", *READING_KEYS, "scaling", "input_mean", "input_std")
BATCH_NORM_BATCH = 64  # batch norm behaves differently in a batch smaller than training uses


def _key(default: Any, parse: values.Parser, hint: str, meaning: str) -> Any:
    return field(default=default, metadata={"parse": parse, "hint": hint, "help": meaning})


def parse_layer(value: Any) -> int:
    """A layer or epoch; a negative one counts from the end."""
    return -1 if str(value).lower() == "last" else whole(-MAX_DEPTH, MAX_DEPTH)(value)


def _rates(value: Any) -> Any:
    return "auto" if str(value).lower() == "auto" else values.one_or_several(real(1e-100))(value)


def _header(value: Any) -> bool:
    return str(value).lower() != "none" and values.truth(value)


_TAKE_THE_WORD_NONE = ("name", "header")  # for the other keys it means that they are unset
_NORM = choice(
    "none", "layer", "batch", "rms", layernorm="layer", batchnorm="batch", rmsnorm="rms", false="none", off="none"
)
_SCALING = choice("standardize", "center", "none", standardise="standardize", centre="center")
_COLUMNS = values.several(values.text)
_SEPARATOR = choice(*SEPARATORS, **{mark: name for name, mark in SEPARATORS.items()})
_DECIMAL = choice(*DECIMAL_MARKS, **{mark: name for name, mark in DECIMAL_MARKS.items()})


# fmt: off
@dataclass(frozen=True)
class StackKeys:
    """Keys that each stack may override."""

    init: str = _key("xavier_normal", values.text, "NAME", "The initialiser; see `actlab list`.")
    gain: float | str = _key(1.0, or_formula(real(0)), "X", "Multiplies the weights' standard deviation.")
    params: Mapping[str, float] | None = _key(None, values.parameters, "NAME=X", "A number that a formula names.")
    bias_mean: float = _key(0.0, real(), "X", "The biases' mean.")
    bias_std: float | str = _key(0.0, or_formula(real(0)), "X", "The biases' standard deviation.")
    norm: str = _key("none", _NORM, "KIND", "none, layer, batch or rms.")
    dropout: float | str = _key(0.0, or_formula(real(0, 1, below=True)), "P", "The probability of dropping a unit.")
    residual: float | str = _key(
        0.0, or_formula(values.switch_or(real())), "S", "Each layer gives h + S * branch(h); 0 is off."
    )
    block: str | None = _key(None, values.block, "FORMULA", "The layer as a formula in h, or a preset's name.")
    branch_scale: float = _key(1.0, real(0), "X", "Multiplies each branch that is added to a skip.")
    tokens: int = _key(1, whole(1, MAX_TOKENS), "N", "Tokens in each input.")
    depth: int = _key(1000, whole(1, MAX_DEPTH), "N", "The number of layers.")
    width: int | tuple[int, ...] = _key(
        500, values.one_or_several(whole(1, MAX_WIDTH)), "N[,N...]", "One width, or one for each layer."
    )
    input_features: int | None = _key(None, whole(1, MAX_WIDTH), "N", "The inputs' size; the first width if unset.")
    input_corr: float = _key(0.0, real(-1, 1), "C", "The correlation between two drawn inputs.")
    data: str | None = _key(None, values.path, "SOURCE", "spirals, digits, or a .csv, .npy or .npz file.")
    target: str | None = _key(None, values.text, "COLUMN", "The data's label column: a name, or an index from 0.")
    columns: tuple[str, ...] | None = _key(None, _COLUMNS, "COLUMN[,...]", "The data's only feature columns.")
    ignore: tuple[str, ...] | None = _key(None, _COLUMNS, "COLUMN[,...]", "Columns of the data to leave out.")
    header: bool | None = _key(None, _header, "BOOL", "Whether a CSV file's first row names its columns.")
    skip_rows: tuple[int, ...] | None = _key(
        None, values.several(whole(1, 2**31)), "N[,N...]", "Rows of a CSV file to leave out, counted from 1."
    )
    separator: str | None = _key(None, _SEPARATOR, "KIND", "In a CSV file: comma, semicolon, tab, bar or space.")
    decimal: str | None = _key(None, _DECIMAL, "MARK", "A CSV file's decimal mark: point or comma.")
    keep_labels: tuple[str, ...] | None = _key(
        None, values.several(values.text), "LABEL[,...]", "Labels such as NA that are classes, and not gaps."
    )
    scaling: str = _key("standardize", _SCALING, "KIND", "For data: standardize, center or none.")
    input_mean: float = _key(0.0, real(), "X", "Added to the inputs, after any scaling.")
    input_std: float = _key(1.0, real(0), "X", "Multiplies the inputs, after any scaling.")

    @property
    def reading(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in READING_KEYS}


@dataclass(frozen=True)
class RunKeys:
    """Keys for the whole run."""

    name: str | None = _key(None, values.text, "TEXT", "Names the result folder and the baseline.")
    batch: int = _key(8, whole(1, 1_000_000), "N", "Inputs pushed through each network.")
    seeds: int = _key(8, whole(1, 1_000_000), "N", "How many random draws of the weights to try.")
    seed: int = _key(0, whole(0, 2**53), "N", "The first seed.")
    gradients: bool = _key(True, values.truth, "BOOL", "Also run the backward pass.")
    at_layers: tuple[int, ...] | None = _key(
        None, values.several(parse_layer), "N[,N...]", "Layers to tabulate and to give histograms; each tenth if unset."
    )
    bins: int = _key(40, whole(1, 10_000), "N", "Bins in each histogram.")
    engine: str = _key("auto", choice("auto", "dense", "implicit"), "KIND", "auto, dense or implicit.")

    @property
    def seed_numbers(self) -> range:
        return range(self.seed, self.seed + self.seeds)


@dataclass(frozen=True)
class TrainKeys:
    """The `train` section."""

    epochs: int = _key(10, whole(1, 100_000), "N", "Passes over the training rows.")
    optimizer: str = _key("sgd", choice("sgd", "adam"), "KIND", "sgd or adam.")
    learning_rate: str | float | tuple[float, ...] = _key(
        "auto", _rates, "X[,X...]", "A rate, several to choose among, or auto."
    )
    momentum: float = _key(0.9, real(0, 1, below=True), "X", "SGD's momentum.")
    batch_size: int = _key(64, whole(1, 1_000_000), "N", "Rows in each step.")
# fmt: on


TRAINING_DEFAULTS = {"depth": 10, "width": 64, "seeds": 3, "data": "spirals"}


def names(group: type) -> list[str]:
    return [each.name for each in fields(group)]


def parse_keys(group: type, raw: Mapping[str, Any]) -> dict[str, Any]:
    """Parse those of `raw`'s keys that belong to `group`. A key with no default may be given as nothing."""
    parsed = {}
    for each in fields(group):
        if each.name not in raw:
            continue
        value = raw[each.name]
        says_none = isinstance(value, str) and value.lower() == "none" and each.name not in _TAKE_THE_WORD_NONE
        if (value is None or says_none) and each.default in (None, "none"):
            parsed[each.name] = each.default
        else:
            with located(each.name):
                parsed[each.name] = each.metadata["parse"](value)
    return parsed
