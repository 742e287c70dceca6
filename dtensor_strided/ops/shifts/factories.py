"""`new_zeros` and its kin."""

import copy
from typing import Any, Literal, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from ..._torch.core import OpSchema, sharding_propagator
from ..._torch.patches import Handler, Op, untraced
from ...runtime import specs
from ...runtime.cache import frozen, planned
from ...runtime.fallbacks import run_stock
from ...runtime.local import outside_mesh
from ...runtime.specs import Spec
from ...runtime.tracing import note_plan_by_rank, unobserved
from ...settings import settings
from ...sharding.layout import Layout
from ...tensor.wrapper import wrap
from .assembly import local_layout, plain_result, resized, sharded_dims

aten = torch.ops.aten

_STRIDED = aten.new_empty_strided.default
_FILLED = (aten.new_ones.default, aten.new_full.default)
_OPS = (aten.new_zeros.default, aten.new_empty.default, _STRIDED, *_FILLED)


class _Factory(NamedTuple):
    result: Spec
    local: Layout | None  # None outside the mesh


def handlers() -> dict[Op, Handler]:
    return dict.fromkeys(_OPS, _new)


@untraced
def _new(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    spec, local = args[0]._spec, args[0]._local_tensor
    is_full = op is aten.new_full.default
    geometry = frozen(args[1:2] if is_full else args[1:])
    is_zero = is_full and Partial() in spec.placements and args[2] == 0
    if type(local) is not torch.Tensor or specs.is_symbolic(geometry):
        is_ours = _keeps_shards(spec, geometry[0]) or _sums_fill(spec, op, is_zero)
        if specs.rank_is_symbolic() or not is_ours:
            return run_stock(op, args, kwargs)
        note_plan_by_rank()
    if not (factory := _plan(spec, op, geometry, kwargs.get("dtype"), is_zero)):
        return run_stock(op, args, kwargs)
    if factory.local is None:
        placeholder = outside_mesh(local, factory.result.ndim)
        return wrap(placeholder.to(specs.dtype_of(factory.result)), factory.result)
    rest = (factory.local.stride,) if op is _STRIDED else args[2:]
    return wrap(op(local, factory.local.size, *rest, **kwargs), factory.result)


def _keeps_shards(source: Spec, size: tuple[int, ...]) -> bool:
    """Whether it does so where torch would not."""
    if not (settings().domain_parallel and sharded_dims(source)):
        return False
    return len(size) == source.ndim and size != tuple(source.shape)


def _sums_fill(source: Spec, op: Op, is_zero: bool) -> bool:
    """Whether torch might give every rank the fill, and call those the shares of a sum."""
    return op in _FILLED and not is_zero and Partial() in source.placements


@planned
def _plan(
    source: Spec, op: Op, geometry: tuple[Any, ...], dtype: torch.dtype | None, is_zero: bool
) -> _Factory | Literal[False]:
    """False leaves the call to torch."""
    args = (*map(list, geometry), *[0] * (op is aten.new_full.default))
    layout, _ = plain_result(op, source, *args)
    if not layout.is_dense:
        return False
    if _keeps_shards(source, layout.size):
        result = resized(source, layout, reduce_ops=())
    else:
        result = _stock_result(OpSchema(op, (source, *args), {}))
    if _sums_fill(result, op, is_zero):
        whole = [Replicate() if p.is_partial() else p for p in result.placements]
        result = specs.with_placements(result, whole)
    result = specs.with_layout(result, layout, dtype)
    return _Factory(result, local_layout(result))


def _stock_result(call: OpSchema) -> Spec:
    propagator = copy.copy(sharding_propagator)
    propagator.op_to_shape_and_stride_idx = {}  # It fails to find local sizes outside the mesh.
    with unobserved():
        result = propagator.propagate_op_sharding_non_cached(call).output_spec
    assert isinstance(result, Spec)
    return result
