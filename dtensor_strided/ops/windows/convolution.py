"""Convolution, transposed or not, and its gradients.

Each direction fetches one halo. Forward, it is the input's. Backward, it is the incoming
gradient's, from which a rank gets both gradients of the rows of the input that it holds.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..._torch.patches import Handler, Op
from ...runtime import specs
from ...runtime.specs import Placements, Spec
from ...sharding.plan.halos import Window
from . import wide_padding
from .calls import Call, memory_format_of, rehearse, serve, shortened
from .pieces import Halo, Passage, Result
from .placing import (
    as_stock_on_single_ranks,
    cut_dims,
    following,
    owned_ranges,
)

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    return {
        aten.convolution.default: serve(_plan_forward, _splits_only_the_batch),
        aten.convolution_backward.default: serve(_plan_backward, _splits_only_the_batch),
    }


class _Forward(NamedTuple):
    input: Passage
    filters: Passage
    bias: Passage | None
    adds_bias: bool  # of the ranks that share a sum, only the first does
    arguments: tuple[Any, ...] | None  # None on a rank with nothing to compute
    result: Result

    def run(self, op: Op, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> DTensor:
        x, weight = self.input.take(x), self.filters.take(weight)
        bias = self.bias and self.bias.take(bias)
        if self.arguments is None:
            return self.result.wrap(self.result.zeros(x))
        return self.result.wrap(op(x, weight, bias if self.adds_bias else None, *self.arguments))


class _Backward(NamedTuple):
    grad: Passage
    grad_alone: Passage | None  # without its halo, for the bias
    input: Passage
    filters: Passage
    arguments: tuple[Any, ...] | None
    is_padded_widely: bool
    results: tuple[Result | None, ...]

    def run(self, op: Op, grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Any:
        grad = self.grad.redistribute(grad)
        operands = self.grad.fetch(grad), self.input.take(x), self.filters.take(weight)
        is_slow = self.is_padded_widely and wide_padding.is_on_onednn(operands[1])
        kernel = wide_padding.backward if is_slow else op
        found: list[torch.Tensor | None] = [None] * 3
        if self.arguments is not None:
            found = list(kernel(*operands, *self.arguments))
        if self.grad_alone is not None:
            own = self.grad_alone.fetch(grad)
            found[2] = own.sum([0, *range(2, own.ndim)]) if own.numel() else None
        return tuple(
            result and result.wrap(result.zeros(grad) if local is None else local)
            for result, local in zip(self.results, found, strict=True)
        )


def _plan_forward(call: Call) -> _Forward:
    x, weight, bias = (call.named[name] for name in ("input", "weight", "bias"))
    size, memory_format = rehearse(call, lambda: _shrunk(call))
    inputs, weights, outputs = _placements(call, size)
    result = Result.of(x, size, outputs, memory_format)
    halo, changes = _geometry(call, size, result, fetches_input=True)
    held = Result.of(x, x.shape, inputs)
    me = specs.coordinate(x) or ()
    biases = tuple(Shard(0) if p == Shard(1) else Replicate() for p in outputs)
    idle = result.is_empty or held.local_size is None or held.local_size[1] == 0
    return _Forward(
        Passage.of(x, inputs, memory_format, halo),
        Passage.of(weight, weights, memory_format_of(specs.layout_in(weight))),
        bias and Passage.of(bias, biases),
        not any(at for at, p in zip(me, outputs, strict=False) if p.is_partial()),
        None if idle else call.plain_arguments(groups=_local_groups(call, held), **changes),
        as_stock_on_single_ranks(result, call),
    )


def _plan_backward(call: Call) -> _Backward:
    grad, x, weight = (call.named[name] for name in ("grad_output", "input", "weight"))
    mask = call.named["output_mask"]
    inputs, weights, outputs = _placements(call, x.shape)
    outputs = specs.settled(outputs)
    x_format, weight_format = (memory_format_of(specs.layout_in(spec)) for spec in (x, weight))
    held, own = Result.of(x, x.shape, inputs), Result.of(grad, grad.shape, outputs)
    halo, changes = _geometry(call, grad.shape, held, fetches_input=False)
    passage = Passage.of(grad, outputs, x_format, halo)
    biases = tuple(Shard(0) if p == Shard(1) else _summed(Replicate(), p) for p in outputs)
    results = (
        Result.of(x, x.shape, tuple(map(_summed, inputs, outputs)), x_format),
        Result.of(weight, weight.shape, tuple(map(_summed, weights, outputs)), weight_format),
        Result.of(grad, grad.shape[1:2], biases),
    )
    # A rank that holds none of the input may still hold rows or channels of the gradient.
    sums_bias = mask[2] and bool(halo.reaches or Shard(1) in inputs)
    arguments = None
    if not held.is_empty and own.local_size is not None and own.local_size[1]:
        arguments = call.plain_arguments(
            bias_sizes=own.local_size[1:2],
            groups=_local_groups(call, held),
            output_mask=(*mask[:2], mask[2] and not sums_bias),
            **changes,
        )
    is_wide = any(2 * frame.padding > _extents(call)[dim - 2] for dim, frame in halo.frames.items())
    return _Backward(
        passage,
        Passage.of(passage.spec, outputs, x_format) if sums_bias else None,
        Passage.of(x, inputs, x_format),
        Passage.of(weight, weights, weight_format),
        arguments,
        is_wide and mask[1] and not call.named["transposed"],
        tuple(
            as_stock_on_single_ranks(results[at], call, at) if mask[at] else None for at in range(3)
        ),
    )


def _placements(call: Call, size: Sequence[int]) -> tuple[Placements, Placements, Placements]:
    """Those of the input, the weight and the output, when ranks share out a tensor of `size`."""
    x, weight, groups = (call.named[name] for name in ("input", "weight", "groups"))
    ins, outs = (0, 1) if call.named["transposed"] else (1, 0)  # the weight's dims
    depthwise = groups == x.shape[1] == weight.shape[0] and weight.shape[1] == 1
    groups_left, chosen = groups, list[tuple[Placement, ...]]()
    followed = following(x, size, x.ndim - 2, range(x.ndim))
    for p, q, ranks in zip(followed, weight.placements, specs.real_mesh(x).shape, strict=True):
        dim, weight_dim = specs.shard_dim(p), specs.shard_dim(q)
        by_group = groups > 1 and (dim == 1 or weight_dim == 0)
        if dim not in (None, 1):
            chosen.append((p, Replicate(), p))
        elif by_group and (depthwise or groups_left % ranks == 0):
            chosen.append((Shard(1), Shard(0), Shard(1)))
            groups_left //= ranks
        elif groups == 1 and dim == 1:
            chosen.append((Shard(1), Shard(ins), Partial()))
        elif groups == 1 and weight_dim == outs:
            chosen.append((Replicate(), Shard(outs), Shard(1)))
        else:
            chosen.append((Replicate(),) * 3)
    inputs, weights, outputs = zip(*chosen, strict=True)
    return inputs, weights, outputs


def _summed(operand: Placement, output: Placement) -> Placement:
    """The placement of an operand's gradient: a sum, where ranks used it for different outputs."""
    return Partial() if operand.is_replicate() and not output.is_replicate() else operand


