import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from support import snapshot

import actlab
from actlab.network import formulas

STACKS = {
    "calm": "activations: [tanh]\ndepth: 20\nwidth: 64\ngain: 1",
    "tiny": "activations: [tanh]\ndepth: 50\nwidth: 64\ngain: 0.1",
    "chaotic": "activations: [tanh]\ndepth: 400\nwidth: 64\ninit: xavier_uniform\ngain: 3",
}
OTHER_MACHINE = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR", "OPENBLAS_CORETYPE": "Nehalem"}
BASELINE = Path("results/baselines/c.json")


@pytest.fixture
def calm(here):
    Path("c.yaml").write_text(STACKS["calm"])
    assert actlab.check("c.yaml", update=True)


@pytest.mark.parametrize("name", STACKS)
def test_catches_a_small_change_and_not_rounding(cli, name):
    Path("c.yaml").write_text(STACKS[name])
    cli("check", "c.yaml", "--update")
    before = snapshot("results")
    cli("check", "c.yaml", env=OTHER_MACHINE)
    assert ("within their spread" in cli("check", "c.yaml", "--workers", 1).stdout) == (name == "chaotic")
    Path("c.yaml").write_text(STACKS[name] + " * 1.001")
    said = cli("check", "c.yaml", code=1).stdout
    assert all(
        part in said for part in ("tanh: var moved", "first at layer 0", "gain: ", "actlab check c.yaml --update")
    )
    assert len(said.splitlines()) < 24 and snapshot("results") == before


def test_a_chaotic_stacks_deep_layers_are_still_held(here):
    Path("c.yaml").write_text(STACKS["chaotic"] + "\nseeds: 32")  # with 8, the change is about one tolerance
    actlab.check("c.yaml", update=True)
    changes = {each.column: each.moved for each in actlab.check("c.yaml", gain=2).configs[0].changes}
    assert changes["var"] == 400


def test_a_change_far_past_float64(here):
    config = {"activations": ["relu"], "depth": 20, "width": 32, "gain": 1e-40}
    assert actlab.check(config, update=True) and actlab.check(config)
    result = actlab.check(config, gain=1.001e-40)
    assert not result and "e-160" in json.dumps(result.to_dict()) and "e-160" in repr(result)


def test_a_changed_implementation_fails(calm, monkeypatch):
    tanh = formulas._BUILTINS["tanh"]
    monkeypatch.setitem(formulas._BUILTINS, "tanh", replace(tanh, slope=lambda x: 1.0001 * tanh.slope(x)))
    monkeypatch.setattr(formulas, "_parse_activation", formulas._parse_activation.__wrapped__)
    result = actlab.check("c.yaml")
    assert [change.column for change in result.configs[0].changes] == ["grad_var"] and "unchanged" in repr(result)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"activations": [{"activation": "tanh(1.001 * x)", "label": "tanh"}]},
            "tanh: activation: tanh -> tanh(1.001 * x)",
        ),
        ({"activations": ["tanh", "relu"]}, "relu: is new"),
        ({"activations": ["relu"]}, "no longer in the config"),
        ({"depth": 21}, "has 21 layers"),
        ({"depth": 19}, "has 19 layers"),
        ({"gradients": False}, "grad_var moved"),
        ({"name": "other"}, "no baseline"),
    ],
)
def test_real_changes_fail(calm, keys, cause):
    result = actlab.check("c.yaml", **keys)
    assert not result.passed and cause in repr(result)
    assert os.listdir(BASELINE.parent) == ["c.json"]


def test_the_command_that_accepts_a_change_does(calm, cli):
    flags = ["--activations", "tanh(b * x)", "--param", "b=2", "--no-gradients", "--baselines", "elsewhere"]
    command = cli("check", "c.yaml", *flags, code=1).stdout.partition("To accept: actlab ")[2]
    cli(*shlex.split(command))
    assert cli("check", "c.yaml", *flags).stdout.startswith("PASS")


