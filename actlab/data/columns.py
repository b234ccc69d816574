"""Which of a table's columns is the label, which are features, and which are left out."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from actlab.data.cells import listed, plain, shown
from actlab.data.serials import gives_label_away, is_serial, may_be_serial
from actlab.errors import ActlabError, located, quote, unknown
from actlab.scaled import Array

LABEL_NAMES = ("target", "label", "labels", "class")

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid)|id[\W_].*|unnamed: 0.*|\.\.\.1|#)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class ReadingKeys:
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


class Columns:
    """A table's columns, as they are sorted into the label, the features and those left out."""

    def __init__(self, header: Sequence[str], width: int, reading: ReadingKeys) -> None:
        self.header, self.reading = list(header) or [""] * width, reading
        self.names = [shown(title) if title else f"index {column}" for column, title in enumerate(self.header)]
        self.notes: list[str] = []
        self._folded = np.array([plain(title).casefold() for title in self.header], object)
        self.label = None if reading.target is None else self._find("target", reading.target)
        self._wanted = {self._find("columns", name) for name in reading.columns or ()}
        self._ignored = {self._find("ignore", name) for name in reading.ignore or ()}
        if self.label in self._wanted:
            raise ActlabError("columns: the `target` can't also be a feature")
        self.features = [column for column in range(width) if column != self.label]
        self._remove("it is in `ignore`", self._ignored)

    def _find(self, key: str, name: str) -> int:
        """Return a column by its name, by an index from 0, by a negative one from the end, or as `last`."""
        width = len(self.header)
        alike = np.flatnonzero(self._folded == plain(name).casefold()).tolist()
        matches = [column for column in alike if self.header[column] == name] or alike
        index = -1 if name.lower() == "last" else int(name) if re.fullmatch(r"-?[0-9]{1,9}", name) else width
        with located(key):
            if len(matches) > 1:
                raise ActlabError(f"{len(matches)} columns are called {quote(name)}; give an index from 0")
            if matches or -width <= index < width:
                return matches[0] if matches else index % width
            if "\ufffd" in "".join(self.names):
                raise ActlabError(f"no readable name is {quote(name)}. Save it as 'CSV UTF-8', or give an index.")
            if any(self.header):
                raise unknown("column", name, [repr(title)[1:-1] for title in self.header])
            raise ActlabError(f"the file has no header. Give `last` or an index up to {width - 1}, not {quote(name)}.")

    def _remove(self, reason: str, columns: Iterable[int]) -> None:
        if removed := set(columns).intersection(self.features):
            self.features = [column for column in self.features if column not in removed]
            self.notes.append(f"Left out, as {reason}: {', '.join(self.names[each] for each in sorted(removed))}.")

    def cell_error(self, line: int, column: int, cause: str) -> ActlabError:
        return ActlabError(f"row {line}, column {column + 1} ({self.names[column]}): {cause}")

    def leave_out(self, reason: str, columns: Collection[int]) -> None:
        """Leave out features unasked, unless `columns` has said which to use, or none would be left."""
        if not self._wanted and set(self.features).difference(columns):
            self._remove(reason, columns)

    def choose(self, words: Collection[int] = (), sparse: Collection[int] = ()) -> None:
        """Settle the label and the features as far as names do. `words` hold no number, and `sparse` few cells."""
        ids = {column for column, title in enumerate(self.header) if _ID_NAME.fullmatch(title)}
        if any(self.header) and not self.header[0]:
            ids.add(0)  # the row index of pandas or R
        free = sorted(set(self.features).difference(ids, self._wanted))
        named = [column for column in free if self._folded[column] in LABEL_NAMES]
        free = [column for column in free if column not in sparse]
        if self.label is None and (named or (free and self.reading.labelled)):
            self.label = (named or free)[-1]
            name = self.names[self.label]
            texts = [] if self.label in words else [column for column in free if column in words]
            if rivals := named[:-1] if named else texts:
                raise ActlabError(f"the label could be {self.names[rivals[0]]} or {name}. Name it with `target`.")
            self.features.remove(self.label)
            self.notes.append(f"Column {name} is taken as the label; set `target` for another.")
        if self._wanted:
            self._remove("it isn't in `columns`", set(self.features) - self._wanted)
        self.leave_out("it identifies the rows", ids)

    def leave_out_serials(self, table: Array) -> None:
        """Leave out the features that number the rows."""
        serials = [column for column in self.features if is_serial(table[:, column], self.header[column])]
        self.leave_out("it numbers the rows", serials)
        if not set(serials).issubset(self.features):
            self.notes[-1] += " To keep such a column, list the features with `columns`."

    def check_for_leaks(self, table: Array, labels: Array) -> None:
        """Refuse to train on what may be a serial number, and note any other feature that gives the label away."""
        unasked = [] if self._wanted else self.features
        for column in unasked:
            if may_be_serial(table[:, column], labels):
                cause = f"column {self.names[column]} may number the rows, and so give the label away"
                raise ActlabError(f"{cause}. Leave it out with `ignore`, or list the features with `columns`.")
        if telling := [self.names[column] for column in unasked if gives_label_away(table[:, column], labels)]:
            advice = "If such a column is no measurement, `ignore` it."
            self.notes.append(f"One column alone mostly gives the label away: {listed(telling)}. {advice}")
