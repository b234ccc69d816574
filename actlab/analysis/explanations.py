"""What each kind of finding means, as explanations.toml has it."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from actlab.analysis.rules import RULES
from actlab.analysis.run_rules import RUN_RULES
from actlab.errors import unknown

# Where a finding can arise. One kind may arise in several, with an explanation for each.
SETTINGS = {
    "depth": "Along the depth of a stack or model",
    "model": "In a PyTorch model",
    "wiring": "In a model's wiring",
    "run": "In a training run",
    "trial": "In a trial",
}


class Explanation(NamedTuple):
    kind: str
    setting: str
    meaning: str
    when: str
    advice: str


@cache
def explanations() -> tuple[Explanation, ...]:
    written = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    found = []
    for setting in SETTINGS:
        advice = {rule.kind: rule.advice for rule in (RUN_RULES if setting == "run" else RULES)}
        for kind, entry in written[setting].items():
            texts = {key: " ".join(text.split()) for key, text in entry.items()}
            found.append(Explanation(kind, setting, **{"advice": advice.get(kind, ""), **texts}))
    return tuple(found)


def explain(kind: str) -> list[Explanation]:
    """Return a kind's explanation for each setting that it arises in, or those of every kind that has this in its name.

    The report's 'Dead units' is a kind too.
    """
    name = "_".join(kind.lower().replace("-", " ").split())
    partly = [each for each in explanations() if name and name in each.kind]
    if found := [each for each in partly if each.kind == name] or partly:
        return found
    raise unknown("finding", kind, dict.fromkeys(each.kind for each in explanations()), "`actlab explain` lists them.")
