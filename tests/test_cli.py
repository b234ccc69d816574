import json
import os
import re
import subprocess
import sys

import pytest
from support import ACTLAB, ROOT, SMALL, read_csv

import actlab
from actlab.cli.commands import make_app
from actlab.network.activations import CATALOGUE
from actlab.network.initializers import PRESETS

COMMANDS = [command.name or command.callback.__name__ for command in make_app().registered_commands]

OTHER_COMMANDS = [
    *("actlab.stacks.tuning", "actlab.stacks.sweeping", "actlab.simulation.training", "actlab.data.datasets"),
    *("actlab.analysis.explanations", "actlab.analysis.run_rules", "actlab.models"),
]


def test_the_main_job(cli, here):
    done = cli("run", ROOT / "configs" / "sigmoid-vs-tanh.yaml", "--verbose")
    assert max(map(len, (done.stdout + done.stderr).splitlines())) <= 80
    assert any(line.split() == ["sigmoid", "tanh"] for line in done.stdout.splitlines())
    assert "e-125" in done.stdout and "Unmet" not in done.stdout
    assert done.stderr.startswith(f"Wrote {os.path.join('results', 'sigmoid-vs-tanh')}")
    files = set(os.listdir("results/sigmoid-vs-tanh"))
    assert files >= {"layers.csv", "seeds.csv", "histograms.csv", "config.yaml", "run.json", "report.html"}
    assert files >= {"variance.png", "mean.png", "gradient.png", "histograms-tanh.png", "gradient-histograms-tanh.png"}
    assert len(read_csv("results/sigmoid-vs-tanh/seeds.csv")) == 16000


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"  actlab {command}" in cli(command, "--help").stdout


def test_help_cuts_no_summary_and_keeps_a_models_flags_in_sight(cli):
    assert "..." not in cli("--help").stdout.partition("Commands:")[2]
    said = cli("check", "--help").stdout
    assert len(said.splitlines()) < 45 and "--bias-std" in said
    assert re.findall(r"^  (--\w+)", said.split("For a model:")[1].split("\n\n")[0], re.MULTILINE) == [
        *("--accept", "--input", "--arg", "--learns")
    ]


def test_version_completion_and_list(cli):
    assert cli("--version").stdout == f"actlab {actlab.__version__}\n"
    completing = {"_ACTLAB_COMPLETE": "complete_bash", "COMP_WORDS": "actlab compare --bias-s", "COMP_CWORD": "2"}
    assert cli(env=completing).stdout.split() == ["--bias-std"]
    listed = cli("list").stdout
    assert all(name in listed for each in (*CATALOGUE, *PRESETS) for name in (each.name, *each.aliases))
    assert json.loads(cli("list", "--json").stdout) == actlab.list()


def test_json_is_run_json_and_nothing_else(cli, here):
    document = json.loads(cli("compare", "relu:he", "tanh", *SMALL, "--json", "--out", "o").stdout)
    assert document == json.loads((here / "o" / "run.json").read_text())
    assert document["format"] == 2 and [stack["label"] for stack in document["stacks"]] == ["relu:he", "tanh"]


def test_flags_reach_the_config(cli):
    cli(
        "compare",
        "b * x",
        "--param",
        "b=1/2",
        "--width",
        "12,10",
        "--at-layers",
        "last",
        "--no-gradients",
        "--residual",
        "true",
        "--no-plots",
        "--out",
        "o",
    )
    expected = {
        "params": {"b": 0.5},
        "width": [12, 10],
        "depth": 2,
        "at_layers": [-1],
        "gradients": False,
        "residual": 1,
    }
    assert actlab.load("o").config.items() >= expected.items()
    for words, wanted in ((["--gradients"], True), (["--gradients", "false"], False)):
        cli("run", "o/config.yaml", *words, "--no-plots", "--out", "p")
        assert actlab.load("p").config["gradients"] is wanted


@pytest.mark.parametrize(("format", "magic"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_figure_formats(cli, here, format, magic):
    cli("compare", "tanh", *SMALL[:-1], "--format", format, "--out", "o")
    assert (here / "o" / f"variance.{format}").read_bytes().startswith(magic)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "missing.yaml"],
        ["run", "."],
        ["compare", "rleu"],
        ["compare", "tanh", "--format", "gif"],
        ["compare", "tanh", "--workers", "0"],
        ["sweep", "tanh"],
        ["tune", "softmax"],
        ["explain", "rleu"],
        ["show", "tanh", "--range=3,1"],
    ],
    ids=" ".join,
)
def test_bad_input_exits_2_with_one_line_and_writes_nothing(cli, arguments):
    done = cli(*arguments, code=2)
    assert done.stdout == "" and done.stderr.count("\n") == 1 and os.listdir() == []


def test_labels_stay_text_on_a_console_without_unicode(cli):
    done = cli(
        "compare",
        "{activation: tanh, label: '[red]:smile: $\\frac$ 層'}",
        *SMALL[:-1],
        "--verbose",
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert "[red]:smile: $\\frac$" in done.stdout and "\x1b" not in done.stdout and "@" in done.stdout


def test_a_terminal_gets_a_progress_bar_with_the_time_left(here, posix):
    import pty

    reader, writer = pty.openpty()
    arguments = [*ACTLAB, "compare", "tanh", "--depth", "1500", "--workers", "1", "--no-plots"]
    process = subprocess.Popen(arguments, stderr=writer, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"})
    os.close(writer)
    seen = b""
    with pytest.raises(OSError):
        while True:
            seen += os.read(reader, 65536)
    assert process.wait() == 0 and b"%" in seen and b"left" in seen


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"matplotlib", "scipy", "yaml", "jinja2"}),
        (["compare", "tanh", *SMALL], {"matplotlib", "scipy", "jinja2", "torch", "loky", *OTHER_COMMANDS}),
        (["check", str(ROOT / "configs/first-layers.yaml"), "--update"], {"matplotlib", "jinja2"}),
    ],
)
def test_heavy_libraries_load_only_when_used(here, arguments, unwanted):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "actlab", *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in loaded and not loaded & unwanted


def test_the_library_neither_prints_nor_writes(here, capfd):
    result = actlab.compare("sigmoid", "tanh", depth=100)
    assert "<table>" in result._repr_html_() and "data:image/png" in result._repr_html_()
    assert capfd.readouterr() == ("", "") and os.listdir() == []
