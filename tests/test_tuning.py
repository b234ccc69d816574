import json

import numpy as np
import pytest

import actlab
from actlab.data.datasets import load_dataset, scale
from actlab.network.activations import CATALOGUE
from actlab.network.formulas import parse_activation

SIZE = {"depth": 100, "width": 64}


@pytest.mark.parametrize(
    "name", [*(each.name for each in CATALOGUE if not each.pullback), "x * sigmoid(1.7 * x)", "abs(x)"]
)
def test_every_activation_can_be_tuned(name):
    tuning = actlab.tune(name, **SIZE).tuning
    (stack,) = actlab.compare(tuning["stack"], seed=500).stacks
    assert tuning["healthy"] and stack.healthy and stack.depth == 100
    assert abs(stack.layers["log10_grad_var"].number(0)) < 3 and stack.layers["corr"].number(-1) < 0.95


@pytest.mark.parametrize("name", ["relu", "sigmoid", "gelu"])
@pytest.mark.parametrize(
    "keys",
    [
        {"norm": "layer"},
        {"norm": "batch", "depth": 50},
        {"residual": 1},
        {"residual": 1, "norm": "rms"},
        {"dropout": 0.05, "depth": 20},
        {"input_mean": 5},
    ],
    ids=str,
)
def test_with_blocks(name, keys):
    result = actlab.tune(name, **{**SIZE, **keys})
    kept = {key: value for key, value in keys.items() if key != "input_mean"}
    assert result.healthy and result.tuning["stack"].items() >= kept.items()


def test_it_changes_as_little_as_it_can():
    assert "no change" in " ".join(actlab.tune("tanh", depth=5).tuning["explanation"])
    assert actlab.tune("relu", depth=5).tuning["stack"]["activation"] == "relu"
    assert actlab.tune("relu", **SIZE).tuning["stack"]["activation"].startswith("leaky_relu")


def test_json_and_an_unstable_gain_is_never_the_answer(cli):
    found = json.loads(
        cli("tune", "gelu", "--depth", 100, "--width", 64, "--bias-std", 0.3, "--json", "--no-plots").stdout
    )
    assert found["healthy"] and found["critical"]["stable"] is False and found["stack"]["activation"] != "gelu"
    assert found["critical"]["gain"] == pytest.approx(1.45047041)
    assert "no stable" in found["stacks"][0]["notes"][-1]


def test_where_nothing_works_it_says_why(cli):
    arguments = ["tune", "where(x > 0, 1, 0)", "--depth", 20, "--width", 32, "--no-plots"]
    assert "no usable slope" in " ".join(cli(*arguments).stdout.split())
    assert cli(*arguments, "--emit", "torch", code=2).stdout == ""


def test_tuned_as_an_initialiser_saves_its_numbers(here):
    result = actlab.compare("sigmoid", "gelu:tuned", {"activation": np.tanh, "init": "tuned"}, **SIZE)
    assert [stack.healthy for stack in result.stacks] == [False, True, True]
    assert result.config["activations"][1]["activation"] == actlab.tune("gelu", **SIZE).tuning["stack"]["activation"]
    actlab.compare("sigmoid", init="tuned", **SIZE).save("o", plots=False)
    assert "tuned" not in (here / "o/config.yaml").read_text() and actlab.run("o/config.yaml").healthy


def test_gain_multiplies_a_tuned_stack_and_replaced_keys_are_named():
    result = actlab.compare("gelu:tuned", gain=2, bias_mean=1, **SIZE)
    assert result.config["activations"][0]["gain"] == 2 * actlab.tune("gelu", **SIZE).tuning["stack"]["gain"]
    assert "tuning set bias_mean to 0" in result.notes[0]


def emitted(name, **keys):
    pytest.importorskip("torch")
    result, code = actlab.tune(name, **keys), {}
    exec(result.to_torch(), code)
    return result, code


@pytest.mark.parametrize(("data", "epochs"), [("digits", 10), ("spirals", 10)])
def test_the_emitted_network_trains_in_pytorch(data, epochs):
    pytest.importorskip("sklearn")
    code = emitted("gelu", **SIZE)[1]
    torch, dataset = code["torch"], load_dataset(data, None, labelled=True)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x, y = torch.tensor(scale(dataset.features, dataset.features, "standardize")).float(), torch.tensor(dataset.labels)
    held, fitted = torch.randperm(len(y)).tensor_split([len(y) // 5])
    model = code["build"](x.shape[1], len(dataset.classes))
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, fused=True)
    for _ in range(epochs):
        for rows in fitted[torch.randperm(len(fitted))].split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    assert (model(x[held]).argmax(dim=1) == y[held]).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "keys"), [("sigmoid", {}), ("tanh", {}), ("silu", {"residual": 1, "norm": "layer", "dropout": 0.1})]
)
def test_the_emitted_network_is_the_tuned_stack(name, keys):
    result, code = emitted(name, depth=30, width=256, **keys)
    torch = code["torch"]
    torch.manual_seed(0)
    watch = code.get("Residual")
    (probed,) = actlab.probe(code["build"](256, 10)[:-1], torch.randn(64, 256), watch=watch).stacks
    for column in ("var", "grad_var"):
        assert probed.layers[column].floats() == pytest.approx(result.stacks[1].layers[column].floats(), rel=0.25)


def test_the_emitted_activation_is_accurate_in_bfloat16():
    result, code = emitted("sigmoid", **SIZE)
    x = code["torch"].linspace(-8, 8, 101).bfloat16()
    found = code["Activation"]()(x)
    exact = parse_activation(result.tuning["stack"]["activation"]).value(x.double().numpy())
    assert found.dtype == x.dtype and found.double().numpy() == pytest.approx(exact, rel=0.005, abs=1e-4)


def test_too_much_dropout_is_not_called_healthy():
    tuning = actlab.tune("relu", depth=50, width=128, dropout=0.1).tuning
    assert not tuning["healthy"] and "--dropout 0.01" in tuning["explanation"][-1]
