"""Draws a convolution, a pooling, an interpolation, an unfold or a fold.

Each gives exact results on small whole numbers, so that values can be compared bit for bit.
"""

import random

import torch


def draw(rng: random.Random, name: str, t: torch.Tensor) -> str:
    """An expression that applies a window op to the variable `name`, whose value is `t`.

    A plain tensor may refuse it, as it does a window that is longer than its dim.
    """
    extra = max(t.ndim - 5, 0)  # no window op takes more dims
    source, t = (f"{name}.flatten(0, {extra})", t.flatten(0, extra)) if extra else (name, t)
    ndim = rng.randint(max(t.ndim, 3), max(t.ndim, 4))
    shape = (1,) * (ndim - t.ndim) + tuple(t.shape)
    operand = source + "".join([".unsqueeze(0)"] * (ndim - t.ndim))
    makers = [_convolution, _convolution, _pooling, _interpolation]
    return rng.choice(makers + [_columns] * (ndim == 4))(rng, name, operand, shape)


def _window(rng: random.Random, lengths: tuple[int, ...]) -> tuple[list[int], ...]:
    """A kernel size, a stride, a padding and a dilation."""
    kernel = [rng.randint(1, max(min(n, 3), 1)) for n in lengths]
    dilation = [rng.choice([1, 1, 2]) for _ in lengths]
    padding = [rng.randint(0, d * (k - 1)) for k, d in zip(kernel, dilation, strict=True)]
    return kernel, [rng.randint(1, 3) for _ in lengths], padding, dilation


def _convolution(rng: random.Random, name: str, x: str, shape: tuple[int, ...]) -> str:
    kernel, stride, padding, dilation = _window(rng, shape[2:])
    channels, per_group = shape[1], rng.randint(1, 2)
    groups = rng.choice([1, max(channels, 1)])
    bias = rng.choice(["None", f"like({name}, ({groups * per_group},))"])
    options = f"{bias}, {stride=}, {padding=}, {dilation=}, {groups=}"
    if rng.random() < 0.3:
        weight = (channels, per_group, *kernel)
        return f"F.conv_transpose{len(kernel)}d({x}, like({name}, {weight}), {options})"
    weight = (groups * per_group, channels // groups, *kernel)
    return f"F.conv{len(kernel)}d({x}, like({name}, {weight}), {options})"


def _pooling(rng: random.Random, name: str, x: str, shape: tuple[int, ...]) -> str:
    dims, kernel, stride = len(shape) - 2, rng.randint(1, 4), rng.randint(1, 3)
    padding, ceil_mode = rng.randint(0, kernel // 2), rng.random() < 0.3
    options = f"{kernel}, {stride=}, {padding=}, {ceil_mode=}"
    if rng.random() < 0.5:
        return f"F.max_pool{dims}d({x}, {options})"
    if dims > 1:
        return f"F.avg_pool{dims}d({x}, {options}, divisor_override={rng.choice([1, 2])})"
    return f"F.avg_pool1d({x}, {rng.choice([2, 4])}, {stride=}, padding={rng.randint(0, 1)})"


def _interpolation(rng: random.Random, name: str, x: str, shape: tuple[int, ...]) -> str:
    if rng.random() < 0.5:
        mode = ("linear", "bilinear", "trilinear")[min(len(shape), 5) - 3]
        return f"F.interpolate({x}, scale_factor=2, {mode=})"
    size, mode = [rng.randint(1, 12) for _ in shape[2:]], rng.choice(["nearest", "nearest-exact"])
    return f"F.interpolate({x}, {size}, {mode=})"


def _columns(rng: random.Random, name: str, x: str, shape: tuple[int, ...]) -> str:
    kernel, stride, padding, dilation = _window(rng, shape[2:])
    options = f"{kernel}, {dilation=}, {padding=}, {stride=}"
    columns = f"F.unfold({x}, {options})"
    return rng.choice([columns, f"F.fold({columns}, {shape[2:]}, {options})"])
