"""Attention and recurrence."""

from collections.abc import Iterator

import numpy as np

from actlab.analysis.rules.models import ModelTest
from actlab.analysis.rules.rule import ANYWHERE, NEVER, Limit, Relaxed, Rule, Symptom
from actlab.decimals import format_log
from actlab.records.findings import WARNING
from actlab.records.measurement import Profile
from actlab.records.models import ModelFacts
from actlab.records.repairs import Remedy
from actlab.scaled import Array

_ONE_HOT = 0.3  # of the most entropy that the mask allows
_IF_POOLED = Relaxed(warning=0.003, fault=NEVER, applies=lambda layout: layout.pools)


def _entropy(profile: Profile) -> Array:
    return profile.columns["attention_entropy"].floats()


def _attention_site(profile: Profile, layer: int) -> str | None:
    return profile.layout.attention_sites.get(layer)


def _one_hot_evidence(profile: Profile, layer: int) -> str:
    entropy = _entropy(profile)[0]
    count = f"{(entropy < _ONE_HOT).sum()} of {np.isfinite(entropy).sum()} attention layers"
    share = f"{entropy[layer]:.0%} of what even attention would have"
    return f"Each token attends to little more than one other in {count}. Here the entropy is {share}."


def _tokens_apart(profile: Profile) -> Array:
    """One less the cosine between tokens, over the same for the input."""
    start = np.nan_to_num(profile.entering["token_corr"].floats())
    apart = (1 - profile.columns["token_corr"].floats()) / np.minimum(1 - start, 1)
    return np.where(start < 0.99, apart, np.nan)


def _merged_evidence(profile: Profile, layer: int) -> str:
    cosines = profile.columns["token_corr"].floats()[0]
    last = int(np.flatnonzero(np.isfinite(cosines))[-1])
    place = profile.layout.place(last)
    return f"A sequence's tokens merge: at {place}, the cosine between two is {cosines[last]:.4f} (1 means the same)."


def _short_memory(facts: ModelFacts, profile: Profile) -> Iterator[Symptom]:
    forgetful = [each for each in facts.memories if each.is_short]
    if forgetful:
        first = forgetful[0]
        kept = format_log(first.log10_kept, 2) if np.isfinite(first.log10_kept) else "none"
        evidence = f"Gradients vanish over time: {first.steps} steps back, {kept} of their variance is left."
        count = f" So it is in {len(forgetful)} recurrent layers." if len(forgetful) > 1 else ""
        advice = None if first.is_built_in else VANISHING_OVER_TIME.advice
        yield Symptom(first.layer, WARNING, evidence + count, first.site, advice, first.weights)


ONE_HOT_ATTENTION = Rule(
    "one_hot_attention",
    "Divide the scores by the square root of a head's size, or draw smaller query and key weights.",
    gist="each token attends to only one other",
    at_start=(Limit(_entropy, _one_hot_evidence, _ONE_HOT, NEVER, under=True, scan=ANYWHERE, site=_attention_site),),
    remedy=Remedy.SOFTEN_ATTENTION,
    column="attention_entropy",
)
MERGED_TOKENS = Rule(
    "merged_tokens",
    "Put each norm before its branch (norm_first=True), add skips, or start the branches smaller.",
    gist="the tokens of a sequence become alike",
    at_start=(Limit(_tokens_apart, _merged_evidence, warning=0.03, fault=0.003, under=True, relaxed=_IF_POOLED),),
    column="token_corr",
)
VANISHING_OVER_TIME = Rule(
    "vanishing_over_time",
    "Give the forget gate a bias of 2 or more, or give a plain recurrent layer orthogonal weights.",
    gist="the gradient fades as it goes back in time",
    at_start=(ModelTest(_short_memory),),
    remedy=Remedy.LENGTHEN_MEMORY,
)
