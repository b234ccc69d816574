"""`fix` keeps what a model has learned, and still mends what is new in it."""

import copy
import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import actlab
from actlab.statistics.alignment import Alignment, edge_width, shared_directions

torch = pytest.importorskip("torch")
pytest.importorskip("mlxtend")
nn, F = torch.nn, torch.nn.functional
family, large_family, pretrained = map(pytest.importorskip, ("trained_family", "large_family", "pretrained"))
is_untouched = pytest.importorskip("actlab.pytorch.weight_scores").is_untouched
Part = pytest.importorskip("own_faults").Part


def batch():
    images, labels = family.digits()[2:]
    return images[:64].flatten(1), lambda output: F.cross_entropy(output, labels[:64])


def accuracy(model):
    images, labels = family.digits()[2:]
    return family.accuracy(model(images.flatten(1)), labels)


def mlp(activation=nn.Tanh, depth=3, std=None):
    torch.manual_seed(0)
    layers = [each for fan_in in [196] + [64] * (depth - 1) for each in (nn.Linear(fan_in, 64), activation())]
    model = nn.Sequential(*layers, nn.Linear(64, 10))
    for layer in model[::2] if std else ():
        nn.init.normal_(layer.weight, std=std)
    return model


def train(model, steps, rate):
    images, labels = family.digits()[:2]
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for rows in torch.randint(4000, (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows].flatten(1)), labels[rows]).backward()
        optimizer.step()
    return model


@cache
def _saturated():
    return train(mlp(), 500, 0.02)


@pytest.fixture
def model():
    """A tanh network that has learned the digits and saturated, with no record of its training."""
    return copy.deepcopy(_saturated())


def edited(repair, model):
    """Apply the repair, and return how many numbers it changed in each parameter that it changed."""
    before = copy.deepcopy(model.state_dict())
    after = repair.apply(model).state_dict()
    return {name: count for name in before if (count := int((before[name] != after[name]).sum()))}


@pytest.mark.parametrize("draw", ["normal", "uniform", "standard_exponential"])
def test_the_scores_of_fresh_weights_are_standard_normal(draw):
    generator, scores = np.random.default_rng(0), []
    for _ in range(400):
        weights = getattr(generator, draw)(size=(32, 48))
        signal = generator.normal(size=(40, 5)) @ generator.normal(size=(5, 48)) * generator.lognormal(size=48)
        scores.append((Alignment(weights).score(signal), shared_directions(weights)))
    assert np.mean(scores, axis=0) == pytest.approx([0, 0], abs=0.25)
    assert np.std(scores, axis=0) == pytest.approx([1, 1], abs=0.2)


def test_a_small_step_blurs_the_edge_of_a_uniform_draw():
    generator = np.random.default_rng(0)
    drawn, step = generator.uniform(-1, 1, 4096), generator.normal(0, 0.03, 4096)
    assert edge_width(drawn) < 2 and edge_width(drawn + step) > 3 and math.isnan(edge_width(step))


@pytest.mark.parametrize("has_loss", [False, True])
def test_a_trained_network_has_no_finding_and_gets_no_edit(model, has_loss):
    x, loss = batch()
    result = actlab.probe(model, x, loss=loss if has_loss else None)
    assert accuracy(model) > 0.85 and result.layers[0]["saturated"] > 0.5
    assert result.healthy and not result.findings and "have learned" in str(result)
    assert not actlab.fix(model, x, loss=loss if has_loss else None).edits


@pytest.mark.parametrize("seed", range(2000, 2016))
def test_no_trained_network_of_the_family_is_harmed(seed):
    case = family.trained(seed, most_steps=100)
    (x, loss), score = case.problem(), case.score(case.model)
    for given in (None, loss):
        repaired = actlab.fix(case.model, x, loss=given).apply(copy.deepcopy(case.model))
        assert case.score(repaired) >= score - 0.005 or not case.has_learned


def test_weights_that_training_hardly_moved_are_kept_by_their_history_their_loss_or_their_builder():
    x, loss = batch()
    trained = train(mlp(std=1, depth=1), 150, 2e-3)
    trained.load_state_dict({name: each * 0 if "bias" in name else each for name, each in trained.state_dict().items()})
    for layer in trained[::2]:
        layer.bias = None

    def load():
        torch.manual_seed(0)
        model = copy.deepcopy(trained)
        for layer in model[::2]:
            layer.reset_parameters()
        model.load_state_dict(trained.state_dict())
        return model

    assert accuracy(trained) > 0.3
    for given, keys, why in (
        (trained, {}, "updated many times"),
        (copy.deepcopy(trained), {"loss": loss}, "samples shuffled"),
        (load, {}, "whatever it draws"),
    ):
        repair = actlab.fix(given, x, **keys)
        assert not repair.edits and why in repair.findings[0].next and 'reset="*"' in repair.findings[0].next


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(1)])
def test_a_builder_that_seeds_itself_is_still_fresh(generator):
    def build():
        model = mlp()
        for layer in model[::2]:
            nn.init.normal_(layer.weight, generator=generator())
        return model, *batch()

    repair = actlab.fix(build)
    assert repair.edits and not repair.findings


