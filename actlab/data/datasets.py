"""Real inputs: the built-in sets, NumPy files and CSV files, and their scaling."""

import math
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from actlab.data.cells import listed, plain, shown, to_number
from actlab.data.columns import LABEL_NAMES, Columns, ReadingKeys
from actlab.errors import ActlabError, import_extra, unknown
from actlab.scaled import Array
from actlab.wording import plural

MAX_BYTES = 2**30
_MOST_CLASSES = 1000  # outside training, a label with more values than this is only set aside


@dataclass(frozen=True, eq=False)
class Dataset:
    """`labels` index `classes`. `notes` say what was read, assumed and left out."""

    features: Array
    labels: Array | None = None
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def checksum(self) -> str:
        """Return a checksum of the rows as they were read, so that line ends and the like don't count."""
        checksum = zlib.crc32(self.features.data, zlib.crc32(repr((self.features.shape, self.classes)).encode()))
        return f"{zlib.crc32(b'' if self.labels is None else self.labels.tobytes(), checksum):08x}"


def scale(features: Array, fitted: Array, scaling: str) -> Array:
    """Return `features`, centred and scaled by the statistics of the rows `fitted`. Constants become 0."""
    if scaling == "none":
        return features
    constant = fitted.min(axis=0) == fitted.max(axis=0)
    centred = features - np.where(constant, fitted[0], fitted.mean(axis=0))
    if scaling == "standardize":
        spread = fitted.std(axis=0)
        centred /= np.where(constant | (spread == 0), np.inf, spread)
    return centred


def spirals(points: int = 300) -> tuple[Array, Array]:
    """Return points on three arms, each of which winds most of the way round the origin."""
    labels = np.repeat(np.arange(3), points)
    radius = np.tile(np.linspace(0.1, 1, points), 3)
    angle = 2 * np.pi * labels / 3 + 5 * radius + 0.2 * np.random.RandomState(0).standard_normal(3 * points)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]).round(9), labels


def _numeric(array: Array) -> Array:
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise ActlabError(f"expected rows of real numbers, found {array.dtype} with shape {array.shape}")
    return np.array(array, dtype=float).reshape(len(array), -1)


def _load_arrays(path: Path) -> dict[str, Array]:
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.lib.format.open_memmap(path, mode="r")}
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with np.load(path, allow_pickle=False) as loaded:
                return {name: np.asarray(loaded[name]) for name in loaded.files}
    except Exception as error:  # a damaged header can raise nearly anything
        cause = "it holds Python objects, which are never unpickled" if "object" in str(error).lower() else error
        raise ActlabError(f"not a NumPy file of plain arrays: {cause}") from None
    raise ActlabError("unpacked, the file is over the limit of 1 GiB")


