"""Llama-shaped stacks, in actlab and as a PyTorch script: `python benchmarks/blocks.py [--avx2]`.

Each is a whole process with both passes. At width 4096 the script holds 0.9 GB of float32 weights for each layer.
"""

import os
import sys

from speed import ACTLAB, AVX2, best, timed

BLOCK = """
n = rms_norm(h)
a = h + linear(attention(linear(n), linear(n), linear(n), heads=width / 64, causal=true))
m = rms_norm(a)
a + linear(act(linear(m, 3 * width)) * linear(m, 3 * width), gain=1 / sqrt(2 * depth))
"""
KEYS = ("depth", "width", "tokens", "batch", "seeds")
SHAPES = [(8, 4096, 16, 2, 1), (24, 1024, 16, 2, 2), (12, 768, 128, 2, 1), (12, 256, 512, 2, 2), (100, 64, 8, 8, 8)]
MOST_FLOAT64_WEIGHTS = 10**9


def torch_script(dtype, depth, width, tokens, batch, seeds):
    """It takes no gradients of the weights, draws each only once, and measures only variances."""
    import torch
    import torch.nn.functional as F

    def linear(x, n=width, gain=1.0):
        return F.linear(x, torch.empty(n, x.shape[-1]).normal_(std=gain * (2 / (n + x.shape[-1])) ** 0.5))

    def block(h):
        n = F.rms_norm(h, (width,), eps=1e-5)
        q, k, v = (linear(n).unflatten(-1, (-1, 64)).transpose(1, 2) for _ in range(3))
        a = h + linear(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(-2))
        m = F.rms_norm(a, (width,), eps=1e-5)
        return a + linear(F.silu(linear(m, 3 * width)) * linear(m, 3 * width), gain=(2 * depth) ** -0.5)

    torch.set_default_dtype(getattr(torch, dtype))
    for _ in range(seeds):
        outputs = [torch.randn(batch, tokens, width, requires_grad=True)]
        for _ in range(depth):
            outputs.append(block(outputs[-1]))
        gradients = torch.autograd.grad(outputs[-1], outputs, torch.randn_like(outputs[-1]))
        print([each.detach().var().item() for each in (*outputs, *gradients)])


def ours(shape, *stacks):
    flags = [f"--{key}={value}" for key, value in zip(KEYS, shape, strict=True)]
    return [*ACTLAB, "compare", *stacks, "--block", BLOCK, *flags, "--no-plots"]


def row(shape):
    seconds, memory = best(ours(shape, "silu")), timed(ours(shape, "silu"), watch_memory=True)[1]
    cells = [*map(str, shape), f"{seconds:.2f} s", f"{memory:.0f} MB"]
    for dtype in ("float64", "float32"):
        fits = dtype == "float32" or 13 * shape[0] * shape[1] ** 2 < MOST_FLOAT64_WEIGHTS
        cells.append(f"{best([sys.executable, __file__, dtype, *map(str, shape)]) / seconds:.3g}x" if fits else "")
    return cells


def main():
    os.environ.update(AVX2 if "--avx2" in sys.argv else {})
    print("| Depth | Width | Tokens | Batch | Seeds | actlab | Memory | PyTorch, float64 | PyTorch, float32 |")
    print("|---" * 9 + "|")
    for shape in SHAPES:
        print("|", " | ".join(row(shape)), "|", flush=True)
    seconds, memory = timed(ours((32, 4096, 16, 2, 8), "gelu", "silu"), watch_memory=True)
    print(f"Depth 32 and width 4096, with two activations and 8 seeds: {seconds:.1f} s, {memory:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] in (["float32"], ["float64"]):
        torch_script(sys.argv[1], *map(int, sys.argv[2:7]))
    else:
        main()
