"""`run`, and its short forms `compare`, `train` and `sweep`. Every config key is also a keyword argument."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actlab.analysis.expectations import unmet
from actlab.config.model import Config, Source, load_config
from actlab.errors import ActlabError
from actlab.records.measurement import Progress
from actlab.results.kinds import PathLike, Result, TrainingResult
from actlab.simulation.resources import Resources, worker_count
from actlab.stacks.preparation import build, tune_stacks
from actlab.stacks.running import run_stacks


def execute(config: Config, resources: Resources) -> Result:
    if config.sweep:
        from actlab.stacks.sweeping import run_sweep

        return run_sweep(config, resources)
    if resources.scheduler:
        raise ActlabError("a scheduler runs sweeps, and this config has no `sweep` section")
    ready = tune_stacks(build(config), resources.workers)
    stacks = tuple(run_stacks(ready, resources))
    trained = {}
    if config.train:
        from actlab.stacks.training import train_all

        trained = train_all(ready.config, ready.builder, ready.stacks, resources)
    fields = ready.fields()
    fields.update(stacks=stacks, at_layers=config.shown_layers(), unmet=unmet(config.expect, stacks, trained))
    return TrainingResult(**fields, trained=trained) if trained else Result(**fields)


def run(
    config: Source,
    /,
    *,
    workers: int | None = None,
    progress: Progress | None = None,
    partial: PathLike | None = None,
    scheduler: str | None = None,
    **keys: Any,
) -> Result:
    """Run whatever a YAML file or a mapping describes. `keys` override it.

    `progress(done, total)` is called as work proceeds. A sweep keeps its finished points in the folder
    `partial`, and resumes from them; with a `scheduler`, it runs on that Dask cluster.
    """
    resources = Resources(worker_count(workers), progress, None if partial is None else Path(partial), scheduler)
    return execute(load_config(config, keys), resources)


def _listed(stacks: tuple[Any, ...]) -> dict[str, Any]:
    return {"activations": stacks[0] if len(stacks) == 1 and isinstance(stacks[0], list) else list(stacks)}


def compare(*stacks: Any, **keys: Any) -> Result:
    """Run stacks side by side: `compare("relu:he", "tanh", depth=50)`.

    A stack is text, a mapping with overrides, a NumPy function, or a pair (function, derivative).
    """
    return run(_listed(stacks), **keys)


def train(*stacks: Any, **keys: Any) -> Result:
    """Train stacks briefly: `train("sigmoid", "relu:he", data="digits", epochs=5)`."""
    return run({**_listed(stacks), "train": None}, **keys)


def sweep(*stacks: Any, over: Mapping[str, Any], **keys: Any) -> Result:
    """Run stacks over a grid: `sweep("tanh", over={"gain": "0.5:3:26", "bias_std": [0, 0.1]})`."""
    return run(_listed(stacks), sweep=over or {}, **keys)
