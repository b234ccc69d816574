"""Telling the parts of a model that have learned from those that are still as they were drawn.

Trained weights pass more of the signal than shuffled ones would, which shows that they have learned. Fainter signs
show only that they may have. Either way they are kept, with all that feeds them, since they depend on it. The
thresholds were set on the networks of tests/trained_family.py and tests/large_family.py with seeds under 2,000.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from actlab.pytorch.passes import Pass
from actlab.pytorch.reductions import moments
from actlab.pytorch.weight_scores import WITH_A_MATRIX, Weights, bias_edge_width, is_matrix, is_untouched, weights_in
from actlab.records.models import Learning
from actlab.statistics.alignment import normal_score
from actlab.statistics.rounding import BLOCK
from actlab.traces.functions import Role
from actlab.traces.graph import Node, ancestors, descendants
from actlab.traces.trunk import Trunk, ends_a_branch

_SURE, _DOUBTFUL = 5, 3.3  # scores, which chance passes once in 3 million times and once in 2,000
_FAINT = 1.5  # a sample of layers that scores less than this is fresh
_PLAINLY_TRAINED = 10  # where the typical trained layer scores this, one that scores nothing is new
_BLURRED_EDGE, _SHARP_EDGE = 3, 2  # fresh uniform draws measured 0.5 to 1.9
_SHARP_EDGE_SIZE = 512  # fewer numbers can't show that an edge is still sharp
_UNEVEN = 4  # fresh draws measured up to 2.3
_UNLIKE, _FAR_OFF = 5, 25  # a layer this many times the others' size wasn't trained with them: probably, and surely
_LARGE = 2  # a gain over any usual initialiser's: from here on, training may leave every score within chance
_UPDATES = 20  # more writes to a parameter than any initialiser makes
_TINY = 1000  # parameters: in fewer, training may leave every score within chance
_LOST, _EXPLODED = 1e-4, 1e3  # of the input's share of signal, and times its size
_SAMPLED_ENDS, _SAMPLED_BETWEEN = 2, 3  # layers


@dataclass(frozen=True)
class Inquiry:
    """Evidence that takes more work than one pass, and that is worth it before an edit."""

    fits_its_labels: Callable[[], bool]
    loaded: Callable[[], frozenset[str] | None]  # the parameters that a builder, if any, gives alike whatever it draws


def _own_score(layer: Weights) -> float:
    return max(layer.scores.signal, layer.scores.rows)


def _pooled_score(layers: Sequence[Weights]) -> float:
    signal, rows = (sum(getattr(each.scores, name) for each in layers) for name in ("signal", "rows"))
    return max(signal, rows) / math.sqrt(len(layers) or 1)


def _meets_the_signal(layers: Sequence[Weights]) -> bool:
    scores = [each.scores.signal for each in layers]
    return max(*scores, sum(scores) / math.sqrt(len(scores))) > _DOUBTFUL


def _departure(layers: Sequence[Weights]) -> float:
    """Return a score for any departure from chance. Weights that began too large learn to pass less."""
    scores = np.array([score for each in layers for score in (each.scores.signal, each.scores.mean) if score])
    either_way = normal_score(float(scores @ scores), len(scores), 2 * len(scores))
    return max(either_way, _pooled_score(layers), _pooled_score(layers[-1:]))


class _Sizes(NamedTuple):
    """The typical size of a model's weights, by each of the two measures that an initialiser may hold constant."""

    gain: float
    rms: float


def _usual_sizes(layers: Sequence[Weights]) -> _Sizes:
    hidden = layers[:-1] or layers
    return _Sizes(statistics.median(each.gain for each in hidden), statistics.median(each.rms for each in hidden))


def _is_too_large(layer: Weights, usual: _Sizes, factor: float = _UNLIKE) -> bool:
    return layer.gain > factor * max(usual.gain, 1) and layer.rms > 2 * usual.rms


