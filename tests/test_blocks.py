"""Blocks as formulas, against PyTorch, closed forms and the other engine."""

import math
import shlex
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats
from support import ROOT, TINY, build_stack, read_csv

import actlab
from actlab.display.torch_code import stack_code
from actlab.network.block_reader import OPERATIONS
from actlab.network.blocks import BLOCKS as PRESETS
from actlab.records.columns import SITE_COLUMNS
from actlab.scaled import Scaled
from actlab.simulation import weights
from actlab.simulation.contexts import Drawn
from actlab.simulation.draws import draw
from actlab.simulation.networks import Networks, Optimizer

torch = pytest.importorskip("torch")
from torch_blocks import BLOCKS, NOISY, Layer, attend, ln, passes  # noqa: E402

DEPTH, WIDTH, BATCH, TOKENS = 3, 16, 2, 3
SHAPE = {"depth": DEPTH, "width": WIDTH, "batch": BATCH, "tokens": TOKENS, "init": "lecun"}
RATES = {"learning_rate": 0.001, "sgd_learning_rate": 0.01}


@pytest.fixture(autouse=True)
def one_torch_thread():
    """These tensors are tiny, and more threads only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def column(result, name):
    return result.stacks[0].layers[name].floats()


def faults(result):
    return {finding.kind for finding in result.findings if finding.severity == "fault"}


def tensor(what, *shape):
    return torch.tensor(draw("normal", [0], shape, what)[0])


def given_weights(drawn):
    """A `lin` that takes these networks' parameters in turn, which hold any gain."""
    parameters = [
        [torch.tensor(each[0], requires_grad=True) for each in part] for part in (drawn.weights, drawn.biases)
    ]
    calls = []

    def lin(x, n=None, gain=None):
        weight, bias = (part[len(calls) % len(part)] for part in parameters)
        calls.append(n)
        return x @ weight + bias

    return lin, parameters


@pytest.mark.parametrize("block", BLOCKS)
def test_a_run_matches_pytorch_on_the_same_weights(block):
    keys = {**SHAPE, "block": block, "bias_std": 0.2, "engine": "dense", "seeds": 1}
    lin, _ = given_weights(Networks.draw(build_stack("gelu", **keys), [0], 2))
    x, g = tensor("inputs", BATCH, TOKENS, WIDTH), tensor("gradient", BATCH, TOKENS, WIDTH)
    outputs, gradients = passes(BLOCKS[block], lin, x, g, DEPTH)
    result = actlab.compare("gelu", **keys)

    def cosine(h):
        unit = torch.nn.functional.normalize(h, dim=-1)
        return ((unit @ unit.mT).sum((1, 2)).mean().item() - TOKENS) / (TOKENS * (TOKENS - 1))

    assert column(result, "var") == pytest.approx([each.var(correction=0).item() for each in outputs], rel=1e-9)
    assert column(result, "signal_var") == pytest.approx([each.var(0).mean().item() for each in outputs], rel=1e-9)
    assert column(result, "token_corr") == pytest.approx(list(map(cosine, outputs)), rel=1e-9)
    assert column(result, "grad_var") == pytest.approx([each.var(correction=0).item() for each in gradients], rel=1e-9)


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_dropout_matches_pytorch_on_the_same_mask(name):
    x, g = tensor("inputs", 6, WIDTH).requires_grad_(), tensor("gradient", 6, WIDTH)
    torch.manual_seed(0)
    out = getattr(torch.nn.functional, name)(x, 0.3, True)
    out.backward(g)
    context = Drawn(None)
    context.kept = lambda dropout: x.grad.numpy() != 0
    (graph,) = build_stack("relu", block=f"{name}(h, 0.3)", depth=1, width=WIDTH).graphs
    signals, memories = graph.forward(context, Scaled(x.detach().numpy()[None]))
    assert signals[-1].floats()[0] == pytest.approx(out.detach().numpy(), rel=1e-12)
    assert graph.backward(memories, Scaled(g.numpy()[None]), {})[0].floats()[0] == pytest.approx(x.grad.numpy())


