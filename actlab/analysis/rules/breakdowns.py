"""Numbers that can't be followed."""

from collections.abc import Iterator
from functools import partial

from actlab.analysis.rules.models import ModelTest
from actlab.analysis.rules.rule import Rule, Symptom
from actlab.records.findings import FAULT
from actlab.records.measurement import Measurement, Profile
from actlab.records.models import Blowup, ModelFacts
from actlab.records.repairs import Remedy

_HAS_NO_VALUE = "are undefined, as an activation or a division has no value or slope for some inputs"
_PAST_FLOATS = "past what float64 can follow"
_DEFINE_IT = (
    "Change the activation so that it has a value and a slope for every input, for instance with abs(x) or "
    "max(x, 0) inside it. `actlab show` plots it."
)


def _first(kind: str, cause: str, advice: str | None, measurement: Measurement) -> Iterator[Symptom]:
    if same := [each for each in measurement.breakdowns if each.kind == kind]:
        first = min(same, key=lambda each: (each.backward, -each.layer if each.backward else each.layer))
        what, onward = ("gradients", "earlier") if first.backward else ("outputs", "later")
        evidence = f"The {what} {cause} (seed {first.seed}), so {onward} layers can't be measured."
        yield Symptom(first.layer, FAULT, evidence, advice=advice)


def blowup_words(blowup: Blowup) -> tuple[str, str | None]:
    """The evidence; and the advice, unless new initial values can help."""
    value, function = "NaN" if blowup.is_nan else "infinity", blowup.function
    match blowup.holder:
        case "parameter":
            count = f"{blowup.count:,} of its numbers"
            return f"The parameter itself holds {value}, in {count}, and spoils all that follows.", None
        case "buffer":
            return "The buffer itself holds NaN.", "Reset it, and check the file or code that it came from."
        case "input":
            return f"The input holds {value}.", "Remove or fill in those values before the model sees them."
        case "targets":
            return f"The batch's targets hold {value}.", "Remove or fill in those values before the loss sees them."
        case "optimiser":
            evidence = f"The loss was finite, and the optimiser's step left {value} in this parameter."
            return evidence, "Keep the weights in float32, give the optimiser an eps over zero, and check its rate."
        case "gradient":
            evidence = f"The loss is finite, but the backward pass gives {value}, which reaches this parameter first."
            return evidence, "Run this step under torch.autograd.detect_anomaly(), which names the operation."
        case "loss":
            return f"The loss is {value}.", "Run again with --stop (stop=True), which checks each step for the source."
        case "mask":
            evidence = f"A mask hides every key from some query, so {function} gives NaN."
            return evidence, "Leave each query one key to see."
    when = "The gradient of " if blowup.holder == "backward" else ""
    if blowup.format == "float16" and not blowup.is_nan:
        advice = "Compute this step in float32, or use bfloat16, which has float32's range."
        return f"{when}{function} overflows float16, whose largest number is 65504, and gives infinity.", advice
    evidence = f"{when}{function} is the first operation to give {value}, in {blowup.format}."
    if blowup.leaves_domain:
        advice = f"Keep what {function} is given away from where it has no value or slope: add an epsilon, or clamp it."
        return evidence, advice
    if blowup.holder == "constant":
        return evidence, f"Check what else {function} is given: a label or constant is NaN, or every label is ignored."
    return evidence, None


def _first_blowup(is_nan: bool, facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    if facts.blowup and facts.blowup.is_nan == is_nan:
        evidence, advice = blowup_words(facts.blowup)
        held = (facts.blowup.site,) if facts.blowup.holder == "parameter" else ()
        yield Symptom(facts.blowup.layer, FAULT, evidence, facts.blowup.site, advice, held)


UNDEFINED = Rule(
    "undefined",
    "Initialise the parameter afresh, and check the file or code that it came from.",
    gist="some numbers are undefined (NaN)",
    always=(partial(_first, "undefined", _HAS_NO_VALUE, _DEFINE_IT), ModelTest(partial(_first_blowup, True))),
    remedy=Remedy.MEND,
    column="var",
)
OVERFLOW = Rule(
    "overflow",
    "Use smaller weights, or a norm in each layer.",
    gist="the numbers grow too large to hold",
    always=(partial(_first, "overflow", f"grow {_PAST_FLOATS}", None), ModelTest(partial(_first_blowup, False))),
    remedy=Remedy.MEND,
    column="var",
)
UNDERFLOW = Rule(
    "underflow",
    "Use larger weights, or a norm in each layer.",
    gist="the numbers get too small to hold",
    always=(partial(_first, "underflow", f"shrink {_PAST_FLOATS}", None),),
    column="var",
)
