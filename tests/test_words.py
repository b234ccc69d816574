"""What a result says in words: its lead, its short and long forms, and `explain`."""

import io
import math
import re

import pytest
from support import DATA, ROOT

import actlab
from actlab.analysis.explanations import explain, explanations
from actlab.analysis.rules import KINDS
from actlab.analysis.run_rules import RUN_RULES
from actlab.decimals import format_number
from actlab.display.console import Screen
from actlab.display.edits import edit_summary
from actlab.display.sentences import lead, place, proof_lines
from actlab.display.terminal import show_result
from actlab.records.findings import Finding
from actlab.records.repairs import Edit


def printed(result, verbose=False):
    show_result(Screen(file=(text := io.StringIO()), width=80), result, verbose)
    return text.getvalue()


def prose(result, verbose=False):
    return " ".join(printed(result, verbose).split())


@pytest.fixture(scope="module")
def textbook():
    return actlab.compare("sigmoid", "tanh", depth=30, width=128)


def test_the_lead_names_what_gets_through_and_not_the_larger_variance():
    result = actlab.compare("sigmoid", "tanh", depth=60, width=256, seeds=3)
    assert result["sigmoid"].layers["var"].number(-1) > result["tanh"].layers["var"].number(-1)
    first, second = lead(result)
    assert first == "tanh passes the input and the gradient through, and is healthy."
    assert second.startswith("sigmoid passes neither the input nor the gradient through: the output hardly depends")


@pytest.mark.parametrize(
    ("stacks", "keys", "expected"),
    [
        (["tanh"], {"gain": 2, "depth": 30}, "tanh passes the gradient through, but scrambles the input: the output"),
        (["tanh"], {"depth": 60, "width": 32}, "tanh passes the input and the gradient through, but is not healthy"),
        (["sigmoid"], {"depth": 3}, "sigmoid passes the input and the gradient through, but the input only weakly"),
        (["tanh"], {"depth": 3, "gain": 0.1}, "tanh passes the gradient through, but only weakly, and does not pass"),
        (["relu"], {"init": "normal"}, "relu blows up the input and the gradient"),
        (["tanh"], {"gradients": False}, "tanh passes the input through, but has no verdict."),
        (["tanh"], {"batch": 1}, "tanh passes the gradient through, but has no verdict."),
        (["log(x)"], {}, "log(x) is not healthy: some numbers are undefined"),
        (["relu", "leaky_relu"], {}, "relu and leaky_relu pass the input and the gradient through, but the variance"),
    ],
)
def test_the_lead_claims_only_what_was_measured(stacks, keys, expected):
    (sentence,) = lead(actlab.compare(*stacks, **{"depth": 6, "width": 128, **keys}))
    assert sentence.startswith(expected)


def test_a_variance_that_halves_at_each_layer_is_told_from_one_that_levels_off():
    said = prose(actlab.compare("relu", depth=8))
    assert float(re.search(r"shrinks ([\d.]+) times at each layer", said)[1]) == pytest.approx(2, abs=0.15)
    assert "deeper stack" not in prose(actlab.compare("tanh", "relu:he", depth=8))


@pytest.mark.parametrize(
    ("stack", "keys", "weights", "slope"),
    [("relu", {}, 1, math.sqrt(0.5)), ("relu:he", {"gain": 2}, math.sqrt(8), math.sqrt(0.5)), ("x / 4", {}, 1, 0.25)],
)
def test_why_splits_the_gradients_factor_as_the_closed_form_does(stack, keys, weights, slope):
    why = prose(actlab.compare(stack, depth=30, width=256, seeds=3, **keys)).partition("Why: ")[2]
    numbers = [float(each) for each in re.findall(r"\d+(?:\.\d+)?", why)[:4]]
    assert numbers[:3] == pytest.approx([weights * slope, weights, slope], rel=0.04)
    assert numbers[3] == pytest.approx((weights * slope) ** 2, rel=0.08)


def test_why_is_left_out_where_something_else_acts_on_the_gradient():
    result = actlab.compare("sigmoid", depth=30, width=32, dropout=0.1)
    assert "vanishing_gradients" in prose(result) and "Why:" not in prose(result)


def test_a_seed_that_fails_is_given_its_reason(here):
    keys = {"depth": 30, "width": 32}
    actlab.compare("selu:lecun", **keys).save("o", plots=False)
    alone = (actlab.compare("selu:lecun", seeds=1, seed=seed, **keys) for seed in range(8))
    (kind,) = [each.findings[0].kind for each in alone if not each.healthy]
    result = actlab.load("o")
    assert result.healthy and result.stacks[0].seed_faults == {kind: 1}
    assert re.search(rf"1 of 8 seeds fails: [a-z ]+ \({kind}\)", prose(result))


def test_the_short_form_leaves_the_details_to_verbose(textbook):
    short, long = printed(textbook), prose(textbook, verbose=True)
    assert len(short.splitlines()) <= 24 and "Try: actlab compare sigmoid:tuned" in short
    for detail in ("engine", "grad var", "sensitivity", "float16", "number of inputs"):
        assert detail in long and detail not in short
    assert all(" ".join(each.evidence.split()) in long for each in textbook.findings)


