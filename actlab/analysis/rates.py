"""The search over learning rates, and what its descents show."""

import math
from collections.abc import Callable, Sequence

from actlab.decimals import format_number
from actlab.records.findings import FAULT, WARNING, Finding
from actlab.records.trials import Descent

STEPS = 20  # at each rate
_ADAMS_START, _SGDS_SHARE = 3e-3, 0.1  # the second is of the rate that would remove the whole loss in one step
_LEAST_START, _GREATEST_START = 1e-4, 1  # a rate that is far too high runs away, and so costs only a few steps
_LOWEST, _HIGHEST = -18, 6  # rungs: 1e-9 and 1,000
FAR = 0.4  # the skill of a model that fits its batch
UNDER_WAY = 0.2  # the skill that will do where a probe finds no fault, since a sound model may fit slowly
AHEAD = 0.05  # a skill that takes some use of the inputs: VAEs whose posterior had collapsed stayed under 0.02
_STILL_FALLING = 0.01  # of the loss, over a descent's last 20 steps
_CRAWLS = 0.05  # of the loss: a fall this small is far from the best rate
_NEARLY = 0.1  # of the greatest fall
_FITTED = 0.9  # of the first loss: with this much gone, the loss no longer tells good rates from risky ones
_TOO_LOW = 30  # times under the rate to use


def rate_at(rung: int) -> float:
    """The rungs are ..., 0.1, 0.3, 1, 3, ..."""
    return float(f"{1 + 2 * (rung % 2)}e{rung // 2}")


def rung_of(rate: float) -> int:
    return min(max(round(2 * math.log10(rate)), _LOWEST), _HIGHEST)


def first_rung(natural_rate: float | None) -> int:
    if natural_rate is None or not 0 < natural_rate < math.inf:
        return rung_of(_ADAMS_START)
    return rung_of(min(max(_SGDS_SHARE * natural_rate, _LEAST_START), _GREATEST_START))


def _fall(descent: Descent) -> float:
    return (descent.losses[0] - descent.last) / (abs(descent.losses[0]) or 1)


def _next_rung(tried: dict[int, Descent]) -> int | None:
    """Climb towards the least loss, two rungs at a time where that is far off, until both its neighbours are known."""
    best = min(tried, key=lambda rung: (tried[rung].last, rung))
    descent = tried[best]
    if not _fall(descent) > -_CRAWLS:
        wanted = [min(tried) - 2]
    elif best == max(tried):
        wanted = [best + 2 if _fall(descent) < _CRAWLS else best + 1, best - 1]
    else:
        wanted = [best - 1, best + 1]
    # The least loss may be a constant output's, which a high rate soon reaches. So go down, until a rate is slow.
    if not (fits(descent) or -_CRAWLS < _fall(tried[min(tried)]) <= _fall(descent) / 2):
        wanted += [min(tried) - 1]
    return next((rung for rung in wanted if rung not in tried and _LOWEST <= rung <= _HIGHEST), None)


def search(
    descend: Callable[[float, int], Descent], start: int, budget: int, until: Callable[[Descent], bool] | None = None
) -> list[Descent]:
    """Return the descents that were made within a budget of steps, or `until` one will do, by rising rate."""
    tried: dict[int, Descent] = {}
    rung: int | None = start
    while rung is not None and sum(each.steps for each in tried.values()) + STEPS <= budget:
        tried[rung] = descend(rate_at(rung), STEPS)
        is_done = not math.isfinite(tried[rung].losses[0]) or (until and until(tried[rung]))
        rung = None if is_done else _next_rung(tried)
    return [tried[rung] for rung in sorted(tried)]


def fits(descent: Descent, enough: float = FAR) -> bool:
    """Return whether the batch is fitted far better than a constant output fits it, by a descent that ends well."""
    return descent.skill > enough and _fall(descent) > -_CRAWLS


def learns(descent: Descent, enough: float = FAR) -> bool:
    """Return whether the batch is fitted, and not just by memorising its very numbers."""
    return fits(descent, enough) and descent.nearby_skill > enough


def pays_for_its_code(longer: Descent, plateau: Descent) -> bool:
    """Return whether a model with a noisy code beats a constant output, by more than its penalty costs.

    A VAE's loss charges for all that its code tells, so the best that it can do may be far from a perfect fit.
    """
    return learns(longer, AHEAD) and longer.last < plateau.last


def is_leaving_a_plateau(longer: Descent) -> bool:
    """Return whether the descent had passed a constant output's loss, and was still going down when it ended."""
    earlier = min(longer.losses[:-STEPS], default=-math.inf)
    return learns(longer, AHEAD) and earlier - longer.last > _STILL_FALLING * abs(earlier)


def best_of(descents: Sequence[Descent]) -> Descent:
    return min(descents, key=lambda each: each.last)


def rate_for_longer(descents: Sequence[Descent]) -> float:
    """Return the least rate that went nearly as far as the best. A higher one only reaches the same plateau sooner."""
    best = _fall(best_of(descents))
    return min(each.rate for each in descents if _fall(each) >= best - _NEARLY * abs(best))


def rate_to_use(descents: Sequence[Descent]) -> float:
    """A whole run wants one rung less than the rate that fits one batch soonest.

    But not if the batch is still far from fitted, and the rung above does better than the rung below.
    """
    best = best_of(descents)
    rung, last = rung_of(best.rate), {rung_of(each.rate): each.last for each in descents}
    has_room = _fall(best) < _FITTED and last.get(rung + 1, math.inf) < last.get(rung - 1, -math.inf)
    return rate_at(rung if has_room else rung - 1)


def working_range(descents: Sequence[Descent]) -> tuple[float, float]:
    """Return the least and greatest rate that was seen to go at least half as far as the best."""
    rates = [each.rate for each in descents if _fall(each) >= _fall(best_of(descents)) / 2] + [rate_to_use(descents)]
    return min(rates), max(rates)


def own_rate_findings(own: Descent, descents: Sequence[Descent], rate: float) -> list[Finding]:
    """Judge the descent at the user's own rate against the others. `rate` is the one to use."""
    best = best_of(descents)
    is_high = own.rate > best.rate
    if _fall(own) >= _fall(best) / 2 or not (is_high or own.rate <= rate / _TOO_LOW):
        return []
    outcome = f"goes to {format_number(own.last)}" if math.isfinite(own.last) else "runs away"
    evidence = (
        f"At your rate of {own.rate:g} the loss {outcome} from {format_number(own.losses[0])}. "
        f"At {best.rate:g} it reaches {format_number(best.last)} in as many steps."
    )
    severity = FAULT if is_high or _fall(own) < _fall(best) / 100 else WARNING
    return [
        Finding(
            "rate_too_high" if is_high else "rate_too_low", 0, "the optimiser", severity, evidence, f"Use {rate:g}."
        )
    ]
