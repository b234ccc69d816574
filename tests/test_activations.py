import numpy as np
import pytest
from support import DATA, TINY, read_csv

import actlab
from actlab.network.activations import CATALOGUE
from actlab.network.formulas import parse_activation, to_torch
from actlab.network.properties import is_saturated, noise_floor, saturation

ELEMENTWISE = [each.name for each in CATALOGUE if each.pullback is None]
FORMULAS = [
    "x * sigmoid(1.7 * x)",
    "where(x > 0.3, log(1 + x^2), -cos(pi * x)) / 2",
    "min(x, 1) + max(x / 3, -0.5) - abs(x - 0.2)",
    "sqrt(relu(x)) + exp(-x**2) + 2**x",
    "leaky_relu(x - 1, alpha=0.3)**3 + (1 + x*x)**sin(x)",
    "(x > 0) * x + hard_sigmoid(x, 1/6)",
]
X = np.linspace(-7.013, 7.1, 301)


def test_every_reference_value():
    for row in read_csv(DATA / "activations.csv"):
        shown = parse_activation(row["activation"])
        x = np.array([float(row["x"])])
        with np.errstate(all="ignore"):
            found = shown.value(x)[0], shown.slope(x)[0]
        assert found == pytest.approx((float(row["value"]), float(row["derivative"])), rel=1e-9, abs=1e-15), row


@pytest.mark.parametrize("text", [*ELEMENTWISE, *FORMULAS, "relu(0.1, 2)", "celu(0.5)", "elu(2)"])
def test_slope_matches_finite_differences(text):
    activation = parse_activation(text)
    with np.errstate(all="ignore"):
        numeric = (activation.value(X + 1e-6) - activation.value(X - 1e-6)) / 2e-6
        assert activation.slope(X) == pytest.approx(numeric, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("text", [*(each.name for each in CATALOGUE if each.slope_from_value), "elu(2)"])
def test_a_slope_taken_from_the_value_keeps_its_digits(text):
    activation = parse_activation(text)
    sizes = np.concatenate([np.geomspace(1e-250, 1e150, 400), np.linspace(0, 800, 8001)])
    x = np.array([sizes, -sizes])
    with np.errstate(all="ignore"):
        found = activation.pull_back(x, np.full(x.shape, 2.0), activation.value(x))
        assert found == pytest.approx(2 * activation.slope(x), rel=1e-11, abs=0)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_displayed_formula_is_the_function(name):
    activation = parse_activation(name)
    assert parse_activation(activation.formula).value(X) == pytest.approx(activation.value(X), rel=1e-4, abs=1e-12)


@pytest.mark.parametrize("text", [*ELEMENTWISE, *FORMULAS])
def test_torch_source_is_the_function(text):
    torch = pytest.importorskip("torch")
    activation = parse_activation(text)
    found = eval(to_torch(activation.source), {"torch": torch, "F": torch.nn.functional, "x": torch.tensor(X)})
    assert found.numpy() == pytest.approx(activation.value(X), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_finite_at_extremes(name):
    (shown,) = actlab.show(name, at=[-1e150, -1e5, -800, -1e-300, 0, 1e-300, 800, 1e5, 1e150]).activations
    assert None not in shown["value"] + shown["derivative"]


@pytest.mark.parametrize("text", [*ELEMENTWISE, *FORMULAS])
def test_saturated_intervals_match_the_slope(text):
    activation, x = parse_activation(text), np.random.default_rng(0).normal(0, 5, 20000)
    with np.errstate(all="ignore"):
        assert np.array_equal(
            is_saturated(activation, x), np.abs(activation.slope(x)) < saturation(activation).threshold
        )


@pytest.mark.parametrize(
    "text", ["ReLU", " relu ", "relu(x)", "nn.ReLU()", "max(x, 0)", "relu(alpha=0, max_value=None)"]
)
def test_spellings_of_relu(text):
    assert np.array_equal(parse_activation(text).value(X), np.maximum(X, 0))


@pytest.mark.parametrize("text", ["Leaky-ReLU(0.2)", "LeakyReLU(negative_slope=1/5)", "leaky relu(alpha=2e-1)"])
def test_spellings_of_leaky_relu(text):
    assert parse_activation(text).value(np.array([-1.0]))[0] == -0.2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rleu", "Did you mean 'relu'"),
        ("__import__('os').system('true')", "isn't allowed"),
        ("x.real", "isn't allowed"),
        ("[x for x in (1,)]", "isn't allowed"),
        ("x * 9**9**9**9", "too large"),
        ("2x", "products with *"),
        ("x * beta", "--param beta"),
        ("2 * tanh", "write tanh(x)"),
        ("3", "doesn't depend on x"),
        ("relu(beta=1)", "relu takes alpha, max_value"),
        ("celu(alpha=0)", "above 0"),
        ("2 * softmax(x)", "mixes"),
        ("x" + "+x" * 500, "nested"),
        ("(" * 500 + "x" + ")" * 500, "can't read"),
        ("x" + " " * 5000 + "+1", "limit"),
        ("x # + 1", "'#'"),
    ],
)
def test_bad_formulas_name_their_cause(text, cause):
    with pytest.raises(actlab.ActlabError) as error:
        parse_activation(text)
    assert cause in str(error.value)


def test_only_cancellation_has_a_noise_floor():
    assert 1e-14 < noise_floor(parse_activation("4 * sigmoid(x) - 2")) < 1e-10
    assert noise_floor(parse_activation("x - tanh(x)")) > 1e-8
    assert [noise_floor(parse_activation(text)) for text in ("x * sigmoid(x)", "x^3", "sqrt(abs(x))")] == [0, 0, 0]


@pytest.mark.parametrize("entry", [np.tanh, (np.tanh, lambda x: 1 - np.tanh(x) ** 2), lambda x: np.tanh(x, out=x)])
def test_callables_match_the_builtin(entry):
    own, builtin = actlab.compare(entry, {"activation": "tanh", "label": "b"}, **TINY).stacks
    for column in ("var", "grad_var", "theory_grad_var"):
        assert own.layers[column].floats() == pytest.approx(builtin.layers[column].floats(), rel=1e-7)


def test_a_callable_relu_keeps_its_gradient_at_tiny_scales():
    own, builtin = actlab.compare(lambda x: np.maximum(x, 0), "relu", depth=200, width=32, seeds=2).stacks
    assert own.layers["log10_grad_var"].floats() == pytest.approx(builtin.layers["log10_grad_var"].floats(), abs=1e-6)


def test_a_callable_must_be_elementwise():
    with pytest.raises(actlab.ActlabError, match="each element"):
        actlab.compare(lambda x: x - x.mean(), **TINY)
