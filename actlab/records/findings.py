"""What judging a measurement gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from actlab.scaled import Array

FAULT = "fault"  # the network won't learn as it stands, with SGD
WARNING = "warning"  # it will start slowly, learn less, or leave a part unused


class Command(str):
    """A next step that can be run as it stands, in a shell or in Python. Any other next step is words."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong: where it starts, how we know, and a command to try or what to change."""

    kind: str
    layer: int
    site: str
    severity: str
    evidence: str
    next: str
    step: int | None = None  # in a training run

    @property
    def has_command(self) -> bool:
        return isinstance(self.next, Command)


@dataclass(frozen=True, eq=False)
class Verdict:
    """`healthy` is None where nothing is wrong but not all was measured. The cause comes before its symptoms."""

    healthy: bool | None
    findings: tuple[Finding, ...]
    failing: Array  # (seeds, depth): whether that seed alone has a fault that starts at or before that layer
    seed_faults: Mapping[str, int] = field(default_factory=dict)  # how many seeds have each kind as their first fault
