"""Will this activation, initialisation and depth keep signal and gradient alive? If not, what will?

    result = actlab.compare("sigmoid", "tanh", depth=100)
    result.healthy, result.findings, result.layers
    result.save("results/mine")

Nothing here prints, and nothing is written until you ask.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from actlab.errors import ActlabError
from actlab.version import __version__

if TYPE_CHECKING:
    from actlab.experiments.checking import CheckResult, check
    from actlab.experiments.commands import compare, run, sweep, train, tune
    from actlab.experiments.probing import probe
    from actlab.experiments.result import Result, load
    from actlab.experiments.showing import Gallery, catalogue, show

# Each name loads its module on first use, so that `actlab --help` stays quick.
_HOMES = {
    "checking": ("CheckResult", "check"),
    "commands": ("compare", "run", "sweep", "train", "tune"),
    "probing": ("probe",),
    "result": ("Result", "load"),
    "showing": ("Gallery", "catalogue", "show"),
}
__all__ = [
    "ActlabError", "CheckResult", "Gallery", "Result", "__version__", "catalogue", "check", "compare", "load",
    "probe", "run", "show", "sweep", "train", "tune",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    name = "catalogue" if name == "list" else name  # the command's name, kept out of `import *`
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"actlab.experiments.{module}"), name)
    raise AttributeError(f"module 'actlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
