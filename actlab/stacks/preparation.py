"""From a validated config to stacks that are ready to run."""

from dataclasses import dataclass, replace
from typing import Any

from actlab.analysis.advice import GivenStack
from actlab.analysis.expectations import check_kinds
from actlab.analysis.notes import setting_notes
from actlab.config.builder import Builder, is_tuned
from actlab.config.model import Config
from actlab.errors import located
from actlab.network.stack import Stack
from actlab.results.provenance import fingerprint, versions
from actlab.simulation.propagation import Request
from actlab.simulation.tasks import plan, room_for_points


@dataclass(frozen=True)
class Prepared:
    """A config whose stacks are built, and known to fit in memory. `asked` has each as it was before tuning."""

    config: Config
    builder: Builder
    stacks: list[Stack]
    given: list[GivenStack]
    notes: tuple[str, ...]

    def fields(self, config: Config | None = None) -> dict[str, Any]:
        """What every kind of result says of where it came from."""
        config = config or self.config
        return {
            "name": config.name,
            "config": config.to_dict(),
            "seed_numbers": config.run.seed_numbers,
            "versions": versions(),
            "fingerprint": fingerprint(config, self.builder),
            "notes": self.notes,
        }


def request_of(config: Config, histograms: bool = True) -> Request:
    run = config.run
    shown = config.shown_layers() if histograms else ()
    return Request(run.batch, config.run.seed_numbers, run.gradients, run.engine, shown, run.bins)


def build(config: Config) -> Prepared:
    """Everything that can refuse a config, and none of the work."""
    builder = Builder(config)
    stacks = builder.stacks()
    with located(config.origin):
        check_kinds(config.expect)
        if config.of_points:
            room_for_points(stacks, request_of(config))
        else:
            plan(stacks, request_of(config), workers=1, memory=0)
        if config.train:
            from actlab.simulation.training import plan_training
            from actlab.stacks.training import training_jobs

            plan_training(training_jobs(config, builder, stacks), 1)
    pairs = zip(config.entries, stacks, strict=True)
    given = [GivenStack(entry, config.keys_of(entry), config.run, stack) for entry, stack in pairs]
    notes = tuple(note for each in builder.datasets.values() for note in each.notes)
    batch = config.run.batch
    if not config.of_points:
        notes += tuple(f"{stack.label}: {note}" for stack in stacks for note in setting_notes(stack, batch))
    else:  # what holds for only some points is what the sweep is there to show
        every = [setting_notes(stack, batch) for stack in stacks]
        notes += tuple(note[0].upper() + note[1:] for note in every[0] if all(note in each for each in every))
    return Prepared(config, builder, stacks, given, notes)


def tune_stacks(built: Prepared, workers: int) -> Prepared:
    """Replace each `tuned` stack with the numbers that tuning finds."""
    config, notes = built.config, list(built.notes)
    entries, stacks = list(config.entries), list(built.stacks)
    for index, given in enumerate(built.given):
        if is_tuned(given.keys):
            from actlab.stacks.tuning import resolve

            with located(given.entry.label):
                entries[index], remarks = resolve(built.builder, given.entry, workers)
                stacks[index] = built.builder.stack(entries[index])
            notes += [f"{given.entry.label}: {remark}" for remark in remarks]
    if is_tuned(config.shared):  # every stack now has an initialiser of its own
        config = replace(config, shared=replace(config.shared, init="orthogonal"))
    return replace(built, config=replace(config, entries=tuple(entries)), stacks=stacks, notes=tuple(notes))
