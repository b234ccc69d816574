"""One model through its run: the little that is noted at every step, and the close looks."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from actlab.pytorch.loops import sources
from actlab.pytorch.loops.ledger import Ledger
from actlab.pytorch.loops.networks import Network
from actlab.pytorch.loops.replicas import Replicas
from actlab.pytorch.loops.weights import WeightSamples, gradient_norm
from actlab.records.runs import BLOCK, Habit, Look, RunLog, Step

_FIRST_LOOKS = frozenset({0, 1, 3})
_GAPS = ((50, BLOCK), (300, 50), (1000, 100), (math.inf, 250))  # until which step, and how many steps lie between looks
_ALERT = 60  # steps for which it looks at every block, once something has moved
_NO_RATE = 5e-4  # of the peak: three decays by ten are usual


def _held_by(optimiser: Any) -> Iterator[Tensor]:
    return (each for group in optimiser.param_groups for each in group["params"])


class Watch:
    """A model is one network, or all those that share an optimiser. Without an optimiser, its ledger's key is None."""

    def __init__(self, networks: list[Network]) -> None:
        self.networks = networks
        self.log = RunLog(networks[0].label if networks else "parameters")
        self.ledgers: dict[int | None, Ledger] = {None: Ledger(lambda: self.weights.parameters.values())}
        self._optimisers: list[weakref.ref] = []
        self.weights = WeightSamples(self._trainable())
        self.is_looking = True
        self.scaler: Any = None
        self.closed_by: tuple[int, int] | None = None  # the optimiser that ended the last step, and after which pass
        self._alert_until = 0
        self._waiting: list[tuple[int, Any, float | None, float | None]] = []
        self._grad_norm: float | None = None
        self._kept_gradient: float | None = None
        self._last_rate = self._planned_rate = 0.0
        self._was_training = False
        self._replicas = Replicas()

    @property
    def optimisers(self) -> list[Any]:
        return [optimiser for each in self._optimisers if (optimiser := each()) is not None]

    @property
    def is_abandoned(self) -> bool:
        """Whether the user's code has let go of the model and its optimisers."""
        return not self.optimisers and all(each.module is None for each in self.networks)

    def finish(self) -> None:
        """Close the log, and let go of the parameters."""
        self.flush()
        if self.log.step and not self.log.breakdown:
            self.log.breakdown = sources.in_the_weights(self.weights.parameters, self.log.step)
        self.log.is_over, self.ledgers, self.weights = True, {}, WeightSamples({})

    def _prefix(self, network: Network) -> str:
        return f"{network.label}." if len(self.networks) > 1 else ""

    def _trainable(self) -> dict[str, Tensor]:
        found = {self._prefix(part) + name: each for part in self.networks for name, each in part.parameters().items()}
        named = set(map(id, found.values()))
        loose = (each for optimiser in self.optimisers for each in _held_by(optimiser) if id(each) not in named)
        found |= {f"parameter {number}": each for number, each in enumerate(loose)}
        return {name: each for name, each in found.items() if each.requires_grad and each.is_floating_point()}

    def adopt(self, optimiser: Any, others: list["Watch"]) -> None:
        """Take in an optimiser at its first step, and the other models that it holds, which had none."""
        for other in others:
            self.networks += other.networks
        earlier = [ledger for each in (self, *others) for ledger in each.ledgers.values()]
        self._optimisers.append(held := weakref.ref(optimiser))
        ledger = Ledger(lambda: _held_by(held()) if held() else ())
        if ledger.has_other_gradients() or (
            any(each.losses and not each.was_cleared() for each in earlier) and ledger.witness is not None
        ):
            ledger.losses = list(max(earlier, key=lambda each: len(each.losses)).losses)
        else:
            ledger.has_dropped = any(each.losses for each in earlier)
        alive = set(map(id, self.optimisers))
        self.ledgers = {key: each for key, each in self.ledgers.items() if key in alive}
        self.ledgers[id(optimiser)] = ledger
        if not self.log.has_optimiser:  # what came before was no training
            logs = [each.log for each in (self, *others)]
            self.log = RunLog(self.log.label, has_optimiser=True)
            self.log.first_findings = tuple(finding for each in logs for finding in each.first_findings)
            self.log.breakdown = next((each.breakdown for each in logs if each.breakdown), None)
            self._waiting, self.is_looking = [], True
            self.weights = WeightSamples(self._trainable())
        self.weights = WeightSamples(self._trainable(), self.weights)
        self.log.label = " and ".join(each.label for each in self.networks) or self.log.label
        self.log.peak_rate, self._alert_until = 0.0, self.log.step + BLOCK
        self._planned_rate = max(float(group.get("initial_lr") or 0) for group in optimiser.param_groups)
        if others and ledger.losses and self.is_looking:
            self.after_backward()

    def after_backward(self) -> None:
        """In a look, take the gradient's norm while it is whole: before any clipping, and in the loss's own units."""
        norm = gradient_norm(self.weights.parameters.values())
        self._grad_norm = norm and norm / ((self.scaler.get_scale() if self.scaler else 1) or math.nan)

    def before_update(self, optimiser: Any = None) -> None:
        """In a look, sample the weights and gradients that the update starts from."""
        scale = getattr(optimiser, "grad_scale", None)  # a fused optimiser unscales for itself
        scale = 1.0 if scale is None else float(scale)
        self.weights.before_update(scale)
        if self.scaler and optimiser and self._grad_norm and math.isfinite(self._grad_norm):
            given = gradient_norm(self.weights.parameters.values()) or math.nan
            self._kept_gradient = given / scale / self._grad_norm

    def note_habit(self, habit: Habit, holds: bool) -> None:
        if not holds:
            if self.log.habits:
                self.log.habits.pop(habit, None)
        elif habit not in self.log.habits:
            self.log.habits[habit], self._alert_until = self.log.step, self.log.step + _ALERT

    def _note_rate(self, rate: float) -> None:
        log = self.log
        if rate > log.peak_rate:
            log.peak_rate, log.rate_rose_at = rate, log.step
        if log.step and rate != self._last_rate:  # a schedule that moves sets its own peak
            self._planned_rate = 0.0
        peak = max(log.peak_rate, self._planned_rate)
        self.note_habit(Habit.HAS_NO_RATE, rate <= _NO_RATE * peak and (rate <= self._last_rate or not log.step))
        self._last_rate = rate

    def _note_mode(self) -> None:
        is_training = any(each.is_training for each in self.networks)
        if not (is_training or Habit.IN_EVAL_MODE in self.log.habits):
            sites = (
                self._prefix(each) + site
                for each in self.networks
                if (site := each.changed_by_eval(self._was_training))
            )
            self.log.mode_matters = next(((site, self._was_training) for site in sites), None)
        self.log.is_fixed_part = not (is_training or self.log.has_optimiser) and self.log.others_learn
        self.note_habit(Habit.IN_EVAL_MODE, not is_training)
        self._was_training |= is_training

    def _take_look(self) -> Look:
        log, parts = self.log, self.networks
        sites = {self._prefix(part) + site: state for part in parts for site, state in (part.sites or {}).items()}
        fit = next((each.fit for each in parts if each.fit), None)
        for each in parts:
            each.sites = each.fit = None
        weights = self.weights.after_update(log.step, self.optimisers)
        log.has_moved |= bool((weights.travel > 0).any())
        flat = max((each.dead or each.saturated or 0 for each in sites.values()), default=0)
        extremity = flat + float(np.nan_to_num(weights.of_matrices(weights.update)).max(initial=0))
        return Look(log.step, sites, weights, fit, self._grad_norm, self._kept_gradient, extremity)

    def end_step(self, losses: list[Any], rate: float | None, on_look: Callable[[Look, Step], None]) -> bool:
        """Note a step. Return whether the log has more to judge."""
        log, loss = self.log, sum(losses) if losses and None not in losses else None
        if rate is not None and not (rate == self._last_rate == log.peak_rate and rate):
            self._note_rate(rate)
        if self.networks and (log.habits or not (self._was_training and self.networks[0].is_training)):
            self._note_mode()
        if self.scaler and (self.is_looking or log.step < self._alert_until or isinstance(loss, float)):
            log.scales.append((log.step, self.scaler.get_scale()))
        has_looked = self.is_looking and self.weights.is_waiting
        if has_looked:
            log.add_look(look := self._take_look())
            on_look(look, Step(log.step, None if loss is None else float(loss), rate, self._grad_norm))
        self._waiting.append((log.step, loss, rate, self._grad_norm))
        self._grad_norm = self._kept_gradient = None
        log.step, log.waiting_passes = log.step + 1, 0
        place = log.step % BLOCK
        self.is_looking = self._is_worth_a_look() if place == BLOCK - 1 else log.step in _FIRST_LOOKS
        if place:
            return has_looked
        self.flush()
        self._notice_changes()
        self._compare_replicas()
        return has_looked or bool(log.habits or self.scaler or log.replicas_differ or log.breakdown)

    def _is_worth_a_look(self) -> bool:
        """Return whether to look closely at the last step of this block."""
        step = self.log.step
        every = next(gap for until, gap in _GAPS if step < until)
        return step < self._alert_until or (step + 1) % every == 0

    def _compare_replicas(self) -> None:
        log = self.log
        if found := self._replicas.first_difference(self.weights.parameters, log.step - 1):
            log.replicas_differ = log.replicas_differ or (*found, any(each.is_data_parallel for each in self.networks))

    def flush(self) -> None:
        """Read the losses that have waited on their device."""
        steps, self._waiting, jump = self.waiting_steps(), [], self.log.jump
        self.log.add_steps(steps)
        if self.log.jump and not jump:
            self._alert_until = self.log.step + _ALERT

    def waiting_steps(self) -> list[Step]:
        return [Step(step, None if loss is None else float(loss), *rest) for step, loss, *rest in self._waiting]

    def _notice_changes(self) -> None:
        """Follow parameters that have been added, replaced, frozen or thawed."""
        if self.log.step % (2 * BLOCK) == 0:
            now = self._trainable()
            if list(map(id, now.values())) != list(map(id, self.weights.parameters.values())):
                self.weights, self._alert_until = WeightSamples(now, self.weights), self.log.step + _ALERT
