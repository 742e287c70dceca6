"""Max and average pooling, and their gradients.

Forward, a rank fetches the elements under its windows. Backward, it finds the gradient of those
elements, and adds that to the pieces of the ranks that hold them.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..._torch.patches import Handler, Op
from ...runtime import specs
from ...sharding.layout import Layout
from ...sharding.plan.halos import Window
from .calls import Call, memory_format_of, rehearse, serve, shortened
from .pieces import Halo, Passage, Result, Widths, crop, order_of, pad, widths
from .placing import (
    cut_dims,
    following,
    owned_ranges,
    stock_placements,
    suits_stock_rule,
)

_NAMES = ("avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
_DIMS = {
    getattr(torch.ops.aten, name.format(dims) + suffix).default: dims
    for name in _NAMES
    for dims in (2, 3)
    for suffix in ("", "_backward")
}


def handlers() -> dict[Op, Handler]:
    forward, backward = (serve(plan, suits_stock_rule) for plan in (_plan_forward, _plan_backward))
    return {op: backward if "backward" in op.name() else forward for op in _DIMS}


class _Kernel(NamedTuple):
    """How a rank runs torch's kernel on its block."""

    arguments: tuple[Any, ...]
    surplus: Widths
    block: Layout
    lengths: tuple[int, ...]  # of the pooled dims of the whole input
    corner: int  # the flat index, in those, of the block's first element

    def global_indices(self, indices: torch.Tensor) -> torch.Tensor:
        indices = _renumbered(indices, self.block.size[-len(self.lengths) :], self.lengths)
        return indices + self.corner if self.corner else indices

    def local_indices(self, indices: torch.Tensor) -> torch.Tensor:
        indices = indices - self.corner if self.corner else indices
        return _renumbered(indices, self.lengths, self.block.size[-len(self.lengths) :])


class _Forward(NamedTuple):
    input: Passage
    kernel: _Kernel | None  # None on a rank that owns no windows
    values: Result
    indices: Result | None

    def run(self, op: Op, x: torch.Tensor) -> Any:
        x, kernel = self.input.take(x), self.kernel
        if self.indices is None:
            pooled = crop(op(x, *kernel.arguments), kernel.surplus) if kernel else None
            return self.values.wrap(self.values.zeros(x) if pooled is None else pooled)
        if kernel is None:
            values = self.values.zeros(x)
            indices = values.long()
        else:
            values, indices = op(x, *kernel.arguments)
            values = crop(values, kernel.surplus)
            indices = kernel.global_indices(crop(indices, kernel.surplus))
        return self.values.wrap(values), self.indices.wrap(indices)


class _Backward(NamedTuple):
    grad: Passage
    indices: Passage | None
    kernel: _Kernel | None
    back: Passage
    result: Result

    def run(self, op: Op, grad: torch.Tensor, _: torch.Tensor, indices: Any = None) -> DTensor:
        grad, kernel = self.grad.take(grad), self.kernel
        indices = self.indices and self.indices.take(indices)
        if kernel is None:
            return self.back.add_up(None, self.result, grad)
        last = () if indices is None else (pad(kernel.local_indices(indices), kernel.surplus),)
        x = grad.new_empty_strided(kernel.block.size, kernel.block.stride)  # only its size is read
        block = op(pad(grad, kernel.surplus), x, *kernel.arguments, *last)
        del x
        return self.back.add_up(block, self.result, grad)


def _plan_forward(call: Call) -> _Forward:
    x, is_max = call.named["self"], "max" in call.op.name()
    size, memory_format = rehearse(call, lambda: _shrunk(call))
    windows, stock = _windows(call, size), stock_placements(call)
    placements = stock or following(x, size, _DIMS[call.op], windows, linear=not is_max)
    values = Result.of(x, size, placements, memory_format)
    indices = values._replace(
        spec=specs.with_layout(values.spec, specs.layout_in(values.spec), torch.int64)
    )
    halo, kernel = _geometry(call, windows, values)
    passage = Passage.of(x, placements, memory_format, halo, by_torch=bool(stock))
    return _Forward(passage, kernel, values, indices if is_max else None)


def _plan_backward(call: Call) -> _Backward:
    grad, x, indices = call.named["grad_output"], call.named["self"], call.named.get("indices")
    windows, stock = _windows(call, grad.shape), stock_placements(call)
    placements = stock or following(x, x.shape, _DIMS[call.op], windows)
    memory_format = memory_format_of(specs.layout_in(x))
    result = Result.of(x, x.shape, placements, memory_format)
    halo, kernel = _geometry(call, windows, Result.of(grad, grad.shape, placements, memory_format))
    return _Backward(
        Passage.of(grad, placements, memory_format, by_torch=bool(stock)),
        indices and Passage.of(indices, specs.settled(placements), by_torch=bool(stock)),
        kernel,
        Passage.of(result.spec, placements, memory_format, halo),
        result,
    )


def _windows(call: Call, size: Sequence[int]) -> dict[int, Window]:
    """By dim. Adaptive max pooling has none that a halo could serve."""
    if "kernel_size" not in call.named:
        return {}
    x, dims = call.named["self"], _DIMS[call.op]
    kernel, dilation = call.each_dim("kernel_size", dims), call.each_dim("dilation", dims)
    stride, padding = call.each_dim("stride", dims, kernel), call.each_dim("padding", dims, (0,))
    return {
        dim: Window(x.shape[dim], size[dim], d * (k - 1) + 1, s, p)
        for dim, k, d, s, p in zip(
            range(x.ndim - dims, x.ndim), kernel, dilation, stride, padding, strict=True
        )
    }


def _geometry(call: Call, windows: dict[int, Window], own: Result) -> tuple[Halo, _Kernel | None]:
    x, dims = call.named["self"], _DIMS[call.op]
    cut = cut_dims(own, dims)
    frames = {
        dim: windows[dim].clipped_frame(span, call.named["ceil_mode"])
        for dim, span in owned_ranges(own, cut).items()
    }
    halo = Halo({dim: windows[dim].under for dim in cut}, frames)
    if own.local_size is None or own.is_empty:
        return halo, None
    padding = [frames.get(dim, window).padding for dim, window in windows.items()]
    pooled = range(x.ndim - dims, x.ndim)
    lengths = [len(frames[dim].block) if dim in frames else x.shape[dim] for dim in pooled]
    return halo, _Kernel(
        call.plain_arguments(padding=padding) if frames else call.plain_arguments(),
        widths({dim: frame.surplus for dim, frame in frames.items()}, x.ndim),
        Layout.dense([*own.local_size[:-dims], *lengths], order_of(own.memory_format, x.ndim)),
        tuple(x.shape[-dims:]),
        sum(frame.block.start * prod(x.shape[dim + 1 :]) for dim, frame in frames.items()),
    )


def _renumbered(indices: torch.Tensor, old: Sequence[int], new: Sequence[int]) -> torch.Tensor:
    """Flat indices into a box of size `old`, as indices into one of size `new`."""
    for at in range(1, len(old)):
        if old[at] != new[at]:
            indices = indices + indices // prod(old[at:]) * (
                (new[at] - old[at]) * prod(old[at + 1 :])
            )
    return indices


def _shrunk(call: Call) -> Call:
    x, dims = call.named["self"], _DIMS[call.op]
    if windows := _windows(call, x.shape):
        longest = [window.extent + window.stride for window in windows.values()]
        return call._replace(named=call.named | {"self": shortened(x, longest)})
    small = {
        "self": shortened(x, [2] * dims),
        "output_size": [min(n, 2) for n in call.named["output_size"]],
    }
    return call._replace(named=call.named | small)
