import copy

import pytest

import actlab

torch = pytest.importorskip("torch")
nn = torch.nn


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
    assert shared.layers == actlab.probe(plain, inputs(), name="model").layers


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(torch.relu(self.first(x.float())))


def test_a_model_without_activation_modules():
    model = Functional()
    with pytest.raises(actlab.ActlabError, match=r"watch=\['first', 'second'\]"):
        actlab.probe(model, inputs(4))
    for watch, depth in ((["first", "sec*"], 2), (nn.Linear, 2), (model.first, 1)):
        (stack,) = actlab.probe(model, inputs(4), watch=watch).stacks
        assert stack.depth == depth and "own precision" in stack.notes[0]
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


def test_a_softmax_head_is_not_a_vanishing_signal():
    result = actlab.probe(nn.Sequential(mlp(nn.Tanh, 3), nn.Linear(256, 1000), nn.Softmax(-1)), inputs())
    assert result.layers[-1]["var"] < 1e-6 and result.healthy


def test_a_model_that_gives_nan_has_a_finding():
    model = mlp(nn.Tanh, 3)
    model[1][0].weight.data[0, 0] = float("nan")
    assert [(each.kind, each.layer) for each in actlab.probe(model, inputs()).findings] == [("undefined", 1)]
