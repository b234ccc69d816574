import json
import math
import os

import pytest

import actlab


def about(name, **options):
    return actlab.show(name, **options).activations[0]


def test_properties_come_from_the_function():
    found = about("2 * sigmoid(2 * x) - 1")
    edge = math.acosh(200**0.5)
    assert found["range"] == [-1, 1] and found["zero_centred"]
    assert found["taylor"]["both"] == pytest.approx([0, 1, 0, -1 / 3, 0, 2 / 15], abs=1e-5)
    assert found["saturates"] == [[None, pytest.approx(-edge)], [pytest.approx(edge), None]]
    assert found["gain_rms"] == pytest.approx(0.39429449**-0.5) and found["cost_ns"] > 0


def test_relu():
    found = about("relu")
    assert (found["range"], found["saturates"], found["zero_centred"]) == ([0, None], [[None, 0]], False)
    assert found["taylor"] == {"left": [0, 0, 0, 0], "right": [0, 1, 0, 0]}
    assert (found["gain_rms"], found["gain_std"]) == pytest.approx((2**0.5, (0.5 - 0.5 / math.pi) ** -0.5))


@pytest.mark.parametrize(
    ("name", "ends"),
    [("silu", [-0.278464543, None]), ("log(x)", [None, None]), ("sin", [-1, 1]), ("exp(-x^2)", [0, 1])],
)
def test_ranges(name, ends):
    assert about(name)["range"] == ends


def test_softmax():
    found = about("softmax", at="1,2,3,4", draws=100_000)
    assert found["value"] == pytest.approx([0.0320586, 0.0871443, 0.2368828, 0.6439143], abs=1e-7)
    assert [count / 100_000 for count in found["draws"]] == pytest.approx(found["value"], abs=0.005)
    assert found["jacobian"][0][1] == pytest.approx(-0.0320586 * 0.0871443, rel=1e-5)
    assert about("softmax", at=[2.4, -0.6, 1.2])["divided_by_sum"] == pytest.approx([0.8, -0.2, 0.4])


def test_at_as_json(cli):
    (found,) = json.loads(cli("show", "x^2", "--at=-1,0.5", "--json", "--no-plots").stdout)["activations"]
    assert [found[key] for key in ("label", "x", "value", "derivative")] == ["x^2", [-1, 0.5], [1, 0.25], [-2, 1]]


def test_the_gallery(cli):
    assert max(map(len, cli("show").stdout.splitlines())) <= 80
    assert sorted(os.listdir("results/gallery")) == ["activations.png", "run.json", "softmax.png"]
