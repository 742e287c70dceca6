"""Group norm. Torch gathers any shard but that of the batch, whose gradient 2.13 gets wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._torch.patches import Handler, Op, untraced
from .calls import Call, can_serve, local_as, result
from .checks import rehearse
from .normalization import Normalization, normalize, normalize_backward
from .pool import Pool, accumulator, mesh_dims_cutting

aten = torch.ops.aten
Tensor = torch.Tensor


def handlers() -> dict[Op, Handler]:
    return {
        aten.native_group_norm.default: _forward,
        aten.native_group_norm_backward.default: _backward,
    }


@dataclass(frozen=True)
class _Groups(Pool):
    """Pools runs of `width` channels too. Each channel on this rank gets its run's statistic."""

    channels: Tensor  # the indices of those that this rank holds
    groups: int
    width: int

    def averages(self, *local_sums: Tensor) -> Sequence[Tensor]:
        sums = torch.stack(local_sums).flatten(2)
        every_channel = sums.new_zeros(*sums.shape[:2], self.groups * self.width)
        every_channel = every_channel.index_copy(2, self.channels, sums)
        totals = self.all_reduce(every_channel.unflatten(2, (self.groups, self.width)).sum(3))
        return [self.per_channel(total / self.count) for total in totals]

    def per_channel(self, per_group: Tensor) -> Tensor:
        spread = per_group.index_select(1, self.channels // self.width)
        return spread.view(*spread.shape, *[1] * len(self.dims))


@untraced
def _forward(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(op, args, kwargs)
    if call.suits_kernel() or not can_serve(call["input"]):
        return call.run_stock()
    rehearse(op, call["input"], call["weight"], call["bias"], 1, 1, 1, 1, 1e-5)
    norm = Normalization(call)
    source, groups, local = norm.source, call["group"], norm.local("input")
    weight, bias = norm.packed("weight", 1), norm.packed("bias", 1)
    if _is_local(norm, local):
        output, *saved = op(_dense(norm, local), weight, bias, *_sizes(local), groups, call["eps"])
    else:
        pool = _pool(norm)
        mean, variance = pool.moments(local)
        rstd = (variance + call["eps"]).rsqrt()
        output = normalize(local, mean, rstd, weight, bias)
        saved = [_per_group(norm, pool, statistic) for statistic in (mean, rstd)]
    placements, size = norm.placements_of([0]), [source.shape[0], groups]
    return norm.like_input(output), *(result(piece, source, placements, size) for piece in saved)


@untraced
def _backward(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = Call(op, args, kwargs)
    if call["input"].numel() == 0:  # Torch 2.13 has no rule to leave this to.
        return _zero_gradients(call)
    if not can_serve(call["input"]):
        return call.run_stock()
    norm = Normalization(call)
    grad, local, weight = norm.local("grad_out"), norm.local("input"), norm.packed("weight", 1)
    saved = norm.packed("mean", 0), norm.packed("rstd", 0)
    if _is_local(norm, local):
        operands = _dense(norm, grad), _dense(norm, local), *saved, weight
        return norm.gradients(op(*operands, *_sizes(local), call["group"], call["output_mask"]))
    pool = _pool(norm)
    mean, rstd = (pool.per_channel(piece).to(accumulator(local.dtype)) for piece in saved)
    return norm.gradients(normalize_backward(pool, grad, local, mean, rstd, weight))


def _zero_gradients(call: Call) -> tuple[Tensor | None, ...]:
    source, weight = call["input"], call["weight"]
    affine = source if weight is None else weight
    zeros = torch.zeros_like(source), *(affine.new_zeros(source.shape[1]) for _ in range(2))
    return tuple(t if keep else None for t, keep in zip(zeros, call["output_mask"], strict=True))


def _is_local(norm: Normalization, local: Tensor) -> bool:
    """Whether this rank has whole samples, on which torch's kernel can run."""
    return local.numel() > 0 and not mesh_dims_cutting(norm.spec, range(1, local.ndim))


def _sizes(local: Tensor) -> tuple[int, int, int]:
    return local.shape[0], local.shape[1], math.prod(local.shape[2:])


def _dense(norm: Normalization, local: Tensor) -> Tensor:
    """Torch's kernel takes the memory order for granted, and only the CPU's knows a second one."""
    return norm.for_kernel(local) if local.is_cpu else local.contiguous()


def _pool(norm: Normalization) -> _Groups:
    source, groups = norm.source, norm.call["group"]
    channels, width = source.shape[1], source.shape[1] // groups
    indices = torch.arange(channels, device=source.device)
    every = result(indices, source, norm.placements_of([]), [channels])
    return _Groups(
        source.device_mesh,
        mesh_dims_cutting(norm.spec, range(1, source.ndim)),
        tuple(range(2, source.ndim)),
        width * math.prod(source.shape[2:]),
        local_as(every, norm.placements_of([1])),
        groups,
        width,
    )


def _per_group(norm: Normalization, pool: _Groups, per_channel: Tensor) -> Tensor:
    """The statistics of all groups, even of those that have no channel on this rank."""
    source = norm.source
    mine = result(per_channel.flatten(1), source, norm.placements_of([0, 1]), source.shape[:2])
    return local_as(mine, norm.placements_of([0]))[:, :: pool.width]
