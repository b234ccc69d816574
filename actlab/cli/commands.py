"""The commands. Each imports what it needs when it runs, so that help and errors come at once."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

import actlab
from actlab.cli.flags import Command, Options, stack_list, with_flags
from actlab.cli.help import MODELS, WithHeadings
from actlab.config.keys import RunKeys, StackKeys, TrainKeys

_FOLDER = ("out", "no_plots", "format")
_OUTPUT = ("verbose", *_FOLDER, "json", "workers")
_for_a_model = partial(typer.Option, rich_help_panel=MODELS)
Stacks = Annotated[list[str], typer.Argument(metavar="STACK", help="ACTIVATION or ACTIVATION:INIT, as in relu:he.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="FILE.py:NAME or package.module:NAME, a function.")]
Activation = Annotated[str, typer.Argument(metavar="ACTIVATION", help="A name or a formula.")]
Shape = Annotated[str | None, _for_a_model("--input", metavar="N,N...", help="Make up a model's inputs in this shape.")]
Texts = list[str] | None
Arguments = Annotated[Texts, _for_a_model("--arg", metavar="NAME=VALUE", help="An argument of the model's function.")]
Watch = Annotated[Texts, _for_a_model(metavar="MODULE", help="A name or pattern to give rows for.")]
Keep = Annotated[Texts, _for_a_model(metavar="NAME", help="A module, parameter or pattern that must not be edited.")]
Reset = Annotated[Texts, _for_a_model(metavar="NAME", help="The same, for trained weights that may be replaced.")]
Accept = Annotated[Texts, _for_a_model(metavar="KIND", help="With --update, accept this kind of fault in a model.")]
_EMIT = ("emit", "emit_to")


_COMMANDS: dict[str, Callable[[typer.Typer], Any]] = {}  # each adds itself to an app


def command(
    *flags: type | str, name: str | None = None, context_settings: dict[str, bool] | None = None, **how: Any
) -> Callable[[Command], Command]:
    """Declare a command with these flags. `how` goes to `with_flags`."""

    def declare(function: Command) -> Command:
        def add_to(app: typer.Typer) -> None:
            app.command(name, cls=WithHeadings, context_settings=context_settings)(with_flags(function, flags, **how))

        _COMMANDS[name or function.__name__] = add_to
        return function

    return declare


def make_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Return the app, with only the command that the arguments name, if they do. Building every flag is slow."""
    app = typer.Typer(
        callback=main,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in [each for each in arguments[:1] if each in _COMMANDS] or _COMMANDS:
        _COMMANDS[name](app)
    return app


def _carry_out(source: Any, options: Options) -> None:
    from actlab.cli.delivery import deliver
    from actlab.commands.run import execute
    from actlab.config.model import load_config

    config = load_config(source, options.keys)
    deliver(config.name, partial(execute, config), options)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"actlab {actlab.__version__}")
        raise typer.Exit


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


