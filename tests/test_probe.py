import collections
import copy
import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest

import actlab

torch = pytest.importorskip("torch")
Part = pytest.importorskip("own_faults").Part
nn, F = torch.nn, torch.nn.functional


def mlp(activation, depth=8, width=256, gain=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width, bias=False), activation()) for _ in range(depth)))
    for block in model:
        nn.init.xavier_normal_(block[0].weight, gain)
    return model


def inputs(width=256):
    return torch.randn(128, width, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("module", "name", "depth"), [(nn.Tanh, "tanh", 8), (nn.ReLU, "relu", 25), (nn.Sigmoid, "sigmoid", 100)]
)
def test_agrees_with_the_same_config(module, name, depth, dtype):
    (probed,) = actlab.probe(mlp(module, depth).to(dtype), inputs().to(dtype)).stacks
    (run,) = actlab.compare(name, depth=depth, width=256, batch=128, seeds=8).stacks
    for column in ("log10_var", "log10_grad_var", "saturated", "corr"):
        assert probed.layers[column].floats() == pytest.approx(
            run.layers[column].floats(), abs=0.7 if "log" in column else 0.12, rel=0.01
        )
    assert probed.healthy == run.healthy and {each.kind for each in probed.findings} == {
        each.kind for each in run.findings
    }


def test_numbers_are_the_models_own():
    model, x = mlp(nn.Tanh, 2).double(), inputs().double()
    row = actlab.probe(model, x).layers[0]
    assert (row["var"], row["pre_var"]) == pytest.approx(
        [part(x).var(correction=0).item() for part in (model[0], model[0][0])]
    )


class Shared(nn.Module):
    """One in-place activation, used at every layer, whose return value is ignored."""

    def __init__(self, plain):
        super().__init__()
        self.linears, self.relu = nn.ModuleList(block[0] for block in plain), nn.ReLU(inplace=True)

    def forward(self, x):
        for linear in self.linears:
            self.relu(x := linear(x))
        return {"out": x}


def test_in_place_and_shared_activations():
    plain = mlp(nn.ReLU)
    with torch.inference_mode():
        shared = actlab.probe(Shared(plain), inputs(), name="model")
    expected = actlab.probe(plain, inputs(), name="model").layers
    assert shared.layers == [{**row, "site": f"relu #{at}" if at > 1 else "relu"} for at, row in enumerate(expected, 1)]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(torch.relu(self.first(x.float())))


