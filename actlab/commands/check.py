"""`check`: a config's numbers against its baseline, and against its own `expect` list."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from actlab.analysis import regression
from actlab.analysis.expectations import unmet
from actlab.analysis.rules import KINDS
from actlab.config.keys import StackKeys
from actlab.config.model import Config, Source, file_name, load_config, map_data_paths
from actlab.config.writer import shell_line
from actlab.display import check_outcomes
from actlab.errors import ActlabError, located, unknown
from actlab.models.requests import baseline_name, is_model, model_request
from actlab.records.baselines import CHECKED, Baseline, ConfigCheck, StackBaseline
from actlab.records.measurement import Progress
from actlab.records.stacks import StackResult
from actlab.results.kinds import PathLike
from actlab.results.provenance import data_checksums, versions
from actlab.simulation.ensemble import simulate
from actlab.simulation.resources import Resources, worker_count
from actlab.stacks.preparation import Prepared, build, request_of, tune_stacks
from actlab.stacks.running import run_stacks
from actlab.stacks.training import train_all
from actlab.storage.baselines import read_baseline, write_baseline

DEFAULT_BASELINES = Path("results", "baselines")
_MODEL_KEYS = ("name", "seed", "seeds", "gradients")
_NEWER_KEYS = ("branch_scale", "tokens")  # earlier baselines lack them, which is no difference
_NUDGES = 3
_POPULATION = 32  # seeds from which a chaotic stack's spread is taken


@dataclass(frozen=True, repr=False)
class CheckResult:
    """True if every config passed. As text, it explains each failure."""

    configs: tuple[ConfigCheck, ...]

    @property
    def passed(self) -> bool:
        return all(each.passed for each in self.configs)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return check_outcomes.to_text(self.configs)

    def to_markdown(self) -> str:
        return check_outcomes.to_markdown(self.configs)

    def to_dict(self) -> dict[str, Any]:
        return check_outcomes.to_json(self.configs)


@dataclass(frozen=True)
class _Subject:
    """A config or a model, and the function that checks it once all are known to be readable."""

    origin: str
    check: Callable[[], tuple[ConfigCheck, Baseline | None]]


def _expand(sources: Sequence[Any]) -> Iterator[Any]:
    seen = set()
    for source in sources:
        if isinstance(source, Mapping) or is_model(source):
            yield source
            continue
        paths = [Path(source)]
        if os.path.isdir(source):
            found = (path for path in Path(source).rglob("*") if path.suffix.lower() in (".yaml", ".yml"))
            paths = sorted(
                path
                for path in found
                if not any(part.startswith(".") for part in path.relative_to(source).parts)
                and not path.with_name("run.json").exists()  # a result's copy of its config
            )
            if not paths:
                raise ActlabError(f"{source}: the folder has no .yaml files")
        for path in paths:
            if (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                yield path


def _hold(ready: Prepared, results: Sequence[StackResult], resources: Resources) -> dict[str, StackBaseline]:
    """Find how reproducible each number is, by running again with rounding errors added."""
    request = request_of(ready.config, histograms=False)
    nudged = [
        simulate(ready.stacks, replace(request, nudge=nudge), resources.workers, resources.progress)
        for nudge in range(1, _NUDGES + 1)
    ]
    tolerances = {
        stack: regression.drift_tolerances(result.seeds, [other.seeds.columns for other in others])
        for stack, result, *others in zip(ready.stacks, results, *nudged, strict=True)
    }
    population = {}
    if chaotic := [stack for stack in ready.stacks if regression.needs_spread(tolerances[stack])]:
        many = replace(request, seeds=range(request.seeds.start, request.seeds.start + _POPULATION))
        measured = simulate(chaotic, many, resources.workers, resources.progress)
        population = {stack: each.seeds.columns for stack, each in zip(chaotic, measured, strict=True)}
    return {
        stack.label: regression.hold(result.seeds, tolerances[stack], population.get(stack))
        for stack, result in zip(ready.stacks, results, strict=True)
    }


def _settings(config: Config) -> dict[str, Any]:
    """The part of a config that can move a baseline's numbers."""
    plain = map_data_paths(config.to_dict(), os.path.basename)
    unset = [key for key in _NEWER_KEYS if plain[key] == getattr(StackKeys, key)]
    return {key: value for key, value in plain.items() if key not in ("expect", "train", "at_layers", "bins", *unset)}


def _check_config(
    config: Config,
    built: Prepared,
    path: Path | None,
    old: Baseline | None,
    update: bool,
    accept: str,
    resources: Resources,
) -> tuple[ConfigCheck, Baseline | None]:
    """The outcome, and the baseline to write, if there is one."""
    ready = tune_stacks(built, resources.workers)
    theory = any(column.startswith("theory_") for each in config.expect for column in each.bounds)
    trains = any(each.epoch is not None for each in config.expect)
    results = run_stacks(ready, resources, histograms=False, theory=theory)
    trained = train_all(ready.config, ready.builder, ready.stacks, resources) if trains else {}
    outcome = ConfigCheck(config.name, path, accept, len(config.expect), unmet(config.expect, results, trained))
    if path is None or not (old or update):
        return replace(outcome, missing=path is not None), None
    settings = _settings(config if config.sweep else ready.config)
    data = data_checksums(ready.builder)
    if old:
        now = {result.label: {column: result.layers[column] for column in CHECKED} for result in results}
        differences = regression.differences(old.config, settings)
        differences += [
            f"perhaps {name}, of which the baseline has no checksum" for name in data if name not in old.data
        ]
        changes = regression.data_changes(old.data, data) + regression.changes(old.stacks, now)
        if not update or not (changes or differences):
            differences += regression.differences(old.versions, _library_versions())
            numbers, by_spread = old.count()
            return replace(
                outcome, numbers=numbers, by_spread=by_spread, changes=tuple(changes), differences=tuple(differences)
            ), None
    if outcome.unmet:
        return outcome, None
    stacks = _hold(ready, results, resources)
    if config.sweep:  # as in sweep.csv, a point is its first and last layer
        stacks = {label: stack.only(sorted({0, len(stack.layers) - 1})) for label, stack in stacks.items()}
    return outcome, Baseline(settings, _library_versions(), stacks, data=data)