@command("scheduler", "activations", StackKeys, RunKeys, "expect", "sweep", "train", TrainKeys, *_OUTPUT)
def run(config: Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")], options: Options) -> None:
    """Run a YAML config. A flag overrides the file.

    \b
    Example:
      actlab run configs/sigmoid-vs-tanh.yaml --seeds 16
    """
    _carry_out(config, options)


@command(StackKeys, RunKeys, "expect", *_OUTPUT)
def compare(stacks: Stacks, options: Options) -> None:
    """Run stacks side by side, and say what is wrong with each.

    \b
    Examples:
      actlab compare sigmoid tanh
      actlab compare relu:he 'x * sigmoid(1.7 * x)' --depth 50
    """
    _carry_out({"activations": stack_list(stacks)}, options)


@command("json", "workers", overrides=("activations", StackKeys, RunKeys, "expect", TrainKeys))
def check(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG", help="YAML files, folders of them, or models.")],
    options: Options,
    baselines: Annotated[str, typer.Option(metavar="DIR", help="Where baselines are kept.")] = "results/baselines",
    update: Annotated[bool, typer.Option("--update", help="Accept the present numbers as the baseline.")] = False,
    accept: Accept = None,
    no_baseline: Annotated[bool, typer.Option("--no-baseline", help="Check only the expect list.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    no_plots: Annotated[bool, typer.Option("--no-plots", hidden=True)] = False,
    shape: Shape = None,
    args: Arguments = None,
    learns: Annotated[bool, _for_a_model("--learns", help="Fail a model that doesn't learn in a trial.")] = False,
) -> None:
    """Check configs and models against baselines and expectations.

    Exits 1 if any check fails. Of a config's keys, a model takes only --name, --seed, --seeds and --gradients.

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
        settings |= (
            {"accept": accept or (), "learns": learns}
            | ({"input": shape} if shape else {})
            | ({"args": args} if args else {})
        )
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


@command()
def explain(
    options: Options, kind: Annotated[str | None, typer.Argument(metavar="KIND", help="With none, list them.")] = None
) -> None:
    """Say what a kind of finding means, and what to do about it.

    \b
    Example:
      actlab explain vanishing_gradients
    """
    from actlab.analysis import explanations
    from actlab.display.console import Screen
    from actlab.display.explanations import show_explanations, show_kinds

    if kind is None:
        show_kinds(Screen(), explanations.explanations())
    else:
        show_explanations(Screen(), explanations.explain(kind))


@command("json", name="list")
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


@command("params", "seed", *_OUTPUT[1:])
def show(
    options: Options,
    activations: Annotated[Texts, typer.Argument(metavar="ACTIVATION", help="Names or formulas; all if none.")] = None,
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


@command(*_EMIT, StackKeys, RunKeys, *_OUTPUT)
def tune(activation: Activation, options: Options) -> None:
    """Find settings that keep a stack of this depth and width alive.

    \b
    Examples:
      actlab tune gelu --depth 100 --width 256
      actlab tune gelu --depth 100 --width 256 --emit-to tuned.py
    """
    from actlab.cli.delivery import deliver
    from actlab.commands.tune import run_tuning, tuning_config

    config = tuning_config(stack_list([activation]), options.keys)
    deliver(config.name, partial(run_tuning, config), options)


@command("scheduler", "sweep", StackKeys, RunKeys, *_OUTPUT)
def sweep(stacks: Stacks, options: Options) -> None:
    """Run stacks over a grid, and draw its phase diagram.

    After an interruption, the same command resumes.

    \b
    Example:
      actlab sweep tanh --over gain=0.5:3:26 --over bias_std=0,0.1,0.3 \\
        --depth 100 --width 128
    """
    _carry_out({"activations": stack_list(stacks), "sweep": {}}, options)


@command(TrainKeys, StackKeys, RunKeys, "expect", *_OUTPUT, training=True)
def train(stacks: Stacks, options: Options) -> None:
    """Train stacks briefly, to see whether they learn.

    \b
    Examples:
      actlab train sigmoid tanh relu:he
      actlab train sigmoid sigmoid:tuned --depth 100 --data digits
    """
    _carry_out({"activations": stack_list(stacks), "train": None}, options)


@command("name", "seed", "model_seeds", "gradients", "no_gradients", "at_layers", "bins", *_OUTPUT[:-1])
def probe(model: Model, options: Options, shape: Shape = None, args: Arguments = None, watch: Watch = None) -> None:
    """Say whether a PyTorch model will train, and if not, why.

    The function returns the model, or (model, inputs), or (model, inputs, loss).

    \b
    Examples:
      actlab probe net.py:build --arg depth=50
      actlab probe torchvision.models:resnet50 --input 8,3,224,224
    """
    from actlab.cli.delivery import deliver
    from actlab.commands.probe import model_request, run_probe

    request = model_request(model, options.keys, input=shape, args=args)
    options = replace(options, verbose=options.verbose or bool(watch))  # to name rows is to ask for their table
    deliver(request.name, lambda resources: run_probe(request, watch or None), options)


@command(*_EMIT, "name", "seed", *_OUTPUT[:-1])
def fix(
    model: Model, options: Options, shape: Shape = None, args: Arguments = None, keep: Keep = None, reset: Reset = None
) -> None:
    """Find initial values under which a PyTorch model trains.

    Weights that have learned are kept.

    \b
    Examples:
      actlab fix net.py:build
      actlab fix net.py:build --emit-to initial.py
    """
    from actlab.cli.delivery import deliver
    from actlab.commands.fix import model_request, run_fix

    request = model_request(model, options.keys, input=shape, args=args)
    deliver(f"fix-{request.name}", lambda resources: run_fix(request, keep, reset), options, request.file)


@command("name", "seed", *_FOLDER, "json")
def trial(
    model: Model,
    options: Options,
    shape: Shape = None,
    args: Arguments = None,
    optimizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="adam or sgd, in place of the function's.")
    ] = None,
    over: Annotated[Texts, typer.Option(metavar="NAME=VALUES", help="Vary an argument: width=64,128,256.")] = None,
) -> None:
    """Prove that a PyTorch model learns, and find its learning rate.

    The function returns (model, inputs, loss), and may return an optimiser fourth.

    \b
    Examples:
      actlab trial net.py:build
      actlab trial net.py:build --over width=64,128,256,512
    """
    from actlab.cli.delivery import deliver
    from actlab.commands.trial import model_request, run_trial

    request = model_request(model, options.keys, input=shape, args=args)
    deliver(f"trial-{request.name}", lambda resources: run_trial(request, optimizer, over, resources.progress), options)


@command(*_FOLDER, context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def monitor(
    script: Annotated[list[str], typer.Argument(metavar="SCRIPT", help="A file, or -m MODULE, with its arguments.")],
    options: Options,
    stop: Annotated[bool, typer.Option("--stop", help="End the run at its first fault, with exit code 1.")] = False,
) -> None:
    """Watch a training script, and name what goes wrong.

    The script runs as it would under python. actlab's own flags come first.

    \b
    Examples:
      actlab monitor train.py --epochs 3
      actlab monitor --stop -m package.train
    """
    from actlab.cli.launch import launch

    launch(script, options, stop)
