"""`trial` says whether a model learns, finds its rate, and names the layers that scale wrongly."""

import copy
import gc
import math

import pytest

import actlab
from actlab.analysis import rates
from actlab.display.sentences import proof_lines
from actlab.records.trials import Descent

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
real, cases, own = map(pytest.importorskip, ("real_models", "wiring_cases", "own_faults"))
fitting, layer_changes, subjects = (
    pytest.importorskip(f"actlab.pytorch.{name}") for name in ("fitting", "layer_changes", "subjects")
)

NET = """
import torch
from torch import nn

def build(width=32, last=False):
    model, x = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1)), torch.randn(32, 8)
    return model.extend([nn.Sigmoid()] * last), x, lambda output: nn.functional.mse_loss(output, 3 * x[:, :1])
"""


def classifier(depth=2, activation=nn.ReLU):
    x = torch.randn(32, 16)
    return real.mlp(16, *[48] * depth, 4, activation=activation), x, lambda z: F.cross_entropy(z, x[:, :4].argmax(1))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_sound_model_learns_at_the_rate_that_is_given(optimizer):
    result = actlab.trial(classifier, optimizer=optimizer)
    assert result.learns and result.healthy and result.step_count <= 120
    assert result.rate_range[0] <= result.rate <= result.rate_range[1]
    model, x, loss = classifier()
    steps = torch.optim.Adam(model.parameters(), result.rate)
    steps = steps if optimizer == "adam" else torch.optim.SGD(model.parameters(), result.rate, 0.9)
    for _ in range(100):
        steps.zero_grad()
        loss(model(x)).backward()
        steps.step()
    assert loss(model(x)) < 0.1


def test_a_model_that_does_not_learn_gets_its_cause_and_is_tried_after_fix(monkeypatch):
    def steps(training, *args):
        if training.copy.model[2].weight.std() > 0.1 and not held:  # it has been fixed
            gc.collect()  # only what is still in use counts
            matrices = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
            held.update(each.data_ptr() for each in matrices if each.shape == (47, 47))
        return plain_steps(training, *args)

    held, plain_steps = set(), fitting.Training.steps
    monkeypatch.setattr(fitting.Training, "steps", steps)
    result = actlab.trial(lambda: (real.mlp(16, *[47] * 24, 4), *classifier()[1:]), optimizer="sgd")
    assert len(held) == 2 * 23  # the user's hidden layers, and one copy
    assert (result.learns, result.rate, result.findings[0].kind) == (False, None, "collapsed_inputs")
    assert result.notes == ("After `fix`, it learns.",) and result.step_count <= 200


def test_the_search_goes_on_down_past_a_rate_that_is_unstable():
    def descend(rate, steps):
        last, skill = {0.03: (0.94, 0.0), 0.01: (7.0, 0.0), 0.003: (0.2, 0.8), 0.001: (0.7, 0.3)}.get(
            rate, (math.inf, 0)
        )
        return Descent(rate, (1.0, *[last] * steps), skill)

    assert rates.best_of(rates.search(descend, rates.rung_of(0.03), 120)).rate == 0.003


def test_an_output_that_cannot_reach_its_targets_does_not_learn():
    broken, fixed = (actlab.trial(cases.relu_for_signed_targets, args={"broken": each}) for each in (True, False))
    assert (broken.learns, broken.findings[0].kind, fixed.learns) == (False, "loss_mismatch", True)


def oscillator(activation):
    """u'' = -u from u(0) = 0 and u'(0) = 1."""
    model, t = real.mlp(1, 32, 32, 1, activation=activation), torch.linspace(0, 3, 32)[:, None].requires_grad_()

    def loss(u):
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
        return (curvature + u).square().mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2

    return model, t, loss


def test_relus_do_not_learn_a_second_order_equation():
    relu, tanh = (actlab.trial(lambda each=each: oscillator(each)) for each in (nn.ReLU, nn.Tanh))
    assert (relu.learns, relu.findings[0].kind, tanh.learns) == (False, "no_gradient", True)
    assert relu.step_count <= 40


def test_a_chaotic_model_that_only_memorises_the_batch_does_not_learn():
    def chaotic():
        model, x, loss = classifier(20, nn.Tanh)
        for layer in model[:-1:2]:
            nn.init.normal_(layer.weight, std=3 / layer.in_features**0.5)
        return model, x, loss

    result = actlab.trial(chaotic)
    assert (result.learns, result.findings[0].kind) == (False, "chaotic") and "memorises" in result.notes[0]