def _library_versions() -> dict[str, str]:
    import scipy

    return {name: version for name, version in versions().items() if name != "torch"} | {"scipy": scipy.__version__}


def _accepting(origin: str, folder: Path | None, keys: Mapping[str, Any]) -> str:
    if not origin:
        return "call actlab.check with update=True"
    words = ["actlab", "check", origin, "--update"]
    words += [] if folder == DEFAULT_BASELINES else ["--baselines", str(folder)]
    for key, value in keys.items():
        words += [f"--{key.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value, default=str)]
    return shell_line(words)


@dataclass
class _Reader:
    """Reads every config and baseline, so that bad input is refused before any work."""

    folder: Path | None
    update: bool
    resources: Resources
    keys: dict[str, Any]
    model_keys: dict[str, Any]
    accepted: frozenset[str]  # the kinds of fault that a model may have
    subjects: dict[str, _Subject] = field(default_factory=dict)

    def _add(self, name: str, origin: str, keys: Mapping[str, Any], check: Callable[..., Any]) -> None:
        stem = file_name(name)
        if twin := self.subjects.get(stem.casefold()):
            first, second = (each or "a mapping or model" for each in (twin.origin, origin))
            raise ActlabError(f"{first} and {second} both have the name {stem!r}. Give one its own `name`.")
        path = self.folder and self.folder / f"{stem}.json"
        old = read_baseline(path, self.update) if path else None
        accept = _accepting(origin, self.folder, keys)
        self.subjects[stem.casefold()] = _Subject(origin, partial(check, path, old, self.update, accept))

    def add_config(self, source: Source) -> None:
        config = load_config(source, self.keys, strict=True)
        built = build(config.expanded() if config.sweep else config)
        self._add(
            config.name, config.origin, self.keys, partial(_check_config, config, built, resources=self.resources)
        )

    def add_model(self, model: Any) -> None:
        if foreign := self.keys.keys() - set(_MODEL_KEYS):
            raise ActlabError(f"{min(foreign)}: a model's check takes only input, {', '.join(_MODEL_KEYS)}")
        given = self.model_keys
        keys = self.keys | {
            "name": self.keys.get("name") or baseline_name(model[0] if isinstance(model, tuple) else model)
        }
        request = model_request(model, given.get("inputs"), given.get("loss"), given.get("input"), keys)
        from actlab.models.checking import check_model

        flags = self.keys | ({"input": ",".join(map(str, request.shape))} if request.shape else {})
        check = partial(check_model, request, self.accepted)
        self._add(str(request.keys.name), model if isinstance(model, str) else "", flags, check)


def _accepted_kinds(accept: str | Sequence[str]) -> frozenset[str]:
    texts = [accept] if isinstance(accept, str) else accept
    kinds = frozenset(kind.strip() for text in texts for kind in str(text).split(","))
    if strange := kinds - set(KINDS):
        with located("accept"):
            raise unknown("finding", min(strange), KINDS)
    return kinds


def check(
    *configs: Any,
    baselines: PathLike = DEFAULT_BASELINES,
    update: bool = False,
    no_baseline: bool = False,
    accept: str | Sequence[str] = (),
    workers: int | None = None,
    progress: Progress | None = None,
    **keys: Any,
) -> CheckResult:
    """Check configs (files, folders or mappings) and models. Only `update` writes baselines, and only if all passes.

    A model is given as to `probe`, with `inputs`, `input` and `loss` as keywords, or as a tuple (model, inputs).
    `update` accepts its warnings, and of its faults only the kinds in `accept`.
    """
    accepted = _accepted_kinds(accept)
    if accepted and not (update or no_baseline):
        raise ActlabError("--accept records a fault in the baseline, so it goes with --update")
    if update and no_baseline:
        raise ActlabError("--update writes a baseline, so it can't go with --no-baseline")
    folder, resources = None if no_baseline else Path(baselines), Resources(worker_count(workers), progress)
    sources = [each for source in configs for each in (source if isinstance(source, list) else [source])]
    model_keys: dict[str, Any] = {key: keys.pop(key) for key in ("inputs", "input", "loss") if key in keys}
    if model_keys and not any(map(is_model, sources)):
        raise ActlabError(f"{min(model_keys)}: only a model takes one, and none is named")
    if (
        len(sources) == 2
        and is_model(sources[0])
        and not (is_model(sources[1]) or isinstance(sources[1], str | os.PathLike))
    ):
        sources = [tuple(sources)]  # check(model, inputs), as for probe
    reader = _Reader(folder, update, resources, keys, model_keys, accepted)
    for source in _expand(sources):
        (reader.add_model if is_model(source) else reader.add_config)(source)
    if not reader.subjects:
        raise ActlabError("name at least one config or model, or a folder of configs")
    found = [subject.check() for subject in reader.subjects.values()]
    passed, outcomes = all(outcome.passed for outcome, _ in found), []
    for outcome, baseline in found:
        if passed and baseline and outcome.baseline:
            write_baseline(outcome.baseline, baseline)
        outcomes.append(replace(outcome, updated=passed and bool(baseline), withheld=not passed and bool(baseline)))
    return CheckResult(tuple(outcomes))
