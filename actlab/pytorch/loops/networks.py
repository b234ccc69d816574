"""Finding the whole network that a called module or an optimiser's parameter belongs to."""

import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from actlab.pytorch.editing import named_parameters
from actlab.pytorch.isolation import is_distributed
from actlab.pytorch.subjects import DATA_PARALLEL, named_layers
from actlab.records.runs import Fit, SiteState

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_NORMS = nn.modules.batchnorm._BatchNorm


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers for compiling or for data parallelism."""
    inner = module._modules.get("module" if isinstance(module, DATA_PARALLEL) else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def is_compiled(module: nn.Module) -> bool:
    return any("_orig_mod" in each._modules or each._compiled_call_impl is not None for each in module.modules())


class Network:
    """An outermost module, with what was last seen of its calls. It doesn't keep the module alive."""

    def __init__(self, module: nn.Module, label: str) -> None:
        self._module, self.label = weakref.ref(module), label
        self.is_data_parallel = False
        self.is_training = True  # whether its last call with gradients was in train() mode
        self.sites: dict[str, SiteState] | None = None  # from a look that no step has taken in yet
        self.fit: Fit | None = None
        self.first_batch: Any = None  # its first call with its loss, until that is probed

    @property
    def module(self) -> nn.Module | None:
        return self._module()

    def parameters(self) -> dict[str, Tensor]:
        found = {} if self.module is None else named_parameters(self.module)
        return {plain_name(name): each for name, each in found.items()}

    def module_names(self) -> dict[int, str]:
        layers = {} if self.module is None else named_layers(self.module)
        return {id(each): plain_name(name) for name, each in reversed(layers.items())}

    def changed_by_eval(self, was_training: bool) -> str | None:
        """Return a module that works otherwise in eval() mode. Norms that came with statistics may be frozen so."""
        for name, each in named_layers(self.module).items() if self.module is not None else ():
            is_a_norm = isinstance(each, _NORMS) and each.running_mean is not None
            rate = each.p if isinstance(each, nn.modules.dropout._DropoutNd) else getattr(each, "dropout", 0)
            if (isinstance(rate, float) and rate > 0) or (is_a_norm and (was_training or not each.running_mean.any())):
                return plain_name(name)
        return None


def can_be_copied(module: nn.Module) -> bool:
    """Return whether a copy can run in this process alone, with no other taking part."""
    is_sharded = any(hasattr(each, "reshard") or hasattr(each, "_fsdp_wrapped_module") for each in module.modules())
    has_shared_norms = any(isinstance(each, nn.SyncBatchNorm) for each in module.modules())
    return not (is_sharded or has_shared_norms or any(map(is_distributed, module.parameters())))


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    """Before Python 3.13, a function keeps the dict that is made of its variables, and so keeps them all alive."""
    names = frame.f_locals
    found = list(names.items())
    is_ours_alone = sys.getrefcount(names) <= 3  # any more, and the user holds it from locals()
    if type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_ours_alone:
        names.clear()
    return found


def _named_modules_in_sight() -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that the running functions have as variables, from the innermost function out."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if not frame.f_globals.get("__name__", "").startswith(("actlab.", "torch.")):
            yield from ((name, each) for name, each in _variables(frame) if issubclass(type(each), nn.Module))


def outermost(parameter: Tensor, called: nn.Module | None) -> tuple[nn.Module, str] | None:
    """Return the largest module in sight that holds this parameter, with its class's name or else its variable's."""
    candidates = {id(unwrapped(each)): (unwrapped(each), name) for name, each in _named_modules_in_sight()}
    if called is not None:
        candidates.setdefault(id(unwrapped(called)), (unwrapped(called), ""))
    holders = [each for each in candidates.values() if any(own is parameter for own in each[0].parameters())]
    if not holders:
        return None
    module, variable = max(holders, key=lambda each: sum(1 for _ in each[0].modules()))
    is_pytorchs = type(module).__module__.startswith("torch.nn")
    return module, variable if is_pytorchs and variable not in ("", "self") else type(module).__name__