@pytest.mark.parametrize("function", [F.cross_entropy, F.binary_cross_entropy_with_logits])
def test_soft_targets_are_fitted_once_the_loss_is_near_their_entropy(function):
    def build():
        model, x, _ = classifier()
        return model, x, lambda logits: function(logits, (x[:, :4] / 2).softmax(1))

    assert actlab.trial(build).learns


def vae(kl_weight=1, depth=2, sampler="by hand"):
    """Its 32 inputs lie near a plane. The reconstruction's loss is summed over each one's 16 values."""

    def forward(self, x):
        mean, log_std = self.encoder(x).chunk(2, 1)
        posterior = torch.distributions.Normal(mean, log_std.exp())
        code = torch.randn_like(mean).mul(log_std.exp()).add_(mean) if sampler == "by hand" else posterior.rsample()
        return self.decoder(code), torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1))

    x, hidden = 0.3 * (torch.randn(32, 2) @ torch.randn(2, 16) + torch.randn(32, 16)), [32] * depth
    model = own.Part(forward, encoder=real.mlp(16, *hidden, 8), decoder=real.mlp(4, *hidden, 16))
    return model, x, lambda output: (F.mse_loss(output[0], x, reduction="sum") + kl_weight * output[1].sum()) / 32


def test_a_vae_learns_though_its_noise_and_its_kl_term_keep_it_far_from_a_perfect_fit():
    result = actlab.trial(vae)
    assert result.learns and result.healthy and result.step_count <= 200


@pytest.mark.parametrize("sampler", ["by hand", "rsample"])
def test_the_price_of_a_nat_is_the_weight_of_the_kl_term(sampler):
    trainee = fitting.Trainee(subjects.Subject(*vae(kl_weight=7, sampler=sampler)), "adam")
    assert trainee.price_of_a_nat() == pytest.approx(7, rel=1e-3)
    assert fitting.Trainee(subjects.Subject(*classifier()), "adam").price_of_a_nat() is None


def test_a_vae_whose_posterior_collapses_does_not_learn():
    result = actlab.trial(vae, args={"kl_weight": 16 * 32, "depth": 1})  # as with a mean against a summed KL term
    assert result.learns is False and "posterior collapses" in result.findings[0].evidence


@pytest.mark.parametrize(("kl_weight", "learns"), [(0.01, True), (200, False)])
def test_a_collapse_is_told_where_a_constant_outputs_loss_isnt_known(kl_weight, learns):
    def build():
        model, x, _ = vae(depth=1)
        lit = (x > 0.7).float()

        def loss(out):
            likelihood = lit * F.logsigmoid(out[0]) + (1 - lit) * F.logsigmoid(-out[0])
            return (kl_weight * out[1].sum() - likelihood.sum()) / 32

        return model, x, loss

    assert actlab.trial(build).learns is learns


def test_a_policys_noise_has_no_price():
    def forward(self, x):
        mean = self.actor(x)
        return mean + torch.randn_like(mean), mean

    model, x = own.Part(forward, actor=real.mlp(16, 32, 4)), torch.randn(32, 16)
    subject = subjects.Subject(model, x, lambda out: out[0].square().mean() + (out[1] - x[:, :4]).square().sum())
    assert fitting.Trainee(subject, "adam").price_of_a_nat() == 0


def test_a_vae_that_is_still_on_its_plateau_is_not_said_to_fail():
    result = actlab.trial(vae, args={"depth": 4}, optimizer="sgd")
    assert (result.learns, result.healthy, result.rate) == (None, None, None) and "isn't shown" in str(result)


def test_a_descent_is_leaving_a_plateau_only_if_it_is_ahead_and_still_falls():
    falling, level = tuple(1 - step / 1000 for step in range(100)), (1.0, *[0.9] * 99)
    descents = Descent(1, falling, 0.1), Descent(1, level, 0.1), Descent(1, falling, 0.0)
    assert list(map(rates.is_leaving_a_plateau, descents)) == [True, False, False]


@pytest.mark.parametrize("steps", [1, 5])
def test_a_refusal_of_values_that_finite_weights_give_is_a_runaway(steps):
    def loss(log_std):
        return torch.distributions.Normal(0, log_std.exp()).entropy().mean()  # it refuses a deviation of zero

    trainee = fitting.Trainee(subjects.Subject(nn.Linear(4, 1), torch.ones(8, 4), loss), "adam")
    assert trainee.descend(100, steps).last == math.inf