@pytest.mark.parametrize("manifest", sorted(DATA.glob("format-*/**/run.json")), ids=lambda path: path.parent.name)
def test_an_old_folder_is_put_in_todays_words(manifest):
    result = actlab.load(manifest.parent)
    assert all(each.kind in prose(result, verbose=True) for each in result.findings) and lead(result)


def test_a_sweep_says_where_it_is_healthy():
    result = actlab.sweep("relu", over={"gain": [0.5, 1.414, 3]}, depth=20, width=128, seeds=3)
    assert lead(result)[0].startswith("relu is healthy at 1 of 3 points, where gain is 1.414.")


def test_a_sweeps_counts_add_up():
    result = actlab.sweep("tanh", over={"gain": "0.5:3:6", "bias_std": [0, 0.3]}, depth=50, width=64, seeds=3)
    assert sum(map(int, re.findall(r"[Aa]t (\d+) ", lead(result)[0]))) == 12
    assert min(result.plot().axes[0].get_yticks()) == 0


def test_the_heading_names_the_initialiser_and_what_was_added():
    said = prose(actlab.compare("relu", "relu:he", depth=3, width=16, dropout=0.1))
    assert "initialiser xavier_normal for relu, dropout 0.1" in said


def test_tuning_says_what_it_replaced_and_keeps_its_theory_for_verbose():
    keys = {"depth": 20, "width": 64, "seeds": 2}
    tuned = actlab.tune("sigmoid", **keys)
    assert f"{tuned.tuning['stack']['activation']} in place of" in prose(actlab.compare("sigmoid:tuned", **keys))
    assert "infinite width" in prose(tuned, verbose=True) and "lecun_normal" not in prose(tuned)


def test_training_leads_with_its_result():
    result = actlab.train("tanh", learning_rate=10, depth=3, seeds=1, epochs=2)
    assert re.search("batches of 64 tanh diverged.* lower the learning rate.* Before training, tanh", prose(result))
    assert str(result).startswith("tanh diverged")


def test_a_place_says_which_layers_are_meant():
    def at(kind, site, step=None):
        return place(Finding(kind, 5, site, "fault", "", "", step), ["model"])

    assert at("vanishing_gradients", "layer 5") == "in layers 0 to 5"
    assert at("vanishing_signal", "layer 5") == "from layer 5"
    assert [at("dead_units", site, 3) for site in ("model", "act")] == ["from step 3", "at act, from step 3"]


def test_a_models_steady_decay_is_named_and_its_repair_says_what_a_trial_needs(here):
    pytest.importorskip("torch")
    (here / "mlp.py").write_text(
        "import torch\nfrom torch import nn\ndef build(depth=4):\n"
        "    layers = (each for _ in range(depth) for each in (nn.Linear(128, 128), nn.ReLU()))\n"
        "    return nn.Sequential(*layers, nn.Linear(128, 10)), torch.randn(32, 128)\n"
    )
    assert "the variance shrinks at every layer" in lead(actlab.probe("mlp.py:build"))[0]
    first, last = proof_lines(actlab.fix("mlp.py:build", args={"depth": 12}))
    assert "call initialize(model), and return a loss" in first and "actlab trial mlp.py:build" in last


def test_an_initialiser_typed_as_a_stack_is_shown_its_place(cli):
    said = cli("compare", "relu", "he", code=2).stderr
    assert "relu:he" in said and "activations[" not in said


def test_many_edits_are_all_named_and_verbose_adds_their_numbers():
    edits = [Edit(f"layers.{index}.weight", "resize", index + 1, "Too large.") for index in (0, 1, 2, 7)]
    assert edit_summary(edits, verbose=False) == [
        "layers.0.weight, layers.1.weight, layers.2.weight and layers.7.weight: rescaled. Too large."
    ]
    assert "layers.7.weight: rescaled to a root mean square of 8" in edit_summary(edits, verbose=True)[0]


def test_everyday_numbers_have_no_exponent():
    numbers = (1023.4, -47_712, 0.002334, 1.01e-4, 2.5e6)
    assert list(map(format_number, numbers)) == ["1,020", "-47,700", "0.00233", "1.01e-4", "2.50e6"]


def test_every_kind_that_can_be_given_is_explained_and_no_other():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "actlab").rglob("*.py"))
    outside_rules = {kind for text in sources for kind in re.findall(r'\bFinding\(\s*"(\w+)"', text)}
    by_setting = {name: {each.kind for each in explanations() if each.setting == name} for name in ("run", "trial")}
    assert by_setting["run"] == {rule.kind for rule in RUN_RULES} and by_setting["trial"] >= outside_rules != set()
    assert {each.kind for each in explanations() if each.setting not in by_setting} == set(KINDS)
    assert all(each.meaning and each.when and each.advice for each in explanations())


def test_explain(cli):
    said = " ".join(cli("explain", "Dead units").stdout.split())
    assert len(explain("dead_units")) == 3 and all(each.meaning in said for each in explain("dead_units"))
    assert {each.kind for each in explanations()} <= set(re.findall(r"\w+", cli("explain").stdout))
    with pytest.raises(actlab.ActlabError, match="Did you mean 'wrong_scaling'"):
        explain("wrong_scale")
    assert [each.kind for each in explain("rank")] == ["collapsed_rank"]
