"""What the commands share: refuse a bad destination, do the work, save it, and say so."""

import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.cli.flags import Options
from actlab.cli.progress import progress_bar
from actlab.commands.run import execute
from actlab.config.model import Config, file_name
from actlab.config.values import choice
from actlab.display import sentences
from actlab.errors import ActlabError, located
from actlab.results.kinds import Repair, Result, Saved, TuningResult, figure_format
from actlab.simulation.resources import Resources, worker_count
from actlab.stacks.sweeping import journal_for
from actlab.storage.code_files import check_writable, is_same_file, write_code
from actlab.storage.folder import check_destination

if TYPE_CHECKING:
    from actlab.commands.show import Gallery

_RESULT_SUFFIXES = (".csv", ".html", ".json", ".pdf", ".png", ".svg", ".yaml")


def destination(name: str, options: Options) -> Path:
    folder = options.out or Path("results", file_name(name))
    figure_format(options.format)
    check_destination(folder)
    return folder


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def announce(saved: Saved) -> None:
    names = [*saved.document["files"], "run.json"]
    figures = [name for name in names if name.endswith((".png", ".svg", ".pdf"))]
    if len(figures) > 2:
        names = [*(name for name in names if name not in figures), f"{len(figures)} figures"]
    lines = textwrap.wrap(", ".join(names), 79, initial_indent="  ", subsequent_indent="  ")
    sys.stdout.flush()
    print(f"Wrote {saved.folder}", *lines, sep="\n", file=sys.stderr)
    for earlier in saved.kept:
        print(f"Kept what was there as {saved.folder.parent / earlier.name}", file=sys.stderr)


def _show(result: Result) -> None:
    from actlab.display.console import Screen
    from actlab.display.terminal import show_result

    screen = Screen()
    show_result(screen, result)
    screen.line()


def _save(result: Result, folder: Path, options: Options) -> Saved:
    return result.save(folder, plots=not options.no_plots, format=options.format, workers=options.workers)


def _deliver(result: Result, folder: Path, options: Options) -> None:
    try:
        saved = _save(result, folder, options)
    finally:  # the verdict is worth seeing even if it can't be saved
        if not options.json:
            _show(result)
    if options.json:
        print_json(saved.document)
    announce(saved)


def carry_out(
    config: Config,
    options: Options,
    scheduler: str | None = None,
    experiment: Callable[[Config, Resources], Result] = execute,
) -> None:
    folder = destination(config.name, options)
    partial = folder.resolve().with_name(f"{folder.resolve().name}.partial")
    with progress_bar() as progress:
        resources = Resources(worker_count(options.workers), progress, partial, scheduler)
        result = experiment(config, resources)
    _deliver(result, folder, options)
    if journal := journal_for(result.fingerprint, resources):
        journal.remove()


def deliver_probe(model: str, shape: str | None, watch: list[str] | None, options: Options) -> None:
    from actlab.commands.probe import run_probe
    from actlab.models.requests import model_request

    request = model_request(model, None, None, shape, options.keys)
    folder = destination(str(request.keys.name), options)
    with redirect_stdout(sys.stderr):  # a model's own prints stay out of the result
        result = run_probe(request, watch)
    _deliver(result, folder, options)


def _refuse_source(file: Path, sources: Iterable[str | None]) -> None:
    if any(source and is_same_file(file, source) for source in sources):
        raise ActlabError(f"can't write {file}: the model comes from that file. Name another, such as initial.py.")


def _refuse_imported(file: Path) -> None:
    """Refuse a module that has been imported, unless it is earlier emitted code, which a model may well use."""
    if file.is_file() and not file.read_bytes().startswith(b'"""Written by `actlab'):
        _refuse_source(file, (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())))


def _code_file(text: str | None, folder: Path | None) -> Path | None:
    """Return the file that the code goes to, or None for standard output."""
    if text is None or text == "-" or is_same_file(file := Path(text).expanduser(), 1):
        return None
    check_writable(file, is_named_as_a_folder=text.endswith(("/", os.sep)))
    if folder and (real := Path(os.path.realpath(folder))).is_relative_to(os.path.realpath(file)):
        raise ActlabError(f"can't write {file}: --out makes a folder there")
    if folder and Path(os.path.realpath(file)).parent == real and file.suffix in _RESULT_SUFFIXES:
        raise ActlabError(f"can't write {file}: files of that kind in --out are the result's own. End it in .py.")
    return file


def _holds(file: Path, code: str) -> bool:
    return file.is_file() and file.read_bytes() == code.encode()


def _emit(
    name: str,
    find: Callable[[], TuningResult | Repair],
    options: Options,
    emit: str | None,
    emit_to: str | None,
    source: str | None = None,
) -> None:
    """Print the answer's code, or write it to a file. A folder is written only with --out."""
    with located("emit"):
        choice("torch", pytorch="torch")(emit or "torch")
        if options.json:
            raise ActlabError("--emit prints only code, so it can't go with --json")
    folder = options.out and destination(name, options)
    if file := _code_file(emit_to, folder):
        _refuse_source(file, [source])
    result = find()
    code = result.to_torch()
    if file:
        _refuse_imported(file)
    try:
        if folder:  # first, since it replaces the folder that the file may lie in
            if file and file.parent == folder and not file.is_symlink() and _holds(file, code):
                file.unlink()  # it is about to be written again, and is no reason to keep the earlier result
            announce(_save(result, folder, options))
    finally:
        if file:
            kept = write_code(file, code.encode())
            print(f"Wrote {emit_to}" + (f", and kept what was there as {kept}" if kept else ""), file=sys.stderr)
        else:
            print(code, end="")
    if isinstance(result, Repair):
        print(sentences.repair_summary(result), file=sys.stderr)


def deliver_tuning(stacks: list[Any], options: Options, emit: str | None, file: str | None) -> None:
    from actlab.commands.tune import run_tuning, tuning_config

    config = tuning_config(stacks, options.keys)
    if emit or file is not None:
        _emit(config.name, lambda: run_tuning(config, Resources(worker_count(options.workers))), options, emit, file)
    else:
        carry_out(config, options, experiment=run_tuning)


def deliver_repair(
    model: str,
    shape: str | None,
    keep: list[str] | None,
    reset: list[str] | None,
    options: Options,
    emit: str | None,
    file: str | None,
) -> None:
    from actlab.commands.fix import run_fix
    from actlab.models.requests import model_request

    request = model_request(model, None, None, shape, options.keys)
    name = f"fix-{request.keys.name}"

    def find() -> Repair:
        with redirect_stdout(sys.stderr):
            return run_fix(request, keep, reset)

    if emit or file is not None:
        _emit(name, find, options, emit, file, request.file)
    else:
        folder = destination(name, options)
        _deliver(find(), folder, options)


def deliver_gallery(gallery: "Gallery", options: Options) -> None:
    saved = None
    if options.out or not options.no_plots:
        saved = gallery.save(destination(gallery.name, options), plots=not options.no_plots, format=options.format)
    if options.json:
        print_json(saved.document if saved else gallery.to_dict())
    else:
        from actlab.display.activation_facts import show_gallery
        from actlab.display.console import Screen

        show_gallery(Screen(), gallery.activations, gallery.curves)
    if saved:
        announce(saved)
