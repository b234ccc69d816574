"""`trial`: train a copy on one batch, to prove that it learns and to find its rate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from actlab.errors import ActlabError
from actlab.models.arguments import read_arguments
from actlab.models.requests import ModelRequest, model_request
from actlab.records.measurement import Progress
from actlab.results.kinds import TrialResult

_LEAST_VALUES = 3


def _varied(over: Any) -> dict[str, list[Any]]:
    """Return the one argument that is varied, with its values in rising order."""
    given = read_arguments(over, "over")
    if len(given) > 1:
        raise ActlabError("over: vary one argument at a time")
    found = {}
    for name, values in given.items():
        values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        if not all(isinstance(each, Real) and float(each) > 0 for each in values):
            raise ActlabError(f"over: the values of {name} must be numbers over zero, as in {name}=64,128,256")
        if len(set(values)) < _LEAST_VALUES:
            raise ActlabError(f"over: give {name} at least three different values, to fit a power to")
        if max(values) < 2 * min(values):
            raise ActlabError(f"over: the largest {name} must be at least twice the smallest, to fit a power to")
        found[name] = sorted({int(each) if isinstance(each, Integral) else float(each) for each in values})
    return found


def run_trial(
    request: ModelRequest, optimizer: Any = None, over: Any = None, progress: Progress | None = None
) -> TrialResult:
    from actlab.models.trying import try_model

    if (varied := _varied(over)) and not (isinstance(optimizer, str | None) and request.has_builder):
        raise ActlabError("over: give the function that makes the model. It may return an optimiser fourth.")
    with request.blame():
        return try_model(request, optimizer.lower() if isinstance(optimizer, str) else optimizer, varied, progress)


def trial(
    model: Any,
    inputs: Any = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    optimizer: Any = None,
    over: Mapping[str, Sequence[float]] | None = None,
    input: Sequence[int] | str | None = None,
    args: Mapping[str, Any] | None = None,
    seed: int = 0,
    name: str | None = None,
    progress: Progress | None = None,
) -> TrialResult:
    """Train a copy of the model on its batch at several rates. The model and the optimiser are left as they were.

    `optimizer` is "adam" (the default), "sgd" or your own, which a builder may return fourth. `over` gives one of the
    builder's arguments several values, to see whether the rate carries over. The other arguments are `probe`'s.
    """
    request = model_request(model, {"name": name, "seed": seed}, inputs, loss, input, args)
    return run_trial(request, optimizer, over, progress)
