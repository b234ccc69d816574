import math

import numpy as np
import pytest
from scipy import integrate, stats
from support import DATA, build_stack, read_csv

import actlab
from actlab.network.formulas import parse_activation
from actlab.theory.critical import critical_point
from actlab.theory.meanfield import predict
from actlab.theory.quadrature import moments, separation


def test_mean_field_reference():
    for row in read_csv(DATA / "meanfield.csv"):
        keys = {"init": "lecun", "gain": row["gain"], "bias_std": row["bias_std"], "input_corr": 0.5, "depth": 50}
        predicted = predict(build_stack(row["activation"], **keys))
        found = {
            name: predicted[f"theory_{name}"].number(int(row["layer"])) for name in ("pre_var", "mean", "var", "corr")
        }
        assert found.pop("corr") == pytest.approx(float(row["corr"]), abs=1e-5), row
        assert found == pytest.approx({name: float(row[name]) for name in found}, rel=1e-6, abs=1e-15), row


@pytest.mark.parametrize(
    "text", ["hard_tanh", "thresholded_relu", "abs(x - 0.37)", "elu(3 * x + 1)", "tanh(20 * x - 3)"]
)
@pytest.mark.parametrize(("mean", "q"), [(0, 1), (0.7, 0.05), (-2, 300)])
def test_moments_against_scipy(text, mean, q):
    activation, std = parse_activation(text), math.sqrt(q)

    def average(function):
        def weighted(z):
            return function(np.array([z]))[0] * stats.norm.pdf(z, mean, std)

        points = [*activation.kinks, -1, 0.15, 1]
        return integrate.quad(weighted, mean - 12 * std, mean + 12 * std, points=points, limit=500, epsabs=0)[0]

    with np.errstate(all="ignore"):
        found = moments(activation, mean, q)
        expected = average(lambda z: activation.value(z) ** 2), average(lambda z: activation.slope(z) ** 2)
    assert (found.square, found.slope2) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("q", [0.01, 1, 1e4])
@pytest.mark.parametrize("c", [-0.999, -0.5, 0.3, 0.999, 1 - 1e-7])
def test_separation_against_closed_forms(q, c):
    angle = math.acos(c)
    relu = q / 2 * ((1 - c) - (math.sin(angle) - angle * c) / math.pi)
    erf = 2 / math.pi * (math.asin(2 * q / (1 + 2 * q)) - math.asin(2 * q * c / (1 + 2 * q)))
    found = [separation(parse_activation(name), 0.0, q, q * (1 - c)) for name in ("relu", "erf")]
    assert found == pytest.approx([relu, erf], rel=2e-5)


@pytest.mark.parametrize(
    ("activation", "keys"),
    [
        ("tanh", {"gain": 1.5, "bias_std": 0.3, "bias_mean": 0.4}),
        ("relu:he", {"dropout": 0.2, "input_mean": 0.5}),
        ("gelu", {"norm": "layer", "bias_mean": 1, "input_corr": 0.3}),
        ("elu", {"norm": "rms", "bias_mean": 0.5, "residual": 0.5}),
        ("x * sigmoid(1.7 * x)", {"width": [4000, 2000, 2000, 6000, 6000, 3000], "residual": 1, "input_std": 2}),
    ],
)
def test_theory_meets_a_wide_network(activation, keys):
    (stack,) = actlab.compare(activation, **{"depth": 6, "width": 4000, "seeds": 12, **keys}).stacks
    for name in ("var", "pre_var", "grad_var", "mean", "corr"):
        close = {"abs": 0.03} if name in ("mean", "corr") else {"rel": 0.05}
        assert stack.layers[name].floats() == pytest.approx(stack.layers[f"theory_{name}"].floats(), **close), name
    assert not any("infinite width" in note for note in stack.notes)


def test_torch_default_biases_are_in_the_theory():
    (stack,) = actlab.compare("relu:torch_default", depth=15, width=300).stacks
    assert stack.layers["var"].floats()[-5:].mean() == pytest.approx(stack.layers["theory_var"].floats()[-1], rel=0.1)


def test_no_theory_where_it_doesnt_apply():
    result = actlab.compare("softmax", {"activation": "tanh", "norm": "batch"}, depth=3, width=8)
    assert {row["theory_var"] for row in result.layers} == {None}


def test_the_output_says_where_finite_width_parts_from_the_theory():
    (stack,) = actlab.compare("relu:he", depth=300, width=64).stacks
    assert "infinitely wide" in stack.notes[0] and "depth is 4.7 times the width" in stack.notes[0]


@pytest.mark.parametrize("name", ["critical.csv", "critical_gated.csv"])
def test_critical_points(name):
    for row in read_csv(DATA / name):
        point = critical_point(parse_activation(row["activation"]), float(row["bias_std"]))
        assert point.gain == pytest.approx(float(row["gain"]), rel=1e-6), row
        assert point.q_star == (pytest.approx(float(row["q_star"]), rel=1e-6) if row["q_star"] else None), row
        assert point.stable == (row.get("kind", "stable") == "stable"), row


@pytest.mark.parametrize(("name", "bias_std"), [("softplus", 0), ("softplus", 0.5), ("relu", 0.1), ("1e200 * x", 0)])
def test_some_have_no_critical_point(name, bias_std):
    assert critical_point(parse_activation(name), bias_std) is None
