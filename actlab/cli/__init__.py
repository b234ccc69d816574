"""The `actlab` command: its entry point, and the one place where errors become exit codes."""

import gc
import os
import re
import sys

BAD_INPUT, INTERRUPTED = 2, 130
_NO_MEMORY = "the machine ran out of memory. Lower width, batch or seeds."


def _spell_out(arguments: list[str]) -> list[str]:
    """Let `--gradients` and `--train` stand alone, or take a value as every other key does."""
    values = ("true", "false", "yes", "no", "on", "off", "0", "1")
    spelt = list(arguments)
    if spelt[:1] == ["monitor"]:  # they are the script's own
        return spelt
    for index, (word, after) in enumerate(zip(arguments, [*arguments[1:], ""], strict=False)):
        if word in ("--gradients", "--train") and after.lower() not in values and not after.startswith("{"):
            spelt[index] = f"{word}=true"
    return spelt


def _as_typed(message: str) -> str:
    """Count stacks as the command line has them. A file's errors open with its name, and keep its key."""
    return re.sub(r"^activations\[(\d+)\]", lambda found: f"stack {int(found[1]) + 1}", message)


def main() -> None:
    # actlab runs its own workers, so BLAS needn't start threads of its own.
    if sys.argv[1:2] != ["monitor"]:  # a watched script gets the environment as it was
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
    gc.set_threshold(200_000)  # start-up makes many objects and little garbage
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        from actlab.cli.commands import make_app
        from actlab.errors import ActlabError

        try:
            make_app(sys.argv[1:])(args=_spell_out(sys.argv[1:]), prog_name="actlab")
        except (ActlabError, MemoryError, OSError) as error:
            cause = _NO_MEMORY if isinstance(error, MemoryError) else _as_typed(str(error))
            print("error:", "".join(letter if letter.isprintable() else "?" for letter in cause), file=sys.stderr)
            sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        gc.freeze()  # so that leaving doesn't collect them one by one
