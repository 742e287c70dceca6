"""`roll` and `flip`."""

from collections.abc import Sequence

import torch

from ..._torch.patches import Handler, Op
from ...runtime.specs import Spec
from ...sharding.plan.runs import flipped, rolled
from .assembly import Assembly, in_format_of, plain_result, rearranged
from .unary import serve

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    return {
        aten.roll.default: serve(_roll, _rolled_dims),
        aten.flip.default: serve(_flip, _named_dims),
    }


def _roll(source: Spec, shifts: Sequence[int], dims: Sequence[int] = ()) -> Assembly:
    layout, _ = plain_result(aten.roll.default, source, shifts, dims)
    if dims and layout.ndim and not layout.is_empty:
        layout = in_format_of(source, layout.size)
    return rearranged(source, layout, rolled(layout.size, shifts, dims))


def _flip(source: Spec, dims: Sequence[int]) -> Assembly:
    layout, _ = plain_result(aten.flip.default, source, dims)
    return rearranged(source, layout, flipped(layout.size, dims))


def _rolled_dims(source: Spec, shifts: Sequence[int], dims: Sequence[int] = ()) -> set[int]:
    return _named_dims(source, dims or range(source.ndim))


def _named_dims(source: Spec, dims: Sequence[int]) -> set[int]:
    return {dim % max(source.ndim, 1) for dim in dims}