def test_an_error_that_owes_nothing_to_the_rate_is_raised():
    model, x = nn.Linear(4, 1), torch.ones(8, 4)
    model.register_forward_hook(lambda self, _, output: vars(self).setdefault("kept", output.tanh()) + output)
    with pytest.raises(RuntimeError, match="second time"):
        fitting.Trainee(subjects.Subject(model, x, torch.mean), "adam").descend(0.01, 5)


def test_a_number_that_is_only_logged_is_no_part_of_the_models_own_loss():
    net, x, loss = classifier()
    model = own.Part(lambda self, x: (loss(self.net(x)), torch.tensor(100.0)), net=net)
    assert actlab.trial(model, x).rates[0]["loss"] < 2


def test_a_loss_with_the_wrong_sign_falls_but_does_not_learn():
    model, x, loss = classifier()
    assert actlab.trial(model, x, loss=lambda logits: -loss(logits)).learns is False


def test_a_mistake_in_the_code_is_named_even_if_the_batch_is_fitted():
    def build():
        model, x, loss = classifier()
        return model.append(nn.Softmax(1)), x, loss

    result = actlab.trial(build)
    assert (result.learns, result.healthy, result.findings[0].kind) == (True, False, "softmax_before_loss")


def test_an_optimiser_keeps_its_own_settings_and_trains_the_parameters_of_the_loss():
    class Damped(torch.optim.SGD):
        def __init__(self, parameters, damping):
            super().__init__(parameters, 1.0)
            self.damping = damping

        def step(self):
            for each in self.param_groups[0]["params"]:
                each.grad *= self.damping
            super().step()

    def build(damping):
        (model, x, loss), gain = classifier(), nn.Parameter(torch.zeros(()))  # with no gain, nothing can be learned
        return model, x, lambda logits: loss(gain * logits), Damped([*model.parameters(), gain], damping)

    plain, damped = (actlab.trial(build, args={"damping": each}) for each in (1, 0.01))
    assert plain.learns and damped.rate == pytest.approx(100 * plain.rate)


@pytest.mark.parametrize(("rate", "kinds"), [(3.0, ["rate_too_high"]), (1e-7, ["rate_too_low"]), (1e-2, [])])
def test_the_users_own_rate_is_judged_and_nothing_of_theirs_changes(rate, kinds):
    torch.manual_seed(0)
    model, x, loss = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert [each.kind for each in actlab.trial(model, x, loss=loss, optimizer=optimizer).findings] == kinds
    assert all(map(torch.equal, before.values(), model.state_dict().values())) and model[0].weight.grad is None
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == rate and state.equal(torch.get_rng_state())


def attention_by_hand(q, k, v, scale):
    return (q * scale @ k.mT).softmax(-1) @ v


ATTENTIONS = {
    "fused": lambda q, k, v, scale: F.scaled_dot_product_attention(q, k, v, scale=scale),
    "by hand": attention_by_hand,
    "einsum": lambda q, k, v, scale: torch.einsum("bhid,bhjd->bhij", q, k).mul_(scale).softmax(-1) @ v,
    "normed": lambda q, k, v, scale: attention_by_hand(*(F.rms_norm(9 * x, x.shape[-1:]) for x in (q, k)), v, scale),
    "cosine": lambda q, k, v, scale: attention_by_hand(
        *(x / x.norm(dim=-1, keepdim=True) for x in (q, k)), v, scale * q.shape[-1]
    ),
}