@pytest.mark.parametrize("block", BLOCKS | NOISY)
def test_both_engines_have_pytorchs_distribution(block):
    torch.manual_seed(0)

    def lin(x, n=WIDTH, gain=1):
        return x @ torch.randn(x.shape[-1], n, dtype=x.dtype) * gain / math.sqrt(x.shape[-1])

    theirs = []
    for _ in range(150):
        x, g = torch.randn(2, BATCH, TOKENS, WIDTH, dtype=torch.float64)
        outputs, gradients = passes((BLOCKS | NOISY)[block], lin, x, g, DEPTH)
        theirs.append([outputs[-1].var(0).mean().item(), gradients[0].var(correction=0).item()])
    for engine in ("dense", "implicit"):
        seeds = actlab.compare("gelu", **SHAPE, block=block, engine=engine, seeds=600, workers=1).stacks[0].seeds
        varying = np.nansum([seeds[name].floats()[:, -1] for name in ("signal_var", "noise_var")], axis=0)
        for ours, other in zip((varying, seeds["grad_var"].floats()[:, 0]), np.transpose(theirs), strict=True):
            assert stats.ks_2samp(ours[ours > 0], other).pvalue > 1e-3


def test_the_gram_matrix_gives_qrs_factors_and_yields_where_rows_merge():
    rows = draw("normal", range(4), (8, 500), "rows")
    rows[1, 1] = rows[1, 0] + 1e-6 * rows[1, 1]  # Cholesky succeeds here, but loses twelve digits
    rows[2, 1] = 0  # and here it fails
    lower, frame = weights._quick_factor(rows, with_frame=True)
    exact_lower, exact_frame = weights._factor(rows)
    assert np.abs(lower - exact_lower).max() < 1e-10 and np.abs(frame - exact_frame).max() < 1e-10
    assert (frame == exact_frame).all(axis=(-2, -1)).tolist() == [False, True, True, False]
    for seed in range(4):
        assert np.array_equal(weights._quick_factor(rows[seed : seed + 1], with_frame=False)[0][0], lower[seed])


@pytest.mark.parametrize("init", ["xavier", "orthogonal"])
def test_the_default_block_is_one_of_the_formulas(init):
    shape = {"depth": 5, "width": 1024, "seeds": 2, "bias_std": 0.1, "init": init}
    by_keys = actlab.compare("tanh", norm="layer", dropout=0.1, residual=0.5, **shape)
    written = actlab.compare("tanh", block="h + 0.5 * dropout(act(layer_norm(linear(h))), 0.1)", **shape)
    for name in ("var", "noise_var", "corr", "grad_var", "theory_var", "theory_corr", "theory_grad_var"):
        assert column(written, name) == pytest.approx(column(by_keys, name), rel=1e-8)


def test_a_seed_depends_on_nothing_else_that_runs():
    keys = {"block": "llama", "depth": 3, "width": 512, "tokens": 8, "batch": 2}
    alone = actlab.compare("gelu", **keys, seeds=1, seed=1, gradients=False)["gelu"].seeds["var"].floats()
    among = actlab.compare("silu", "gelu", **keys, seeds=3)["gelu"].seeds["var"].floats()
    assert alone[0].tolist() == among[1].tolist()


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_gates_and_attention_keep_their_digits_at_depth_1000(gain):
    """The block is homogeneous, so a factor on it comes out as its power."""
    block = "n = sigmoid(0 * h + 1); s * (h + linear(attention(linear(n), linear(n), h, 2, true) * linear(n)) / 30)"
    plain, scaled = (
        actlab.compare("relu", block=block, params={"s": s}, depth=1000, width=8, tokens=3, seeds=1, batch=2).stacks[0]
        for s in (1, gain)
    )
    for name, layer, power in (("var", -1, 1000), ("grad_var", 0, 999)):
        moved = scaled.layers[name].log10()[layer] - plain.layers[name].log10()[layer]
        assert moved == pytest.approx(2 * power * math.log10(gain), abs=1e-6)


