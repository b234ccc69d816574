"""What a short training on one batch gives."""

import math
from typing import NamedTuple

ATTENTION = ":attention"  # after the name of the queries' layer, it is the site of an attention's scale


class Descent(NamedTuple):
    """The loss before each step and after the last, at one rate."""

    rate: float
    losses: tuple[float, ...]
    skill: float = -math.inf  # the most that it showed: 0 is a constant output's loss, and 1 the least that any has
    knows_a_constant: bool = True  # whether a constant output's loss is known; if not, 0 is the first loss
    nearby_skill: float = math.inf  # the same at the end on slightly changed inputs, if that was measured

    @property
    def steps(self) -> int:
        return len(self.losses) - 1

    @property
    def last(self) -> float:
        """The mean of the last losses, which is infinite if they ran away."""
        mean = sum(self.losses[-3:]) / len(self.losses[-3:])
        return mean if math.isfinite(mean) else math.inf