def test_a_flag_cant_excuse_an_expectation():
    config = {"activations": ["tanh"], "expect": [{"stack": "tanh", "layer": 100, "var": [0, 0]}]}
    with pytest.raises(actlab.ActlabError, match="no layer 100"):
        actlab.check(config, no_baseline=True, depth=5)


def test_json_and_markdown(calm, cli):
    (config,) = json.loads(cli("check", "c.yaml", "--gain", 2, "--json", code=1).stdout)["configs"]
    assert config["passed"] is False and config["changes"][0]["places"]["first"]["held_by"] == "rounding"
    markdown = cli("check", "c.yaml", "--activations", "{activation: tanh, label: <b>|*}", "--markdown", code=1).stdout
    assert "| c | **FAIL** |" in markdown and r"\<b\>\|\*" in markdown


def test_an_interrupted_update_leaves_the_old_baseline(calm, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before = snapshot("results")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        actlab.check("c.yaml", update=True, gain=2)
    assert snapshot("results") == before


def test_an_update_that_fails_its_expectations_writes_nothing(calm):
    before = snapshot("results")
    assert not actlab.check("c.yaml", update=True, gain=2, expect=[{"stack": "tanh", "healthy": False}])
    assert snapshot("results") == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: "".join(line for line in text.splitlines(True) if not line.startswith("[   7,")), "lost rows"),
        (lambda text: text.replace("1e-06", "NaN"), "damaged"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "newer"),
    ],
)
def test_a_damaged_or_newer_baseline_exits_2(calm, cli, damage, cause):
    BASELINE.write_text(damage(BASELINE.read_text()))
    assert cause in cli("check", "c.yaml", code=2).stderr


def test_a_folder_of_configs_and_two_with_one_name(calm, cli):
    actlab.run("c.yaml").save("results/c", plots=False)
    assert cli("check", ".", "c.yaml").stdout.count("PASS") == 1
    Path("d.yml").write_text(STACKS["tiny"] + "\nname: C")
    assert "both have the name" in cli("check", ".", code=2).stderr


@pytest.mark.parametrize(
    ("entry", "failure"),
    [
        ("{stack: tanh, layer: 0, var: [0.3, 0.5], theory_mean: [0, 0]}", None),
        ("{stack: tanh, layer: last, var: [1e-2000, null], healthy: true}", None),
        ("{stack: tanh, layer: 0, var: [0.5, .inf]}", "expected var at layer 0"),
        ("{stack: tanh, layer: 0, dead: [0, 1]}", "an empty cell"),
        ("{stack: tanh, finding: saturated}", "expected the finding"),
    ],
)
def test_expectations_fail_check_and_only_show_in_run(cli, entry, failure):
    Path("c.yaml").write_text(f"{STACKS['calm']}\nexpect:\n  - {entry}")
    assert (failure or "met") in cli("check", "c.yaml", "--no-baseline", code=int(bool(failure))).stdout
    assert ("Unmet expectation" in cli("run", "c.yaml", "--no-plots").stdout) == bool(failure)
    assert actlab.run("results/c/config.yaml").unmet == actlab.load("results/c").unmet


def test_a_change_to_any_row_of_the_data_fails_and_names_the_file(here):
    rows = "".join(f"{at % 7}.5,{at % 11}\n" for at in range(500))
    Path("d.csv").write_text(rows)
    Path("c.yaml").write_text(STACKS["calm"] + "\ndata: d.csv\nscaling: none")
    assert actlab.check("c.yaml", update=True) and actlab.check("c.yaml")
    Path("d.csv").write_text(rows.replace("0.5", "0.6", 1))
    result = actlab.check("c.yaml")
    assert not result and "d.csv: the rows" in repr(result)

    older = BASELINE.read_text().splitlines(keepends=True)
    BASELINE.write_text("".join(line for line in older if not line.startswith('"data"')))
    Path("d.csv").write_text(rows)
    assert actlab.check("c.yaml")
    Path("d.csv").write_text(rows.replace(".5", ".9"))
    assert "perhaps d.csv" in repr(actlab.check("c.yaml"))
    assert actlab.check("c.yaml", update=True) and "d.csv" in json.loads(BASELINE.read_text())["data"]
