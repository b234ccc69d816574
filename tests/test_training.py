import numpy as np
import pytest
from support import read_csv

import actlab
from actlab.data.datasets import spirals
from actlab.simulation.training import hold_out


def last(result, column):
    return [training.median(column)[-1] for training in result.trained.values()]


def test_digits():
    pytest.importorskip("sklearn")
    keys = {"data": "digits", "depth": 4, "epochs": 15, "learning_rate": 0.05, "momentum": 0}
    tanh, relu, sigmoid = last(actlab.train("tanh", "relu:he", "sigmoid", **keys), "accuracy")
    assert min(tanh, relu) > 0.92 and sigmoid < 0.25


def test_the_command_and_its_defaults(cli, here):
    said = cli("train", "sigmoid", "relu:he", "--out", "o").stdout
    rows = read_csv("o/training.csv")
    assert list(rows[0]) == ["stack", "seed", "epoch", "loss", "accuracy", "dead", "saturated", "sign_agreement"]
    assert len(rows) == 2 * 3 * 10 and float(rows[-1]["accuracy"]) > 0.9
    prose = [line for line in said.splitlines() if not line.startswith("  Try: ")]  # a command is never broken
    assert "held-out accuracy" in said and max(map(len, prose)) <= 80
    assert all((here / "o" / f"{name}.png").exists() for name in ("training", "regions", "descent"))


def test_auto_keeps_the_rate_with_the_lowest_loss_and_networks_dont_interact():
    keys = {"depth": 3, "width": 16, "epochs": 3, "dropout": 0.1}
    alone = {rate: actlab.train("relu:he", learning_rate=rate, **keys) for rate in (1e-5, 0.02, 1e4)}
    chosen = actlab.train("relu:he", learning_rate=list(alone), **keys)
    assert chosen.trained["relu:he"].learning_rate == 0.02 and chosen.training == alone[0.02].training


def test_divergence_is_reported_as_that(cli):
    assert (
        "diverged in 3 of 3 seeds" in cli("train", "linear", "--learning-rate", 100, "--epochs", 2, "--out", "o").stdout
    )
    assert {row["loss"] for row in read_csv("o/training.csv")} == {""}


def test_held_out_rows_have_no_say(here):
    x, y = spirals(60)
    held = hold_out(len(x))[1]
    np.savez("a.npz", X=x, y=y)
    x[held] = 1000 * x[held] + 50
    np.savez("b.npz", X=x, y=y)
    a, b = (actlab.train("tanh", data=name, depth=2, epochs=3, norm="batch") for name in ("a.npz", "b.npz"))
    assert len(held) == 36 and last(a, "loss") == last(b, "loss") and last(a, "accuracy") != last(b, "accuracy")


@pytest.mark.parametrize(("name", "zigzags"), [("sigmoid", True), ("relu", True), ("tanh", False)])
def test_a_unit_fed_by_positive_outputs_moves_both_weights_one_way(name, zigzags):
    training = actlab.train(name, depth=2, epochs=1, seeds=1, learning_rate=0.01).trained[name]
    steps = np.diff(training.drawings["path"], axis=0)
    assert (steps.prod(axis=1) >= 0).all() == zigzags == (training.curves["sign_agreement"][0, 0] == 1)
