"""Padding with a constant, a reflection or the edge, and the gradients of those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch.patches import Handler, Op, untraced
from ...runtime import specs
from ...runtime.cache import planned
from ...runtime.exchange import store
from ...runtime.local import outside_mesh
from ...runtime.specs import Placements, Spec
from ...runtime.tracing import below_autograd, unobserved
from ...sharding.layout import Layout
from ...sharding.plan.planner import Plan
from ...sharding.plan.runs import PadMode, copies_of, pad_pairs, padded
from ...tensor.wrapper import wrap
from ..placements import gradient_placements, window_placements
from ..writes.operands import local_piece
from .assembly import (
    REDUCE_OPS,
    Assembly,
    as_dtensors,
    assembly_of,
    dense,
    in_format_of,
    local_layout,
    plain_result,
    rearranged,
    require_one_mesh,
    resized,
)
from .unary import serve

aten = torch.ops.aten

_NAMES: dict[str, PadMode] = {"reflection": "reflect", "replication": "replicate"}
_MODES = {f"{name}_pad{n}d": mode for name, mode in _NAMES.items() for n in (1, 2, 3)}


class _Gradient(NamedTuple):
    result: Spec
    local: Layout | None  # None outside the mesh
    upstream: Placements  # as the incoming gradient must be placed
    plan: Plan  # of the pad, from the result to the incoming gradient


def handlers() -> dict[Op, Handler]:
    table = {aten.constant_pad_nd.default: serve(_plan_constant, _padded_dims)}
    for name, mode in _MODES.items():
        table[getattr(aten, name).default] = _pad_handler(mode)
        table[getattr(aten, f"{name}_backward").default] = _gradient_handler(mode)
    return table


@planned
def plan_pad(source: Spec, op: Op, widths: tuple[int, ...], mode: PadMode) -> Assembly:
    layout, _ = plain_result(op, source, widths)
    if mode != "circular" and len(widths) // 2 == source.ndim - 2:
        layout = in_format_of(source, layout.size)
    return rearranged(source, layout, padded(source.shape, widths, mode))


def pad_gradient(
    op: Op, grad: DTensor, source: Spec, layout: Layout, widths: Sequence[int], mode: PadMode
) -> DTensor:
    """Adds each element of `grad` to the one of `source` that it shows. `layout` is the sum's."""
    job = _plan_gradient(grad._spec, source, layout, tuple(widths), mode)
    with below_autograd():
        piece = local_piece(op, grad, source, job.upstream)
        if job.local is None:
            total = outside_mesh(piece, layout.ndim)
        else:
            total = piece.new_empty_strided(job.local.size, job.local.stride).zero_()
    store(job.result, job.plan, piece, total, add=True)
    return wrap(total, job.result)


def _plan_constant(source: Spec, widths: Sequence[int], value: complex = 0) -> Assembly:
    layout, dtype = plain_result(aten.constant_pad_nd.default, source, widths, value)
    if any(width > 0 for width in widths):
        with unobserved():  # A value out of range must raise on ranks that have nothing to fill.
            torch.empty(2, dtype=dtype).fill_(value)
    # Every rank's share gets the fill, and a sum would count it many times.
    reduce_ops = [name for name in REDUCE_OPS if name != "sum" or not value]
    return rearranged(source, layout, padded(source.shape, widths, "constant"), reduce_ops, value)


def _padded_dims(source: Spec, widths: Sequence[int], value: complex = 0) -> set[int]:
    pairs = enumerate(pad_pairs(source.ndim, widths))
    return {dim for dim, pair in pairs if not all(statically_known_true(n == 0) for n in pair)}


def _pad_handler(mode: PadMode) -> Handler:
    @untraced
    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
        source, widths = args
        return plan_pad(source._spec, op, tuple(widths), mode).run(op, (source,))

    return handle


def _gradient_handler(mode: PadMode) -> Handler:
    @untraced
    def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
        (grad, source), widths = as_dtensors(op, args[:2]), tuple(args[2])
        layout = _gradient_layout(grad._spec, source._spec, op, widths)
        return pad_gradient(op, grad, source._spec, layout, widths, mode)

    return handle


@planned
def _gradient_layout(grad: Spec, source: Spec, op: Op, widths: tuple[int, ...]) -> Layout:
    require_one_mesh(op, (grad, source))
    return in_format_of(source, plain_result(op, grad, source, widths)[0].size)


@planned
def _plan_gradient(
    grad: Spec, source: Spec, layout: Layout, widths: tuple[int, ...], mode: PadMode
) -> _Gradient:
    summable = resized(grad, specs.layout_in(grad), ("sum", "avg")).placements
    placements = gradient_placements(source.placements, summable)
    result = specs.make_spec(grad.mesh, placements, layout, specs.dtype_of(grad))
    upstream = window_placements(placements, grad.placements)
    copies = copies_of(dense(result).layout, padded(layout.size, widths, mode))
    shown = specs.with_layout(specs.with_placements(grad, upstream), dense(grad).layout)
    plan = assembly_of(shown, [result], copies).plan
    assert plan is not None
    return _Gradient(result, local_layout(result), upstream, plan)
