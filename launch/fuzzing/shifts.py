"""Draws pads, rolls, flips and joins."""

import random

import torch


def draw(rng: random.Random, name: str, t: torch.Tensor) -> str:
    """An expression that applies one such op to the variable `name`, whose value is like `t`."""
    makers = [_stack, _new] + [_pad, _pad, _roll, _flip, _cat, _cat] * bool(t.ndim and t.numel())
    return rng.choice(makers)(rng, name, t)


def _pad(rng: random.Random, name: str, t: torch.Tensor) -> str:
    mode = rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    count = rng.randint(1, min(t.ndim, 3))
    widths = []
    for n in reversed(t.shape[-count:]):
        cut = rng.randrange(n) if rng.random() < 0.25 else 0
        # Torch wraps what is left after a cut, and reads unset memory if that is too short.
        most = {"reflect": n - 1, "circular": n - cut}.get(mode, n + 1)
        pair = [-cut or rng.randint(0, most), rng.randint(0, most)]
        widths += rng.sample(pair, 2)
    if mode == "constant":
        return f"F.pad({name}, {widths}, value={rng.choice([0, 7])})"
    if t.ndim > count + 2:
        name += f".flatten(0, {t.ndim - count - 2})"
    return f"F.pad({name}{'[None]' * (t.ndim == count)}, {widths}, {mode!r})"


def _roll(rng: random.Random, name: str, t: torch.Tensor) -> str:
    if rng.random() < 0.2:
        return f"{name}.roll({rng.randint(-t.numel(), t.numel())})"
    dims = rng.choices(range(-t.ndim, t.ndim), k=rng.randint(1, 2))
    return f"{name}.roll({[rng.choice([-5, -1, 0, 1, 2, 13]) for _ in dims]}, {dims})"


def _flip(rng: random.Random, name: str, t: torch.Tensor) -> str:
    return f"{name}.flip({rng.sample(range(t.ndim), rng.randint(1, t.ndim))})"


def _cat(rng: random.Random, name: str, t: torch.Tensor) -> str:
    dim = rng.randrange(t.ndim)
    cut, before = rng.randint(0, t.shape[dim]), ":, " * dim
    pieces = [name, f"{name} * 2", f"{name}[{before}{cut}:]", f"{name}[{before}:{cut}]"]
    pieces.append(f"{name}.new_ones({[*t.shape[:dim], cut, *t.shape[dim + 1 :]]})")
    return f"torch.cat([{', '.join(rng.choices(pieces, k=rng.randint(1, 3)))}], {dim})"


def _stack(rng: random.Random, name: str, t: torch.Tensor) -> str:
    pieces = [name, f"{name} * 2", f"{name}.new_ones({list(t.shape)})"]
    if t.ndim > 1 and t.shape[-1] == t.shape[-2]:
        pieces.append(f"{name}.mT")
    chosen = ", ".join(rng.choices(pieces, k=rng.randint(1, 3)))
    return f"torch.stack([{chosen}], {rng.randint(0, t.ndim)})"


def _new(rng: random.Random, name: str, t: torch.Tensor) -> str:
    size = [rng.choice([n, n, 1, n + 3]) for n in t.shape]
    return f"{name}.new_full({size}, 5) + {name}.new_zeros({size})"
