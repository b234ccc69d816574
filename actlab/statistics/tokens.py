"""What is measured of sequences."""

import numpy as np

from actlab.scaled import Array
from actlab.statistics.layers import mean_cosine


def token_corr(values: Array) -> Array:
    """The mean cosine between two tokens of one input, for (..., inputs, tokens, features)."""
    return mean_cosine(values, np.vecdot(values, values)).mean(axis=-1)


@np.errstate(all="ignore")
def entropy_share(weights: Array, scores: Array, seen: Array) -> Array:
    """The entropy of `weights`, as a share of the most that `seen` keys allow, averaged over queries.

    The weights, (..., queries, keys), are the softmax of finite scores whose largest is 0.
    A query with one key to see has no say.
    """
    entropy = -np.log(weights.max(axis=-1)) - np.vecdot(weights, scores)
    return np.where(seen > 1, entropy / np.log(seen), 0).sum(axis=-1) / (seen > 1).sum(axis=-1)


@np.errstate(all="ignore")
def attention_entropy(scores: Array) -> Array:
    """The same from scores alone, which are minus infinity where masked."""
    gaps = np.maximum(scores - scores.max(axis=-1, keepdims=True), -1e3)
    weights = np.exp(gaps)
    return entropy_share(weights / weights.sum(axis=-1, keepdims=True), gaps, (scores > -np.inf).sum(axis=-1))