@pytest.mark.parametrize("activation", [nn.Sigmoid, nn.ReLU])
def test_a_network_that_failed_to_train_is_not_called_healthy(activation):
    stuck = train(mlp(activation, depth=30), 100, 1e-5)
    repair = actlab.fix(stuck, batch()[0])
    assert accuracy(stuck) < 0.2 and repair.before.healthy is False
    assert actlab.fix(stuck, batch()[0], reset="*").healthy


def test_a_repaired_network_is_not_taken_for_a_trained_one():
    x, model = batch()[0], mlp(nn.ReLU, depth=30)
    repair = actlab.fix(model, x)
    repair.apply(model)[0].weight.data *= 1e-4
    assert any(edit.action == "orthogonal" for edit in repair.edits)
    assert actlab.probe(model, x).findings[0].has_command


def dead_head():
    head = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    nn.init.constant_(head[0].bias, -20)
    return head


def large_head():
    head = nn.Linear(64, 10)
    nn.init.normal_(head.weight, std=20)
    return head


def deep_head():
    return nn.Sequential(*(each for _ in range(30) for each in (nn.Linear(64, 64), nn.ReLU())), nn.Linear(64, 10))


@pytest.mark.parametrize("head", [dead_head, large_head, deep_head])
def test_a_bad_new_head_is_fixed_and_the_backbone_is_kept(model, head):
    model[6], (x, loss) = head(), batch()
    repair = actlab.fix(model, x, loss=loss)
    assert repair.before.healthy is False and not repair.findings and repair.loss_after < 5
    assert (names := edited(repair, model)) and all(name.startswith("6.") for name in names)
    assert repair.loss_after == pytest.approx(loss(model(x)).item())


@pytest.mark.parametrize("name", ["0.weight", "2.weight", "4.bias", "6.weight"])
def test_a_nan_costs_that_one_number(model, name, here):
    (x, loss), intact = batch(), accuracy(model)
    model.get_parameter(name).data.view(-1)[[3, 7]] = torch.tensor([torch.nan, torch.inf])
    repair = actlab.fix(model, x, loss=loss)
    assert "in 2 of its numbers" in repair.before.findings[0].evidence and "2 of the numbers set to 0" in str(repair)
    assert edited(repair, model) == {name: 2} and accuracy(model) > intact - 0.02 and not repair.findings
    loaded = actlab.load(repair.save("o", plots=False))
    assert math.isnan(loaded.loss_before) and loaded.loss_after == repair.loss_after and loaded.edits == repair.edits


def adapted(layer, down, up, between=nn.Identity):
    adapter = nn.Sequential(nn.Linear(layer.in_features, 8, False), between(), nn.Linear(8, layer.out_features, False))
    for factor, std in ((adapter[0], down), (adapter[2], up)):
        nn.init.normal_(factor.weight, std=std)
    return Part(lambda self, x: self.base(x) + self.adapter(x), base=layer, adapter=adapter)


@pytest.mark.parametrize(("down", "up", "between"), [(0, 0, nn.Identity), (0, 0.1, nn.ReLU), (1, 300, nn.Identity)])
def test_an_adapter_starts_as_nothing(model, down, up, between):
    x = batch()[0]
    expected = model(x)
    for place in (2, 4):
        model[place] = adapted(model[place], down, up, between)
    repair = actlab.fix(model, x)
    assert repair.before.findings and not repair.findings and all("adapter" in name for name in edited(repair, model))
    assert torch.equal(model(x), expected) and all(model[place].adapter[0].weight.any() for place in (2, 4))


def test_an_adapter_that_is_added_to_the_weights_keeps_one_zero(model):
    zeros = {"a": nn.Parameter(torch.zeros(8, 64)), "b": nn.Parameter(torch.zeros(64, 8))}
    model[2] = Part(lambda self, x: self.base(x) + F.linear(x, self.b @ self.a), base=model[2], **zeros)
    repair = actlab.fix(model, batch()[0])
    assert list(edited(repair, model)) == ["2.a"] and not repair.findings