def test_attention_follows_queries_keys_and_values_past_float64():
    tiny, huge = "* 1e-200 * 1e-200", "* 1e200 * 1e200"
    far = f"attention(linear(h) {tiny}, linear(h) {huge}, linear(h) {tiny}, 2, true) {huge} + h"
    plain, scaled = (
        actlab.compare("relu", **SHAPE, block=block)
        for block in ("attention(linear(h), linear(h), linear(h), 2, true) + h", far)
    )
    for name in ("var", "grad_var", "attention_entropy"):
        assert column(scaled, name) == pytest.approx(column(plain, name), rel=1e-9)


@pytest.mark.parametrize("engine", ["dense", "implicit"])
def test_merged_tokens_give_no_false_gradient(engine):
    """Once tokens are one, attention is the linear map of v, which scales both passes alike."""
    block = "attention(linear(h), linear(h), linear(h), 2)"
    result = actlab.compare("relu", block=block, gain=3, depth=200, width=32, tokens=4, batch=2, seeds=2, engine=engine)
    var, gradient = (result.stacks[0].layers[name].log10() for name in ("var", "grad_var"))
    assert gradient[50] - gradient[150] == pytest.approx(var[150] - var[50], abs=3)


@pytest.mark.parametrize(("gain", "kind"), [(0.5, "underflow"), (4, "overflow")])
def test_a_gate_that_squares_the_signal_ends_with_a_finding(gain, kind):
    result = actlab.compare("silu", block="act(linear(h)) * linear(h)", gain=gain, depth=1000, width=32, seeds=2)
    assert kind in faults(result)
    known = [row["var"] for row in result.layers if row["var"] is not None]
    assert 10 < len(known) < 30 and all(known) and abs(Decimal(known[-1]).adjusted()) > 10_000


@pytest.mark.parametrize(
    "block",
    [
        "pre_norm",
        "post_norm",
        "gated",
        "0.9 * h + linear(act(h)) / 2",
        "alpha_dropout(linear(h) * sigmoid(linear(h)) + 1, 0.1)",
    ],
)
def test_the_theory_matches_wide_stacks(block):
    result = actlab.compare(
        "tanh", block=block, depth=4, width=4096, init="lecun", bias_std=0.3, input_corr=0.3, seeds=3
    )
    for name in ("var", "pre_var", "grad_var"):
        assert column(result, name) == pytest.approx(column(result, f"theory_{name}"), rel=0.05)
    assert column(result, "corr") == pytest.approx(column(result, "theory_corr"), abs=0.03)


@pytest.mark.parametrize("block", ["llama", "z = linear(h); z * sigmoid(z)", "h + act(h)", "act(relu(linear(h)))"])
def test_the_theory_is_empty_where_it_doesnt_hold(block):
    assert not actlab.compare("tanh", block=block, **TINY).stacks[0].has("theory_var")


def test_keys_and_initialisers_may_be_formulas():
    init = "normal(std=sqrt(depth / fan_in))"
    result = actlab.compare("linear", gain="where(layer == 0, 30, 1 / layer)", init=init, depth=3, width=[64, 32, 16])
    assert column(result, "theory_var") == pytest.approx([2700, 8100, 6075])
    formula, number = (actlab.compare("tanh", residual=s, depth=4, width=8) for s in ("1 / sqrt(depth)", 0.5))
    assert formula.layers == number.layers


def merging(h, lin, w):
    return ln(lin(attend(lin(h), lin(h), lin(h), 4)))


@pytest.mark.parametrize(
    ("block", "twin", "gain", "kind"),
    [
        ("llama", BLOCKS["llama"], 1, None),
        ("transformer", BLOCKS["transformer"], 3, "one_hot_attention"),
        ("layer_norm(linear(attention(linear(h), linear(h), linear(h), 4)))", merging, 1, "merged_tokens"),
        (
            "h + linear(act(linear(h)))",
            lambda h, lin, w: h + lin(torch.nn.functional.gelu(lin(h))),
            3,
            "exploding_signal",
        ),
    ],
)
def test_a_block_and_its_pytorch_twin_get_one_verdict(block, twin, gain, kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Layer(twin, 64, gain) for _ in range(6)))
    probed = actlab.probe(model, torch.randn(8, 8, 64))
    ours = actlab.compare("gelu", block=block, init="lecun", gain=gain, depth=6, width=64, tokens=8)
    assert ours.healthy == probed.healthy
    for result in (ours, probed):
        assert kind in [each.kind for each in result.findings] if kind else not result.findings


