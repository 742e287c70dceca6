"""Interpolation and adaptive average pooling, and their gradients.

Each is a linear map. Interpolation *pulls*: a rank fetches what its part of the result needs.
Adaptive pooling, whose windows may be far wider than a shard, *pushes*: a rank pools what it holds,
and adds that to the result. The gradient of each is the other way round.
"""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..._torch.patches import Handler, Op
from ...runtime import specs
from ...runtime.specs import Spec
from ...sharding.plan.halos import Frame
from .calls import Call, memory_format_of, rehearse, serve, shortened
from .pieces import Halo, Passage, Result, Widths, crop, new_empty, pad, widths
from .placing import cut_dims, following, owned_ranges, stock_placements, suits_stock_rule
from .taps import Averaging, Resizing, Sampling

_LINEAR = {"upsample_linear1d": 1, "upsample_bilinear2d": 2, "upsample_trilinear3d": 3}
_NEAREST = {f"upsample_nearest{n}d": n for n in (1, 2, 3)}
_NEAREST_EXACT = {f"_upsample_nearest_exact{n}d": n for n in (1, 2, 3)}
_WIDE = {"upsample_bicubic2d": 2, "_upsample_bilinear2d_aa": 2, "_upsample_bicubic2d_aa": 2}
INTERPOLATIONS = _LINEAR | _NEAREST | _NEAREST_EXACT | _WIDE  # with the dims that each resizes
_AVERAGES = {"_adaptive_avg_pool2d": 2, "_adaptive_avg_pool3d": 3}


def handlers() -> dict[Op, Handler]:
    table = {}
    for name in INTERPOLATIONS | _AVERAGES:
        node = "Upsample" if name in INTERPOLATIONS else None
        forward, backward = (getattr(torch.ops.aten, n).default for n in (name, f"{name}_backward"))
        table[forward] = serve(_plan_forward, suits_stock_rule, notes=node is not None)
        table[backward] = serve(_plan_backward, suits_stock_rule, gradient_node=node)
    return table


class _Kernel(NamedTuple):
    """How a rank gets from its block to its own indices, or back."""

    resizings: tuple[Resizing, ...]  # for the dims that torch's kernel leaves as they are
    arguments: tuple[Any, ...]
    surplus: Widths
    result_size: tuple[int, ...] | None  # if the kernel reads it from a tensor

    def run(self, op: Op, operand: torch.Tensor, memory_format: torch.memory_format) -> Any:
        if self.result_size is None:
            return op(operand, *self.arguments)
        return op(operand, new_empty(operand, self.result_size, memory_format))


class _Pull(NamedTuple):
    operand: Passage
    kernel: _Kernel | None  # None on a rank that owns nothing
    result: Result

    def run(self, op: Op, operand: torch.Tensor, *_: torch.Tensor) -> DTensor:
        block, kernel = self.operand.take(operand), self.kernel
        if kernel is None:
            return self.result.wrap(self.result.zeros(block))
        for resizing in kernel.resizings:
            block = resizing.apply(block)
        own = kernel.run(op, block, self.result.memory_format)
        return self.result.wrap(crop(own, kernel.surplus))


class _Push(NamedTuple):
    operand: Passage
    kernel: _Kernel | None
    back: Passage
    result: Result

    def run(self, op: Op, operand: torch.Tensor) -> DTensor:
        own, kernel, block = self.operand.take(operand), self.kernel, None
        if kernel is not None:
            block = kernel.run(op, pad(own, kernel.surplus), self.result.memory_format)
            for resizing in kernel.resizings:
                block = resizing.apply_transpose(block)
        return self.back.add_up(block, self.result, own)


def _plan_forward(call: Call) -> _Pull | _Push:
    x = call.named["self"]
    size, memory_format = rehearse(call, lambda: _shrunk(call))
    return _plan(call, x, x, size, memory_format)


def _plan_backward(call: Call) -> _Pull | _Push:
    grad, x = call.named["grad_output"], call.named.get("self")
    size = x.shape if x else call.named["input_size"]
    return _plan(
        call,
        grad,
        x or call.source(size) or grad,
        size,
        memory_format_of(specs.layout_in(x or grad)),
    )