def test_functions_are_seen_and_watch_chooses_the_rows():
    model = Functional()
    assert [row["site"] for row in actlab.probe(model, inputs(4)).layers] == [":relu"]
    for watch, sites in ((["first", "sec*"], 2), (nn.Linear, 2), (model.first, 1)):
        assert actlab.probe(model, inputs(4), watch=watch).stacks[0].sites == ("first", "second")[:sites]
    with pytest.raises(actlab.ActlabError, match="Did you mean 'first'"):
        actlab.probe(model, inputs(4), watch="frist")


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model = nn.Sequential(nn.ReLU(True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.PReLU(4), nn.Dropout(), nn.Linear(4, 2))
    model.insert(4, nn.Sequential(model[1], model[2], model[3]))  # each of these is now registered twice
    model[3].eval()
    model[1].bias.requires_grad_(False)
    model[3].register_forward_hook(lambda *_: None)
    model(inputs(4)).sum().backward()
    if fails:
        model.append(nn.Linear(7, 7))
    x = inputs(4)

    def state():
        modules = [(each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
        weights = [
            (id(each), each.requires_grad, None if each.grad is None else each.grad.tolist())
            for each in model.parameters()
        ]
        values = {name: (each.dtype, each.tolist()) for name, each in model.state_dict().items()}
        return copy.deepcopy([modules, weights, values, x.tolist(), torch.get_rng_state().tolist()])

    before = state()
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            actlab.probe(model, x)
    else:
        assert actlab.probe(model, x).healthy
    assert state() == before


def test_a_probe_saves_and_loads(here):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(16, 5), nn.Softmax(-1))
    result = actlab.probe(model, inputs(16).reshape(-1, 1, 4, 4))
    assert "report.html" in result.save("o").document["files"]
    assert actlab.load("o").layers == result.layers and len(result.layers) == 2
    assert actlab.load("o").parameters == result.parameters and result.save("o").kept == []


def test_a_softmax_head_is_not_a_vanishing_signal():
    result = actlab.probe(nn.Sequential(mlp(nn.Tanh, 3), nn.Linear(256, 1000), nn.Softmax(-1)), inputs())
    assert result.layers[-1]["var"] < 1e-6 and result.healthy


def test_a_model_that_gives_nan_has_a_finding():
    model = mlp(nn.Tanh, 3)
    model[1][0].weight.data[0, 0] = float("nan")
    (finding,) = actlab.probe(model, inputs()).findings
    assert (finding.kind, finding.layer, finding.site) == ("undefined", 1, "1.0.weight")


def residual(forward=lambda block, x: x + block(x), depth=4):
    def through(self, x):
        for block in self.blocks:
            x = forward(block, x)
        return self.head(x)

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(depth)]
    return Part(through, blocks=nn.ModuleList(blocks), head=nn.Linear(32, 5))


def column(result, name):
    return [row[name] for row in result.layers]


def test_gradients_and_parameters_are_the_models_own_under_its_loss():
    model, x, y = mlp(nn.Tanh, 2), torch.randn(600, 256), torch.randint(256, (600,))
    result = actlab.probe(model, x, loss=lambda output: F.cross_entropy(output, y))
    hidden = model[0](x)
    hidden.retain_grad()
    F.cross_entropy(model[1](hidden), y).backward()
    expected = [each.var(correction=0).item() for each in (hidden, hidden.grad)]
    assert [result.layers[0][name] for name in ("var", "grad_var")] == pytest.approx(expected, rel=1e-5)
    weight = model[1][0].weight
    sizes = {"std": weight.std(correction=0).item(), "grad_std": weight.grad.std(correction=0).item()}
    assert result.parameters[1] == pytest.approx({"name": "1.0.weight", "shape": "256x256", **sizes, "status": "ok"})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    def forward(block, x):
        return torch.utils.checkpoint.checkpoint(lambda x: x + block(x), x, use_reentrant=reentrant)

    plain, saved = (actlab.probe(model, inputs(32).requires_grad_()) for model in (residual(), residual(forward)))
    # PyTorch gives a reentrant checkpoint no gradients unless its input has one.
    assert actlab.probe(residual(forward), inputs(32)).healthy is not reentrant
    assert saved.parameters == plain.parameters and saved.healthy and not saved.findings
    assert column(saved, "grad_var") == pytest.approx(column(plain, "grad_var")) and len(plain.layers) == 4


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@pytest.mark.parametrize("silu", [lambda x: x * torch.sigmoid(x), lambda x: x / (1 + (-x).exp()), Swish.apply])
def test_an_activation_written_by_hand_is_one_layer(silu):
    own, theirs = (
        actlab.probe(mlp(each, 3, gain=3), inputs()) for each in (lambda: Part(lambda _, x: silu(x)), nn.SiLU)
    )
    for name in ("var", "pre_var", "saturated", "grad_var"):
        assert column(own, name) == pytest.approx(column(theirs, name), rel=1e-3)


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_the_batch_need_not_come_first(kind):
    def probed(batch_first):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=batch_first)
        model = layer if kind == "transformer" else nn.LSTM(16, 16, batch_first=batch_first)
        x = torch.randn(12, 1, 16) + 0.3 * torch.randn(12, 12, 16)
        return actlab.probe(model, x if batch_first else x.transpose(0, 1).contiguous())

    for name in ("signal_var", "rank", *["token_corr"] * (kind == "transformer")):
        assert column(probed(False), name) == pytest.approx(column(probed(True), name), rel=1e-4)