def attention(width, kind, power, head_size=None):
    """Its scores are divided by the size of a head to this power."""
    size, x = head_size or width // 2, torch.randn(4, 6, width)

    def forward(self, x):
        if kind == "module":
            return self.whole(x * size ** (0.5 - power), x, x)[0]
        q, k, v = self.qkv(x).view(4, 6, 3, -1, size).permute(2, 0, 3, 1, 4)
        return ATTENTIONS[kind](q, k, v, size**-power)

    whole = nn.MultiheadAttention(width, width // size, batch_first=True)
    model = own.Part(forward, qkv=nn.Linear(width, 3 * width), whole=whole)
    return model, x, lambda output: (output - 1).square().mean()


@pytest.mark.parametrize("kind", ["module", *ATTENTIONS])
@pytest.mark.parametrize(("power", "head_size", "growth"), [(0.5, None, 2), (1, None, 1), (0.5, 8, 1)])
def test_the_scale_of_attention_grows_only_with_heads_that_outgrow_its_divisor(kind, power, head_size, growth):
    def scale(width):
        trainee = fitting.Trainee(subjects.Subject(*attention(width, kind, power, head_size)), "adam")
        (found,) = (size for name, size in layer_changes.layer_changes(trainee, 1e-4).items() if ":attention" in name)
        return found

    assert scale(64) / scale(16) == pytest.approx(growth, rel=0.01)


def transformer(width, mistake=None):
    """Under muP with Adam, but for one part whose rate or factor is as it would be without."""

    def forward(self, tokens):
        h = self.words(tokens)
        q, k, v = self.qkv(F.layer_norm(h, (width,)))[:, None].chunk(3, -1)
        scale = None if mistake == "qkv:attention" else 4 / width
        h = h + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)[:, 0])
        h = h + self.net(F.layer_norm(h, (width,)))
        return self.head(F.layer_norm(h, (width,))) * (1 if mistake == "head" else 32 / width)

    parts = {"words": nn.Embedding(16, width), "qkv": nn.Linear(width, 3 * width), "out": nn.Linear(width, width)}
    parts |= {"net": real.mlp(width, 2 * width, width), "head": nn.Linear(width, 16)}
    nn.init.normal_(parts["head"].weight, std=0.02)
    slowed = {"qkv", "out", "net"} ^ ({mistake} - {"head", None})
    groups = [
        {"params": part.parameters(), "lr": 1e-3 * (32 / width if name in slowed else 1)}
        for name, part in parts.items()
    ]
    text = torch.randint(16, (8, 9), generator=torch.Generator().manual_seed(0))
    return (
        own.Part(forward, **parts),
        text[:, :-1],
        lambda z: F.cross_entropy(z.mT, text[:, 1:]),
        torch.optim.Adam(groups),
    )


@pytest.mark.parametrize(("mistake", "power"), [(None, 0), ("words", -1), ("out", 1), ("head", 1)])
def test_the_layer_that_scales_wrongly_is_named_alone(mistake, power):
    result = actlab.trial(transformer, args={"mistake": mistake}, over={"width": [32, 64, 128, 256]})
    assert [each.site for each in result.findings if each.kind == "wrong_scaling"] == [mistake] * bool(mistake)
    assert result.carries_over is (mistake is None)
    assert all(math.isclose(row["power"], power, abs_tol=0.3) for row in result.scaling if row["site"] == mistake)


def test_scores_that_are_divided_by_the_root_of_a_growing_head_size_get_their_factor():
    result = actlab.trial(transformer, args={"mistake": "qkv:attention"}, over={"width": [32, 64, 128]})
    (finding,) = (each for each in result.findings if each.kind == "wrong_scaling")
    assert finding.site == "qkv:attention" and "by sqrt(32 / width)" in str(finding)
    assert result.carries_over is False and not result.notes


def test_a_factor_on_the_queries_is_not_counted_in_their_layers_change():
    def change(power):
        torch.manual_seed(0)
        trainee = fitting.Trainee(subjects.Subject(*attention(64, "module", power)), "adam")
        return layer_changes.layer_changes(trainee, 1e-4)["whole.in_proj_weight"]

    assert change(1) == pytest.approx(change(0.5), rel=0.2)


def test_queries_that_start_at_zero_do_not_leave_the_keys_to_adams_epsilon():
    def change(**keys):
        torch.manual_seed(0)
        parts = {"keys": nn.Linear(8, 8), "queries": nn.Linear(8, 8, bias=False)}
        nn.init.zeros_(parts["queries"].weight)
        model = own.Part(lambda self, x: self.keys(x) @ self.queries(x).mT, **parts)
        subject = subjects.Subject(model, torch.randn(8, 8), lambda scores: 1 + 2e-4 * scores.diag().mean())
        trainee = fitting.Trainee(subject, torch.optim.Adam(model.parameters(), **keys))
        return layer_changes.layer_changes(trainee, 1e-4)["keys"]

    assert change() == pytest.approx(change(eps=1e-15), rel=0.1)


@pytest.mark.parametrize(("optimiser", "wrong"), [("MuAdam", []), ("MuSGD", []), ("Adam", ["2"])])
def test_a_model_that_the_mup_package_has_set_up(optimiser, wrong):
    mup = pytest.importorskip("mup")

    def layers(width):
        return nn.Sequential(*real.mlp(16, width, width), nn.ReLU(), mup.MuReadout(width, 4))

    def build(width):
        model, (_, x, loss) = mup.set_base_shapes(layers(width), layers(32), delta=layers(64)), classifier()
        return model, x, loss, (getattr(mup, optimiser, None) or torch.optim.Adam)(model.parameters(), lr=0.03)

    result = actlab.trial(build, over={"width": [64, 128, 256, 512]})
    assert [each.site for each in result.findings if each.kind == "wrong_scaling"] == wrong