def _is_as_drawn(layer: Weights, usual: _Sizes) -> bool:
    """Return whether a layer bears a mark that training would have removed."""
    if max(_own_score(layer), abs(layer.scores.mean)) > _SURE:
        return False
    is_sharp = layer.matrix.numel() >= _SHARP_EDGE_SIZE and layer.edge_width < _SHARP_EDGE
    # A head can also grow to reach its targets, and with one output it has too few weights to show that.
    is_unaligned = len(layer.matrix) > 1 and max(layer.scores.signal, layer.scores.mean) < _DOUBTFUL
    is_far_off = layer.gain < min(usual.gain, 1) / _FAR_OFF or _is_too_large(layer, usual, _FAR_OFF)
    is_unlike = is_far_off or (is_unaligned and _is_too_large(layer, usual))
    return layer.has_constant_bias or is_sharp or is_unlike or not layer.matrix.std() > 0


def _has_moved(run: Pass, norm: Node) -> bool:
    """Return whether a norm's scale and shift have left their constants. Some initialisers draw the scale alone."""
    scales, shifts = ([moments(run.parameters[name]) for name in norm.parameters(slot)] for slot in ("weight", "bias"))
    return bool(scales) and 0 < scales[0].std < scales[0].mean / 2 and all(each.std for each in shifts)


def _is_much_updated(run: Pass, layer: Weights) -> bool:
    return min(run.writes.get(name, 0) for name in layer.node.parameters()) > _UPDATES


def _sign_of_training(run: Pass, layers: Sequence[Weights]) -> str | None:
    """Return the reason to think that these layers have been trained, if there is one."""
    if not layers:
        return None
    if _departure(layers) > _DOUBTFUL:
        return "they line up with the signal more than fresh draws would"
    blurred = any(width > _BLURRED_EDGE for width in (*(each.edge_width for each in layers), bias_edge_width(layers)))
    uneven = sum(each.unevenness > _UNEVEN for each in layers)
    after = run.nodes[layers[0].node.index :]
    norms = [node for node in after if node.role is Role.NORM and node.operands][:1]
    if blurred or 3 * uneven > len(layers) or any(_has_moved(run, each) for each in norms):
        return "their values have moved from where an initialiser leaves them"
    if any(_is_much_updated(run, each) for each in layers):
        return "they have been updated many times"
    return None


def _before_new_end(run: Pass, layers: list[Weights], usual: _Sizes) -> list[Weights]:
    """Return the layers without their new end: any that are as drawn, with later ones that show no training."""
    end = len(layers)
    for place in reversed(range(len(layers))):
        if _is_as_drawn(layers[place], usual):
            if _sign_of_training(run, layers[place + 1 : end]):
                break
            end = place
    return layers[:end]


