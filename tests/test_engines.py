"""The simulation against PyTorch's ensembles, closed forms, and the other engine."""

import json
import math

import numpy as np
import pytest
from scipy import stats
from support import DATA, ROOT, build_stack, read_csv

import actlab
from actlab.network.formulas import parse_activation
from actlab.simulation import propagation, tasks, weights
from actlab.simulation.draws import LAWS, Draws, draw

CASES = [json.loads(line) for line in (DATA / "torch_stacks.jsonl").read_text().splitlines()]


def worst_z_score(case, engine, **changes):
    (stack,) = actlab.run(case["config"], engine=engine, seeds=300, workers=1, **changes).stacks
    ours = {
        "mean": stack.seeds["mean"].floats(),
        **{f"log_{name}": np.log(stack.seeds[name].floats()) for name in ("var", "grad_var")},
    }
    scores = []
    for layer, reference in case["layers"].items():
        for name, (mean, std) in reference.items():
            sample = ours[name][:, int(layer)]
            scores.append((sample.mean() - mean) / math.sqrt(std**2 / case["seeds"] + sample.var() / len(sample)))
            scores.append(math.log(sample.std() / std) / 0.08)  # about the standard error of that ratio
    return np.abs(scores).max()


@pytest.mark.parametrize("engine", ["dense", "implicit"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_pytorch_ensembles(case, engine):
    assert worst_z_score(case, engine) < 4


def test_the_ensemble_comparison_sees_a_planted_error():
    assert worst_z_score(CASES[0], "implicit", gain=1.01) > 4


def smallest_p_value(activation, **keys):
    keys = {"depth": 16, "width": 12, "batch": 4, "seeds": 1500, "workers": 1, **keys}
    (dense,) = actlab.compare(activation, engine="dense", **keys).stacks
    (implicit,) = actlab.compare(activation, engine="implicit", seed=10_000, **keys).stacks
    return min(
        stats.ks_2samp(
            *(np.nan_to_num(stack.seeds[name].floats()[:, layer]) for stack in (dense, implicit)), method="asymp"
        ).pvalue
        for name in ("mean", "var", "signal_var", "corr", "grad_var")
        for layer in (0, dense.depth // 2, -1)
    )


@pytest.mark.parametrize(
    ("activation", "keys"),
    [
        ("sigmoid", {}),
        ("relu:he", {"bias_std": 0.1}),
        ("tanh", {"gain": 2, "norm": "layer"}),
        ("relu", {"norm": "rms"}),
        ("tanh", {"batch": 20}),
        ("gelu:he", {"batch": 1, "residual": 0.5}),
        ("tanh:orthogonal", {"gain": 1.5}),
        ("sigmoid:orthogonal", {}),
        ("elu:orthogonal", {"width": [16, 8, 20, 9], "depth": 4, "input_features": 3}),
    ],
)
def test_the_engines_agree_in_distribution(activation, keys):
    assert smallest_p_value(activation, **keys) > 2e-4


def test_the_two_sample_test_sees_fresh_backward_weights(monkeypatch):
    honest = weights.ImplicitNormal.transpose
    monkeypatch.setattr(
        weights.ImplicitNormal, "transpose", lambda self, gradient, memory: honest(self, gradient, (memory[0], False))
    )
    assert smallest_p_value("relu", norm="rms") < 1e-6


@pytest.mark.parametrize("engine", ["dense", "implicit"])
def test_sigmoid_keeps_no_false_floor_under_its_signal(engine):
    (stack,) = actlab.compare("sigmoid", depth=30, engine=engine, gradients=False).stacks
    assert 3e-21 < stack.layers["signal_var"].number(15) < 8e-21
    assert stack.layers["signal_var"].number(29) is None


def test_published_variances_lie_inside_the_spread():
    result = actlab.run(ROOT / "configs" / "first-layers.yaml")
    for row in read_csv(DATA / "published_variances.csv"):
        sample = result[row["activation"]].seeds["var"].floats()[:, int(row["layer"])]
        assert abs(float(row["var"]) - sample.mean()) < 2 * sample.std(), row


@pytest.mark.parametrize(
    ("law", "cdf"),
    [
        ("normal", stats.norm.cdf),
        ("uniform", stats.uniform(-(3**0.5), 12**0.5).cdf),
        ("truncated_normal", stats.truncnorm(-2, 2, scale=1 / 0.87962566).cdf),
    ],
)
def test_draws_follow_their_law(law, cdf):
    x = draw(law, [0], (1_000_000,), "test")[0] / LAWS[law].std
    assert stats.kstest(x, cdf).pvalue > 1e-3
    assert x.var() == pytest.approx(1, abs=0.005)
    assert abs(np.corrcoef(x[::2] ** 2, x[1::2] ** 2)[0, 1]) < 0.005


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("glorot", 0.5), ("xavier_uniform", 0.5), ("kaiming", 2), ("he_uniform(mode=fan_out)", 2 / 3), ("lecun", 1),
        ("he(distribution=truncated_normal)", 2), ("variance_scaling(3, fan_avg, 'uniform')", 1.5), ("normal(0.1)", 1),
        ("uniform(limit=0.3)", 3), ("orthogonal", 1 / 3), ("orthogonal(mode=fan_in)", 1), ("torch_default", 1 / 3),
    ],
)  # fmt: skip
def test_weight_variance_times_fan_in(init, expected):
    stack = build_stack("linear", init=init, input_features=100, width=300, depth=1, gain=2)
    matrix = weights.draw_matrix(stack.linears[0], Draws([0], 1), 0) * weights.weight_scale(stack.linears[0])
    assert matrix.var() * 100 == pytest.approx(4 * expected, rel=0.03)


def test_inputs_have_their_mean_scale_and_correlation():
    keys = {"depth": 1, "width": 4000, "init": "orthogonal"}
    (row,) = actlab.compare("linear", input_corr=0.6, input_std=3, **keys).layers
    assert (row["corr"], row["var"], row["signal_var"]) == pytest.approx((0.6, 9, 3.6), rel=0.03)
    (row,) = actlab.compare("linear", input_mean=2, **keys).layers
    assert (row["corr"], row["var"]) == pytest.approx((0.8, 5), rel=0.03)


def numbers(stack, seed=slice(None), columns=("mean", "var", "pre_var", "signal_var", "corr", "grad_var")):
    return [stack.seeds[name][seed].numbers() for name in columns]


@pytest.mark.parametrize("init", ["xavier", "xavier_uniform", "orthogonal"])
def test_a_seeds_numbers_depend_on_nothing_else(init, monkeypatch):
    keys = {"depth": 40, "width": 64, "gain": 2, "init": init, "dropout": 0.1, "bias_std": 0.1}
    alone = actlab.compare("tanh", seeds=1, seed=3, workers=1, **keys)["tanh"]
    forward = actlab.compare("tanh", seeds=5, gradients=False, **keys)["tanh"]
    assert numbers(forward, 3, ["var", "corr"]) == numbers(alone, 0, ["var", "corr"])
    monkeypatch.setattr(tasks, "WORTH_A_PROCESS", 0)
    monkeypatch.setattr(tasks, "_TAPE", 0)  # so that the backward pass recomputes from checkpoints
    monkeypatch.setattr(tasks, "free_memory", lambda: 0)
    crowd = actlab.compare("relu", "tanh", "sigmoid", seeds=5, workers=3, **keys)["tanh"]
    assert numbers(crowd, 3) == numbers(alone, 0)


@pytest.mark.parametrize("init", ["xavier", "orthogonal"])
def test_seeds_whose_inputs_merge_at_different_layers_leave_each_other_alone(init):
    keys = {"depth": 120, "width": 128, "init": init, "bias_std": 0.7, "gain": 0.9, "workers": 1}
    crowd = actlab.compare("tanh", seeds=6, **keys)["tanh"]
    assert len(set(crowd.seeds["signal_var"].is_empty().argmax(axis=1))) > 2
    for seed in range(6):
        assert numbers(actlab.compare("tanh", seeds=1, seed=seed, **keys)["tanh"], 0) == numbers(crowd, seed)


@pytest.mark.parametrize(
    "keys", [{"width": 200}, {"width": 200, "init": "orthogonal"}, {"width": 200, "batch": 600, "seeds": 1}]
)
def test_merged_inputs_give_the_numbers_that_separate_ones_do(keys, monkeypatch):
    keys = {"depth": 60, "seeds": 2, "workers": 1, **keys}
    merged, sigmoid = [], parse_activation("sigmoid").value

    def watched(x):
        merged.append(x.shape[-2:] == (1, 200))
        return sigmoid(x)

    quick = actlab.compare((watched, parse_activation("sigmoid").slope), **keys).stacks[0]
    assert sum(merged) > 20
    monkeypatch.setattr(propagation, "merge", lambda h, networks: h)
    whole = actlab.compare("sigmoid", **keys).stacks[0]
    for name in ("mean", "var", "pre_var", "grad_var"):
        assert quick.seeds[name].floats() == pytest.approx(whole.seeds[name].floats(), rel=1e-8, abs=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"gain": "where(layer < 60, 0.5, 3)", "bias_std": "where(layer < 60, 1, 0)"},
        {"gain": 3, "bias_std": 0.3, "input_std": 1e-16},
    ],
)
def test_inputs_that_may_part_again_are_not_merged(keys, monkeypatch):
    keys = {"depth": 260, "width": 128, "seeds": 2, "workers": 1, **keys}
    found = actlab.compare("tanh", **keys)["tanh"]
    monkeypatch.setattr(propagation, "merge", lambda h, networks: h)
    assert numbers(found) == numbers(actlab.compare("tanh", **keys)["tanh"])
    assert "collapsed_inputs" in [each.kind for each in found.findings if each.severity == "fault"]