def test_keep_and_reset(model):
    x, fresh = batch()[0], mlp(std=1)
    for keep in ("0", "0.*", [fresh[0]], ["0.weight", fresh[0].bias]):
        assert {name[0] for name in actlab.fix(fresh, x, keep=keep).edited_shapes} <= {"2", "4", "6"}
    assert not actlab.fix(fresh, x, keep=nn.Linear).edits
    assert {name[0] for name in actlab.fix(model, x, reset="*").edited_shapes} == {"0", "2", "4", "6"}
    assert "0.weight" not in actlab.fix(model, x, reset="*", keep="0").edited_shapes
    model[2].weight.data[0, 0] = torch.nan
    assert "`keep` names it" in actlab.fix(model, x, keep="2").unhandled[0]
    with pytest.raises(actlab.ActlabError, match=r"to keep '2\.wieght'. Did you mean '2\.weight'"):
        actlab.fix(model, x, keep="2.wieght")


def test_the_command_takes_keep_and_reset(cli, model):
    torch.save((model, batch()[0]), "trained.pt")
    Path("net.py").write_text("import torch\ndef build(): return torch.load('trained.pt', weights_only=False)")
    said = cli("fix", "net.py:build", "--reset", "*", "--keep", "6", "--no-plots").stdout
    assert "0.weight" in said and "6.weight:" not in said


def test_a_cross_entropy_written_by_hand_is_the_loss_that_counts():
    model, x = mlp(), batch()[0]
    model[6].weight.data *= 1e4
    labels = model(x).argmax(-1)
    for shift, kinds in ((0, []), (1, ["large_output"])):
        loss = lambda output: -output.log_softmax(-1)[range(64), (labels + shift) % 10].mean()  # noqa: B023, E731
        assert [each.kind for each in actlab.probe(model, x, loss=loss).findings] == kinds


def scan(sign, length):
    def forward(self, x):
        state, states = 0, []
        for step in self.inner(x).unbind(1):
            states.append(state := (sign * F.softplus(self.rate)).exp() * state + step)
        return x + self.out(torch.stack(states, 1))

    torch.manual_seed(0)
    block = Part(forward, inner=nn.Linear(16, 16), out=nn.Linear(16, 16), rate=nn.Parameter(torch.zeros(16)))
    return nn.Sequential(nn.Linear(4, 16), block, nn.Linear(16, 5)), torch.randn(16, length, 4)


@pytest.mark.parametrize("length", [14, 30, 200])
def test_a_lost_sign_is_not_hidden_by_tiny_weights(length):
    repair = actlab.fix(*scan(1, length))
    assert not repair.edits and "in the code at 1:" in repair.findings[0].next
    assert not actlab.probe(*scan(-1, length)).findings


def test_a_saturated_generator_is_fixed_along_with_its_discriminator():
    def up(a, b):
        return nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False)

    def down(a, b):
        return nn.Conv2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.LeakyReLU(0.2)

    torch.manual_seed(0)
    hidden = [each for _ in range(3) for each in (up(32, 32), nn.BatchNorm2d(32), nn.ReLU())]
    generator, noise = nn.Sequential(*hidden, up(32, 3), nn.Tanh()), torch.randn(16, 32, 1, 1)
    model = nn.Sequential(generator, *down(3, 16), *down(16, 32), nn.Conv2d(32, 1, 4), nn.Flatten())
    for weight in (each for each in model.parameters() if each.ndim > 1):
        nn.init.normal_(weight)
    assert (generator(noise).abs() > 0.99).float().mean() > 0.5
    repair = actlab.fix(model, noise)
    assert not repair.findings and (repair.apply(model)[0](noise).abs() > 0.99).float().mean() < 0.1


def test_the_printout_names_every_tensor_that_is_edited():
    model = mlp(nn.ReLU, depth=30)
    nn.utils.parametrizations.weight_norm(model[2])
    repair = actlab.fix(model, batch()[0])
    names, words = edited(repair, model), {word.strip(",:") for word in str(repair).split()}
    assert f"edits to {len(names)} tensors" in str(repair) and names.keys() <= words


@pytest.mark.parametrize("name", ["DistilGPT2, after BOS", "DistilGPT2, short sentences", "T5-small"])
def test_an_intact_pretrained_model_has_no_finding(name):
    pytest.importorskip("transformers")
    result = actlab.probe(*pretrained.INTACT[name]())
    assert result.healthy and not result.findings


def test_zero_adapters_and_a_nan_in_a_pretrained_model():
    pytest.importorskip("transformers")
    model, inputs = pretrained.for_text(pretrained.MINILM)
    expected = model.requires_grad_(False)(**inputs).last_hidden_state
    for attention in (layer.attention.self for layer in model.encoder.layer):
        attention.query, attention.value = adapted(attention.query, 0, 0), adapted(attention.value, 0, 0)
    names = edited(actlab.fix(model, inputs), model)
    assert len(names) == 12 and all(name.endswith("adapter.0.weight") for name in names)
    assert torch.equal(model(**inputs).last_hidden_state, expected)
    model.encoder.layer[0].intermediate.dense.weight.requires_grad_().data[5, 5] = torch.nan
    assert edited(actlab.fix(model, inputs), model) == {"encoder.layer.0.intermediate.dense.weight": 1}


