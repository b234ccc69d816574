"""Carrying out edits of initial values. It needs only PyTorch, since emitted code holds this very text."""

import functools
import math
import zlib
from typing import Any

import torch

_PLAIN: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever the defaults, so that draws are the same
_MOST_FACTORISED, _SCRAMBLES = 1024, 2
_AT_ONCE = 2**17  # numbers: few enough to stay in the cache


def named_parameters(model: Any, with_ties: bool = False) -> dict[str, Any]:
    """A Keras model's are named by their layers, without the containers that hold them for PyTorch."""
    found = model.named_parameters(remove_duplicate=False) if with_ties else model.named_parameters()
    return {name.rpartition("_torch_params.")[2]: each for name, each in found}


def _normal(shape: Any, seed: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **_PLAIN)


def _scrambled(rows: Any, seed: int, undo: bool = False) -> Any:
    """Turn each row in place by random signs and Hartley transforms, which cost far less than a dense rotation."""
    signs = torch.where(_normal((_SCRAMBLES, rows.shape[1]), seed) < 0, -1.0, 1.0).to(rows)
    for some in rows.split(max(1, _AT_ONCE // rows.shape[1])):
        for each in signs.flip(0) if undo else signs:
            waves = torch.fft.fft(some if undo else some.mul_(each), norm="ortho")
            torch.sub(waves.real, waves.imag, out=some)
            if undo:
                some.mul_(each)
    return rows


def _is_scrambled(size: int, kind: str) -> bool:
    return size > _MOST_FACTORISED and kind != "centred"


def _basis(seed: int, size: int, kind: str) -> Any:
    """Orthonormal columns, the same for one seed, and of mean 0 if `centred`."""
    if _is_scrambled(size, kind):
        return _scrambled(torch.eye(size, **_PLAIN), seed)
    noise = _normal((size, size), seed)
    if kind == "centred":
        noise = (noise - noise.mean(0))[:, :-1]
    frame, upper = torch.linalg.qr(noise)
    return frame * upper.diagonal().sign()


def _from_basis(onto: Any, seed: int, size: int, kind: str, basis: Any) -> Any:
    """The matrix that takes the columns of this seed's basis to those of `onto`, as many as both have."""
    if _is_scrambled(size, kind):
        return _scrambled(torch.nn.functional.pad(onto, (0, size - onto.shape[1])), seed, undo=True)
    out_of = basis(seed, size, kind)
    rank = min(onto.shape[1], out_of.shape[1])
    return onto[:, :rank] @ out_of[:, :rank].T


def _orthogonal(shape: Any, edit: dict[str, Any], basis: Any) -> Any:
    """Takes one basis to another: on a kernel's centre tap, or over all its taps. Mirrored units come in opposites."""
    values = torch.zeros(shape, **_PLAIN)
    target = values[(..., *(size // 2 for size in shape[2:]))] if edit["centre"] else values.flatten(1)
    input_signs, unit_signs = ((1, -1) if kind == "mirrored" else (1,) for kind in edit["bases"])
    size = edit["size"] / (len(input_signs) * len(unit_signs)) ** 0.5
    for block in target.chunk(edit["groups"]):
        units, inputs = block.shape[0] // len(unit_signs), block.shape[1] // len(input_signs)
        onto = basis(edit["seeds"][1], units, edit["bases"][1])
        product = _from_basis(onto, edit["seeds"][0], inputs, edit["bases"][0], basis)
        for rows, unit_sign in zip(block.split(max(1, units)), unit_signs, strict=False):
            for part, input_sign in zip(rows.split(max(1, inputs), 1), input_signs, strict=False):
                torch.mul(product, size * unit_sign * input_sign, out=part)
    return values


def _resized(old: Any, size: float) -> Any:
    """Squares are summed in float64 and the factor goes on in two halves, so that neither leaves the range."""
    lengths = (torch.linalg.vector_norm(each.double()).item() for each in old.reshape(-1).split(_AT_ONCE))
    half = (size / (math.hypot(*lengths) / old.numel() ** 0.5 or 1)) ** 0.5
    return (old * half).mul_(half)


def _new_values(old: Any, edit: dict[str, Any], basis: Any) -> Any:
    if edit["action"] == "mend":
        return old.nan_to_num(0, 0, 0)
    if edit["action"] == "resize":
        return _resized(old, edit["size"])
    if edit["action"] == "normal":
        seed = zlib.crc32(f"{edit['parameter']} {edit.get('rows')}".encode())
        return _normal(old.shape, seed).mul_(edit["size"])
    if edit["action"] == "orthogonal":
        return _orthogonal(old.shape, edit, basis)
    return edit["size"] * torch.ones(old.shape, **_PLAIN)


def _whole(parameter: Any) -> Any:
    return parameter.detach().full_tensor() if hasattr(parameter, "full_tensor") else parameter.detach()


def edited_values(parameters: dict[str, Any], edits: list[dict[str, Any]]) -> dict[str, Any]:
    """New tensors for the parameters that the edits change. The parameters themselves aren't touched."""
    values: dict[str, Any] = {}
    basis = functools.lru_cache(maxsize=2)(_basis)  # one layer's output basis is the next one's input basis
    for edit in edits:
        name = edit["parameter"]
        exact = torch.float64 if parameters[name].dtype is torch.float64 else torch.float32
        old = values[name] if name in values else _whole(parameters[name]).to("cpu", exact)
        old = old.transpose(0, 1) if edit.get("transposed") else old
        if rows := list(edit.get("rows") or ()):
            new = old.clone()
            new[rows] = _new_values(old[rows], edit, basis).to(old)
        else:
            new = _new_values(old, edit, basis).to(old)
        values[name] = (new.transpose(0, 1) if edit.get("transposed") else new).contiguous()
        if magnitude := edit.get("magnitude"):  # a weight norm keeps each unit's length apart from its direction
            shape = parameters[magnitude].shape
            values[magnitude] = values[name].double().square().sum_to_size(shape).sqrt()
            values[name] = torch.where(values[magnitude] > 0, values[name], 1.0)
    return {name: each.to(parameters[name].dtype).to(parameters[name].device) for name, each in values.items()}


def apply_edits(model: Any, edits: list[dict[str, Any]], shapes: dict[str, tuple[int, ...]]) -> None:
    """Make every edit, or none. `shapes` are those of the parameters that are edited."""
    parameters = named_parameters(model)
    for name, shape in shapes.items():
        if name not in parameters or tuple(parameters[name].shape) != tuple(shape):
            raise ValueError(f"the model doesn't match: it has no parameter {name} of shape {tuple(shape)}")
        if not parameters[name].requires_grad:
            raise ValueError(f"the model doesn't match: its {name} is frozen")
    values = edited_values(parameters, edits)
    before = {name: _whole(parameters[name]).clone() for name in values}
    try:
        _write(parameters, values)
    except BaseException:
        _write(parameters, before)
        raise


def _write(parameters: dict[str, Any], values: dict[str, Any]) -> None:
    with torch.no_grad():
        for name, each in values.items():
            if hasattr(target := parameters[name], "full_tensor"):  # it is spread over processes
                each = torch.distributed.tensor.distribute_tensor(each, target.device_mesh, target.placements)
            target.copy_(each)
