"""Training loops that know nothing of actlab: broken ones, each with its finding and first step, and sound ones."""

import copy
import functools
import math

import torch
import torch.nn.functional as F
from real_models import mlp
from torch import nn, optim

BROKEN, SOUND = [], []
TEACHER = torch.randn(16, 4, generator=torch.Generator().manual_seed(1))


def broken(kind, step=None, site=None):
    return lambda loop: BROKEN.append((loop, kind, step, site)) or loop


def sound(loop):
    SOUND.append(loop)
    return loop


def batches(steps, size=32):
    for x in torch.randn(steps, size, 16):
        yield x, (x @ TEACHER).argmax(1)


def network(*more, activation=nn.ReLU):
    torch.manual_seed(0)
    return mlp(16, 48, 48, 4, activation=activation).extend(more)


def fit(model, optimiser, steps=80, loss=F.cross_entropy, before=None, after=None, data=None):
    for step, (x, y) in enumerate(data or batches(steps)):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        if before:
            before(step)
        optimiser.step()
        if after:
            after(step)
    return model


def adam(model, rate=3e-3, **options):
    return optim.Adam(model.parameters(), rate, **options)


def regression(output, y):
    return F.mse_loss(output, F.one_hot(y, 4).to(output))


@broken("stale_gradients", 31)
def zeroing_stops():
    optimiser = optim.RMSprop((model := network()).parameters(), 1e-3)
    for step, (x, y) in enumerate(batches(50)):
        if step <= 30:
            optimiser.zero_grad(set_to_none=False)
        regression(model(x), y).backward()
        optimiser.step()


@broken("stale_gradients", 1)
def updated_by_hand_and_never_zeroed():
    model = network()
    for x, y in batches(20):
        F.cross_entropy(model(x), y).backward()
        for each in model.parameters():
            each.data -= 0.01 * each.grad


@broken("lost_gradients", 0)
def zeroed_before_the_step():
    optimiser = adam(model := network())
    fit(model, optimiser, 20, before=lambda step: optimiser.zero_grad())


@broken("lost_gradients")
def zeroed_within_the_accumulation():
    optimiser = adam(model := network())
    for index, (x, y) in enumerate(batches(60), 1):
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if index % 3 == 0:
            optimiser.step()


@broken("never_updated", 0, "0.weight")
def no_step():
    model = network()
    for x, y in batches(25):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()


@broken("never_updated", 0, "0.weight")
def optimiser_of_an_earlier_model():
    fit(network(), adam(network()), 25)


@broken("never_updated", 0, "0.weight")
def encoder_left_out():
    encoder, head = network(nn.ReLU()), nn.Linear(4, 4)
    fit(lambda x: head(encoder(x)), adam(head), 50)


@broken("no_gradient", 0)
def no_backward():
    optimiser = adam(model := network())
    for x, y in batches(20):
        F.cross_entropy(model(x), y)
        optimiser.step()


@broken("rate_vanished", 30)
def schedule_ends_early():
    schedule = optim.lr_scheduler.LinearLR(optimiser := adam(model := network(), 1e-3), 1, 0, 30)
    fit(model, optimiser, after=lambda step: schedule.step())


@broken("rounded_updates", 0)
def small_updates_in_bfloat16():
    model = network().bfloat16()
    fit(lambda x: model(x.bfloat16()), optim.SGD(model.parameters(), 1e-3), 20)


@broken("epsilon_dominates", 0)
def tiny_loss():
    fit(model := network(), adam(model, 1e-3), 50, lambda output, y: 1e-9 * regression(output, y))


@broken("decay_dominates", 0)
def heavy_decay():
    fit(model := network(), adam(model, weight_decay=1.0), 50)


def scaled(loss=F.cross_entropy, unscales=True, steps=40, **options):
    optimiser, scaler = adam(model := network(), **options), torch.amp.GradScaler("cpu", 2.0**20)
    for x, y in batches(steps):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(model(x), y)
        scaler.scale(value).backward()
        if unscales:
            scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimiser)
        scaler.update()
    return model


@broken("clipped_away")
def clipped_while_scaled():
    scaled(unscales=False, fused=True)


@broken("skipped_steps")
def scale_collapses():
    def loss(output, y):
        output.register_hook(lambda gradient: gradient / 0)
        return F.cross_entropy(output, y)

    scaled(loss)


@broken("eval_mode", 21, "5")
def left_in_eval():
    fit(model := network(nn.Dropout(0.1)), adam(model), 40, after=lambda step: step == 20 and model.eval())


def spoilt(which):
    data = [(x, F.one_hot(y, 4).float()) for x, y in batches(40)]
    data[27][which][3, 2] = math.nan
    return fit(model := network(), adam(model), loss=F.mse_loss, data=data)


@broken("undefined", 27, "input")
def nan_in_a_batch():
    spoilt(0)


@broken("undefined", 27, ":mse_loss")
def nan_in_the_targets():
    spoilt(1)


@broken("undefined", 23, ":sqrt")
def root_of_zero():
    offsets = iter([1] * 23 + [0] * 7)
    fit(model := network(), adam(model), 30, lambda z, y: regression(z, y) + (0 * z.sum() + next(offsets)).sqrt())


