import re
import shlex

import numpy as np
import pytest
from random_configs import follow, random_config
from trained import judge_stacks, rows_of, score, share

import actlab


@pytest.mark.parametrize(("table", "least"), [("deep_stacks", 0.95), ("trainability", 0.95)])
def test_the_verdict_predicts_training_on_stacks_that_had_no_say(table, least):
    rows = rows_of(table)
    found = score(rows, judge_stacks(rows), "accuracy", good=0.85)
    assert share(found.right) >= least and share(found.missed) <= 0.02 and share(found.alarmed) <= 0.15


@pytest.mark.parametrize(
    ("stack", "keys", "expected"),
    [
        ("tanh", {}, set()),
        ("sigmoid", {}, {"collapsed_inputs", "vanishing_gradients"}),
        ("relu", {}, {"vanishing_signal", "vanishing_gradients"}),
        ("relu:he", {"gain": 2}, {"exploding_signal", "exploding_gradients"}),
        ("relu:he", {"dropout": 0.5, "gain": 0.5**0.5}, {"collapsed_inputs"}),
        ("tanh", {"gain": 10}, {"chaotic", "exploding_gradients"}),
        ("tanh", {"depth": 300}, {"collapsed_rank"}),
        ("softplus:he", {"norm": "layer", "depth": 10, "dropout": 0.1}, {"collapsed_inputs"}),
        ("tanh", {"depth": 3, "input_corr": 1, "dropout": 0.1}, {"collapsed_inputs"}),
        ("tanh", {"depth": 10, "input_features": 2}, set()),
        ("tanh", {"width": [64, 64, 1], "depth": 3}, set()),
    ],
)
def test_faults(stack, keys, expected):
    result = actlab.compare(stack, **{"depth": 30, "width": 128, **keys})
    assert {finding.kind for finding in result.findings if finding.severity == "fault"} == expected
    assert result.healthy == (not expected)


def test_a_warning_leaves_a_stack_healthy_and_is_printed():
    result = actlab.compare("tanh", gain=10, depth=2, width=128)
    assert [(each.kind, each.severity, each.site) for each in result.findings] == [("saturated", "warning", "layer 0")]
    assert result.healthy and str(result).startswith(
        "tanh: healthy, with warnings\n  - warning: saturated from layer 0"
    )


def test_deep_tanh_loses_its_rank_and_its_advice_restores_it(here):
    (stack,) = actlab.compare("tanh").stacks
    assert stack.findings[0].kind == "collapsed_rank" and stack.layers["rank"].number(-1) < 1.5
    assert follow(stack.findings[0].next, "after").healthy


def test_seeds_that_are_born_dead():
    # Half the time the two first units face opposite ways, and the net is dead if both later weights are negative:
    # 1 in 4. Otherwise it is dead if their one sum is: 1 in 2. That makes 3/8.
    (stack,) = actlab.compare("relu:he", width=[2, 1], input_features=1, batch=128, seeds=4000).stacks
    (finding,) = stack.findings
    assert finding.kind == "failing_seeds"
    dead = re.search(r"of 4,000 .* ([\d,]+) with dead_units", finding.evidence)[1]
    assert 0.36 <= int(dead.replace(",", "")) / 4000 < 0.4
    assert stack.failing_seeds == pytest.approx(3 / 8, abs=0.025)


def test_a_failing_seed_is_one_that_fails_alone():
    keys = {"depth": 24, "width": 16}
    failing = actlab.compare("tanh", seeds=12, **keys)["tanh"].seeds["failing_seeds"].floats()[:, -1]
    alone = [not actlab.compare("tanh", seeds=1, seed=seed, **keys).healthy for seed in range(12)]
    assert failing.tolist() == alone and 0 < sum(alone) < 12