def test_attention_entropy_and_token_corr_match_their_definitions():
    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        self.seen.append((3 * q @ k.mT / 8**0.5).masked_fill(torch.ones(6, 6).triu(1) > 0, -torch.inf).softmax(-1))
        fused = F.scaled_dot_product_attention(3 * q, k, v, is_causal=True)
        return x + (fused if self.is_fused else self.seen[-1] @ v).transpose(1, 2).flatten(2)

    model, x = Part(attend, qkv=nn.Linear(16, 48), seen=[], is_fused=True), torch.randn(2, 6, 16)
    tokens = F.normalize(model(x), dim=-1)
    entropy = (torch.special.entr(model.seen[0]).sum(-1)[..., 1:] / torch.arange(2, 7).log()).mean().item()
    cosine = ((tokens @ tokens.mT).sum() - 12).item() / 60
    for model.is_fused in (True, False):
        (row,) = actlab.probe(model, x).layers
        assert (row["attention_entropy"], row["token_corr"]) == pytest.approx((entropy, cosine), abs=1e-5)
    assert len(model.seen) == 1


def test_gradients_at_the_very_end_of_float64_get_their_histogram():
    model = mlp(nn.Identity, depth=3, width=16).double()
    result = actlab.probe(model, inputs(16).double(), loss=lambda output: 1e-312 * output.sum())
    assert sum(row["count"] for row in result.histograms if row["quantity"] == "gradient") > 1000


@pytest.mark.parametrize(
    "outputs", [lambda y, term: (F.mse_loss(y, y.detach() + 1) + term, y), lambda y, term: (y, term[None])]
)
def test_a_term_that_joins_the_trunk_leaves_the_sensitivity_alone(outputs):
    def forward(self, x):
        code = self.layers[:2](x)
        return outputs(self.head(self.layers[2:](code)), 1e6 * code.square().mean())

    layers, head = mlp(nn.Tanh, depth=4), nn.Linear(256, 256)
    plain = actlab.probe(nn.Sequential(layers, head), inputs()).layers
    found = actlab.probe(Part(forward, layers=layers, head=head), inputs()).layers
    assert found[0]["grad_var"] / found[-1]["grad_var"] > 10 * plain[0]["grad_var"] / plain[-1]["grad_var"]
    assert [row["sensitivity"] for row in found] == pytest.approx([row["sensitivity"] for row in plain], rel=0.05)


def test_dropouts_noise_is_left_out():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(256, 256, bias=False), nn.Identity())
    nn.init.orthogonal_(model[1].weight)
    (row,) = actlab.probe(model, inputs()).layers
    assert (row["var"], row["signal_var"], row["noise_var"]) == pytest.approx((2, 1, 1), rel=0.05)


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object = None


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Pair, lambda x: x.left),
        (lambda x: {"values": x, "note": "text"}, lambda x: x["values"]),
        (lambda x: (None, [x]), lambda x: x[1][0]),
        (collections.namedtuple("Named", "only"), lambda x: x.only),
    ],
)
def test_containers_in_and_out(pack, unpack):
    inner, x = residual(), inputs(32)
    packed = pack(x)
    given = (packed,) if hasattr(packed, "only") else packed

    class OneArgument(Part):
        def forward(self, x):
            return self.function(self, x)

    result = actlab.probe(OneArgument(lambda self, x: pack(self.inner(unpack(x))), inner=inner), given)
    assert column(result, "grad_var") == column(actlab.probe(inner, x), "grad_var") and result.healthy


def test_wrapped_compiled_parametrized_and_lazy_models():
    x, expected = inputs(32), column(actlab.probe(residual(), inputs(32)), "var")
    normed = residual()
    for block in normed.blocks:
        nn.utils.parametrizations.weight_norm(block[0])
    for model in (nn.DataParallel(residual()), torch.compile(residual()), normed):
        result = actlab.probe(model, x)
        assert column(result, "var") == pytest.approx(expected, rel=1e-5) and result.healthy and not result.findings
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(2))
    assert actlab.probe(lazy, x.numpy()).healthy and lazy[0].has_uninitialized_params()
    with pytest.raises(actlab.ActlabError, match="meta device"):
        actlab.probe(residual().to("meta"), x)


