"""What happens at each of the calls that `patches` hears of. No error of its own reaches the user's code."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actlab.pytorch.containers import tensors_in
from actlab.pytorch.isolation import ModelCopy
from actlab.pytorch.loops.glance import Glance
from actlab.pytorch.loops.networks import ModuleCall, Network, can_be_copied, unwrapped
from actlab.pytorch.loops.patches import install, never_compiled, uncompiled
from actlab.pytorch.loops.roster import Callee, Roster
from actlab.pytorch.loops.steps import Reporter, Steps
from actlab.pytorch.loops.tape import Tape
from actlab.pytorch.loops.watch import Watch
from actlab.pytorch.process_state import accelerators, is_running_a_copy, is_transforming, save_no_tensors, seeded

_MOST_GLANCED_CALLS, _MOST_ERRORS = 64, 20


class Observer:
    def __init__(self, reporter: Reporter, only: nn.Module | None, is_strict: bool) -> None:
        self.is_deaf = False
        self._reporter, self._roster = reporter, Roster(only)
        self._steps = Steps(self._roster, reporter, is_strict)
        self._is_on, self._errors = True, 0
        self._glance: Glance | None = None
        self._glanced: list[Network] = []
        self._caller: int | None = None  # the thread whose call of a model is being glanced at
        self._unscaled: tuple[Any, Tensor] | None = None
        self._is_in_backward = False
        self._uninstall = install(self)

    @property
    def watches(self) -> list[Watch]:
        return [*self._roster.retired, *self._roster.watches]

    @never_compiled
    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        if not self._is_on or is_running_a_copy():
            return None
        was_deaf, self.is_deaf, self._is_on = self.is_deaf, True, False
        try:
            return uncompiled(work, *args)
        except Exception as error:
            self._errors += 1
            self._reporter.on_error(error)
        finally:
            self.is_deaf, self._is_on = was_deaf, self._errors < _MOST_ERRORS

    def stop(self) -> None:
        self._end_glance()
        self._uninstall()
        self._safely(self._steps.finish)
        self._is_on, self.is_deaf = False, True

    def _close_glance(self) -> None:
        """Take its fit. PyTorch has it off the stack during a backward pass, so it is removed later."""
        if self._glance and self._glance.is_open:
            self._glance.is_open = False
            for network in self._glanced:
                network.fit = max(self._glance.fits, key=lambda each: each.skill, default=None)

    def _end_glance(self) -> None:
        if self._glance:
            self._glance.is_open = False
            self._glance.__exit__()
        for network in self._glanced:  # no loss can follow from a batch that is still waiting for one
            network.first_batch = None if network.first_batch is None else False
        self._glance, self._glanced = None, []

    def _begin_call(self, call: ModuleCall) -> Callee | None:
        """Note a call of a model. Return its callee if the call is to be glanced at."""
        if self._glance and not (self._glance.is_open and len(self._glanced) < _MOST_GLANCED_CALLS):
            self._end_glance()
        if (callee := self._roster.known(call.module)) is None:
            self._steps.finish_abandoned()
            callee = self._roster.meet(call.module)
        network = callee.network
        if network is None:
            if self._glance:
                self._glance.begin_model({}, {})
            return callee if self._glance else None
        watch = self._roster.watch_of[network]
        if (ledger := watch.ledgers.get(None)) and ledger.losses:
            self._steps.end_step_by_hand(watch, ledger)
        network.is_training = call.module.training
        self._steps.calls.append((network, call))
        is_wanted = watch.is_looking and (network.sites is None or network in self._glanced)
        if not (is_wanted or self._glance) or is_transforming() or torch.jit.is_tracing():
            return None
        if self._glance is None:
            self._glance = Glance(self._safely).__enter__()
        assert self._glance
        if is_wanted:
            network.sites = network.sites or {}
            self._glanced.append(network)
        self._glance.begin_model(network.module_names() if is_wanted else {}, network.sites if is_wanted else {})  # type: ignore[arg-type]
        if callee.is_compiled and is_wanted and can_be_copied(call.module):
            self._glance.__exit__()
            seeded(partial(self._glance_at_a_copy, network, call), 0, accelerators(call.module))
            self._glance.__enter__()
        return callee

    def _glance_at_a_copy(self, network: Network, call: ModuleCall) -> None:
        """Compiled code can't be looked into, and would give other numbers if it ran eagerly."""
        assert self._glance and network.module is not None and network.sites is not None
        copy, glance = ModelCopy(network.module, (call.args, call.keywords), None, {}), Glance(uncompiled)
        glance.begin_model(Network(copy.model, "").module_names(), network.sites)
        outer, self._glance, self._caller, self.is_deaf = self._glance, glance, threading.get_ident(), False
        try:
            save_no_tensors()
            with glance:
                copy.counterpart(unwrapped(call.module))(*copy.inputs[0], **copy.inputs[1])
        finally:
            outer.fits += glance.fits
            self._glance, self._caller, self.is_deaf = outer, None, True

    def _end_call(self, callee: Callee, call: ModuleCall, output: Any) -> None:
        assert self._glance
        self._glance.record(unwrapped(call.module), call.args, call.keywords, output)
        network = callee.network
        if network and network.first_batch is None and network in self._glanced:
            is_given_data = all(each.grad_fn is None for each in tensors_in((call.args, call.keywords)))
            network.first_batch = is_given_data and Tape(call, output)
            self._glance.tapes += [network.first_batch] * is_given_data

    @never_compiled
    def around_call(self, run: Callable, module: nn.Module, args: tuple, keywords: dict[str, Any]) -> Any:
        if self._caller is not None:
            if self._glance and self._caller == threading.get_ident():
                return self._glance.within(run, module, args, keywords)
            return run(module, *args, **keywords)
        call = ModuleCall(module, args, keywords)
        callee = self._safely(self._begin_call, call) if torch.is_grad_enabled() else None
        if (glance := self._glance) is None:
            self.is_deaf = True
            try:
                return run(module, *args, **keywords)
            finally:
                self.is_deaf = False
        return self._call_in_a_glance(glance, callee, run, call)

    @never_compiled
    def _call_in_a_glance(self, glance: Glance, callee: Callee | None, run: Callable, call: ModuleCall) -> Any:
        """The glance is taken off around a call that it isn't to see, such as a compiled one."""
        is_seen = callee and not callee.is_compiled
        self._caller, self.is_deaf = (threading.get_ident(), False) if is_seen else (None, True)
        if is_paused := not is_seen and glance.is_on:
            glance.__exit__()
        try:
            output = glance.within(run, *call) if is_seen else run(call.module, *call.args, **call.keywords)
        finally:
            self._caller, self.is_deaf = None, False
            if is_paused:
                glance.__enter__()
        if callee:
            glance.is_open = False  # to the monitor's own calls
            self._safely(self._end_call, callee, call, output)
            glance.is_open = True
        return output

    def on_scale(self, scaler: Any, loss: Any) -> None:
        if isinstance(loss, Tensor) and not loss.ndim and scaler.is_enabled():
            self._unscaled = scaler, loss

    @never_compiled
    def around_backward(self, run: Callable, args: tuple, keywords: dict[str, Any]) -> Any:
        if self._is_in_backward or not self._is_on:
            return run(*args, **keywords)
        given = args[0] if args else keywords.get("tensors")
        (scaler, loss), self._unscaled = self._unscaled or (None, given), None
        loss = loss[0] if isinstance(loss, tuple | list) and len(loss) == 1 else loss
        loss = loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
        if self._glance:
            self._safely(self._close_glance)
        value = self._safely(self._steps.before_backward, loss)
        was_deaf, self.is_deaf, self._is_in_backward = self.is_deaf, True, True
        try:
            result = run(*args, **keywords)
        finally:
            self.is_deaf, self._is_in_backward = was_deaf, False
        self._safely(self._steps.after_backward, loss, value, scaler)
        return result

    @never_compiled
    def before_step(self, optimiser: Any, args: tuple, keywords: dict[str, Any]) -> Any:
        """With a closure, the gradients are ready only once that has run."""
        if self._glance:
            self._safely(self._end_glance)
        closure = args[1] if len(args) > 1 else keywords.get("closure")
        if not (self._is_on and callable(closure)):
            return self._safely(self._steps.gradients_are_ready, optimiser)
        self._steps.stepping.pop(id(optimiser), None)

        @never_compiled
        def watched_closure() -> Any:
            loss = closure()
            self._safely(self._end_glance)
            self._safely(self._steps.closure_has_run, optimiser)
            return loss

        if len(args) > 1:
            return (args[0], watched_closure, *args[2:]), keywords
        return args, keywords | {"closure": watched_closure}

    @never_compiled
    def after_step(self, optimiser: Any) -> None:
        self._safely(self._steps.after_update, optimiser)

    @never_compiled
    def around_scaled_step(self, run: Callable, args: tuple, keywords: dict[str, Any]) -> Any:
        """A step that the scaler skips fires no hook, but is a step of the loop all the same."""
        self._steps.has_stepped = False
        result = run(*args, **keywords)
        if not self._steps.has_stepped:
            self._safely(self._steps.skipped, args[1])
        return result
