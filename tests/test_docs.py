"""The docs' examples run, and nothing public goes undocumented."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from support import ROOT

import actlab
from actlab.analysis.explanations import explanations
from actlab.analysis.rules import KINDS
from actlab.analysis.run_rules import RUN_RULES
from actlab.cli.commands import make_app
from actlab.config.keys import RunKeys, StackKeys, TrainKeys, names
from actlab.network.activations import CATALOGUE
from actlab.network.initializers import PRESETS
from actlab.records.columns import HISTOGRAM_COLUMNS, LAYER_COLUMNS, PARAMETER_COLUMNS, RUN_TABLES, TRAINING_COLUMNS
from actlab.records.models import Status

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
EVERYTHING = "\n".join(TEXT.values())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXT[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(console|python|yaml)", TEXT[page])], ids=lambda page: page.name
)
def test_examples_run(page, cli):
    if "import torch" in TEXT[page]:
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "configs", "configs")
    programs = blocks(page, "python")
    for block in [
        block for block in programs if re.match(r"# \w+\.py\n", block)
    ]:  # a file that the page goes on to use
        Path(block.split()[1]).write_text(block)
        programs.remove(block)
    for block in blocks(page, "console"):
        for line, shown in re.findall(r"^\$ actlab (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            command, _, target = line.partition(" > ")
            printed = cli(*shlex.split(command)).stdout
            assert set(shown.splitlines()) - {"..."} <= set(printed.splitlines())
            if target:
                Path(target).write_text(printed, encoding="utf-8")
    for block in blocks(page, "yaml"):
        if "activations:" in block:
            Path("example.yaml").write_text(block)
            assert actlab.run("example.yaml").unmet == ()
    Path("example.py").write_text("\n".join(programs))
    subprocess.run([sys.executable, "example.py"], check=True)


def test_the_commands_in_the_readmes_tables_run(cli):
    pytest.importorskip("torch")
    shutil.copytree(ROOT / "configs", "configs")
    for block in (
        each for name in ("pytorch", "trial", "monitor") for each in blocks(ROOT / "docs" / f"{name}.md", "python")
    ):
        if re.match(r"# \w+\.py\n", block):
            Path(block.split()[1]).write_text(block)
    Path("initial.py").write_text(actlab.fix("net.py:build").to_torch())
    rows = [line for line in TEXT[ROOT / "README.md"].splitlines() if line.startswith("|")]
    commands = [each for row in rows for each in re.findall(r"`actlab ([^`]+)`", row)]
    assert len(commands) > 8
    examples = re.findall(r"^\$ actlab (.*)", EVERYTHING, re.MULTILINE)  # the test above runs these
    for command in (shlex.split(each) for each in commands if each not in examples):
        if command[0] == "check":
            cli(*command, "--update", "--seeds", 1)
        cli(*command, *([] if command[0] in ("show", "explain", "fix", "trial", "monitor") else ["--seeds", 1]))


def test_every_name_is_documented():
    public = [name for name in actlab.__all__ if name != "__version__"]
    keys = [*names(StackKeys), *names(RunKeys), *names(TrainKeys)]
    builtins = [each.name for each in (*CATALOGUE, *PRESETS)]
    wanted = [
        *public,
        *keys,
        *builtins,
        *KINDS,
        *(rule.kind for rule in RUN_RULES),
        *(name for columns in RUN_TABLES.values() for name in columns),
        *LAYER_COLUMNS,
        *HISTOGRAM_COLUMNS,
        *TRAINING_COLUMNS,
        *PARAMETER_COLUMNS,
        *Status,
    ]
    assert [name for name in wanted if not re.search(rf"`(actlab\.)?{name}[`(]", EVERYTHING)] == []


def test_the_tables_of_findings_are_what_explain_shows():
    page = TEXT[ROOT / "docs" / "findings.md"]
    with_tables = runpy.run_path(str(ROOT / "docs" / "write_findings.py"))["with_tables"]
    assert with_tables(page) == page, "run python docs/write_findings.py"
    assert [each.kind for each in explanations() if each.meaning not in page] == []


def test_every_command_and_flag_is_documented():
    keys = {"activations", "expect", "train", *names(StackKeys), *names(RunKeys), *names(TrainKeys)}
    for name, command in typer.main.get_command(make_app()).commands.items():
        assert f"actlab {name}" in EVERYTHING
        flags = [each.opts[0] for each in command.params if each.name not in keys and each.opts[0].startswith("--")]
        assert [flag for flag in flags if flag not in EVERYTHING] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_configs_exist(page):
    links = [page.parent / link for link in re.findall(r"\]\(([^)#]+)", TEXT[page])]
    configs = [ROOT / path for path in re.findall(r"configs/[\w/.-]+\.yaml", TEXT[page])]
    assert [path for path in links + configs if not path.exists()] == []


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^.*pytest$", TEXT[ROOT / "README.md"], re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
