"""What is known of particular calls, beyond their values: attention, logits, recurrence, norms and convolutions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logits:
    """The cross-entropy of some logits: measured if `has_labels`, and else what unrelated labels would give."""

    loss: float
    classes: int
    has_labels: bool = False


@dataclass(frozen=True)
class Attention:
    entropy: float  # as a share of the most that the mask allows
    score_size: float


@dataclass(frozen=True)
class Recurrence:
    """The size of the last step's gradient at a recurrent layer's input: `steps` before the end, and at the end."""

    steps: int
    early: float
    late: float


@dataclass(frozen=True)
class Attributes:
    logits: Logits | None = None
    attention: Attention | None = None
    recurrence: Recurrence | None = None
    normalised: int | None = None  # how many values a layer norm or group norm is taken over
    uses_batch: bool = False  # whether a batch norm takes its statistics from the batch
    is_untrained: bool = False  # whether it uses running statistics that were never gathered
    groups: int = 1  # a convolution's
    is_strided: bool = False
    mixes_along: int | None = None  # the axis of a softmax, or of a recurrent layer's steps
    pools: tuple[int, ...] = ()  # the axes of a mean, sum or maximum, if it names any
    broadcast: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # such as (N, 1) and (N,), which give (N, N)
    targets_per_answer: int = 1  # for a loss that broadcasts its prediction
    negates: bool = False  # whether a sum or a product has a negative number as its factor
    has_positive_input: bool = False  # for a loss that takes logarithms of probabilities
    is_sample: bool = False  # whether it is drawn at random in a way that passes no gradient, though another would
    is_zero: bool = False  # for a derivative that the model's own code takes
