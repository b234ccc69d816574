"""An edit of a model's initial values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Remedy(Enum):
    """The kind of edit that cures a finding."""

    TRUNK = auto()  # any edit of the whole trunk, from smaller branches on
    WEIGHT_SIZES = auto()  # the same, but smaller branches won't do
    MEND = auto()
    WAKE_ZEROS = auto()
    PART_COPIES = auto()
    SHRINK_HEAD = auto()
    SOFTEN_ATTENTION = auto()
    LENGTHEN_MEMORY = auto()


# Each action in words, with its size and without.
_CHANGES = {
    "resize": ("rescaled to a root mean square of {:g}", "rescaled"),
    "normal": ("drawn anew with a deviation of {:g}", "drawn anew"),
    "mend": ("{:,.0f} of the numbers set to 0", "some of the numbers set to 0"),
    "constant": ("set to {:g}", "set to a constant"),
    "orthogonal": ("made orthogonal, with a gain of {:g}", "made orthogonal"),
}


@dataclass(frozen=True)
class Edit:
    """One change to some `rows` of a parameter, or to all. `details` are an orthogonal matrix's bases.

    The `size` of a mend is how many numbers it sets.
    """

    parameter: str
    action: str
    size: float
    reason: str
    rows: tuple[int, ...] | None = None
    transposed: bool = False  # whether the rows lie along its second axis
    magnitude: str | None = None  # the parameter that holds the rows' lengths, under a weight norm
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[str]:
        """The names of the parameters that it changes."""
        return [self.parameter, *filter(None, [self.magnitude])]

    @property
    def change(self) -> str:
        return ("" if self.rows is None else f"{len(self.rows):,} units ") + _CHANGES[self.action][0].format(self.size)

    @property
    def kind_of_change(self) -> str:
        return ("" if self.rows is None else "some units ") + _CHANGES[self.action][1]

    def __str__(self) -> str:
        return f"{self.parameter}: {self.change}. {self.reason}"

    def instruction(self) -> dict[str, Any]:
        """Only what carrying it out needs."""
        rows: Any = self.rows
        if rows and rows == tuple(range(rows[0], rows[-1] + 1)):
            rows = range(rows[0], rows[-1] + 1)
        optional = {"rows": rows, "transposed": self.transposed, "magnitude": self.magnitude}
        given = {key: value for key, value in optional.items() if value}
        return {"parameter": self.parameter, "action": self.action, "size": self.size, **given, **self.details}