def test_sites_give_the_steps_of_the_shown_layers(here):
    keys = {"depth": 3, "width": 2048, "init": "he", "at_layers": [0, 2], "seeds": 2}
    result = actlab.compare("relu", {"activation": "relu", "label": "b", "block": "z = linear(h); 3 * act(z)"}, **keys)
    assert [(row["layer"], row["site"]) for row in result.sites] == [
        (layer, site) for layer in (0, 2) for site in ("z", "out:act", "out")
    ]
    z, activated, out = result.sites[:3]
    assert (z["var"], activated["var"]) == pytest.approx((2, 1 - 1 / math.pi), rel=0.05)
    assert (out["var"], activated["grad_var"]) == pytest.approx(
        (result["b"].layers["var"].number(0), 9 * out["grad_var"])
    )
    folder = result.save("both", plots=False)
    assert len(read_csv(folder / "sites.csv")) == 6 and actlab.load(folder).sites == result.sites
    assert actlab.load(actlab.compare("relu", **TINY).save("plain", plots=False)).sites == []


@pytest.mark.parametrize("block", [block for block in BLOCKS if "max" not in block])
def test_training_steps_match_pytorch(block):
    drawn = Networks.draw(build_stack("gelu", **SHAPE | {"tokens": 1}, block=block), [0], 3)
    lin, parameters = given_weights(drawn)
    theirs, ours = (
        torch.optim.SGD([*parameters[0], *parameters[1]], 0.01),
        Optimizer("sgd", np.full((1, 1, 1), 0.01), 0),
    )
    random = np.random.default_rng(0)
    for _ in range(4):
        x, labels = random.normal(size=(1, 5, WIDTH)), random.integers(3, size=(1, 5))
        h = torch.tensor(x[0][:, None])
        for _ in range(DEPTH):
            h = BLOCKS[block](h, lin, WIDTH)
        loss = torch.nn.functional.cross_entropy(lin(h[:, 0]), torch.tensor(labels[0]))
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert drawn.step(x, labels, ours, None)[0] == pytest.approx(loss.item(), rel=1e-9)


def test_a_block_trains_behind_a_map_of_its_inputs():
    result = actlab.train(
        "prelu", block="gated", depth=2, width=16, seeds=1, epochs=8, optimizer="adam", learning_rate=0.01
    )
    assert result.trained["prelu"].median("accuracy")[-1] > 0.8
    assert "takes the 2 input features to the block's width of 16" in result.notes[-1]


def test_a_sweep_reaches_a_blocks_params():
    points = actlab.sweep("linear", block="s * act(h)", over={"s": [1, 10]}, **TINY).points
    assert points[1]["log10_var"] - points[0]["log10_var"] == pytest.approx(2 * TINY["depth"])


@pytest.mark.parametrize("block", BLOCKS | {"where(layer == 1, h, h + act(linear(h)) / (1 + layer))": None})
def test_emitted_code_is_the_same_network(block):
    torch.manual_seed(0)
    keys = {**SHAPE, "block": block, "bias_std": 0.2, "engine": "dense", "seeds": 1, "branch_scale": 0.7}
    stack, code = build_stack("gelu", **keys), {}
    exec(stack_code(stack, RATES), code)
    model, drawn = code["build"](WIDTH, 2).double(), Networks.draw(stack, [0], 2)
    maps = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    for layer, weight, bias in zip(maps, drawn.weights, drawn.biases, strict=True):
        assert 0.6 < layer.weight.std().item() / weight.std() < 1.6
        layer.weight.data, layer.bias.data = torch.tensor(weight[0].T), torch.tensor(bias[0, 0])
    out = model[:-1](tensor("inputs", BATCH, TOKENS, WIDTH))
    assert out.var(correction=0).item() == pytest.approx(column(actlab.compare("gelu", **keys), "var")[-1], rel=1e-9)


