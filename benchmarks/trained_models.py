"""Whether `fix` harms networks that have learned, and whether it still mends their new heads and fresh networks.

    python benchmarks/trained_models.py [small | fresh | large | large-fresh | pretrained] [--seeds FIRST LAST]

The thresholds were set on seeds under 2,000. It needs mlxtend, scikit-learn, transformers, timm and Pillow.
"""

import argparse
import copy
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from torch import nn

import actlab

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import large_family
import pretrained
import trained_family

HARM = 0.005  # of the accuracy, or of the variance explained


def forms(case, make):
    """The model as training left it, as a function loads it, and as a new object that has no history."""

    def load():
        model = make().model
        model.load_state_dict(case.model.state_dict())
        return model

    return {"as trained": case.model, "loaded by a function": load, "loaded": load()}


def harms(case, make):
    """Return, for each way to give the model, whether the repair lowers its score."""
    (inputs, loss), score, counts = case.problem(), case.score(case.model), Counter()
    for form, model in forms(case, make).items():
        for given in (loss, None):
            after = case.score(actlab.fix(model, inputs, loss=given).apply(copy.deepcopy(case.model)))
            counts[f"harmed: {form}, {'with' if given else 'no'} loss"] += after < score - HARM
            if after < score - HARM:
                print(f"{case.description}; {form}: {score:.2f} to {after:.2f}", flush=True)
    return {"networks that learned": 1, **counts}


def doubts(case, inputs, loss):
    """Return whether a fresh model has a finding, and whether `fix` takes it for trained."""
    before = actlab.fix(case.model, inputs, loss=loss).before
    said = [*before.stacks[0].notes, *(each.next for each in before.findings)]
    is_kept = any("learned" in each for each in said)
    return {"fresh networks": 1, "with a finding": int(bool(before.findings)), "taken for trained": int(is_kept)}


def bad_head(model, inputs):
    """Give the last linear layer new weights that are far too large, and return what `fix` does."""
    name, head = [each for each in model.named_modules() if isinstance(each[1], nn.Linear)][-1]
    head.reset_parameters()
    nn.init.normal_(head.weight, std=50)
    repair = actlab.fix(model, inputs)
    is_cleared = all(each.kind != "large_output" for each in repair.findings)
    if not all(each.parameter.startswith(f"{name}.") for each in repair.edits):
        return "fixed, with other edits"
    return "left" if not is_cleared else "fixed alone" if repair.edits else "had no finding"


def small(seeds):
    counts = Counter()
    for case in filter(lambda each: each.has_learned, map(trained_family.trained, seeds)):
        counts.update(harms(case, partial(trained_family.fresh, case.seed)))
        counts[f"bad head: {bad_head(copy.deepcopy(case.model), case.problem()[0])}"] += 1
    return counts


def fresh(seeds):
    counts = Counter()
    for case in map(trained_family.fresh, seeds):
        counts.update(doubts(case, *case.problem()))
    return counts


def large(seeds):
    counts = Counter()
    for seed in seeds:
        if (case := large_family.trained(seed, arguments.law)).has_learned:
            counts.update(harms(case, partial(large_family.fresh, seed, arguments.law)))
    return counts


def large_fresh(seeds):
    counts = Counter()
    for seed in seeds:
        case = large_family.fresh(seed, arguments.law)
        counts.update(doubts(case, case.problem()[0], None))
    return counts


def from_the_hub(seeds):
    counts = Counter()
    for name, build in {**pretrained.INTACT, **pretrained.WITH_A_NEW_HEAD}.items():
        torch.manual_seed(seeds[0])
        model, inputs = build()
        repair = actlab.fix(model, inputs)
        counts["pretrained models"] += 1
        counts["with a finding or an edit"] += bool(repair.before.findings or repair.edits)
        if name in pretrained.WITH_A_NEW_HEAD:
            counts["with a new head"] += 1
            counts[f"bad head: {bad_head(model, inputs)}"] += 1
        print(f"{name}: {repair.before!r}", flush=True)
    return counts


PARTS = {"small": small, "fresh": fresh, "large": large, "large-fresh": large_fresh, "pretrained": from_the_hub}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*")
parser.add_argument("--seeds", type=int, nargs=2, default=(3000, 3200))
parser.add_argument("--law", choices=large_family.DRAWS, default="normal", help="how large weights are drawn")
arguments = parser.parse_args()
torch.set_num_threads(1)
torch.set_flush_denormal(True)
for part in arguments.parts or PARTS:
    for what, count in PARTS[part](range(*arguments.seeds)).items():
        print(f"{what}: {count}")