@pytest.mark.parametrize("hidden", [0, 8])
def test_a_tiny_regression_that_was_reloaded_is_kept(hidden):
    torch.manual_seed(0)
    x = torch.randn(256, 10)
    targets = 150 + 40 * x[:, :3].sum(1, keepdim=True) + 50 * torch.randn(256, 1)
    model = nn.Sequential(nn.Linear(10, hidden), nn.ReLU(), nn.Linear(hidden, 1)) if hidden else nn.Linear(10, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 if hidden else 1)
    for _ in range(300):
        optimizer.zero_grad()
        F.mse_loss(model(x), targets).backward()
        optimizer.step()
    assert F.mse_loss(model(x), targets) < targets.var() / 2 and not actlab.fix(copy.deepcopy(model), x).edits


@pytest.mark.parametrize(
    "draw",
    [
        lambda weight: weight.copy_(torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])),
        lambda weight: weight.copy_(3 * torch.eye(*weight.shape) + 0.01 * torch.randn_like(weight)),
        lambda weight: [row.normal_() for row in weight],
        lambda weight: weight.copy_(torch.tensor(np.random.default_rng(len(weight)).normal(size=weight.shape))),
    ],
    ids=["low rank", "near the identity", "row by row", "from NumPy"],
)
def test_unusual_draws_are_not_taken_for_training(draw):
    def build():
        model = mlp(nn.ReLU, depth=12)
        for layer in model[::2]:
            with torch.no_grad():
                draw(layer.weight)
        return model, *batch()

    repair = actlab.fix(build)
    assert repair.before.healthy is False and repair.loss_after < 10


@pytest.mark.parametrize("shape", [(5, 13), (64, 196)])
@pytest.mark.parametrize(
    "draw",
    [
        lambda shape: torch.randn(shape) * 0.3 / 7,
        lambda shape: torch.randn(shape).double(),
        lambda shape: torch.randn(shape, dtype=torch.float64),
        lambda shape: torch.empty(shape).uniform_(-0.37, 0.37),
        lambda shape: 2 * torch.rand(shape) - 1,
    ],
)
def test_the_last_bits_tell_a_draw_from_one_that_took_a_tiny_step(draw, shape):
    torch.manual_seed(0)
    drawn = draw(shape)
    assert is_untouched(drawn) and not is_untouched(drawn + 1e-5 * torch.randn(shape))
    assert not is_untouched(drawn.bfloat16())


@pytest.mark.parametrize("seed", [17, 75, 162, 195], ids=["ReLU", "solved head", "solved sigmoid", "tanh"])
def test_a_checkpoint_that_began_large_is_kept_and_its_fresh_twin_is_repaired(seed):
    case, model = large_family.trained(seed), large_family.fresh(seed).model
    x = case.problem()[0]
    assert actlab.fix(model, x).edits
    model.load_state_dict(case.model.state_dict())
    repair = actlab.fix(model, x)
    assert case.has_learned and not repair.edits and "aren't as PyTorch draws them" in repair.findings[0].next


def test_a_solved_head_is_kept_on_features_that_numpy_drew():
    case = large_family.trained(3252, "numpy")
    assert case.has_learned and not actlab.fix(case.model, case.problem()[0]).edits


def test_a_solved_head_is_kept_though_its_bias_is_zero():
    model, x = mlp(std=1, depth=1), batch()[0]
    model[2].weight.data = torch.linalg.lstsq(model[:2](x), torch.eye(10).repeat(7, 1)[:64]).solution.T.detach()
    model[2].bias.data.zero_()
    assert not actlab.fix(model, x).edits


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.copy_(torch.tensor(np.random.default_rng(0).normal(size=layer.weight.shape))),
        lambda layer: layer.bfloat16(),
        lambda layer: nn.init.uniform_(layer.bias, -1, 1),
    ],
    ids=["from NumPy", "half precision", "large biases"],
)
def test_large_weights_that_their_draw_or_their_biases_show_to_be_fresh_are_repaired(change):
    model = mlp(std=1)
    for layer in model[::2]:
        change(layer)
    assert actlab.fix(model, batch()[0].to(model[0].weight.dtype)).edits


def test_a_tiny_network_with_large_biases_is_repaired_if_it_is_as_drawn():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 4))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=2)
    assert actlab.fix(model, torch.randn(64, 20)).edits


def test_an_embedding_with_a_row_for_padding_is_still_as_drawn():
    torch.manual_seed(0)
    assert is_untouched(nn.Embedding(50, 20, padding_idx=0).weight)
