"""Plans an ordinary view op from its source's spec: result specs, and a local op if one does."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Replicate
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

from .. import _torch, specs
from ..errors import StridedError
from ..log import logger
from ..patching import Op
from ..settings import settings
from ..sharding.layout import Layout
from ..sharding.request import Request, Sharded
from ..sharding.strategy import local_sharding, nearest_sharding
from ..specs import Placements, Spec
from . import memo, stock
from .windows import all_pass, carried, passing_dims

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
# These give their local op a size, which torch does not always work out rightly for uneven shards.
_RESIZES = (*RESHAPES, aten.expand.default)
_OWN_RULES = (aten.unfold.default, aten.diagonal.default)


class Result(NamedTuple):
    spec: Spec
    shift: int  # from the source's offset
    logical: Layout | None = None  # in `ViewPlan.dense_source`


class ViewPlan(NamedTuple):
    results: tuple[Result, ...]
    local_call: tuple[Op, tuple[Any, ...]] | None
    dense_source: Layout | None = None  # stands for the source, whatever its real strides
    reduced: Placements | None = None  # what a Partial source must first become


@dataclass(frozen=True)
class _Question:
    key: tuple[Any, ...]
    spec: list[Spec] = field(compare=False)  # emptied once answered, so that no mesh is kept


def plan_view(op: Op, spec: Spec, args: Sequence[Any]) -> ViewPlan:
    """A plan with symbolic sizes has a local call. Any other first fixes the sizes."""
    if specs.is_symbolic(spec.tensor_meta[:2], args) or specs.rank_is_symbolic():
        if plan := plan_symbolically(op, spec, args):
            return plan
        spec = specs.with_layout(spec, specs.concrete(specs.layout_in(spec)))
    call = (op, specs.concrete(args), settings().keep_sharded)
    if plan := memo.recall(spec, call):
        return plan
    mesh = specs.real_mesh(spec)
    key = (
        call,
        (spec.placements, spec.tensor_meta, spec.shard_order),
        (spec.use_strided_shard_as_shard_order, mesh.device_type, mesh.shape),
        specs.coordinate(spec),
    )
    plan = _plan(_Question(key, [spec]))
    results = [r._replace(spec=specs.changed(r.spec, mesh=spec.mesh)) for r in plan.results]
    plan = plan._replace(results=tuple(results))
    memo.remember(spec, call, plan, weight=len(results))
    return plan


def own_placements(root: Sharded, target: Layout, source: Placements) -> Placements:
    """Sharded whenever there is a dim to shard, and local if any placement is."""
    sharding = local_sharding(root, target) or nearest_sharding(root, target)
    return specs.placements_for(sharding, source)


def plan_symbolically(op: Op, spec: Spec, args: Sequence[Any]) -> ViewPlan | None:
    if op is aten.slice.Tensor and _is_whole_slice(*args):
        # Indexing skips this slice for fixed sizes. For symbolic ones torch would gather the dim.
        return ViewPlan((Result(spec, 0),), (aten.alias.default, ()))
    if _has_empty_symbolic_shard(spec):
        return None
    layouts = _layouts(op, specs.layout_in(spec), args)
    results, call = _usual_results(op, spec, args, layouts, traced=True)
    if results is None or call is None:
        return None
    if op in _RESIZES and not _resizes_evenly(spec, results[0]):
        return None
    pairs = zip(results, layouts, strict=True)
    return ViewPlan(tuple(Result(result, layout.offset) for result, layout in pairs), call)


def _shards(spec: Spec, dim: int) -> int:
    sizes = zip(specs.real_mesh(spec).shape, spec.placements, strict=True)
    return math.prod(n for n, p in sizes if specs.shard_dim(p) == dim)


def _has_empty_symbolic_shard(spec: Spec) -> bool:
    """Torch solves guards by dividing by a local size, and fails on the ranks where it is 0."""
    for dim, n in enumerate(spec.shape):
        if isinstance(n, torch.SymInt) and n.node.hint is not None:
            size, shards = n.node.hint, _shards(spec, dim)
            if math.ceil(size / shards) * (shards - 1) >= size:
                return True
    return False


def _resizes_evenly(source: Spec, result: Spec) -> bool:
    """Whether each sharded dim keeps its size, or divides among its ranks before and after."""

    def divides(spec: Spec, dim: int) -> bool:
        return guard_or_true(spec.shape[dim] % _shards(spec, dim) == 0)

    for p, q in zip(source.placements, result.placements, strict=True):
        if (before := specs.shard_dim(p)) is not None and (after := specs.shard_dim(q)) is not None:
            kept = guard_or_false(source.shape[before] == result.shape[after])
            if not (kept or (divides(source, before) and divides(result, after))):
                return False
    return True


def _is_whole_slice(dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> bool:
    if specs.is_symbolic(start, end, step):
        return False
    return not start and end in (None, sys.maxsize) and step == 1


@lru_cache(maxsize=4096)
def _plan(question: _Question) -> ViewPlan:
    """The result specs have no mesh."""
    (op, args, keep_sharded), *_, me = question.key
    spec = question.spec.pop()
    source = specs.layout_in(spec)
    layouts = _layouts(op, source, args)
    dense = Layout.dense(source.size, range(source.ndim) if op in RESHAPES else source.order)
    logical = _layouts(op, dense, args)
    results, call = _usual_results(op, spec, args, layouts, traced=False)
    results = results and [specs.with_layout(*pair) for pair in zip(results, layouts, strict=True)]

    root = Sharded(dense, specs.sharding_of(spec))
    if results and call and op in _RESIZES and root.sharding.cuts:
        view = Sharded(logical[0], specs.sharding_of(results[0]))
        local_size = view.sharding.local_size(view.layout.size, me) if me is not None else ()
        in_place = Request(root, view).is_in_place()
        results, call = (results, (call[0], (local_size,))) if in_place else (None, None)
    if results and _is_reordered(spec) and not _is_reordered(results[0]):
        call = None  # the result's spec has lost the order of the shards
    for layout in layouts:
        check_masks(spec, layout)
    if results is None or (keep_sharded and call is None):
        chosen = [own_placements(root, target, spec.placements) for target in logical]
        results = [_result(spec, *pair) for pair in zip(chosen, layouts, strict=True)]
    if call is not None:
        logger.debug("local view: %s%s of %s", op, args, str(spec))
    return ViewPlan(
        tuple(
            Result(specs.changed(result, mesh=None), layout.offset, target)
            for result, layout, target in zip(results, layouts, logical, strict=True)
        ),
        call,
        dense,
        _reduced(spec.placements, results[0].placements) if results else None,
    )


def check_masks(source: Spec, result: Layout) -> None:
    """The Partial that `embedding` gives keeps a mask, which no view of the rows would follow."""
    if any(isinstance(p, _torch.MaskPartial) for p in source.placements):
        *rows, (n, stride) = specs.layout_in(source).dims or [(1, 1)]
        within_row = (
            Layout.of_dims(result.dims[len(rows) :], result.offset).last <= (n - 1) * stride
        )
        if result.dims[: len(rows)] != rows or not within_row:
            raise StridedError(
                "cannot take this view of a lookup whose reduction is pending. Redistribute it to "
                "Replicate or Shard first."
            )


def _is_reordered(spec: Spec) -> bool:
    sharding = specs.sharding_of(spec)
    return any(sharding.cuts_of(dim) != sorted(sharding.cuts_of(dim)) for dim in sharding.cut_dims)


def _usual_results(
    op: Op, spec: Spec, args: Sequence[Any], layouts: list[Layout], traced: bool
) -> tuple[list[Spec] | None, tuple[Op, tuple[Any, ...]] | None]:
    """Torch's result specs unless it refuses, and its local call unless elements must move."""
    if op in _OWN_RULES:
        dims = passing_dims(op, spec.shape, layouts[0].size, args)
        results = [_result(spec, carried(spec.placements, dims), layouts[0])]
        if all_pass(spec.placements, dims):
            return results, (op, tuple(args))
        return (results if op is aten.diagonal.default else None), None
    spins = op in RESHAPES and not traced and layouts[0].is_empty  # torch loops forever on some
    answer = stock.ask(op, spec, args, layouts, traced) if layouts and not spins else None
    if answer is None:
        return None, None
    local_op = aten.view.default if op in RESHAPES else answer.local_op
    stays = answer.needed.placements == spec.placements
    return answer.results, (local_op, answer.local_args) if stays else None


def _layouts(op: Op, source: Layout, args: Sequence[Any]) -> list[Layout]:
    viewing = aten.view.default if op in RESHAPES else op
    return [layout for layout, _ in stock.geometry(viewing, source, torch.uint8, args)]


def _result(source: Spec, placements: Placements, layout: Layout) -> Spec:
    return specs.make_spec(source.mesh, placements, layout, source.tensor_meta.dtype)


def _reduced(source: Placements, result: Placements) -> Placements | None:
    pairs = zip(source, result, strict=True)
    reduced = tuple(Replicate() if p.is_partial() and p != q else p for p, q in pairs)
    return None if reduced == source else reduced
