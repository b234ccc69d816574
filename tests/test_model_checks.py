"""A model's baseline tells other draws from another model, and holds no fault that wasn't accepted."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DATA

import actlab

torch = pytest.importorskip("torch")

NET = """
import torch
from torch import nn

def build():
    pass  # first
    layers = [nn.Linear(32, 256), nn.ReLU()]
    pass  # between
    layers += [nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 4)]
    model = nn.Sequential(*layers)
    pass  # last
    return model, torch.randn(64, 32)
"""


def write(first="pass", between="pass", last="pass"):
    source = NET
    for place, code in (("first", first), ("between", between), ("last", last)):
        source = source.replace(f"pass  # {place}", code)
    Path("net.py").write_text(source)


def checked(form, **keys):
    if form == "named":
        return actlab.check("net.py:build", **keys)
    torch.manual_seed(0)
    return actlab.check(*runpy.run_path("net.py")["build"](), **keys)


@pytest.mark.parametrize("form", ["named", "made"])
@pytest.mark.parametrize("first", ["pass", "torch.manual_seed(3)"])
@pytest.mark.parametrize("place", ["between", "last"])
def test_other_draws_pass_and_say_so(here, form, first, place):
    write(first)
    assert checked(form, update=True) and "all within rounding" in str(checked(form))
    write(first, **{place: "torch.rand(1)"})
    result = checked(form)
    assert result and "spread over 24 seeds" in str(result)
    assert checked(form, update=True) and "all within rounding" in str(checked(form))


@pytest.mark.parametrize("form", ["named", "made"])
@pytest.mark.parametrize("between", ["pass", "torch.rand(1)"])
@pytest.mark.parametrize(
    ("change", "place"),
    [
        ("model[0].weight.data *= 1.02", "0.weight"),
        ("model[2].weight.data *= 1.02", "2.weight"),
        ("model[0].weight.data[::2] *= 1.02", "0.weight"),
        ("model[4] = nn.SiLU()", "sites"),
        ("model[5].p = 0.12", "sites"),
        ("model[6] = nn.Linear(256, 5)", "parameters"),
    ],
)
def test_another_model_fails_under_any_draws(here, form, between, change, place):
    write()
    checked(form, update=True)
    write(between=between, last=change)
    result = checked(form)
    assert not result and place in str(result)


def test_other_loaded_weights_are_not_other_draws(here):
    write(last="model.load_state_dict(torch.load('weights.pt'))")
    for seed in (1, 2):
        torch.manual_seed(seed)
        exec(NET, made := {})
        torch.save(made["build"]()[0].state_dict(), "weights.pt")
        assert bool(actlab.check("net.py:build", update=seed == 1)) == (seed == 1)


def test_a_fault_must_be_accepted_by_its_kind(cli):
    write(last="model[6].weight.data *= 1e4; model.spare = nn.Parameter(torch.ones(2))")
    said = cli("check", "net.py:build", "--update", code=1).stdout
    assert said.startswith("FAIL") and "large_output at module 6" in said and not Path("results").exists()
    accepted = cli(*shlex.split(said.partition("To accept: actlab ")[2])).stdout
    assert "large_output (fault)" in accepted and "unused_parameters" in accepted
    assert actlab.check("net.py:build") and actlab.check("net.py:build", update=True)
    write(last="model[6].weight.data *= 1e4; model[0].weight.data[0, 0] = torch.nan")
    assert not actlab.check("net.py:build", update=True, accept="large_output")
    with pytest.raises(actlab.ActlabError, match="Did you mean 'undefined'"):
        actlab.check("net.py:build", update=True, accept="undefind")


def test_a_builder_has_one_baseline_however_it_is_given(here, monkeypatch):
    write()
    Path("package").mkdir()
    shutil.copy("net.py", "package")
    monkeypatch.delitem(sys.modules, "package.net", raising=False)
    assert actlab.check(runpy.run_path("net.py")["build"], update=True)
    assert actlab.check("net.py:build") and actlab.check("package.net:build")
    assert [path.name for path in Path("results/baselines").iterdir()] == ["net-build.json"]


def test_format_2_still_opens(here):
    shutil.copytree(DATA / "format-2", "old")
    result = actlab.check("old/net.py:build", baselines="old")
    assert result and result.configs[0].numbers == 24
    probed, repair = actlab.load("old/probe"), actlab.load("old/repair")
    model, x = runpy.run_path("old/net.py")["build"]()
    assert probed.findings[0].kind == "large_output" and len(probed.parameters) == 6
    assert repair.loss_before is None and actlab.probe(repair.apply(model), x).healthy
    assert actlab.load(repair.save("new", plots=False)).edits == repair.edits


@pytest.mark.parametrize("command", ["probe", "fix"])
def test_no_absolute_path_is_passed_on(cli, here, command):
    write(last="model[6].weight.data *= 1e4")
    Path("work").mkdir()
    said = cli(command, f"{here}/net.py:build", "--out", "o", cwd="work").stdout
    assert command == "fix" or f"actlab fix {here}/net.py:build" in said
    assert [path.name for path in Path("work/o").iterdir() if here.name.encode() in path.read_bytes()] == []
    assert json.loads(Path("work/o/run.json").read_text())["stacks"][0]["findings"][0]["next"].endswith(" net.py:build")


def test_a_failed_assertion_shows_the_findings(here):
    write(last="model[6].weight.data *= 1e4")
    Path("test_net.py").write_text("import actlab, net\ndef test(): assert actlab.probe(*net.build()).healthy")
    said = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True).stdout
    assert "not healthy: large_output at module 6. The logits are far too large" in said


def test_a_builder_that_draws_from_a_generator_of_its_module_is_held_tightly(here):
    write(last="nn.init.normal_(model[2].weight, std=0.06, generator=GENERATOR)")
    Path("net.py").write_text(Path("net.py").read_text() + "GENERATOR = torch.Generator().manual_seed(0)")
    assert actlab.check("net.py:build", update=True) and actlab.check("net.py:build")
    sites = json.loads(Path("results/baselines/net-build.json").read_text())["stacks"]["sites"]
    assert max(row[2] for row in sites) < 1e-3
