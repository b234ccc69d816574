"""The models that a process trains, found from the modules that it calls and the optimisers that step."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actlab.pytorch.loops.networks import Network, is_compiled, outermost, unwrapped
from actlab.pytorch.loops.watch import Watch

_MOST_NETWORKS = 4  # that are sought for one optimiser, beside those that are known


class Callee(NamedTuple):
    """A module that the user's own code calls. One with nothing to train has no network."""

    module: weakref.ref
    network: Network | None
    is_compiled: bool


class Roster:
    """`only` is the one model to watch, if not all."""

    def __init__(self, only: nn.Module | None) -> None:
        self.watches: list[Watch] = []  # of the models that may yet take a step
        self.retired: list[Watch] = []
        self.watch_of: dict[Network, Watch] = {}
        self._only = None if only is None else unwrapped(only)
        self._callees: dict[int, Callee] = {}
        self._by_optimiser: dict[int, tuple[weakref.ref, Watch | None]] = {}

    def network_of(self, parameter: Tensor, called: nn.Module | None) -> Network | None:
        for network in self.watch_of:
            if any(each is parameter for each in network.parameters().values()):
                return network
        if self._only is not None:
            is_its = any(each is parameter for each in self._only.parameters())
            found = (self._only, type(self._only).__name__) if is_its else None
        else:
            found = outermost(parameter, called)
        if found is None:
            return None
        labels = [each.log.label for each in (*self.retired, *self.watches)]
        label = next(name for name in (found[1], f"{found[1]} #{len(labels) + 1}") if name not in labels)
        self.watches.append(watch := Watch([network := Network(found[0], label)]))
        self.watch_of[network] = watch
        return network

    def retire(self, watch: Watch) -> None:
        self.retired.append(watch)
        for key in [key for key, each in list(self._callees.items()) if each.network in watch.networks]:
            self._callees.pop(key, None)  # a part of the model may live on in another
        self.watches = [each for each in self.watches if each is not watch]
        self.watch_of = {network: each for network, each in self.watch_of.items() if each is not watch}

    def known(self, module: nn.Module) -> Callee | None:
        found = self._callees.get(id(module))
        return found if found and found.module() is module else None

    def meet(self, module: nn.Module) -> Callee:
        first = next((each for each in module.parameters() if not nn.parameter.is_lazy(each)), None)
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        network = None if first is None else self.network_of(first, module)
        reference = weakref.ref(module, partial(self._callees.pop, id(module)))
        callee = Callee(reference, network, is_compiled(module) and not is_scripted)
        if network:
            network.is_data_parallel |= isinstance(module, nn.parallel.DistributedDataParallel)
        if first is not None or next(module.parameters(), None) is None:  # a lazy one is met again
            self._callees[id(module)] = callee
        return callee

    def watch_for(self, optimiser: Any) -> Watch | None:
        known = self._by_optimiser.get(id(optimiser))
        if known and known[0]() is optimiser:
            return known[1]
        networks: list[Network] = []
        unplaced = [each for group in optimiser.param_groups for each in group["params"]]
        for _ in range(_MOST_NETWORKS + len(self.watch_of)):
            if unplaced and (network := self.network_of(unplaced.pop(0), None)):
                networks.append(network)
                placed = set(map(id, network.parameters().values()))
                unplaced = [each for each in unplaced if id(each) not in placed]
        watches = sorted(
            dict.fromkeys(self.watch_of[each] for each in networks), key=lambda each: not each.log.has_optimiser
        )
        if not watches and self._only is None:
            self.watches.append(loose := Watch([]))
            watches = [loose]
        watch = watches[0] if watches else None
        if watch:
            others = [each for each in watches[1:] if not each.log.has_optimiser]
            watch.adopt(optimiser, others)
            self.watches = [each for each in self.watches if each not in others]
            self.watch_of |= dict.fromkeys(watch.networks, watch)
        self._by_optimiser[id(optimiser)] = weakref.ref(optimiser), watch
        return watch