def test_a_tied_read_out_and_a_recurrent_layer_are_measured():
    def build(width):
        parts = {"words": nn.Embedding(16, width), "gru": nn.GRU(width, width), "head": nn.Linear(width, 16)}
        parts["head"].weight, text = parts["words"].weight, torch.randint(16, (9, 8))
        model = own.Part(lambda self, tokens: self.head(self.gru(self.words(tokens))[0]), **parts)
        return model, text[:-1], lambda logits: F.cross_entropy(logits.mT, text[1:])

    wrong = {each.site for each in actlab.trial(build, over={"width": [32, 64, 128]}).findings}
    assert {"head", "gru.weight_ih_l0"} <= wrong and "words" not in wrong


def test_each_model_is_built_once():
    built = []

    def build(width):
        built.append((width, torch.initial_seed()))
        return real.mlp(16, width, 4), *classifier()[1:]

    actlab.trial(build, over={"width": [16, 32, 64]})
    assert len(set(built)) == len(built)


def test_a_rate_does_not_carry_over_to_a_depth_that_loses_the_signal():
    result = actlab.trial(classifier, over={"depth": [2, 8, 32]})
    assert result.carries_over is False and result.findings[0].evidence.startswith("At depth 32")


@pytest.mark.parametrize(("power", "wrong"), [(0, ["blocks.*.*"]), (1, [])])
def test_over_depths_the_branches_are_judged_together(power, wrong):
    def build(depth):
        def forward(self, x):
            h = self.first(x)
            for block in self.blocks:
                h = h + block(h) / depth**power
            return self.head(F.layer_norm(h, (32,)))

        blocks = nn.ModuleList(real.mlp(32, 32, 32) for _ in range(depth))
        return own.Part(forward, first=nn.Linear(16, 32), blocks=blocks, head=nn.Linear(32, 4)), *classifier()[1:]

    assert [each.site for each in actlab.trial(build, over={"depth": [2, 4, 8]}).findings] == wrong


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"over": {"depth": [1, 2]}}, "at least three"),
        ({"over": {"dept": [1, 2, 3]}}, "Did you mean 'depth'"),
        ({"over": {"depth": ["a", "b", "c"]}}, "numbers over zero"),
        ({"over": {"depth": [4, 5, 6]}}, "at least twice"),
        ({"model": lambda width: classifier(), "over": {"width": [1, 2, 4]}}, "Does the builder use it"),
        ({"model": nn.Linear(4, 2), "inputs": torch.randn(8, 4), "loss": nn.MSELoss()}, "of the output alone"),
        ({"optimizer": "adan"}, "Did you mean 'adam'"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)}, "none of this model's"),
        ({"model": nn.Linear(4, 2), "inputs": torch.randn(8, 4)}, "needs a real loss"),
    ],
)
def test_bad_input_is_named(keys, message):
    with pytest.raises(actlab.ActlabError, match=message):
        actlab.trial(**{"model": classifier} | keys)


def test_the_command_answers_first_and_its_folder_opens(cli, here):
    (here / "net.py").write_text(NET)
    printed = cli("trial", "net.py:build", "--over", "width=32,64,128,256", "--out", "out").stdout
    direct, opened = actlab.trial("net.py:build", over={"width": [32, 64, 128, 256]}), actlab.load("out")
    assert printed.startswith("It learns") and (here / "out" / "scaling.png").exists()
    for name in ("learns", "rate", "rate_range", "carries_over", "findings", "rates", "scaling"):
        assert getattr(opened, name) == getattr(direct, name)


def test_probe_and_fix_point_to_a_trial_unless_a_fault_is_left(cli, here):
    (here / "net.py").write_text(NET)
    assert cli("fix", "net.py:build", "--no-plots").stdout.split()[-4:] == ["Try:", "actlab", "trial", "net.py:build"]
    results = [actlab.probe("net.py:build", args={"last": last}) for last in (False, True)]
    assert [proof_lines(each)[-1:] for each in results] == [["  Try: actlab trial net.py:build --arg last=False"], []]


def test_a_check_can_hold_a_model_to_learning(here):
    (here / "net.py").write_text(NET)
    keys = {"no_baseline": True, "accept": "loss_mismatch"}
    assert actlab.check("net.py:build", learns=True, **keys) and actlab.check(
        "net.py:build", args={"last": True}, **keys
    )
    assert "not_learning" in str(actlab.check("net.py:build", args={"last": True}, learns=True, **keys))