def test_a_product_shared_between_cores_is_the_same_product():
    keys = {"depth": 3, "width": 400, "batch": 1100, "seeds": 1}
    assert numbers(actlab.compare("tanh", workers=1, **keys)["tanh"]) == numbers(
        actlab.compare("tanh", workers=2, **keys)["tanh"]
    )
    rows, matrix = (np.random.default_rng(0).normal(size=(2, count, 400)) for count in (1100, 400))
    assert np.allclose(weights.Dense(matrix).transpose(rows, None), rows @ matrix.mT)


def test_statistics_match_their_definitions():
    stack = build_stack("relu", init="xavier_uniform", depth=1, width=10)
    x = draw("normal", [0], (100, 10), "inputs")[0]
    z = x @ weights.draw_matrix(stack.linears[0], Draws([0], 1), 0)[0] * weights.weight_scale(stack.linears[0]) - 2.5
    h, unit = np.maximum(z, 0), z / np.linalg.norm(z, axis=1, keepdims=True)
    gram = (h[:64] - h[:64].mean(axis=0)) @ (h[:64] - h[:64].mean(axis=0)).T
    expected = {
        "mean": h.mean(), "var": h.var(), "pre_var": z.var(), "signal_var": h.var(axis=0, ddof=1).mean(),
        "corr": (unit @ unit.T)[np.triu_indices(100, 1)].mean(), "saturated": (z <= 0).mean(),
        "dead": (z <= 0).all(axis=0).mean(), "rank": np.trace(gram) ** 2 / np.trace(gram @ gram),
    }  # fmt: skip
    (row,) = actlab.compare("relu:xavier_uniform", depth=1, width=10, bias_mean=-2.5, batch=100, seeds=1).layers
    assert 0 < expected["dead"] < 1
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-12)


def test_layers_are_the_quantiles_of_seeds():
    (stack,) = actlab.compare("tanh", depth=5, width=8, seeds=6).stacks
    expected = np.percentile(stack.seeds["var"].floats(), [5, 50, 95], axis=0)
    assert np.array([stack.layers[name].floats() for name in ("var_low", "var", "var_high")]) == pytest.approx(expected)


def test_auto_picks_by_exactness_and_cost():
    result = actlab.compare("tanh", "tanh:orthogonal", "tanh:he_uniform", {"activation": "tanh", "width": 8}, depth=2)
    assert [stack.engine for stack in result.stacks] == ["implicit", "implicit", "dense", "dense"]