def _plan(
    call: Call, operand: Spec, leader: Spec, size: Sequence[int], memory_format: torch.memory_format
) -> _Pull | _Push:
    """The result has `size`, and is placed as `leader` is."""
    dims, pulls = _dims(call), ("grad_output" in call.named) == (_name(call) in _AVERAGES)
    lengths, counts = (operand.shape, size) if pulls else (size, operand.shape)
    rules, stock = _rules(call, operand, lengths, counts), stock_placements(call)
    linear = leader is operand
    result = Result.of(
        operand, size, stock or following(leader, size, dims, rules, linear), memory_format
    )
    own = result
    if not pulls:  # Ranks share the work even if its result is too short to share.
        sharer = _with_shards_of(leader, operand, rules) if prod(counts) > prod(size) else leader
        own = Result.of(operand, counts, stock or following(sharer, counts, dims, rules, linear))
    cut = {dim: rules[dim] for dim in cut_dims(own, dims)}
    halo, kernel = _geometry(call, cut, own, lengths, pulls)
    placements = own.spec.placements
    if pulls:
        return _Pull(
            Passage.of(operand, placements, memory_format, halo, bool(stock)), kernel, result
        )
    return _Push(
        Passage.of(operand, placements, memory_format, by_torch=bool(stock)),
        kernel,
        Passage.of(result.spec, placements, memory_format, halo),
        result,
    )


def _with_shards_of(leader: Spec, operand: Spec, dims: Collection[int]) -> Spec:
    """`leader`, but cut along `dims` as `operand` is, over the mesh dims that do not shard it."""
    placements = [
        q if specs.shard_dim(p) is None and specs.shard_dim(q) in dims else p
        for p, q in zip(leader.placements, operand.placements, strict=True)
    ]
    return specs.with_placements(leader, placements)


def _geometry(
    call: Call,
    rules: Mapping[int, Sampling | Averaging],
    own: Result,
    lengths: Sequence[int],
    pulls: bool,
) -> tuple[Halo, _Kernel | None]:
    reaches = {dim: rule.reach for dim, rule in rules.items()}
    if own.local_size is None or own.is_empty:
        return Halo(reaches, {}), None
    dims = _dims(call)
    # The kernel's sizes on the block's side, and on the owned side.
    near, far = [*own.local_size[:-dims], *lengths[-dims:]], list(own.local_size)
    scales, frames, resizings = dict(_scales(call, len(near))), {}, []
    changes: dict[str, Any] = {}
    for dim, span in owned_ranges(own, rules).items():
        block = reaches[dim].span(span.start, span.stop, lengths[dim])
        if frame := rules[dim].kernel_frame(span, block):
            near[dim], far[dim] = len(block), len(span) + sum(frame.surplus)
        else:
            near[dim] = len(span)
            resizings.append(Resizing(rules[dim], dim, span, block))
        frames[dim] = frame or Frame(block)
        if dim in scales:
            changes[scales[dim]] = None
    before, after = (near, far) if pulls else (far, near)
    if "input_size" in call.named:
        changes |= {"input_size": after, "output_size": before[-dims:]}
    elif "output_size" in call.named:
        changes["output_size"] = after[-dims:]
    return Halo(reaches, frames), _Kernel(
        tuple(resizings),
        call.plain_arguments(**changes),
        widths({dim: frame.surplus for dim, frame in frames.items()}, len(near)),
        None if "output_size" in call.named else tuple(after),
    )


def _rules(
    call: Call, operand: Spec, lengths: Sequence[int], counts: Sequence[int]
) -> Mapping[int, Sampling | Averaging]:
    """For each resized dim, or for none if halos cannot give just what torch's kernel would."""
    name, dtype = _name(call), specs.dtype_of(operand)
    resized = range(operand.ndim - _dims(call), operand.ndim)
    if (
        0 in (*lengths, *counts)
        or name in _WIDE
        or (name in _LINEAR and not dtype.is_floating_point)
    ):
        return {}
    if name in _AVERAGES:
        return {dim: Averaging(lengths[dim], counts[dim]) for dim in resized}
    rules, aligned = {}, call.named.get("align_corners", False)
    for dim, argument in _scales(call, operand.ndim):
        length, count, scale = lengths[dim], counts[dim], call.named[argument]
        if aligned:
            step = (length - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / scale if scale and scale > 0 else length / count
        rules[dim] = Sampling(
            length, count, step, name in _LINEAR, not (aligned or name in _NEAREST)
        )
    return rules if all(rule.is_unambiguous(dtype) for rule in rules.values()) else {}


def _scales(call: Call, ndim: int) -> list[tuple[int, str]]:
    """Each resized dim, with the argument that gives its scale."""
    names = [name for name in call.named if name.startswith("scales")]
    return list(enumerate(names, ndim - len(names)))


def _name(call: Call) -> str:
    return call.op.overloadpacket.__name__.removesuffix("_backward")


def _dims(call: Call) -> int:
    return (INTERPOLATIONS | _AVERAGES)[_name(call)]


def _shrunk(call: Call) -> Call:
    small = {name: None for name in call.named if name.startswith("scales")} | {
        "self": shortened(call.named["self"], [2] * _dims(call)),
        "output_size": [min(n, 3) for n in call.named["output_size"]],
    }
    return call._replace(named=call.named | small)