def test_tune_finds_a_branch_scale_that_holds_in_pytorch():
    result = actlab.tune("relu", block="h + linear(act(linear(h, 4 * width)))", init="he", depth=40, width=32)
    assert [stack.healthy for stack in result.stacks] == [False, True]
    assert 0.2 < result.tuning["stack"]["branch_scale"] * math.sqrt(40) <= 1
    code = {}
    exec(result.to_torch(), code)
    torch.manual_seed(0)
    assert 1 < code["build"](20, 2)[:-1](torch.randn(64, 20)).var() < 30


def test_tune_finds_the_gain_of_a_block_without_skips():
    result = actlab.tune("relu", block="linear(act(linear(h))) / 4", depth=4, width=512)
    assert [stack.healthy for stack in result.stacks] == [False, True]
    assert result.tuning["stack"]["gain"] == pytest.approx((2 * 4**2) ** 0.25, rel=0.05)


@pytest.mark.parametrize("block", ["post_norm_transformer", "h + 100 * linear(exp(linear(h)))"])
def test_the_advice_keeps_the_block_and_works(block, cli):
    before = actlab.compare("relu:he", block=block, depth=30, width=32, tokens=4, seeds=3)
    assert before.healthy is False
    words = shlex.split(before.findings[0].next)
    assert words[words.index("--block") + 1] == block
    cli(*words[1:], "--no-plots", "--out", "after")
    assert actlab.load("after").healthy


def test_a_formula_for_the_weights_gets_the_default_blocks_advice():
    plain, formula = (actlab.compare("sigmoid", gain=gain, depth=30, width=32) for gain in (1, "1 + layer / 100"))
    assert formula.findings[0].next == plain.findings[0].next == "actlab compare sigmoid:tuned --depth 30 --width 32"


def test_a_block_that_no_scale_is_sure_to_cure_gets_words():
    (next_step,) = {
        each.next for each in actlab.compare("relu", block="3 * h + act(linear(h))", depth=20, width=16).findings
    }
    assert next_step.startswith("Let the skip carry h unchanged")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"block": "a = linear(h, 8); h + a"}, "step 2, 'h + a': can't add signals of 16 and 8 units"),
        ({"block": "linear(h, 2 * width)"}, "step 1, 'linear(h, 2 * width)': the block gives 32 units"),
        ({"block": "linear(linear(h, width / 3))"}, "n must be a whole number"),
        ({"block": "attention(h, h, h, heads=3)"}, "3 heads don't divide 16 units"),
        ({"block": "attention(h, h)"}, "attention needs its v"),
        ({"block": "act(liner(h))"}, "unknown function 'liner'. Did you mean 'linear'?"),
        ({"block": "act(linear(x))"}, "unknown name 'x'"),
        ({"block": "lama"}, "Did you mean 'llama'?"),
        ({"block": "n = rms_norm(h); linear(h)"}, "no later step uses 'n'"),
        ({"block": "linear(h); h"}, "step 1, 'linear(h)': only the last step"),
        ({"block": "1 + depth"}, "doesn't depend on h"),
        ({"block": "h / (layer - 2)"}, "layer 2: block: step 1, 'h / (layer - 2)': it divides by zero"),
        ({"block": "dropout(h, 1)"}, "p: expected a number from 0 to under 1"),
        ({"block": "linear(h, gain=h)"}, "expected a number, found the signal 'h'"),
        ({"block": "h.__class__"}, "isn't allowed in a block"),
        ({"block": "h + __import__('os').getpid()"}, "isn't allowed"),
        ({"block": "h = h + h;" * 201}, "over 200 operations"),
        ({"block": "h * layer", "depth": 300_000}, "allow 200,000 operations"),
        ({"block": "llama", "tokens": 60_000}, "GiB of memory"),
        ({"block": "llama", "residual": 1}, "residual: it has no effect beside `block`"),
        ({"block": "llama", "tokens": 2, "train": None}, "needs tokens: 1"),
        ({"gain": "2 - layer"}, "layer 3: gain: '2 - layer': expected a number from 0"),
    ],
)
def test_a_bad_block_is_refused_with_its_step_and_cause(keys, cause):
    with pytest.raises(actlab.ActlabError) as error:
        actlab.run({"activations": ["relu"], **TINY, **keys}, progress=lambda done, total: pytest.fail("work began"))
    assert cause in str(error.value)


