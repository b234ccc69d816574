"""The search behind `fix`: from the smallest edit to the largest, each proved by a probe."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from actlab.analysis import margins
from actlab.analysis.rules import BY_KIND
from actlab.analysis.search import Trial, best_trial
from actlab.decimals import format_number
from actlab.models.probing import judged_result, probe_result
from actlab.models.requests import ModelRequest
from actlab.pytorch.editing import edited_values, named_parameters
from actlab.pytorch.examination import Examination, examine
from actlab.pytorch.learning import Inquiry, what_has_learned
from actlab.pytorch.model_facts import amplifier
from actlab.pytorch.passes import Pass, Setup
from actlab.pytorch.redraws import fits_its_labels, loaded_parameters
from actlab.pytorch.subjects import Subject
from actlab.records.findings import FAULT
from actlab.records.measurement import Profile
from actlab.records.models import Learning
from actlab.records.repairs import Remedy
from actlab.repair.linear_start import start_linear
from actlab.repair.plans import Plan
from actlab.repair.remedies import LOCAL_REMEDIES, is_local, silence_branches
from actlab.repair.restarts import is_fresh, keep_variance, shrink_branches
from actlab.results.kinds import ProbeResult

_BY_MEASURED_SIZE = (Remedy.SHRINK_HEAD, Remedy.SOFTEN_ATTENTION)
_MOST_TRIALS = 5
_LEFT_OVER = 100  # the departure that a warning counts as, if an edit should have cleared it
_HARM = 3  # times the loss: too much to pay for clearing a warning
# Sizes of weights, in units of 1/sqrt(fan_in). One step of training swamps such weights, and so undoes the edit.
_ABSURD_GAIN = 2e-4
_SMALL_GAIN = 1e-2  # this is absurd only where it offsets growth that no weights made


@dataclass(eq=False)
class Attempt:
    """Some edits, and once they are tried, the probe under them."""

    plan: Plan
    examination: Examination
    result: ProbeResult

    @property
    def curable(self) -> list[Remedy | None]:
        """The remedy for each finding that initial values may cure."""
        return [BY_KIND[each.kind].remedy for each in self.result.findings if each.has_command]

    @property
    def local(self) -> list[Remedy | None]:
        """Those of them that lie in one place."""
        return [remedy for remedy in self.curable if is_local(remedy, self.examination.facts)]

    @property
    def needs_trunk_edits(self) -> bool:
        return self.local != self.curable


class RepairSearch:
    """`keep` are the parameters that the user forbids it to edit, and `reset` those that it may, trained or not."""

    def __init__(self, subject: Subject, request: ModelRequest, keep: frozenset[str], reset: frozenset[str]) -> None:
        self._subject, self._request, self._keep, self._reset = subject, request, keep, reset
        self._loaded = cache(lambda: loaded_parameters(subject, request.rebuilt(subject.seed + 1)))
        self._learning: Learning | None = None
        self.objection: str | None = None  # why edits that would clear a finding aren't offered
        self.before = self._latest = self._attempt(None)

    def _what_has_learned(self, run: Pass, result: ProbeResult) -> Learning:
        inquiry = Inquiry(partial(fits_its_labels, self._subject, run), self._loaded)
        found = what_has_learned(run, inquiry)
        kept, ends = found.kept - self._reset, found.new_branch_ends - self._keep
        return Learning(found.learned - self._reset, kept | self._keep, ends, found.doubt if kept else None, self._keep)

    def _attempt(self, plan: Plan | None, earlier: Examination | None = None) -> Attempt:
        edits = [] if plan is None else [each.instruction() for each in plan.edits.values()]
        values = edited_values(named_parameters(self._subject.model), edits)
        examination = examine(self._subject, Setup(values=values), earlier)
        if self._learning:
            examination.allow_for(self._learning)
            result = probe_result([examination], self._request)
        else:
            result = judged_result([examination], self._request, self._what_has_learned)
        blowup = examination.facts.blowup
        if not (blowup and blowup.holder == "parameter"):  # else it is asked again, once the NaN no longer hides it
            self._learning = examination.learning
        return Attempt(plan or Plan(examination.editable, self._keep), examination, result)

    def _trial(self, attempt: Attempt, edits_trunk: bool) -> Trial[Attempt]:
        fresh = [trunk for trunk in attempt.examination.profiles if not trunk.layout.learned]
        worst = min(max(map(_departure, fresh), default=0.0), _LEFT_OVER) if edits_trunk else 0.0
        return Trial(attempt, tuple(attempt.result.findings), worst + _LEFT_OVER * len(attempt.curable))

    @staticmethod
    def _planned(start: Attempt, edit_trunk: Callable[[Plan], None] | None = None) -> Plan:
        """The edits that `start` was tried under, and more for what it still shows."""
        plan = start.plan.continued(start.examination.editable)
        if edit_trunk:
            silence_branches(plan, start.examination.learning.new_branch_ends)
            edit_trunk(plan)
        for remedy in start.curable:
            # Sizes were measured before the trunk's edits, so the head and attention wait for the next probe.
            if remedy in LOCAL_REMEDIES and not (edit_trunk and remedy in _BY_MEASURED_SIZE):
                LOCAL_REMEDIES[remedy](plan, start.examination.facts)
        return plan

    def _trunk_edits(self, start: Attempt) -> Iterator[Callable[[Plan], None]]:
        run = start.examination.editable
        has_skips = any(is_fresh(run, join) for join in run.main.joins.values())
        is_sized_wrongly = set(self._latest.curable) & {Remedy.WEIGHT_SIZES, Remedy.SOFTEN_ATTENTION}
        if start.examination.learning.new_branch_ends:
            yield lambda plan: None  # silencing them may be enough
        if has_skips and not start.examination.facts.blowup and not is_sized_wrongly:
            yield shrink_branches
        yield keep_variance
        if not has_skips:
            yield start_linear

    def _proposals(self) -> Iterator[tuple[Plan, bool]]:
        """Each is made in the light of the last one's probe."""
        start = self.before
        if start.curable[0] in start.local:
            yield self._planned(start), False
            start = self._latest
            if start.curable and not start.needs_trunk_edits:  # what the first fault hid
                yield self._planned(start), False
        for edit_trunk in self._trunk_edits(start) if start.needs_trunk_edits else ():
            yield self._planned(start, edit_trunk), True
            if self._latest.local and edit_trunk is not start_linear:
                yield self._planned(self._latest), True

    def _is_absurd(self, plan: Plan) -> bool:
        """Return whether the plan only hides a fault with tiny weights, and note where the fault lies in the code."""
        if plan.least_gain > _SMALL_GAIN:
            return False
        found = amplifier(plan.run, by_constants=plan.least_gain < _ABSURD_GAIN)
        self.objection = self.objection or _cause_in_code(found)
        return bool(found) or plan.least_gain < _ABSURD_GAIN

    def _new_proposals(self) -> Iterator[tuple[Plan, bool]]:
        tried = [self.before.plan.edits]
        for plan, edits_trunk in self._proposals():
            self.before.plan.unhandled |= {} if plan.edits else plan.unhandled
            if not self._is_absurd(plan) and plan.edits not in tried and len(tried) <= _MOST_TRIALS:
                tried.append(plan.edits)
                yield plan, edits_trunk

    def _try(self, proposal: tuple[Plan, bool]) -> Trial[Attempt]:
        self._latest = self._attempt(proposal[0], self._latest.examination)
        return self._trial(self._latest, proposal[1])

    def best(self) -> Attempt:
        """The model as it stands, unless edits leave it with fewer faults, or as many and fewer warnings."""
        if not self.before.curable:
            return self.before
        lasting = sum(each.severity == FAULT and not each.has_command for each in self.before.result.findings)
        best = best_trial(self._new_proposals(), self._try, lasting)
        standing = self._trial(self.before, False)
        if (blowup := self.before.examination.facts.blowup) and blowup.holder == "forward":
            self.objection = self.objection or _cause_in_code(amplifier(self.before.plan.run, False))
        if best is None or (self.objection and best.proposal.curable):
            return self.before
        if not (standing.faults or self._reset) and (harm := _harm_to_the_loss(self.before, best.proposal)):
            self.objection = harm
            return self.before
        is_better = (best.faults, len(best.findings)) < (standing.faults, len(standing.findings))
        was_hidden = blowup and blowup.holder == "parameter" and not best.proposal.examination.facts.blowup
        return best.proposal if is_better or was_hidden else self.before


def _departure(trunk: Profile) -> float:
    allowed = margins.BATCH_NORM_MODEL if trunk.layout.has_batch_norm else margins.MODEL
    return margins.worst_departure(trunk, allowed, unmeasured=0)


def _harm_to_the_loss(before: Attempt, after: Attempt) -> str | None:
    """Return the objection to an edit that raises a loss on real targets several times over."""
    old, new = (each.examination.shown.run.loss_value for each in (before, after))
    head = before.examination.facts.head
    if old is None or new is None or not (head and (head.has_labels or head.target_rms)) or not 0 < _HARM * old < new:
        return None
    return (
        f"The edit that clears this would raise the loss from {format_number(old)} to {format_number(new)}, "
        "so the weights are kept."
    )


def _cause_in_code(amplification: tuple[str, float] | None) -> str | None:
    if amplification is None:
        return None
    site, factor = amplification
    return (
        f"The cause is in the code at {site}, where the signal grows {format_number(factor, 2)} times with no weights "
        "between. Look there for a lost sign, scale or norm. Smaller weights would only hide it."
    )