def _geometry(
    call: Call, size: Sequence[int], own: Result, fetches_input: bool
) -> tuple[Halo, Mapping[str, Any]]:
    """The halo that a rank needs for its piece of `own`, and the kernel's geometry for that."""
    x, dims, transposed = call.named["input"], len(size) - 2, call.named["transposed"]
    lengths, counts = (size, x.shape) if transposed else (x.shape, size)
    stride, padding = call.each_dim("stride", dims), call.each_dim("padding", dims)
    output_padding, extents = call.each_dim("output_padding", dims, (0,)), _extents(call)
    owns_windows = fetches_input != transposed
    cut = cut_dims(own, dims)
    ranges, reaches, frames = owned_ranges(own, cut), {}, {}
    for dim in cut:
        at = dim - 2
        window = Window(lengths[dim], counts[dim], extents[at], stride[at], padding[at])
        reaches[dim] = window.under if owns_windows else window.over
        if dim in ranges:
            frame_for = window.padded_frame if owns_windows else window.transposed_frame
            frames[dim] = frame_for(ranges[dim])
            padding[at] = frames[dim].padding
            spare = (len(ranges[dim]) + 2 * padding[at] - window.extent) % window.stride
            output_padding[at] = spare if transposed and fetches_input else 0
    changes = {"stride": stride, "padding": padding, "dilation": call.each_dim("dilation", dims)}
    return Halo(reaches, frames, True), changes | {"output_padding": output_padding}


def _extents(call: Call) -> list[int]:
    kernel = call.named["weight"].shape[2:]
    return [
        d * (k - 1) + 1 for k, d in zip(kernel, call.each_dim("dilation", len(kernel)), strict=True)
    ]


def _local_groups(call: Call, held: Result) -> int:
    assert held.local_size is not None
    return max(call.named["groups"] * held.local_size[1] // held.spec.shape[1], 1)


def _shrunk(call: Call) -> Call:
    extents = _extents(call)
    stride, padding = (call.each_dim(name, len(extents)) for name in ("stride", "padding"))
    longest = [e + s + 2 * p for e, s, p in zip(extents, stride, padding, strict=True)]
    return call._replace(named=call.named | {"input": shortened(call.named["input"], longest)})


def _splits_only_the_batch(operands: Sequence[Spec]) -> bool:
    return all(specs.shard_dim(p) in (None, 0) for spec in operands for p in spec.placements)
