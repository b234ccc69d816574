"""Which of a table's columns is the label, and which are features."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from actlab.data.cells import readable, shown
from actlab.errors import ActlabError, located, quote, unknown
from actlab.scaled import Array

LABEL_NAMES = ("target", "label", "labels", "class")

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|unnamed: 0.*|\.\.\.1|#)|.*[a-z]I[dD]")
_WORD_IN_ID = re.compile(
    r"(acid|humid|grid|fluid|liquid|solid|rapid|rigid|hybrid|turbid|paid|covid|[lnr]oid|void)$"
    r"|(?<![a-z])(aid|arid|bid|kid|lid|lipid|mid|(in|is)?valid)$"  # only as whole words, unlike jobid or arrivalid
)
_INDEX_NAME = re.compile(
    r"(?i)index|idx|level_0|row.*|case|obs|sample|record|serial|subject|patient|participant|customer|user"
    r"|n[or]\.?|.*(number|[\W_](no|nr|num|key)\.?)"
)
_LEAST_COUNTED = 5  # rows from which a column that counts them is unlikely to be chance
_LEAST_RISING = 10  # the same for a column that only rises
_UNEVEN = 0.2  # how far rounding may spread a clock's steps, as a share of one; sorted measurements spread over 1


@dataclass(frozen=True)
class Reading:
    """The config keys that say how to read a data file, and whether it is for training."""

    target: str | None = None
    columns: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    header: bool | None = None
    skip_rows: tuple[int, ...] | None = None
    separator: str | None = None
    decimal: str | None = None
    keep_labels: tuple[str, ...] | None = None
    labelled: bool = False


@dataclass
class Columns:
    """A table's columns, as they are sorted into the label, the features and those left out."""

    header: Sequence[str]
    width: int
    reading: Reading
    label: int | None = None
    left_out: dict[int, str] = field(default_factory=dict)  # with the reason
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._named: dict[str, list[int]] = {}
        for column, name in enumerate(self.header):
            self._named.setdefault(_plain(name), []).append(column)
        if self.reading.target is not None:
            self.label = self._find("target", self.reading.target)
        if self.reading.columns is not None:
            wanted = {self._find("columns", name) for name in self.reading.columns}
            if self.label in wanted:
                raise ActlabError("columns: the `target` can't also be a feature")
            self.left_out = {column: "it isn't in `columns`" for column in range(self.width) if column not in wanted}
        self._ignored = {self._find("ignore", name) for name in self.reading.ignore or ()}
        self.left_out |= dict.fromkeys(self._ignored, "it is in `ignore`")

    @property
    def features(self) -> list[int]:
        return [column for column in range(self.width) if column != self.label and column not in self.left_out]

    def name(self, column: int) -> str:
        return shown(self.header[column]) if self._title(column) else f"index {column}"

    def place(self, row: int, column: int) -> str:
        return f"row {row}, column {column + 1}" + (f" ({self.name(column)})" if self._title(column) else "")

    def _title(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def _find(self, key: str, name: str) -> int:
        """A column by its name, by an index from 0, by a negative one from the end, or as `last`."""
        alike = self._named.get(_plain(name), [])
        matches = [column for column in alike if self.header[column] == name] or alike
        index = -1 if name.lower() == "last" else int(name) if re.fullmatch(r"-?[0-9]{1,9}", name) else self.width
        with located(key):
            if len(matches) > 1:
                raise ActlabError(f"{len(matches)} columns are called {quote(name)}; give an index from 0")
            if matches or -self.width <= index < self.width:
                return matches[0] if matches else index % self.width
            if any(readable(each) != each for each in self.header):
                raise ActlabError(
                    f"no column is called {quote(name)}, but the file isn't in UTF-8, so some names can't be read. "
                    "Save it as 'CSV UTF-8', or give an index from 0."
                )
            if self.header:
                raise unknown("column", name, [repr(each)[1:-1] for each in self.header])
            raise ActlabError(
                f"the file has no header, so no column is called {quote(name)}. "
                f"Give `last`, or an index from 0 to {self.width - 1}."
            )

    def guess_label(self, words: Collection[int] = (), empty: Collection[int] = ()) -> None:
        """Without `target`: the column named as a label, or for training the last. `words` are those of text."""
        if self.label is not None:
            return
        taken = {*self._ignored, *empty, *(self.features if self.reading.columns else ())}
        free = [column for column in range(self.width) if column not in taken and not self._is_id(column)]
        named = [column for column in free if _plain(self._title(column)) in LABEL_NAMES]
        if not named and not (self.reading.labelled and free):
            return
        self.label = (named or free)[-1]
        rivals = named[:-1] if named else [] if self.label in words else [each for each in free if each in words]
        if rivals:
            raise ActlabError(
                f"the label could be {self.name(rivals[0])} or {self.name(self.label)}. Name it with `target`."
            )
        self.notes.append(f"Column {self.name(self.label)} is taken as the label; set `target` for another.")

    def _is_id(self, column: int) -> bool:
        unnamed_first = bool(self.header) and column == 0 and not self.header[0]
        return unnamed_first or bool(_ID_NAME.fullmatch(self._title(column)))

    def leave_out(self, reasons: Mapping[int, str]) -> None:
        """Leave out columns unasked, unless `columns` has said which to use, or none would be left."""
        if self.reading.columns is None and len(reasons) < len(self.features):
            self.left_out |= reasons

    def leave_out_ids(self) -> None:
        self.leave_out({column: "it identifies the rows" for column in self.features if self._is_id(column)})

    def leave_out_counters(self, table: Array) -> None:
        """On rows sorted by class, a column that numbers the rows would give the label away."""
        reasons = {}
        for column in self._distinct_whole(table):
            if _ends_in_id(self._title(column)):
                reasons[column] = "it identifies the rows"
            elif (np.abs(np.diff(table[:, column])) == 1).all() or _INDEX_NAME.fullmatch(self._title(column)):
                reasons[column] = "it numbers the rows"
        self.leave_out(reasons)

    def question_counters(self, table: Array, labels: Array) -> None:
        """Ask about a feature that could as well be a counter as a measurement."""
        if self.reading.columns or len(table) < _LEAST_RISING:
            return
        distinct = self._distinct_whole(table)
        doubtful = [column for column in distinct if np.ptp(table[:, column]) == len(table) - 1]
        if 1 in distinct and tuple(self.header[:2]) == ("", "X"):  # R's name for the row numbers of an earlier save
            doubtful.append(1)
        named = [column for column in self.features if _ends_in_id(self._title(column))]
        doubtful += [column for column in named if _is_whole(table[:, column]) and _has_many_values(table[:, column])]
        for column in _sorted_columns(table, self.features):
            values = table[:, column]
            if _rises_like_a_counter(values):
                doubtful.append(column)
            elif _has_many_values(values) and _is_grouped(labels):
                if _is_whole(values):
                    doubtful.append(column)
                self.notes.append(
                    f"The rows are in the order of {self.name(column)}, and grouped by class. "
                    "If it isn't a measurement, leave it out with `ignore`."
                )
        if doubtful:
            raise ActlabError(
                f"column {self.name(min(doubtful))} may number the rows, and so give the label away. "
                "Leave it out with `ignore`, or list the features with `columns`."
            )

    def _distinct_whole(self, table: Array) -> list[int]:
        """The features that have another whole number in every row."""
        if len(table) < _LEAST_COUNTED:
            return []
        features = np.array(self.features, int)
        head = np.diff(table[:_LEAST_RISING, features], axis=0)
        likely = features[(head != 0).all(axis=0) & (head % 1 == 0).all(axis=0)].tolist()
        whole = [column for column in likely if _is_whole(table[:, column])]
        return [column for column in whole if len(np.unique(table[:, column])) == len(table)]

    def remarks(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for column, reason in sorted(self.left_out.items()):
            if column != self.label:
                by_reason.setdefault(reason, []).append(self.name(column))
        return [*self.notes, *(f"Left out, as {reason}: {', '.join(names)}." for reason, names in by_reason.items())]


@dataclass(frozen=True, eq=False)
class Contents:
    """What a file held. `names` are the features', where it has any."""

    features: Array
    labels: Array | None = None
    label_name: str = ""
    names: Sequence[str] = ()
    notes: Sequence[str] = ()


def select(table: Array, labels: Array | None, columns: Columns, notes: Sequence[str] = ()) -> Contents:
    with np.errstate(all="ignore"):  # values that aren't finite are refused later
        columns.leave_out_counters(table)
        if columns.reading.labelled and labels is not None:
            columns.question_counters(table, labels)
    features = columns.features
    return Contents(
        table.take(features, axis=1) if len(features) < columns.width else table,
        labels,
        "" if columns.label is None else columns.name(columns.label),
        [columns.name(column) for column in features] if columns.header else (),
        [*notes, *columns.remarks()],
    )


def _ends_in_id(name: str) -> bool:
    """As `customerid` does, and the word `acid` doesn't."""
    return _plain(name).endswith("id") and not _WORD_IN_ID.search(_plain(name))


def _is_whole(values: Array) -> bool:
    return not (values % 1).any()


def _has_many_values(values: Array) -> bool:
    return len(np.unique(values)) >= _LEAST_COUNTED


def _is_sorted(table: Array) -> Array:
    steps = np.diff(table, axis=0)
    one_way = (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
    return np.asarray(one_way & steps.any(axis=0))


def _sorted_columns(table: Array, features: list[int]) -> list[int]:
    """Those that only rise or only fall. A few rows rule out most of the others."""
    likely = _is_sorted(table[:: len(table) // _LEAST_RISING])
    return [column for column in features if likely[column] and _is_sorted(table[:, column])]


def _rises_like_a_counter(values: Array) -> bool:
    """Whether sorted values never repeat, and are whole or evenly spaced."""
    steps = np.abs(np.diff(values))
    return bool(steps.all() and (_is_whole(values) or np.ptp(steps) <= _UNEVEN * steps.mean()))


def _is_grouped(labels: Array) -> bool:
    """Whether the class changes from row to row under half as often as it would in shuffled rows."""
    shares = np.array(list(Counter(labels.tolist()).values())) / len(labels)
    changes = np.mean(labels[1:] != labels[:-1])
    return bool(changes < (1 - shares @ shares) / 2)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()
