"""Telling, from backward passes and optimisers' calls, where each model's steps begin and end."""

import math
from collections import deque
from functools import partial
from operator import methodcaller
from typing import Any, Protocol

from torch import Tensor, nn

from actlab.pytorch.isolation import leaves_behind
from actlab.pytorch.loops import sources
from actlab.pytorch.loops.ledger import Ledger
from actlab.pytorch.loops.networks import ModuleCall, Network, can_be_copied, unwrapped
from actlab.pytorch.loops.roster import Roster
from actlab.pytorch.loops.tape import Tape
from actlab.pytorch.loops.watch import Watch
from actlab.pytorch.loops.weights import gradient_norm, local
from actlab.pytorch.subjects import Arguments, Subject
from actlab.records.runs import Breakdown, Habit, Look, Step

_RATE_OF = methodcaller("get", "lr")
_RECENT_CALLS = 4
_EARLY_PASSES = 200  # in which a model with no optimiser has each pass searched for an input's gradient


class Reporter(Protocol):
    def on_first_batch(self, watch: Watch, subject: Subject) -> None: ...
    def on_look(self, watch: Watch, look: Look, step: Step) -> None: ...
    def on_news(self, watch: Watch) -> None: ...
    def on_error(self, error: Exception) -> None: ...


class Steps:
    """With `is_strict`, it waits for the device, to check every step for NaN."""

    def __init__(self, roster: Roster, reporter: Reporter, is_strict: bool) -> None:
        self._roster, self._reporter, self._is_strict = roster, reporter, is_strict
        self.calls: deque[tuple[Network, ModuleCall]] = deque(maxlen=_RECENT_CALLS)  # to make again, after a NaN
        self.stepping: dict[int, Watch] = {}  # by each optimiser that is inside step(), with its gradients ready
        self.has_stepped = False
        self._last_loss: Tensor | None = None
        self._passes = 0

    def _finish(self, watch: Watch) -> None:
        if (ledger := watch.ledgers.get(None)) and ledger.losses and (ledger.has_moved() or ledger.was_cleared()):
            self._end_step(watch, ledger, None)
        watch.finish()
        self._roster.retire(watch)
        self.calls = deque((each for each in self.calls if each[0] not in watch.networks), _RECENT_CALLS)

    def finish_abandoned(self) -> None:
        """A script may train many models in turn, and each one's memory must be free for the next."""
        for watch in [each for each in self._roster.watches if each.is_abandoned]:
            self._finish(watch)
            self._reporter.on_news(watch)

    def forget_calls(self) -> None:
        self.calls.clear()
        self._last_loss = None

    def finish(self) -> None:
        for watch in self._roster.watches:
            self._finish(watch)
        self.forget_calls()

    def _recent_calls(self, watch: Watch) -> list[ModuleCall]:
        return [call for network, call in self.calls if network in watch.networks]

    def _break_down(self, watch: Watch, found: Breakdown | None) -> None:
        if found:
            watch.flush()
            watch.log.breakdown = found
            self._reporter.on_news(watch)

    def before_backward(self, loss: Tensor | None) -> float | Tensor | None:
        """Return the loss's value, which stays on its device where reading it would mean waiting."""
        if loss is not None and not (self.calls or self._passes):  # the model's call was compiled with the whole step
            for leaf in [each for each in leaves_behind([loss]) if isinstance(each, nn.Parameter)][:1]:
                self._roster.network_of(leaf, None)
        for watch in self._roster.watches:
            for key, ledger in watch.ledgers.items():
                if key is None and ledger.losses:
                    self.end_step_by_hand(watch, ledger)
                watch.log.is_adversary |= ledger.was_used and bool(ledger.losses) and ledger.served_an_optimiser
                ledger.before_backward()
        if loss is None:
            return None
        if not (self._is_strict or loss.is_cpu):
            return local(loss).detach()
        if not math.isfinite(value := (loss if type(loss) is Tensor else local(loss)).item()):
            called = [self._roster.watch_of[network] for network, _ in self.calls] or self._roster.watches
            if called and not (watch := max(called, key=lambda each: each.log.has_optimiser)).log.breakdown:
                found = sources.of_a_loss(loss, self._recent_calls(watch), watch.weights.parameters, watch.log.step)
                self._break_down(watch, found)
        return value

    def _is_for_an_input(self, loss: Tensor | None) -> bool:
        leaves = [] if loss is None else leaves_behind([loss])
        return any(not isinstance(each, nn.Parameter) for each in leaves)

    def after_backward(self, loss: Tensor | None, value: float | Tensor | None, scaler: Any) -> None:
        self._passes, self._last_loss = self._passes + 1, loss
        for watch in self._roster.watches:
            reached = [(key, each) for key, each in watch.ledgers.items() if each.after_backward(value)]
            if not reached:
                continue
            watch.scaler = scaler
            watch.log.waiting_passes += 1
            if watch.is_looking:
                watch.after_backward()
            for key, ledger in reached:
                if key is None or ledger.is_suspected:
                    ledger.remember_values()
                    ledger.was_used = (key is not None or self._passes < _EARLY_PASSES) and self._is_for_an_input(loss)
                if key is None:
                    ledger.is_suspected = True
                    if watch.is_looking:
                        watch.before_update()
                    self._check_gradients(watch, ledger)
            if watch.is_looking:
                self._probe_first_batch(watch, loss)
            if watch.log.waiting_passes % 1024 == 0:
                self._reporter.on_news(watch)

    def _probe_first_batch(self, watch: Watch, loss: Tensor | None) -> None:
        for network in watch.networks:
            if isinstance(tape := network.first_batch, Tape):
                network.first_batch = False
                if (
                    loss is not None
                    and tape.leads_to(loss)
                    and can_be_copied(tape.call.module)
                    and not watch.log.breakdown
                ):
                    inputs = Arguments(tape.call.args, tape.call.keywords)
                    self._reporter.on_first_batch(
                        watch, Subject(unwrapped(tape.call.module), inputs, tape.loss_function(loss))
                    )

    def _check_gradients(self, watch: Watch, ledger: Ledger) -> None:
        """A loss scaler skips a step whose gradients aren't finite, so those do no harm."""
        if watch.scaler or watch.log.breakdown or ledger.witness is None:
            return
        if self._is_strict:
            is_finite = math.isfinite(gradient_norm(watch.weights.parameters.values()) or 0) and ledger.is_finite()
        else:
            is_finite = not (watch.is_looking or ledger.is_on_the_cpu) or ledger.is_finite()
        if not is_finite:
            watch.flush()  # an earlier loss may have waited on its device
            found = sources.of_a_gradient(
                self._last_loss, self._recent_calls(watch), watch.weights.parameters, watch.log.step
            )
            self._break_down(watch, watch.log.breakdown or found)

    def _end_step(self, watch: Watch, ledger: Ledger, rate: float | None) -> None:
        if watch.is_looking:
            watch.log.others_learn = any(each.log.has_moved for each in self._roster.watches if each is not watch)
        has_news = watch.end_step(ledger.losses, rate, partial(self._reporter.on_look, watch))
        ledger.after_step()
        if has_news:
            self._reporter.on_news(watch)

    def end_step_by_hand(self, watch: Watch, ledger: Ledger) -> None:
        """With no optimiser, a step is over once its weights have moved, or its gradients were zeroed or left."""
        has_moved = ledger.has_moved()
        if has_moved or (ledger.was_cleared() and not ledger.was_used) or ledger.served_an_optimiser:
            watch.note_habit(Habit.KEEPS_GRADIENTS, ledger.is_carried and has_moved)
            self._end_step(watch, ledger, None)
            ledger.is_carried = not ledger.is_zero()

    def gradients_are_ready(self, optimiser: Any) -> None:
        if id(optimiser) in self.stepping or (watch := self._roster.watch_for(optimiser)) is None:
            return
        self.stepping[id(optimiser)] = watch
        ledger = watch.ledgers[id(optimiser)]
        ledger.note_clearing()
        if not ledger.losses and ledger.has_other_gradients():
            ledger.losses, ledger.has_dropped = [None], False
        if watch.is_looking and self._closes_a_step(watch, optimiser):
            watch.before_update(optimiser)
        self._check_gradients(watch, ledger)

    def _closes_a_step(self, watch: Watch, optimiser: Any) -> bool:
        """Of several optimisers that step after one backward pass, the first does."""
        closer, passes = watch.closed_by or (id(optimiser), -1)
        return closer == id(optimiser) or passes != self._passes

    def after_update(self, optimiser: Any) -> None:
        if (watch := self.stepping.pop(id(optimiser), None)) is None:
            return
        self.has_stepped, ledger = True, watch.ledgers[id(optimiser)]
        others_keep = False
        for watched in self._roster.watches:
            for other in watched.ledgers.values():
                if other is not ledger:
                    other.was_used = other.served_an_optimiser = bool(other.losses)
                    others_keep |= watched is watch and other.was_stale
        if not self._closes_a_step(watch, optimiser):
            ledger.after_step()
            return
        watch.closed_by = id(optimiser), self._passes
        keeps = others_keep or (ledger.is_carried and bool(ledger.losses))
        if watch.log.habits or keeps or ledger.has_dropped or not ledger.losses:
            watch.note_habit(Habit.KEEPS_GRADIENTS, keeps)
            watch.note_habit(Habit.DROPS_GRADIENTS, ledger.has_dropped)
            watch.note_habit(Habit.HAS_NO_BACKWARD, not (ledger.losses or self._passes))
        rates = list(map(_RATE_OF, optimiser.param_groups))
        self._end_step(watch, ledger, None if None in rates else float(max(rates)))
        if len(self._roster.watches) == 1:
            self.forget_calls()

    def closure_has_run(self, optimiser: Any) -> None:
        """L-BFGS runs its closure again and again within one step, and uses each gradient."""
        is_again = id(optimiser) in self.stepping
        self.gradients_are_ready(optimiser)
        if watch := self._roster.watch_for(optimiser):
            ledger = watch.ledgers[id(optimiser)]
            ledger.has_dropped &= not is_again

    def skipped(self, optimiser: Any) -> None:
        self.gradients_are_ready(optimiser)
        self.after_update(optimiser)
