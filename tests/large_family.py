"""Small networks that begin with large weights, which training hardly moves. Each comes from one seed."""

import random
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from trained_family import TASKS, Task, accuracy, digits, explained

ROWS = 1500  # of which the last third are held out
OPTIMISERS = {"adam": (torch.optim.Adam, (1e-3, 3e-3, 1e-2)), "sgd": (torch.optim.SGD, (1e-3, 1e-2, 0.1))}
DRAWS = {
    "normal": lambda values, std: nn.init.normal_(values, std=std),
    "uniform": lambda values, std: nn.init.uniform_(values, -std * 3**0.5, std * 3**0.5),
    "truncated": lambda values, std: nn.init.trunc_normal_(values, std=std, a=-2 * std, b=2 * std),
    "bfloat16": lambda values, std: values.copy_(nn.init.normal_(values, std=std).bfloat16()),
    "numpy": lambda values, std: values.copy_(torch.tensor(np.random.normal(0, std, values.shape))),
}


def mnist(classes):
    images, labels = digits()[:2]
    return images[:ROWS], labels[:ROWS] % classes


@cache
def small_digits(classes):
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:ROWS]
    return images[order].float().view(-1, 1, 8, 8) / 16, labels[order] % classes


def blobs(classes):
    labels = torch.randint(classes, (ROWS,))
    return torch.randn(classes, 20)[labels] + torch.randn(ROWS, 20), labels


def spirals(classes):
    labels, radii = torch.randint(classes, (ROWS,)), 0.2 + torch.rand(ROWS)
    angles = 4 * radii + 2 * torch.pi * (labels + 0.1 * torch.randn(ROWS)) / classes
    return radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), labels


def network(draw, sample, outputs):
    activation, width = draw.choice((nn.Tanh, nn.Tanh, nn.ReLU, nn.Sigmoid)), draw.choice((16, 32, 64, 128, 256))
    has_bias, layers = draw.random() < 0.85, [nn.Flatten()]
    if sample.ndim > 1 and draw.random() < 0.4:
        layers[:0] = nn.Conv2d(1, 8, 3, bias=has_bias), activation(), nn.Conv2d(8, 8, 3, 2, bias=has_bias), activation()
    inputs = nn.Sequential(*layers)(sample[None]).numel()
    for fan_in, units in pairwise([inputs] + [width] * draw.choice((1, 2, 3))):
        layers += [nn.Linear(fan_in, units, has_bias), activation()]
    return nn.Sequential(*layers, nn.Linear(width, outputs, has_bias))


@dataclass
class Case:
    """A model with its data, and the rows that `fix` is given."""

    description: str
    model: nn.Module
    task: Task
    inputs: torch.Tensor
    targets: torch.Tensor
    given: slice

    def loss(self, output, rows):
        return self.task.loss(output, self.targets[rows])

    def problem(self):
        return self.inputs[self.given], lambda output: self.loss(output, self.given)

    @torch.no_grad()
    def score(self, model):
        return self.task.score(model(self.inputs[-ROWS // 3 :]), self.targets[-ROWS // 3 :])

    @property
    def has_learned(self):
        """Whether it has come a fifth of the way from chance to a perfect score."""
        return self.score(self.model) > self.task.chance + (1 - self.task.chance) / 5


@torch.no_grad()
def fresh(seed, law="normal"):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    np.random.seed(seed)
    data, kind = (
        draw.choice((mnist, small_digits, blobs, spirals)),
        draw.choice(("classes", "classes", "logit", "value")),
    )
    classes = 2 if kind == "logit" else draw.choice((2, 3, 5, 10))
    inputs, labels = data(classes)
    task, targets = {
        "classes": (Task(classes, None, F.cross_entropy, accuracy, 1 / classes), labels),
        "logit": (TASKS["parity"], labels.float()[:, None]),
        "value": (Task(1, None, F.mse_loss, explained, 0.0), labels.float()[:, None]),
    }[kind]
    model, std = network(draw, inputs[0], task.outputs), draw.choice((0.5, 1, 1, 2, 3))
    biases = draw.choice(("drawn", "drawn", "zero", "default"))
    for parameter in model.parameters():
        if parameter.ndim > 1 or biases == "drawn":
            DRAWS[law](parameter, std)
        elif biases == "zero":
            parameter.zero_()
    size = draw.choice((16, 32, 64, 128, 256))
    given = draw.choice((slice(size), slice(-size, None)))
    shape = f"{len(model) // 2} layers of {model[-2]}, {law} {std}, {biases} biases"
    return Case(f"{seed} {data.__name__} {classes} {kind}, {shape}", model, task, inputs, targets, given)


@torch.no_grad()
def fit_the_head(case, rows):
    """Solve for the head by least squares, with a little ridge, and leave the other layers as they were drawn."""
    head, targets = case.model[-1], case.targets[rows]
    if case.task.score is not explained:
        targets = 2.0 * (F.one_hot(targets) if targets.ndim == 1 else targets) - 1
    features = case.model[:-1](case.inputs[rows]).double()
    features = features if head.bias is None else F.pad(features, (0, 1), value=1)
    gram = features.T @ features
    solution = torch.linalg.solve(
        gram + 1e-4 * gram.diag().mean() * torch.eye(len(gram)), features.T @ targets.double()
    )
    head.weight.copy_(solution[: head.in_features].T)
    if head.bias is not None:
        head.bias.copy_(solution[-1])


def trained(seed, law="normal"):
    case, draw = fresh(seed, law), random.Random(-seed - 0.5)
    name = draw.choice(("adam", "adam", "adam", "sgd", "sgd", "least squares"))
    case.description += f", {name}"
    if name == "least squares":
        fit_the_head(case, slice(2 * ROWS // 3))
        return case
    make, rates = OPTIMISERS[name]
    optimizer = make(case.model.parameters(), rate := draw.choice(rates))
    for rows in torch.randint(2 * ROWS // 3, (steps := draw.choice((100, 300, 600)), 32)):
        optimizer.zero_grad()
        case.loss(case.model(case.inputs[rows]), rows).backward()
        optimizer.step()
    optimizer.zero_grad()
    case.description += f" for {steps} steps at {rate}"
    return case