@broken("overflow", 0, "0.weight")
def adam_in_float16():
    model = network().half()
    fit(lambda x: model(x.half()).float(), adam(model), 10)


@broken("rate_too_high")
def runs_away():
    fit(model := network(), optim.SGD(model.parameters(), 5.0), 50, regression)


@broken("rate_too_high")
def runs_away_past_dead_units():
    model = network()
    model[0].bias.data -= 100
    fit(model, optim.SGD(model.parameters(), 50.0), 50, regression)


@broken("rate_too_low", 0)
def hardly_moves():
    fit(model := network(), optim.SGD(model.parameters(), 1e-6), 50)


@broken("dead_units")
def relus_die():
    fit(model := network(), adam(model, 0.5), 60, regression)


@broken("saturated")
def tanh_saturates():
    fit(model := network(activation=nn.Tanh), adam(model, 1.0), 60, regression)


@broken("loss_spike", 121, "2.weight")
def one_layer_leaps():
    def leap(step):
        if step == 120:
            model[2].weight.data.normal_(std=0.5)
            optimiser.param_groups[0]["lr"] = 1e-4

    optimiser = adam(model := network())
    fit(model, optimiser, 180, after=leap)


@broken("not_learning", 0)
def labels_apart():
    fit(model := network(), adam(model), data=[(x, y.roll(1)) for x, y in batches(220)])


@broken("not_learning", 0)
def labels_apart_under_a_loss_by_hand():
    def loss(logits, y):
        return -(F.one_hot(y, 4) * logits.log_softmax(1)).sum(1).mean()

    fit(model := network(), adam(model), loss=loss, data=[(x, y.roll(1)) for x, y in batches(220)])


@broken("loss_mismatch", 0, "5")
def relu_on_logits():
    fit(model := network(nn.ReLU()), adam(model), 5)


@sound
def scaled_and_clipped():
    return scaled()


@sound
def dropout_and_batch_norm():
    return fit(model := network(nn.BatchNorm1d(4), nn.Dropout(0.1)), adam(model), 60)


@sound
def restarts():
    schedule = optim.lr_scheduler.CosineAnnealingWarmRestarts(optimiser := adam(model := network(), 1e-2), 60)
    return fit(model, optimiser, 150, after=lambda step: schedule.step())


@sound
def long_accumulation():
    optimiser = adam(model := network())
    for index, (x, y) in enumerate(batches(384, 4), 1):
        F.cross_entropy(model(x), y).backward()
        if index % 48 == 0:
            optimiser.step()
            model.zero_grad()
    return model


@sound
def updated_by_hand():
    model = network()
    for x, y in batches(60):
        F.cross_entropy(model(x), y).backward()
        for each in model.parameters():
            each.data -= 0.2 * each.grad
            each.grad.data.zero_()
    return model


@sound
def adversarial_examples():
    model = network()

    def attacked():
        for x, y in batches(30):
            for _ in range(3):
                model.zero_grad()
                F.cross_entropy(model(x.requires_grad_()), y).backward()
                x = x.detach() + 0.01 * x.grad.sign()
            yield x, y

    return fit(model, adam(model), data=attacked())


@sound
def adversaries():
    critic, generator = network(), mlp(8, 32, 16)
    first, second = adam(critic), adam(generator)
    for x, _ in batches(220):
        fake = generator(torch.randn(32, 8))
        first.zero_grad()
        labels = torch.arange(64).lt(32).float()
        F.binary_cross_entropy_with_logits(critic(torch.cat([x, fake.detach()]))[:, 0], labels).backward()
        first.step()
        second.zero_grad()
        F.softplus(-critic(fake)[:, 0]).mean().backward()
        second.step()
    return generator


@sound
def teacher_that_is_not_frozen():
    teacher = copy.deepcopy(model := network()).eval()
    teacher[4].weight.data *= 10
    return fit(model, adam(model), data=((x, teacher(x)) for x, _ in batches(60)), loss=F.mse_loss)


@sound
def thawed_later_for_a_second_optimiser():
    model = network()
    model[:4].requires_grad_(False)
    fit(model, adam(model[4]), 45)
    return fit(model.requires_grad_(), adam(model), 45)


@sound
def two_optimisers_in_one_model():
    rest = optim.SGD((model := network())[4].parameters(), 0.1)
    return fit(model, adam(model[:4]), 60, after=lambda step: (rest.step(), rest.zero_grad()))


@sound
def closures():
    optimiser, (x, y) = optim.LBFGS((model := network()).parameters(), 0.1, 4), next(batches(1, 128))

    def closure():
        optimiser.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for _ in range(12):
        optimiser.step(closure)
    return model


@sound
def new_task():
    fit(model := network(), optimiser := adam(model), 100)
    return fit(model, optimiser, data=[(x, 3 - y) for x, y in batches(80)])


@sound
def policy_gradient():
    def loss(logits, y):
        policy = torch.distributions.Categorical(logits=logits)
        action = policy.sample()
        return -(policy.log_prob(action) * ((action == y).float() - 0.25)).mean()

    return fit(model := network(), adam(model, 1e-4), 220, loss)


@sound
def checkpointed_attention():
    model = nn.Sequential(nn.Unflatten(1, (2, 8)), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    model.extend([nn.Flatten(), nn.Linear(16, 4)])
    fit(functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False), adam(model), 25)
    return model