def test_autocast_is_kept():
    with torch.autocast("cpu", torch.float16):
        finding, warning = actlab.probe(mlp(nn.Identity, 3, gain=100), inputs()).findings[-2:]
    assert warning.kind == "linear_network"
    assert (finding.kind, finding.site) == ("overflow", "2.0") and "float16" in finding.evidence


def test_a_model_that_writes_to_itself_is_left_as_it_was():
    def forward(self, tokens):
        self.linear.weight.data.clamp_(-0.01, 0.01)
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return self.hidden[0](self.linear(self.embedding(tokens))) * noise

    parts = {"embedding": nn.Embedding(9, 8, max_norm=1), "linear": nn.Linear(8, 8), "hidden": [nn.Linear(8, 8)]}
    model = Part(forward, **parts, calls=0, generator=torch.Generator())
    model.linear.bias.register_post_accumulate_grad_hook(lambda bias: bias.data.zero_())

    def state():
        randomness = random.getstate(), np.random.get_state()[1].tolist(), model.generator.get_state().tolist()
        return [each.tolist() for each in model.parameters()], model.calls, model.hidden[0].weight.grad, randomness

    tokens, before = torch.arange(9), state()
    result = actlab.probe(model, tokens)
    assert state() == before and "ModuleList" in result.findings[-1].next


def test_a_users_error_reaches_them_as_theirs():
    def forward(self, x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        actlab.probe(Part(forward), inputs())


NET = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.up, self.norm, self.down = scale, nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.scale * self.down(self.norm(self.up(x)).relu())

def build():
    print("building")
    model = nn.Sequential(*(Block(0.1 * (1.0 if index == 3 else 1)) for index in range(6)), nn.Dropout(0.1))
    model[2].up.weight.data *= 1.00
    return model, torch.randn(64, 32)

def bare():
    return nn.Sequential(nn.Linear(32, 8), nn.Tanh())
"""


def test_the_command(cli):
    Path("net.py").write_text(NET)
    said = cli("probe", "net.py:build", "--seeds", 2, "--verbose").stdout
    assert "net-build: healthy" in said and "3:add" in said and max(map(len, said.splitlines())) <= 80
    assert {"trunk.png", "parameters.csv", "report.html"} <= {each.name for each in Path("results/net-build").iterdir()}
    document = json.loads(cli("probe", "net:bare", "--input", "8,32", "--json", "--no-plots").stdout)
    assert document["stacks"][0]["sites"] == ["1"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lost.py:build"], "no file lost.py"),
        (["lost.package:build"], "no module 'lost.package'"),
        (["net.py"], "FILE.py:NAME"),
        (["net.py:biuld"], "Did you mean 'build'"),
        (["net.py:bare"], "--input"),
        (["net.py:bare", "--input", "8,31"], "shapes cannot be multiplied"),
    ],
)
def test_bad_models_exit_2_with_the_cause(cli, arguments, cause):
    Path("net.py").write_text(NET)
    assert cause in cli("probe", *arguments, code=2).stderr


def test_a_missing_pytorch_is_named(cli, here):
    (here / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    assert "pip install torch" in cli("probe", "net.py:build", code=2, env={"PYTHONPATH": str(here)}).stderr


def test_a_baseline_holds_on_another_cpu_path_and_names_what_moved(cli):
    Path("net.py").write_text(NET)
    cli("check", "net.py:build", "--update")
    cli("check", "net.py:build", env={"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "1"})
    for old, new, site in (("*= 1.00", "*= 1.02", "2.up.weight"), ("1.0 if", "1.02 if", "3:mul")):
        Path("net.py").write_text(NET.replace(old, new))
        result = actlab.check("net.py:build")
        assert not result and f"first at {site}:" in str(result) and "net.py:build --update" in str(result)


def test_a_known_warning_is_accepted_and_a_new_one_fails(here):
    model, x = residual(), inputs(32)
    model.spare = nn.Linear(2, 2)
    assert not actlab.check(model, x) and "unused_parameters" in str(actlab.check(model, x, update=True))
    assert actlab.check(model, inputs=x)
    result = actlab.check(model, inputs=x, loss=lambda output: output.softmax(-1).log_softmax(-1).mean())
    assert not result and "new fault: softmax_before_loss" in str(result)
