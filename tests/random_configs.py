"""Seeded configs of every sort that a user might ask about, and following the advice that each gets."""

import random
import shlex

import typer

import actlab
from actlab.cli.commands import make_app
from actlab.network.activations import CATALOGUE

ACTIVATIONS = [*(each.name for each in CATALOGUE), "x * sigmoid(1.7 * x)", "abs(x)", "-tanh(x)", "x + sin(x)^2"]
OPTIONAL = {
    "init": ["he", "lecun", "orthogonal", "torch_default", "he_uniform", "normal(0.02)", "tuned"],
    "gain": [0.5, 1.2, 2, 5],
    "bias_std": [0.1, 1],
    "bias_mean": [-1, 0.5],
    "norm": ["layer", "rms", "batch"],
    "dropout": [0.02, 0.1, 0.5],
    "residual": [0.1, 1, 1, 3],
    "batch": [1, 2, 4, 16, 64, 128],
    "seeds": [1, 3, 20],
    "seed": [7, 1000],
    "input_features": [1, 2, 10, 300],
    "input_mean": [1, 10],
    "input_std": [0.01, 100],
    "input_corr": [0.5, 0.9, 1],
    "gradients": [False],
    "engine": ["dense"],
}


def random_config(seed):
    generator = random.Random(seed)
    depth, width = generator.choice([2, 5, 10, 20, 50, 100, 200]), generator.choice([2, 4, 8, 16, 32, 32, 64, 64, 128])
    config = {"activations": [generator.choice(ACTIVATIONS)], "depth": depth, "width": width}
    if generator.random() < 0.1:
        config["width"] = [generator.choice([width, 2 * width]) for _ in range(depth - 1)] + [generator.choice([1, 10])]
    often = {"init": 0.6, "norm": 0.4, "dropout": 0.25, "residual": 0.25, "batch": 0.3}
    chosen = {key: values for key, values in OPTIONAL.items() if generator.random() < often.get(key, 0.1)}
    return config | {key: generator.choice(values) for key, values in chosen.items()}


def follow(command, folder):
    """The result of an advised command."""
    words = [*shlex.split(command)[1:], "--no-plots", "--json", "--workers", "1", "--out", str(folder)]
    typer.main.get_command(make_app(words)).main(words, standalone_mode=False)
    return actlab.load(folder)
