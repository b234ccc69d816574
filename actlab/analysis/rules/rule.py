"""What a rule is made of."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from actlab.records.findings import FAULT, WARNING
from actlab.records.measurement import Layout, Measurement, Profile
from actlab.records.repairs import Remedy
from actlab.scaled import Array

NEVER = math.nan  # a threshold that no reading passes
INPUT, GRADIENT = "the input", "the gradient"  # what a network must pass through
WEAKEN, BLOW_UP, SCRAMBLE = "weaken", "blow up", "scramble"  # what it may do to them instead


@dataclass(frozen=True)
class Symptom:
    """What one test saw. It has a `site` if that isn't its layer's, and `advice` if new initial values can't help."""

    layer: int
    severity: str
    evidence: str
    site: str | None = None
    advice: str | None = None
    parameters: tuple[str, ...] = ()  # those that a repair would edit, if the trouble lies in one place
    line: str | None = None  # FILE:LINE of the call, if the site alone doesn't settle it


Test = Callable[[Measurement], Iterable[Symptom]]


@dataclass(frozen=True, eq=False)
class Rule:
    """One kind of finding. `advice` is what to change by hand, for where no command does it.

    Much that harms a start is normal after training, such as a low rank or sharp attention. So the tests `at_start`
    judge only the layers that haven't learned, and those that hold `always` judge every layer.
    """

    kind: str
    advice: str
    gist: str = field(kw_only=True)  # what goes wrong, as a clause that a summary can use
    blocks: tuple[str, ...] = field(default=(), kw_only=True)  # what its fault keeps from getting through
    harm: str = field(default=WEAKEN, kw_only=True)  # what becomes of that
    at_start: tuple[Test, ...] = ()
    always: tuple[Test, ...] = ()
    remedy: Remedy | None = Remedy.TRUNK  # what `fix` does about it in a model; None if no initial values help
    moot_after: tuple["Rule", ...] = ()  # those whose fault leaves nothing for this rule to measure
    column: str | None = None  # the statistic along the depth that shows it
    explains_others: bool = False  # whether, even as a warning, it is the cause of whatever else is found

    @property
    def runs_backward(self) -> bool:
        """Whether its trouble builds up toward the input, and so lies in a finding's layer and all before it."""
        return any(isinstance(test, Limit) and test.scan.direction < 0 for test in self.at_start)

    def tests(self, measurement: Measurement) -> Iterator[tuple[Test, Measurement]]:
        """Yield each test with what it judges."""
        yield from ((test, measurement) for test in self.always)
        yield from ((test, measurement.at_start) for test in self.at_start)


def last_known(values: Array) -> Array:
    """Along the last axis; NaN if none is."""
    index = values.shape[-1] - 1 - (~np.isnan(values))[..., ::-1].argmax(axis=-1)
    return np.take_along_axis(values, index[..., None], -1)[..., 0]


def _stays_from(within: Array) -> Array:
    """The place after the last one that is within the limit."""
    return np.where(within.any(axis=-1), within.shape[-1] - within[..., ::-1].argmax(axis=-1), 0)


@dataclass(frozen=True)
class Scan:
    """How readings (networks, depth), of which larger is worse, give one for each network, and where trouble starts."""

    worst: Callable[[Array], Array]
    onset: Callable[[Array, float], Array]
    direction: int = 0  # in which readings build up from layer to layer: 1 forward, -1 backward, or 0 if they don't


def _first_over(values: Array, limit: float) -> Array:
    return (values > limit).argmax(axis=-1)


def _first_or_quarter(values: Array) -> Array:
    """A stray layer of a narrow stack is chance, so it takes the first layer or over a quarter of them."""
    ranked = np.sort(np.nan_to_num(values, nan=-np.inf), axis=-1)
    return np.fmax(values[..., 0], ranked[..., -1 - values.shape[-1] // 4])


AT_THE_OUTPUT = Scan(last_known, lambda values, limit: _stays_from(values <= limit), direction=1)
AT_THE_INPUT = Scan(
    lambda values: last_known(values[..., ::-1]),
    lambda values, limit: values.shape[-1] - 1 - _stays_from(values[..., ::-1] <= limit),
    direction=-1,
)
WIDESPREAD = Scan(_first_or_quarter, _first_over)
ANYWHERE = Scan(lambda values: np.fmax.reduce(values, axis=-1), _first_over)


def is_adaptable(layout: Layout) -> bool:
    """Whether training can tame a wild start, by shrinking branches or outgrowing batch norm."""
    return layout.has_skips or layout.has_batch_norm


@dataclass(frozen=True)
class Relaxed:
    """Other thresholds, for the networks that they apply to."""

    warning: float
    fault: float
    applies: Callable[[Layout], bool] = is_adaptable


@dataclass(frozen=True)
class Limit:
    """A test of one reading along the depth, against thresholds over it or, with `under`, beneath it.

    `evidence` words it, from the median profile and the layer at which the trouble starts.
    """

    read: Callable[[Profile], Array]
    evidence: Callable[[Profile, int], str]
    warning: float
    fault: float
    under: bool = False
    scan: Scan = AT_THE_OUTPUT
    relaxed: Relaxed | None = None
    site: Callable[[Profile, int], str | None] = lambda profile, layer: None  # where it isn't the layer's own

    def thresholds(self, layout: Layout) -> dict[str, float]:
        limits = self.relaxed if self.relaxed and self.relaxed.applies(layout) else self
        return {FAULT: limits.fault, WARNING: limits.warning}

    def passes(self, profile: Profile, threshold: float) -> tuple[Array, Array]:
        """For each network, whether it passes the threshold, and from which layer."""
        sign = -1 if self.under else 1
        readings = sign * self.read(profile)
        layers = np.setdiff1d(np.arange(profile.depth), profile.layout.exempt) if profile.layout.exempt else None
        if layers is None:
            return self.scan.worst(readings) > sign * threshold, self.scan.onset(readings, sign * threshold)
        if not layers.size:
            return np.zeros(len(readings), bool), np.zeros(len(readings), int)
        passed = self.scan.worst(readings[:, layers]) > sign * threshold
        # Trouble that is already there in the exempt layers that it comes from isn't the judged layers' own.
        source = layers[0] - 1 if self.scan.direction > 0 else layers[-1] + 1
        if self.scan.direction and 0 <= source < profile.depth:
            passed &= ~(readings[:, source] > sign * self.thresholds(profile.layout)[WARNING])
        return passed, layers[self.scan.onset(readings[:, layers], sign * threshold).clip(0, len(layers) - 1)]

    def __call__(self, measurement: Measurement) -> Iterator[Symptom]:
        median = measurement.median
        for severity, threshold in self.thresholds(median.layout).items():
            (passed,), (layer,) = self.passes(median, threshold)
            if passed:
                yield Symptom(int(layer), severity, self.evidence(median, int(layer)), self.site(median, int(layer)))
                return