def _from_arrays(table: Array, labels: Array | None, reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    """Return the columns, the numbers and the labels, which without `labels` may be one of the columns."""
    columns = Columns((), table.shape[1], reading if labels is None else replace(reading, target=None, labelled=False))
    columns.choose()
    columns.leave_out_serials(table)
    return columns, table, labels if columns.label is None else table[:, columns.label]


def _read_numpy(path: Path, reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    arrays, target = _load_arrays(path), reading.target
    if len(arrays) == 1:
        return _from_arrays(_numeric(*arrays.values()), None, reading)
    lowered = {name.lower(): name for name in arrays}
    wanted = [target.lower()] if target else ["y", *LABEL_NAMES]
    label = next((lowered[name] for name in wanted if name in lowered), None)
    if label is None and (target or reading.labelled):
        raise unknown("target array", target or "y", arrays)
    others = [name for name in arrays if name != label]
    named = others if len(others) == 1 else [name for name in others if name.lower() in ("x", "data", "features")]
    if len(named) != 1:
        raise ActlabError(f"can't tell which array holds the features: name it X (found {', '.join(others) or 'none'})")
    features, labels = _numeric(arrays[named[0]]), None if label is None else arrays[label].squeeze()
    if labels is not None and labels.shape != (len(features),):
        raise ActlabError(f"{label} has shape {labels.shape}, but one label for each of {len(features)} rows is needed")
    columns, features, labels = _from_arrays(features, labels, reading)
    if unused := [name for name in others if name not in named]:
        columns.notes.append(f"Arrays not used: {', '.join(unused)}.")
    return columns, features, labels


def _read(source: str, reading: ReadingKeys) -> tuple[Columns, Array, Array | None]:
    if source in ("spirals", "digits") and reading.target is not None:
        raise ActlabError(f"target: {source} comes with its own labels")
    if source == "spirals":
        return _from_arrays(*spirals(), reading)
    if source == "digits":
        digits = import_extra("sklearn.datasets", "datasets", "digits").load_digits()
        return _from_arrays(digits.data, digits.target, reading)
    path = Path(source)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".data", ".dat", ".npy", ".npz"):
        raise unknown("data", path.name, ["spirals", "digits", "a table saved as .csv", "a .npy file", "a .npz file"])
    try:
        if not path.is_file():
            raise ActlabError(f"there is no file {source}")
        if path.stat().st_size > MAX_BYTES:
            raise ActlabError("the file is over the limit of 1 GiB")
        if path.suffix.lower().startswith(".np"):
            return _read_numpy(path, reading)
        from actlab.data.csv_files import read_csv  # pandas is slow to load

        return read_csv(path, reading)
    except OSError as error:
        raise ActlabError(f"can't read the file: {error.strerror}") from None


def _class_name(label: object) -> str:
    """Return a label as text, so 1.1 and 1.10 are two classes. Only a whole number loses its decimals: 1.0 is 1."""
    name = plain(str(label))
    number = to_number(name.replace(",", "."), ".")
    return f"{number:.0f}" if number.is_integer() and ("." in name or "," in name) else name


def _classes(labels: Array) -> tuple[tuple[str, ...], Array]:
    """Return the classes, in the order of their numbers or else their letters, and each row's."""
    names = {label: _class_name(label) for label in set(labels.tolist())}
    classes = sorted(set(names.values()))
    numbers = {name: to_number(name.replace(",", "."), ".") for name in classes}
    if not any(map(math.isnan, numbers.values())):
        classes.sort(key=numbers.__getitem__)
    indices = {name: index for index, name in enumerate(classes)}
    return tuple(classes), np.array([indices[names[label]] for label in labels.tolist()], np.int64)


def _check_trainable(classes: tuple[str, ...], rows: int) -> None:
    spelt: dict[str, str] = {}
    for name in classes:
        if len(name) > 1 and (twin := spelt.setdefault(name.casefold().rstrip("."), name)) != name:
            raise ActlabError(f"the labels {shown(twin)} and {shown(name)} may be one class or two. Respell one.")
    if not 2 <= len(classes) <= max(2, rows // 3):
        found = f"the label has {plural(len(classes), 'different value')} in {rows} rows"
        raise ActlabError(f"{found}, so it isn't a set of classes. Name the right column with `target`.")


def _summary(columns: Columns, rows: int, classes: tuple[str, ...]) -> str:
    """Return the sentence that says what was read."""
    names = f" ({listed([columns.names[column] for column in columns.features])})" if any(columns.header) else ""
    label = "the label" if columns.label is None else f"the label {columns.names[columns.label]}"
    if classes:
        label += f", with {len(classes):,} {'classes' if classes[1:] else 'class'} ({listed([*map(shown, classes)])})"
    elif columns.label is None:
        label = "no label"
    return f"Read {plural(rows, 'row')}, {plural(len(columns.features), 'feature')}{names} and {label}."


def load_dataset(source: str, target: str | None, labelled: bool, **keys: Any) -> Dataset:
    """Return the data in `source`. With `labelled`, it is for training. `keys` are the rest of a `ReadingKeys`."""
    with np.errstate(all="ignore"):  # values that aren't finite are refused below
        columns, table, labels = _read(source, ReadingKeys(target, labelled=labelled, **keys))
    features = table.take(columns.features, axis=1)
    if not features.size:
        raise ActlabError("there are no feature columns beside the label")
    if not (features.min() >= -1e100 and features.max() <= 1e100):
        row, column = np.argwhere(~(np.abs(features) <= 1e100))[0]
        found = features[row, column]
        raise ActlabError(f"row {row + 1}, column {column + 1}: expected a number within 1e100, found {found}")
    if labels is not None and labels.dtype.kind == "f" and not np.isfinite(labels).all():
        if labelled:
            raise ActlabError(f"row {np.isfinite(labels).argmin() + 1}: the label is missing")
        labels = labels.astype(str)
    if labels is not None and not labelled and len(set(labels.tolist())) > _MOST_CLASSES:
        labels = None
    classes, indices = ((), None) if labels is None else _classes(labels)
    if labelled:
        if indices is None:
            raise ActlabError("no column is left for the label. Name one with `target`.")
        if len(features) < 10:
            raise ActlabError(" ".join([f"training needs at least 10 rows, found {len(features)}.", *columns.notes]))
        _check_trainable(classes, len(features))
        columns.check_for_leaks(table, indices)
    notes = [_summary(columns, len(features), classes), *columns.notes]
    return Dataset(features, indices, classes, tuple(f"{Path(source).name}: {note}" for note in notes))
