"""The commands. Each imports what it needs when it runs, so that help and errors come at once."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import actlab
from actlab.cli.flags import Options, stack_list, with_flags
from actlab.config.keys import RunKeys, StackKeys, TrainKeys

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OUTPUT = ("out", "no_plots", "format", "json", "workers")
Stacks = Annotated[list[str], typer.Argument(metavar="STACK", help="ACTIVATION or ACTIVATION:INIT.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="FILE.py:NAME or package.module:NAME, a function.")]
Shape = Annotated[
    str | None, typer.Option("--input", metavar="N,N...", help="For a model, make up inputs of this shape.")
]
Emit = Annotated[str | None, typer.Option(metavar="torch", help="Print only PyTorch code for the answer.")]
EmitTo = Annotated[str | None, typer.Option(metavar="FILE", help="Write that code to this file, or - to print it.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run a sweep on this Dask cluster.")]


def _carry_out(source: Any, options: Options, scheduler: str | None = None) -> None:
    from actlab.cli.delivery import carry_out
    from actlab.config.model import load_config

    carry_out(load_config(source, options.keys), options, scheduler)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"actlab {actlab.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Will this activation, initialisation and depth keep signal and gradient alive? If not, what will?

    \b
    Example:
      actlab compare sigmoid tanh
    """


@app.command()
@with_flags("activations", StackKeys, RunKeys, "expect", "sweep", "train", TrainKeys, *_OUTPUT)
def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    options: Options,
    scheduler: Scheduler = None,
) -> None:
    """Run a YAML config. A flag overrides the file.

    \b
    Example:
      actlab run configs/sigmoid-vs-tanh.yaml --seeds 16
    """
    _carry_out(config, options, scheduler)


@app.command()
@with_flags(StackKeys, RunKeys, "expect", *_OUTPUT)
def compare(stacks: Stacks, options: Options) -> None:
    """Run stacks side by side, and say what is wrong with each.

    \b
    Examples:
      actlab compare sigmoid tanh
      actlab compare relu:he 'x * sigmoid(1.7 * x)' --depth 50
    """
    _carry_out({"activations": stack_list(stacks)}, options)