def test_a_skip_that_no_layer_gets_is_named():
    result = actlab.compare("tanh", width=[16, 8, 16, 8], input_features=4, residual=1)
    assert "residual" not in result.stacks[0].description["blocks"] and "residual has no effect" in result.notes[0]


def test_a_skip_that_few_layers_get_is_counted():
    result = actlab.compare("tanh", width=[16, 8, 16, 8], residual=1)
    assert result.stacks[0].description["blocks"] == {"residual": "1 in 1 of 4 layers"}
    assert "residual has no effect where a layer changes the width" in result.notes[0]


def test_every_operation_and_preset_is_documented():
    page = (ROOT / "docs" / "blocks.md").read_text(encoding="utf-8")
    names = [*OPERATIONS, *(preset.name for preset in PRESETS), *SITE_COLUMNS]
    assert [name for name in names if f"`{name}" not in page] == []


def test_the_report_shows_tokens_and_the_steps_inside_a_layer(here):
    result = actlab.compare("gelu", block="transformer", tokens=4, depth=3, width=16, seeds=2)
    page = (result.save("o") / "report.html").read_text(encoding="utf-8")
    assert "Inside gelu" in page and "a:attention" in page
    assert result.plot("tokens").axes[0].lines[0].get_ydata()[-1] == pytest.approx(result.layers[-1]["token_corr"])


def kinds(block, activation="gelu:lecun", **keys):
    result = actlab.compare(activation, block=block, **{"depth": 8, "width": 32, **keys})
    return [finding.kind for finding in result.findings if finding.severity == "fault"], result


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        ("h + linear(act(linear(h, gain=0)), gain=0)", ["zero_factors"]),
        ("h + linear(relu(linear(h) - 20))", ["no_gradient"]),
        ("h + 0 * linear(act(linear(h)))", ["no_gradient"]),
        ("h + linear(act(linear(h)), gain=0)", []),
    ],
)
def test_weights_that_cant_learn_behind_a_skip_are_a_fault(block, expected):
    assert kinds(block)[0] == expected


def test_a_saturated_gate_doesnt_end_the_gradient_that_passes_beside_it():
    found, result = kinds("t = sigmoid(linear(h)); t * act(linear(h, gain=3)) + (1 - t) * h", depth=40)
    assert "exploding_gradients" in found and "underflow" not in found
    assert 1e19 < result.layers[0]["grad_var"] < 1e24


@pytest.mark.parametrize(
    "block", ["sigmoid(linear(h)) - 0.5", "0.1 * (exp(linear(h)) - 1)", "z = linear(h); z - tanh(z)"]
)
def test_a_difference_that_cancels_gives_no_false_zero(block):
    found, result = kinds(block, depth=40)
    assert "underflow" in found and "collapsed_inputs" not in found
    assert all(row["var"] != 0 for row in result.layers)


def test_whole_numbers_and_pythons_spellings():
    plain = kinds("h + linear(act(linear(h, 85))) / 2", tokens=4)[1]
    for size in ("8 * width // 3", "round(8 / 3 * width)", "floor(85.9) + layer % 1"):
        written = kinds(f"h += linear(act(linear(h, {size}))) / sqrt(tokens); return h", tokens=4)[1]
        assert written.layers == plain.layers


def test_settings_that_a_block_overrides_are_named():
    notes = kinds("s = 0.1; h + s * linear(act(h), init=he)", "gelu:orthogonal", params={"s": 5})[1].notes
    assert any("init has no effect" in note for note in notes) and any("params: s" in note for note in notes)
