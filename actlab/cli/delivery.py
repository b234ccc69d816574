"""What the commands share: refuse a bad destination, do the work, save it, and say so."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actlab.cli.flags import Options
from actlab.cli.progress import progress_bar
from actlab.config.model import file_name
from actlab.config.values import choice
from actlab.display import sentences
from actlab.errors import ActlabError, located
from actlab.results.kinds import Repair, Result, Saved, SweepResult, TrialResult, TuningResult, figure_format
from actlab.simulation.resources import Resources, worker_count
from actlab.storage.code_files import check_writable, is_same_file, write_code
from actlab.storage.folder import check_destination
from actlab.storage.journal import journal_for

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


def announce(saved: Saved, hints: Sequence[str] = ()) -> None:
    if "report.html" in saved.document["files"]:
        hints = ["Open report.html there for the figures and tables.", *hints]
    sys.stdout.flush()
    print(f"Wrote {saved.folder}", *hints, sep="\n  ", file=sys.stderr)
    for earlier in saved.kept:
        print(f"Kept what was there as {saved.folder.parent / earlier.name}", file=sys.stderr)


def _hints(result: Result, options: Options) -> list[str]:
    """Return the ways to learn more than was printed."""
    hints = [] if options.verbose or isinstance(result, TrialResult) else ["Add --verbose to see the numbers here."]
    kinds = [each.kind for each in result.findings]
    kinds += [row["finding"] for row in result.rows] if isinstance(result, SweepResult) else []
    hints += [f"For what a finding means: actlab explain {kind}" for kind in list(filter(None, kinds))[:1]]
    return [] if options.json else hints


def _save(result: Result, folder: Path, options: Options) -> Saved:
    return result.save(folder, plots=not options.no_plots, format=options.format, workers=options.workers)


def deliver(name: str, experiment: Callable[[Resources], Any], options: Options, source: str | None = None) -> None:
    """Do the work, and save and show its result or emit its code. `source` is the file that a model comes from."""

    def work(partial: Path | None = None) -> Any:
        with progress_bar() as progress, redirect_stdout(sys.stderr):  # a model's own prints stay out of the result
            return experiment(Resources(worker_count(options.workers), progress, partial, options.scheduler))

    if options.emit or options.emit_to is not None:
        _emit(name, work, options, source)
        return
    folder = destination(name, options)
    result = work(partial := folder.resolve().with_name(f"{folder.resolve().name}.partial"))
    if options.keys.get("at_layers") or result.config.get("at_layers"):  # to name layers is to ask for their table
        options = replace(options, verbose=True)
    try:
        saved = _save(result, folder, options)
    finally:  # the verdict is worth seeing even if it can't be saved
        if not options.json:
            from actlab.display.terminal import Screen, show_result

            show_result(screen := Screen(), result, options.verbose)
            screen.line()
    if options.json:
        print_json(saved.document)
    announce(saved, _hints(result, options))
    if journal := journal_for(result.fingerprint, partial):
        journal.remove()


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


def _emit(name: str, find: Callable[[], TuningResult | Repair], options: Options, source: str | None) -> None:
    """Print the answer's code, or write it to a file. A folder is written only with --out."""
    with located("emit"):
        choice("torch", pytorch="torch")(options.emit or "torch")
        if options.json:
            raise ActlabError("--emit prints only code, so it can't go with --json")
    folder = options.out and destination(name, options)
    if file := _code_file(options.emit_to, folder):
        _refuse_source(file, [source])
    result = find()
    code = result.to_torch()
    if file:
        _refuse_imported(file)
    try:
        if folder:  # first, since it replaces the folder that the file may lie in
            is_inside = file and file.parent == folder and file.is_file() and not file.is_symlink()
            if file and is_inside and file.read_bytes() == code.encode():
                file.unlink()  # it is about to be written again, and is no reason to keep the earlier result
            announce(_save(result, folder, options))
    finally:
        if file:
            kept = write_code(file, code.encode())
            print(
                f"Wrote {options.emit_to}" + (f", and kept what was there as {kept}" if kept else ""), file=sys.stderr
            )
        else:
            print(code, end="")
    if isinstance(result, Repair):
        print(sentences.repair_summary(result), file=sys.stderr)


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