@pytest.mark.parametrize("init", ["lecun", "orthogonal"])
@pytest.mark.parametrize("engine", ["dense", "implicit"])
def test_dropouts_noise_is_left_out_of_the_signal(engine, init):
    keys = {"depth": 4, "width": 256, "batch": 32, "dropout": 0.3, "engine": engine, "init": init}
    row = actlab.compare("linear", **keys).layers[-1]
    assert (row["var"], row["signal_var"], row["noise_var"]) == pytest.approx((0.7**-4, 1, 0.7**-4 - 1), rel=0.1)


def test_sensitivity_is_1_for_a_linear_map_and_has_a_closed_form_for_one_layer():
    keys = {"width": [300, 100, 200], "batch": 32}
    for gain in (1, 1e-80):
        rows = actlab.compare("linear", gain=gain, input_std=5, **keys).layers
        assert [row["sensitivity"] for row in rows] == pytest.approx([1, 1, 1], rel=0.1)
    # For ReLU, E f'^2 = 1/2 and Var f = 1/2 - 1/(2 pi).
    (row,) = actlab.compare("relu:he", depth=1, batch=32).layers
    assert row["sensitivity"] == pytest.approx(1 / (1 - 1 / np.pi), rel=0.03)


def test_findings_name_the_layer_where_they_start():
    # Xavier halves ReLU's variance each way: 2^-15 is the first power under 10^-4.5, and 2^-14 under 10^-4.
    (stack,) = actlab.compare("relu", depth=140, width=2000).stacks
    assert {each.kind: each.layer for each in stack.findings}.items() >= {"vanishing_signal": 14}.items()
    assert 124 <= next(each.layer for each in stack.findings if each.kind == "vanishing_gradients") <= 126
    assert stack.leaves_range["float16"] == pytest.approx({"output": 28, "gradient": 111}, abs=1)
    assert stack.leaves_range["float32"] == {"output": None, "gradient": None}


@pytest.mark.parametrize("keys", [{"batch": 1}, {"gradients": False}, {"batch": 2, "depth": 500}])
def test_no_verdict_without_enough_measured(keys):
    assert actlab.compare("tanh", **{"depth": 5, **keys}).healthy is None


def test_xavier_relu_points_to_he():
    assert "relu:he" in actlab.compare("relu", depth=40).findings[0].next


@pytest.mark.parametrize(
    "arguments",
    [
        ["relu"],
        ["x * sigmoid(b * x)", "--param", "b=1.7", "--norm", "rms", "--bias-std", "5"],
        ["--", "-sigmoid(x)"],
        ["softmax"],
        ["tanh", "--dropout", "0.3"],
    ],
)
def test_the_next_command_can_be_pasted_and_helps(cli, arguments):
    said = cli("compare", "--depth", 40, "--width", 48, "--no-plots", "--out", "before", *arguments).stdout
    command = shlex.split(said.partition("Try: ")[2])
    assert command == shlex.split(actlab.load("before").findings[0].next)
    assert max(len(line) for line in said.splitlines() if not line.startswith("  Try: ")) <= 80
    cli(*command[1:], "--no-plots", "--out", "after")
    assert actlab.load("after").healthy


def test_advice_works_from_the_stack_and_not_its_label():
    result = actlab.compare({"activation": "gelu", "init": "tuned", "label": "mine"}, depth=20, width=2, norm="layer")
    assert "--norm" not in result.findings[0].next
    labelled = actlab.compare({"activation": "sigmoid", "label": "not:tuned"}, depth=20, width=32)
    assert labelled.findings[0].next == "actlab compare sigmoid:tuned --depth 20 --width 32"


def test_advice_keeps_the_runs_settings(here):
    command = actlab.compare("relu:he", depth=100, width=32, norm="batch", batch=64, seeds=3).findings[0].next
    assert "--batch 64 --seeds 3" in command and follow(command, "after").healthy


def test_following_the_advice_gives_a_healthy_stack(here):
    followed = 0
    for seed in range(5000, 5080):
        try:
            findings = actlab.run(random_config(seed), workers=1).findings
        except actlab.ActlabError:
            continue
        if findings and findings[0].has_command:
            followed += 1
            assert follow(findings[0].next, f"after-{seed}").healthy, findings[0].next
    assert followed >= 30