@app.command()
@with_flags("activations", StackKeys, RunKeys, "expect", TrainKeys, "json", "workers")
def check(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG", help="YAML files, folders of them, or models.")],
    options: Options,
    baselines: Annotated[str, typer.Option(metavar="DIR", help="Where baselines are kept.")] = "results/baselines",
    update: Annotated[bool, typer.Option("--update", help="Accept the present numbers as the baseline.")] = False,
    accept: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="With --update, accept this kind of fault in a model.")
    ] = None,
    no_baseline: Annotated[bool, typer.Option("--no-baseline", help="Check only the expect list.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    no_plots: Annotated[bool, typer.Option("--no-plots", hidden=True)] = False,
    shape: Shape = None,
) -> None:
    """Check configs and models against their baselines and expectations.

    Exits 1 if any check fails.

    \b
    Examples:
      actlab check configs --update
      actlab check configs
      actlab check net.py:build
    """
    from actlab.cli.delivery import print_json
    from actlab.cli.progress import progress_bar

    with progress_bar() as progress, redirect_stdout(sys.stderr):  # a model's own prints stay out of the outcome
        settings: dict[str, Any] = {"workers": options.workers, "progress": progress, **options.keys}
        settings |= {"accept": accept or ()} | ({"input": shape} if shape else {})
        result = actlab.check(*configs, baselines=baselines, update=update, no_baseline=no_baseline, **settings)
    if options.json:
        print_json(result.to_dict())
    elif markdown:
        print(result.to_markdown())
    else:
        from actlab.display.check_outcomes import show_checks
        from actlab.display.console import Screen

        show_checks(Screen(), result.configs)
    raise typer.Exit(0 if result.passed else 1)


@app.command("list")
@with_flags("json")
def list_names(options: Options) -> None:
    """List the activations, initialisers and blocks.

    \b
    Example:
      actlab list
    """
    from actlab.cli.delivery import print_json
    from actlab.display.activation_facts import show_catalogue
    from actlab.display.console import Screen

    if options.json:
        print_json(actlab.catalogue())
    else:
        show_catalogue(Screen(), actlab.catalogue())


@app.command()
@with_flags("params", "seed", *_OUTPUT)
def show(
    options: Options,
    activations: Annotated[
        list[str] | None, typer.Argument(metavar="ACTIVATION", help="Names or formulas; all if none.")
    ] = None,
    at: Annotated[str | None, typer.Option(metavar="X[,X...]", help="Evaluate here. For softmax, the logits.")] = None,
    span: Annotated[str, typer.Option("--range", metavar="LOW,HIGH", help="The x axis.")] = "-5,5",
    draws: Annotated[str | None, typer.Option(metavar="N", help="For softmax, draw this many classes.")] = None,
) -> None:
    """Show what functions are like: properties, values and a plot.

    \b
    Examples:
      actlab show sigmoid tanh gelu --at=-1,0.5
      actlab show softmax --at=2.4,-0.6,1.2 --draws 1000
    """
    from actlab.cli.delivery import deliver_gallery

    deliver_gallery(
        actlab.show(*stack_list(activations or []), at=at, range=span, draws=draws, **options.keys), options
    )


@app.command()
@with_flags(StackKeys, RunKeys, *_OUTPUT)
def tune(
    activation: Annotated[str, typer.Argument(metavar="ACTIVATION", help="A name or a formula.")],
    options: Options,
    emit: Emit = None,
    emit_to: EmitTo = None,
) -> None:
    """Find settings that keep a stack of this depth and width alive.

    \b
    Examples:
      actlab tune gelu --depth 100 --width 256
      actlab tune gelu --depth 100 --width 256 --emit-to tuned.py
    """
    from actlab.cli.delivery import deliver_tuning

    deliver_tuning(stack_list([activation]), options, emit, emit_to)


@app.command()
@with_flags("sweep", StackKeys, RunKeys, *_OUTPUT)
def sweep(stacks: Stacks, options: Options, scheduler: Scheduler = None) -> None:
    """Run stacks over a grid, and draw its phase diagram.

    After an interruption, the same command resumes.

    \b
    Example:
      actlab sweep tanh --over gain=0.5:3:26 --over bias_std=0,0.1,0.3 \\
        --depth 100 --width 128
    """
    _carry_out({"activations": stack_list(stacks), "sweep": {}}, options, scheduler)


@app.command()
@with_flags(TrainKeys, StackKeys, RunKeys, "expect", *_OUTPUT, training=True)
def train(stacks: Stacks, options: Options) -> None:
    """Train stacks briefly, to see whether they learn.

    \b
    Examples:
      actlab train sigmoid tanh relu:he
      actlab train sigmoid sigmoid:tuned --depth 100 --data digits
    """
    _carry_out({"activations": stack_list(stacks), "train": None}, options)


@app.command()
@with_flags("name", "seed", "model_seeds", "gradients", "no_gradients", "at_layers", "bins", *_OUTPUT[:-1])
def probe(
    model: Model,
    options: Options,
    shape: Shape = None,
    watch: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="A name or pattern to give rows for.")
    ] = None,
) -> None:
    """Say whether a PyTorch model will train, and name the module at fault.

    The function returns the model, or (model, inputs), or (model, inputs, loss).

    \b
    Examples:
      actlab probe net.py:build
      actlab probe torchvision.models:resnet50 --input 8,3,224,224
    """
    from actlab.cli.delivery import deliver_probe

    deliver_probe(model, shape, watch or None, options)


@app.command()
@with_flags("name", "seed", *_OUTPUT[:-1])
def fix(
    model: Model,
    options: Options,
    shape: Shape = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A module, parameter or pattern that must not be edited.")
    ] = None,
    reset: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The same, for trained weights that may be replaced.")
    ] = None,
    emit: Emit = None,
    emit_to: EmitTo = None,
) -> None:
    """Find initial values under which a PyTorch model trains.

    Weights that have learned are kept.

    \b
    Examples:
      actlab fix net.py:build
      actlab fix net.py:build --emit-to initial.py
    """
    from actlab.cli.delivery import deliver_repair

    deliver_repair(model, shape, keep, reset, options, emit, emit_to)
