"""What is measured at particular functions as they run: attention, logits, recurrence and batch norm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actlab.pytorch.containers import map_tensors
from actlab.pytorch.reductions import as_array, moments, normal, thinned
from actlab.pytorch.source_lines import is_sampling
from actlab.scaled import Array
from actlab.statistics.tokens import attention_entropy
from actlab.traces import functions
from actlab.traces.attributes import Attention, Attributes, Logits, Recurrence

_SCORES = 2**15  # numbers in a sample of attention scores or logits
_LEAST_ROWS = 8
_QUERIES, _SEQUENCES = 24, 2
_MASKED = -9e3  # masks add -1e4 or less
_ROUNDED_ZERO = 1e-3  # the logarithm of a probability can be this far over zero, from an added epsilon
_NOTHING = Attributes()
_STEPS, _REPLAYED_SEQUENCES = 100, 4


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.keywords.get(keyword, default)

    @property
    def writes_in_place(self) -> bool:
        own = getattr(self.function, "__name__", "").partition(".")[0]
        is_named_so = (own.endswith("_") and not own.startswith("__")) or own in (f"__i{self.name}__", "__setitem__")
        return is_named_so or self.keywords.get("inplace") is True or self.keywords.get("out") is not None

    def replacing(self, old: Tensor, new: Tensor) -> "Call":
        args, keywords = map_tensors((self.args, self.keywords), lambda each: new if each is old else each)
        return replace(self, args=args, keywords=keywords)

    def run(self) -> Any:
        return self.function(*self.args, **self.keywords)


def _whole_rows(scores: Tensor, axis: int) -> np.ndarray:
    """Some rows of scores, each with every entry along `axis`."""
    scores = scores.detach().movedim(axis, -1)
    kept = [1.0] * (scores.ndim - 1) + [math.inf]
    return as_array(thinned(scores, max(_SCORES, _LEAST_ROWS * scores.shape[-1]), kept)).reshape(-1, scores.shape[-1])


@np.errstate(all="ignore")
def uninformed_loss(logits: Tensor, axis: int) -> Logits:
    """The cross-entropy to expect for labels that owe nothing to these logits."""
    rows = _whole_rows(logits, axis)
    rows = np.where(np.isfinite(rows), rows, np.nan)
    gaps = rows - np.fmax.reduce(rows, axis=-1, keepdims=True)
    losses = np.log(np.nansum(np.exp(gaps), axis=-1)) - np.nansum(gaps, axis=-1) / np.isfinite(gaps).sum(axis=-1)
    return Logits(float(losses.mean()), rows.shape[-1])


@np.errstate(all="ignore")
def _attention(scores: Array) -> Attention:
    """From rows of scores, which are minus infinity where masked."""
    allowed = np.isfinite(scores)
    centred = scores - np.sum(scores, axis=-1, where=allowed, keepdims=True) / allowed.sum(axis=-1, keepdims=True)
    size = np.sqrt(np.sum(centred**2, where=allowed) / allowed.sum())
    return Attention(float(attention_entropy(scores)), float(size))


def _softmax(call: Call) -> Attributes:
    scores, axis = call.argument(0, "input"), call.argument(1, "dim")
    axis = call.keywords.get("axis", int(scores.ndim not in (0, 1, 3))) if axis is None else axis  # as PyTorch guesses
    attention = None
    if call.name == "softmax" and scores.ndim > 2:
        rows = _whole_rows(scores, axis)
        floor = np.minimum(_MASKED, -10 * np.abs(rows.max(axis=-1, keepdims=True)))
        attention = _attention(np.where(rows > floor, rows, -np.inf))
    return Attributes(logits=uninformed_loss(scores, axis), attention=attention, mixes_along=axis % max(scores.ndim, 1))


def _cross_entropy(call: Call) -> Attributes:
    logits, labels = call.argument(0, "input"), call.argument(1, "target")
    found = uninformed_loss(logits, min(1, logits.ndim - 1))
    if logits.ndim == 2 and labels.ndim == 1:
        (labelled,) = ((labels >= 0) & (labels != call.keywords.get("ignore_index", -100))).nonzero(as_tuple=True)
        some = labelled[:: len(labelled) * logits.shape[1] // (16 * _SCORES) + 1]
        if len(some):
            loss = torch.nn.functional.cross_entropy(logits.detach()[some].float(), labels[some])
            found = Logits(float(loss), found.classes, has_labels=True)
    return Attributes(logits=found)


@np.errstate(all="ignore")
def _fused_attention(call: Call) -> Attributes:
    query, key, mask = call.argument(0, "query"), call.argument(1, "key"), call.argument(3, "attn_mask")
    length, keys = query.shape[-2], key.shape[-2]
    leading = (slice(_SEQUENCES),) * (query.ndim > 3)
    some = (*leading, ..., slice(None, None, math.ceil(length / _QUERIES)), slice(None))
    q, k = query.detach()[some].float(), key.detach()[leading].float()
    if call.keywords.get("enable_gqa"):
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3)
    scores = as_array(q @ k.mT) * (call.keywords.get("scale") or q.shape[-1] ** -0.5)
    if type(mask).__name__ == "CausalBias":  # it holds no values, only where its diagonal lies
        diagonal = keys - length if mask.variant.name == "LOWER_RIGHT" else 0
        mask = torch.ones(length, keys, dtype=torch.bool, device="cpu").tril(diagonal)
    if mask is not None:
        added = as_array(mask.detach().expand(*query.shape[:-1], keys)[some])
        added = np.log(added) if mask.dtype is torch.bool else added
        scores = np.where(added > _MASKED, scores + added, -np.inf)
    if call.argument(5, "is_causal"):
        scores = np.where(np.arange(keys) <= np.arange(length)[some[-2], None], scores, -np.inf)
    return Attributes(attention=_attention(scores.reshape(-1, keys)))


def _recurrence(call: Call) -> Attributes:
    """How much of the last step's gradient reaches the input many steps before, from running a few sequences again."""
    if isinstance(call.args[3], bool):
        x, state, weights, has_biases, layers, _, _, both_ways, batch_first = call.args
        x = x.transpose(0, 1) if batch_first else x
    else:
        packed, sizes, state, weights, has_biases, layers, _, _, both_ways = call.args
        x = packed[sizes.cumsum(0) - sizes][:, None]  # the longest sequence
    x = x[-_STEPS:, :_REPLAYED_SEQUENCES].detach().clone().requires_grad_()
    states = [each.detach()[:, : x.shape[1]].contiguous() for each in (state if call.name == "lstm" else [state])]
    apart_from_checkpoints = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), apart_from_checkpoints:
        state = states if call.name == "lstm" else states[0]
        weights = [each.detach() for each in weights]
        last = call.function(x, state, weights, has_biases, layers, 0.0, True, both_ways, False)[0][-1]
        last = last[:, : last.shape[1] // (1 + both_ways)]
        signs = normal(last.shape, 0).to(last)
        (gradient,) = torch.autograd.grad(last, x, signs)
    recurrence = Recurrence(len(x), moments(gradient[0]).rms, moments(gradient[-1]).rms)
    return Attributes(recurrence=recurrence, mixes_along=int(call.args[-1] is True))


def _batch_norm(call: Call) -> Attributes:
    mean, variance = call.argument(1, "running_mean"), call.argument(2, "running_var")
    if call.argument(5, "training", False) or not isinstance(mean, Tensor):
        return Attributes(uses_batch=True)
    return Attributes(is_untrained=not mean.any() and bool((variance == 1).all()))


def _layer_norm(call: Call) -> Attributes:
    return Attributes(normalised=int(np.prod(call.argument(1, "normalized_shape"))))


def _group_norm(call: Call) -> Attributes:
    return Attributes(normalised=math.prod(call.argument(0, "input").shape[1:]) // call.argument(1, "num_groups"))


def _convolution(call: Call) -> Attributes:
    return Attributes(groups=call.argument(6, "groups", 1), is_strided=bool(np.max(call.argument(3, "stride", 1)) > 1))


def _pair(call: Call) -> Attributes:
    """Find shapes such as (N, 1) and (N,), in which each value of one meets every value of the other."""
    first, second = call.argument(0, "input"), call.argument(1, "target")
    factors = call.args if call.name in functions.PRODUCTS else [call.keywords.get("alpha")]
    if any(isinstance(each, int | float) and each < 0 for each in factors):
        return Attributes(negates=True)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return _NOTHING
    short, long = sorted((tuple(first.shape), tuple(second.shape)), key=len)
    if len(short) == 1 and short[0] > 1 and long == (*short, 1):
        return Attributes(broadcast=(tuple(first.shape), tuple(second.shape)))
    return Attributes(targets_per_answer=second.numel() // max(1, first.numel()))


def _pooling(call: Call) -> Attributes:
    axes = call.argument(1, "dim", call.keywords.get("axis"))
    axes = axes if isinstance(axes, list | tuple) else [axes]
    count = max(call.argument(0, "input").ndim, 1)
    return Attributes(pools=tuple(axis % count for axis in axes if isinstance(axis, int)))


def _log_probabilities(call: Call) -> Attributes:
    given = call.argument(0, "input", call.keywords.get("log_probs"))
    return Attributes(has_positive_input=bool((_whole_rows(given, -1) > _ROUNDED_ZERO).any()) if given.ndim else False)


def after_the_call(call: Call, result: Tensor, found: Attributes) -> Attributes:
    """Add the attributes that only a call's result shows."""
    if call.name == "grad":
        return replace(found, is_zero=not result.any())
    is_drawn = call.name == "normal" or (not result.requires_grad and not torch.is_grad_enabled() and is_sampling())
    return replace(found, is_sample=True) if is_drawn and result.is_floating_point() else found


INSPECTIONS: dict[str, Callable[[Call], Attributes]] = {
    **dict.fromkeys(functions.LOSSES | functions.SUMS | functions.PRODUCTS, _pair),
    **dict.fromkeys(functions.TAKE_LOG_PROBABILITIES, _log_probabilities),
    **dict.fromkeys(functions.POOLINGS, _pooling),
    **dict.fromkeys(functions.SOFTMAXES, _softmax),
    **dict.fromkeys(functions.RECURRENT, _recurrence),
    **dict.fromkeys(functions.CONVOLUTIONS, _convolution),
    functions.FUSED_ATTENTION: _fused_attention,
    "cross_entropy": _cross_entropy,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
}