def _sampled(layers: Sequence[Weights]) -> list[Weights]:
    """Return the first and last layers, which training moves most, and a few between."""
    between = layers[_SAMPLED_ENDS:-_SAMPLED_ENDS]
    spread = between[:: len(between) // _SAMPLED_BETWEEN + 1]
    return list(dict.fromkeys([*layers[:_SAMPLED_ENDS], *spread, *layers[-_SAMPLED_ENDS:]]))


def _parameters_of(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(name for node in nodes for name in node.parameters())


def _feeding(layers: Iterable[Weights]) -> set[Node]:
    return ancestors((each.node for each in layers), with_controls=True)


def _learned_leftovers(run: Pass) -> set[str]:
    """Return the parameters of a trained model that this pass didn't use, but for modules that are new."""
    unused = run.parameters.keys() - _parameters_of(run.nodes)
    matrices = (Weights(run.main.entry, name, run.parameters[name], None, None) for name in unused)
    testable = (each for each in matrices if is_matrix(each.matrix) and len(each.matrix) > 1)
    new = {each.name.rpartition(".")[0] for each in testable if _own_score(each) < _SURE}
    return {name for name in unused if name.rpartition(".")[0] not in new}


def _has_failed(run: Pass) -> bool:
    """Return whether the signal is lost or explodes on its way, so that the model can't be doing anything useful."""
    first, last = map(run.readings.values.get, (run.main.entry, run.main.rows[-1]))
    if not (first and last):
        return False
    is_lost = last.signal_share(run.batch) < _LOST * first.signal_share(run.batch)
    return is_lost or last.moments.rms > _EXPLODED * max(1, first.moments.rms)


def _has_learned_too(run: Pass, unsure: list[Weights], trained: list[Weights]) -> bool:
    """Return whether layers that each show little have learned: together, or given the trained ones beside them."""
    if _pooled_score(unsure) > _SURE and _meets_the_signal([*trained, *unsure]):
        return True
    trained_nodes = {each.node for each in trained}
    branches = (join.inside for trunk in run.trunks for join in trunk.joins.values())
    if any(unsure[0].node in inside and not trained_nodes.isdisjoint(inside) for inside in branches):
        return True
    return _is_plainly_trained(trained) and _sign_of_training(run, unsure) is not None


def _is_plainly_trained(trained: list[Weights]) -> bool:
    return bool(trained) and statistics.median(map(_own_score, trained)) > _PLAINLY_TRAINED


def _doubt(run: Pass, unsure: list[Weights], trained: list[Weights]) -> str | None:
    """Return the reason to keep layers that aren't known to have learned, if one pass shows one."""
    if not _has_failed(run) and (sign := _sign_of_training(run, unsure)):
        return sign
    would_show = _is_plainly_trained(trained) and len(unsure[-1].matrix) > 1
    return "they follow layers that have learned" if trained and not would_show else None


def _doubt_on_inquiry(run: Pass, unsure: list[Weights], inquiry: Inquiry) -> tuple[str | None, list[Weights]]:
    """Return the reason to keep some of these layers, if further work shows one, and those layers."""
    has_own_head = run.main.head is unsure[-1].node and not run.is_tied(unsure[-1].node)
    if has_own_head and inquiry.fits_its_labels():
        return "the loss is lower than with the samples shuffled", unsure
    if _has_failed(run):
        return None, unsure
    if (loaded := inquiry.loaded()) is not None:
        alike = [each for each in unsure if each.name in loaded and not each.has_pattern]
        return ("the function gives the same values whatever it draws", alike) if alike else (None, unsure)
    is_tiny = sum(each.numel() for each in run.parameters.values()) < _TINY
    if is_tiny and not all(each.has_a_usual_bias or is_untouched(run.parameters[each.name]) for each in unsure):
        return "they are too few to test, and their biases aren't as initialisers leave them", unsure
    return None, unsure


def _could_be_drawn(run: Pass, layer: Weights) -> bool:
    """Return whether PyTorch drew a layer's weights, or they follow a design, or they are too few to tell."""
    parameter = run.parameters[layer.name]
    return parameter.numel() < BLOCK or is_untouched(parameter) or layer.has_pattern


def _of_unknown_origin(run: Pass, layers: list[Weights], settled: set[Node], inquiry: Inquiry) -> list[Weights]:
    """Return the layers, in a model of mostly large weights, that nothing shows to be as they were drawn.

    Training may leave no trace of its own in such weights, so it is their freshness that has to be shown.
    """
    products, head = [each for each in layers if each.node.role is not Role.EMBEDDING], layers[-1]
    large = [each for each in products if each.gain > _LARGE]
    overflows = run.blowup and run.blowup[1].holder == "forward"
    if not large or 2 * len(large) < len(products) or overflows:
        return []
    changed = [each for each in dict.fromkeys([*large, head]) if not _could_be_drawn(run, each)]
    unsettled = [each for each in changed if each.node not in settled and run.parameters[each.name].requires_grad]
    # A head that is unlike the large layers, in size or in origin, may come from a solver, which can leave its bias.
    has_a_solved_head = head in changed and (head not in large or changed == [head] != large)
    if all(each.has_an_untouched_bias for each in unsettled) and not has_a_solved_head:
        return []
    loaded = inquiry.loaded()
    return [each for each in unsettled if loaded is None or each.name in loaded or _is_much_updated(run, each)]


def _looks_fresh(run: Pass, layers: list[Weights]) -> bool:
    """Return whether a sample of a deep model's layers is enough to show that it is fresh."""
    sample = _sampled(layers)
    if len(sample) == len(layers):
        return False
    is_faint = max(map(_own_score, sample)) < _DOUBTFUL and _departure(sample) < _FAINT
    return is_faint and not _sign_of_training(run, sample)


def what_has_learned(run: Pass, inquiry: Inquiry | None = None) -> Learning:
    """Return which parameters have learned, and which must be kept. Without an inquiry, a sample may settle it."""
    layers = weights_in(run)
    if not layers or (not inquiry and _looks_fresh(run, layers)):
        return Learning()
    usual = _usual_sizes(layers)
    trained = [each for each in layers if _own_score(each) > _SURE]
    if all(each.inputs is not None for each in trained) and not _meets_the_signal(layers):
        trained = []  # rows that are alike, but that owe nothing to the signal, may have been drawn so
    settled = _feeding(trained)
    unsure = _before_new_end(run, [each for each in layers if each.node not in settled], usual)
    if unsure and _has_learned_too(run, unsure, trained):
        settled, unsure = settled | _feeding(unsure), []
    reason = _doubt(run, unsure, trained) if unsure else None
    if unsure and inquiry and not reason:
        reason, unsure = _doubt_on_inquiry(run, unsure, inquiry)
    if inquiry and (unknown := _of_unknown_origin(run, layers, settled, inquiry)):
        reason, unsure = reason or "they are large, and aren't as PyTorch draws them", unsure + unknown
    protected = settled | (_feeding(unsure) if reason else set())
    if not protected:
        return Learning()

    def new_part(old: set[Node]) -> set[Node]:
        return descendants(each.node for each in layers if each.node not in old) - old

    # A new layer that feeds trained ones is judged as new. It may be edited only if it ends a branch, to silence it.
    unaligned = [each for each in layers if _own_score(each) < _DOUBTFUL]
    large = [each for each in unaligned if _is_too_large(each, usual)]
    inserted = large + [each for each in unaligned if _is_new_on_the_trunk(run, each)]
    loud = [each.node for each in large if ends_a_branch(each.node)]
    kept = run.parameters.keys() - (_parameters_of(new_part(protected)) - _parameters_of(protected))
    learned = _parameters_of(set(run.nodes) - new_part(settled) - {each.node for each in inserted})
    return Learning(
        learned=learned | _learned_leftovers(run) if settled else frozenset(),
        kept=frozenset(kept),
        new_branch_ends=_parameters_of(loud),
        doubt=reason,
    )


def _is_new_on_the_trunk(run: Pass, layer: Weights) -> bool:
    return layer.node in run.main.path and (layer.has_constant_bias or layer.edge_width < _SHARP_EDGE)


def learned_rows(run: Pass, trunk: Trunk, learned: frozenset[str]) -> tuple[int, ...]:
    """Return the rows of a trunk whose latest weights have learned. A branch that adds nothing leaves them so."""

    def is_new(node: Node) -> bool:
        names = node.parameters("weight") if node.role in WITH_A_MATRIX else []
        return any(name not in learned for name in names)

    if not learned:
        return ()
    places, found, has_learned = {node: row for row, node in enumerate(trunk.rows)}, [], False
    for node in trunk.path:
        if node.role in WITH_A_MATRIX:
            has_learned = not is_new(node)
        elif join := trunk.joins.get(node):
            is_silent = not run.readings.rms(join.branch, unread=1)
            has_learned = has_learned if is_silent else not any(map(is_new, join.inside))
        if has_learned and node in places:
            found.append(places[node])
    return tuple(found)
