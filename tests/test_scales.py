"""No false zero and no NaN, however far a stack goes."""

import math
from decimal import Decimal

import numpy as np
import pytest

import actlab
from actlab.decimals import format_number
from actlab.scaled import Scaled


def kinds(stack):
    return {finding.kind: finding.layer for finding in stack.findings}


@pytest.mark.parametrize(("stack", "depth", "expected"), [("relu", 3000, -910), ("relu:normal(std=1)", 1000, 2395)])
def test_relu_far_past_float64(stack, depth, expected):
    rows = actlab.compare(stack, depth=depth, batch=2, seeds=4).layers
    assert rows[-1]["log10_var"] == pytest.approx(expected, abs=5)
    assert float(rows[-1]["var"].log10()) == pytest.approx(rows[-1]["log10_var"], abs=1e-9)
    assert all(row["var"] > 0 and row["grad_var"] > 0 for row in rows)


def test_sigmoids_gradient():
    assert actlab.compare("sigmoid", seeds=2).layers[0]["log10_grad_var"] == pytest.approx(-1254, abs=2)


@pytest.mark.parametrize("engine", ["dense", "implicit"])
@pytest.mark.parametrize("power", [-300, -40, 40, 300])
def test_scaling_relu_by_a_power_of_two_only_moves_the_exponent(engine, power):
    keys = {"depth": 30, "width": 24, "seeds": 2, "batch": 4, "engine": engine}
    plain, scaled = actlab.compare("relu:he", {"activation": "relu:he", "gain": 2.0**power}, **keys).stacks
    step = 2 * power * math.log10(2)
    assert scaled.seeds["var"].log10() == pytest.approx(plain.seeds["var"].log10() + step * np.arange(1, 31), abs=1e-9)
    assert scaled.seeds["grad_var"].log10() == pytest.approx(
        plain.seeds["grad_var"].log10() + step * np.arange(30)[::-1], abs=1e-9
    )
    assert scaled.seeds["corr"].floats() == pytest.approx(plain.seeds["corr"].floats())


@pytest.mark.parametrize(
    ("curved", "straight", "keys"),
    [
        ("tanh", "linear", {"gain": 1e-20}),
        ("gelu", "x / 2", {"gain": 1e-20}),
        ("elu", "relu", {"gain": 1e20}),
        ("softplus", "relu", {"gain": 1e20, "residual": 1, "bias_std": 1, "dropout": 0.1}),
        ("tanh", "linear", {"gain": 1e-20, "norm": "layer"}),
        ("tanh", "linear", {"gain": 1e-20, "norm": "batch"}),
    ],
)
def test_far_out_a_curve_is_its_asymptote(curved, straight, keys):
    a, b = actlab.compare(curved, straight, depth=60, width=32, seeds=2, **keys).stacks
    assert abs(a.layers["var"].log10()[-1]) > 1000
    for column in ("var", "grad_var", "theory_var"):
        assert a.layers[column].log10() == pytest.approx(b.layers[column].log10(), abs=1e-5, nan_ok=True)


@pytest.mark.parametrize("norm", ["layer", "rms", "batch"])
def test_a_norm_undoes_any_large_gain(norm):
    stacks = [{"activation": "tanh", "gain": gain} for gain in (1e8, 1e100)]
    a, b = actlab.compare(*stacks, depth=8, width=16, norm=norm).stacks
    assert a.seeds["grad_var"].floats() == pytest.approx(b.seeds["grad_var"].floats())


@pytest.mark.parametrize(
    ("stack", "keys", "kind"),
    [
        ("relu2", {"gain": 3}, "overflow"),
        ("relu2", {"gain": 0.3}, "underflow"),
        ("exp(x)", {"gain": 3}, "overflow"),
        ("4 * sigmoid(x) - 2", {"gain": 0.3}, "underflow"),
        ("sigmoid", {"bias_mean": -2000}, "underflow"),
        ("log(x)", {}, "undefined"),
    ],
)
def test_what_cant_be_followed_ends_with_a_finding(stack, keys, kind):
    result = actlab.compare(stack, depth=60, width=32, seeds=3, **keys)
    layer = kinds(result.stacks[0])[kind]
    assert all(row["var"] > 0 for row in result.layers[:layer])
    assert {row[name] for row in result.layers[layer:] for name in ("mean", "var", "grad_var")} == {None}
    assert result.healthy is False


def test_a_gradient_that_underflows_is_empty_not_zero():
    result = actlab.compare("tanh", gain=1e12, depth=4, width=8)
    assert "underflow" in kinds(result.stacks[0])
    assert result.layers[0]["grad_var"] is None and result.layers[0]["var"] > 0.9


def test_a_true_zero_is_zero():
    result = actlab.compare("relu", bias_mean=-100, depth=3, width=8, batch=100)
    row = result.layers[0]
    assert (row["var"], row["grad_var"], row["log10_var"], row["dead"]) == (0, 0, None, 1)
    assert not {"underflow", "undefined"} & set(kinds(result.stacks[0]))
    assert result.stacks[0].histogram("output", 2).counts.tolist() == [8 * 100 * 8]


def test_a_variance_lost_in_rounding_is_empty():
    row = actlab.compare("sigmoid", gain=1e-30, depth=2, width=8).layers[-1]
    assert (row["mean"], row["var"]) == (0.5, None)


def test_histograms_keep_their_scale():
    (stack,) = actlab.compare("linear", gain=1e-50, depth=10, width=200, seeds=2).stacks
    histogram = stack.histogram("output", 9)
    centres = (histogram.edges[1:] + histogram.edges[:-1]) / 2
    log10_var = math.log10(np.average(centres**2, weights=histogram.counts)) + 2 * histogram.exponent
    assert histogram.counts.sum() == 2 * 8 * 200
    assert log10_var == pytest.approx(stack.layers["var"].log10()[9], abs=0.05)


def test_wide_numbers_sort_and_print_at_any_size():
    numbers = [Decimal("3e-2000"), Decimal("-1e900"), 0.0, Decimal("1.234567890123e1254"), Decimal("5e-2000")]
    wide = Scaled.from_numbers(numbers)
    assert wide.numbers() == numbers
    assert [each.number(0) for each in wide.reshape(5, 1).quantiles(0, 0.5, 0.625)] == [
        numbers[1],
        numbers[0],
        Decimal("4e-2000"),
    ]
    assert [format_number(each) for each in (*numbers[:4], 0.01468, 999.7, None)] == [
        "3.00e-2000", "-1.00e900", "0", "1.23e1254", "0.0147", "1,000", "-",
    ]  # fmt: skip
