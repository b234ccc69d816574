"""Seeded configs whose block is a random formula, with branches of any width."""

import random

UNARY = [
    "act({})", "act({})", "sigmoid({})", "layer_norm({})", "rms_norm({})", "batch_norm({})", "dropout({}, 0.1)",
    "dropout({}, 0.1)", "alpha_dropout({}, 0.1)", "0.5 * {}", "1 / (2 + tanh({}))",
]  # fmt: skip


def random_signal(generator, width, widths, operations):
    """Return a formula for a signal of this width."""
    if operations < 1:
        return f"linear(h, {width})"

    def part(parts=1, width=width):
        return random_signal(generator, width, widths, (operations - 1) / parts)

    match generator.choice(["unary", "unary", "unary", "linear", "linear", "sum", "gate", "attention"]):
        case "unary":
            return generator.choice(UNARY).format(part())
        case "linear":
            return f"linear({part(width=generator.choice(widths))}, {width})"
        case "sum":
            return f"({part(2)} + {part(2)})"
        case "gate":
            return f"{part(2)} * {part(2)}"
    return f"attention({part(3)}, {part(3)}, {part(3)}, heads={generator.choice([1, 4])})"


def random_block_config(seed, scale=1):
    """Return the keys of a run. Its widest signal has about `scale` times 2**16 numbers."""
    generator = random.Random(seed)
    batch, tokens = generator.choice([2, 4, 8, 32]), generator.choice([1, 1, 2, 16])
    wide = scale * 2**16 // (batch * tokens)
    width = generator.choice([8, 32, 128])
    branch = random_signal(generator, wide, [width, min(wide // 4, 64), min(wide, 128)], generator.randint(1, 6))
    return {
        "activations": generator.choice([["tanh"], ["gelu"], ["relu", "silu", "x * sigmoid(x)"]]),
        "block": f"h + linear({branch})",
        "init": generator.choice(["xavier", "xavier", "orthogonal", "torch_default"]),
        "depth": generator.choice([1, 2, 5]),
        "width": width,
        "batch": batch,
        "tokens": tokens,
        "seeds": generator.choice([1, 3]),
        "gradients": generator.random() < 0.8,
    }
