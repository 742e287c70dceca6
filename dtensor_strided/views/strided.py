"""`as_strided`: a request by address, served from the root wherever that is dense."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import specs
from ..arguments import checked_request
from ..errors import StridedError
from ..layouts import layout_of
from ..patching import Handler, Op, untraced
from ..roots import Root, offset_of, root_of
from ..sharding.chain import replay
from ..sharding.layout import Layout
from ..sharding.solver import MAX_DIMS, solve
from ..specs import Spec
from ..ties.tensor import tie_of
from . import memo, routes
from .ordinary import take_alias
from .planning import check_masks, own_placements

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    return {aten.as_strided.default: _as_strided}


@untraced
def _as_strided(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    return take_strided(*args)


def take_strided(
    source: DTensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> DTensor:
    spec: Spec = source._spec
    own_offset, (own_size, own_stride, _) = offset_of(source), spec.tensor_meta
    target = Layout(tuple(size), tuple(stride), own_offset if offset is None else offset)
    if target.size == own_size and target.stride == own_stride and target.offset == own_offset:
        return take_alias(source, aten.alias.default)
    root = root_of(source)
    if type(source) is DTensor and (known := memo.recall(root.spec, (target, root.offset))):
        return routes.follow(source, root, [known], addressed=True)[0]
    base, wanted = plan_strided(source, target)
    if base.spec is root.spec and not specs.is_symbolic(target, root.layout):
        memo.remember(root.spec, (target, root.offset), wanted)
    return routes.follow(source, base, [wanted], addressed=base.spec is root.spec)[0]


def requested(
    source: Layout, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Layout:
    return Layout(tuple(size), tuple(stride), source.offset if offset is None else offset)


def plan_strided(source: DTensor, target: Layout) -> tuple[Root, routes.Wanted]:
    """The base to serve `target` from, and how."""
    root, target = root_of(source), specs.concrete(target)
    checked_request(target.size, target.stride, target.offset, source.element_size())
    held = specs.concrete(root.layout)
    check_masks(source._spec, target.shifted(-specs.concrete(offset_of(source))))
    check_bounds(target, held, source.element_size())
    if not held.is_dense or tie_of(source) is not root.tie:
        if restated := restate(specs.concrete(layout_of(source)), target):
            base = routes.stand_in(source, restated[0])
            wanted = plan_request(base.spec, 0, restated[1], target)
            if not (held.is_dense and wanted.route.crosses_ranks):
                return base, wanted
        elif not held.is_dense and (restated := restate(held, target)):
            base = root._replace(spec=specs.with_layout(root.spec, restated[0]), offset=0)
            return base, plan_request(base.spec, 0, restated[1], target)
    if not held.is_dense or (target.offset < held.offset and not target.is_empty):
        raise StridedError(
            f"as_strided: {target} is not a view of the elements that this DTensor holds, which "
            f"are {held}. Take it from a contiguous() copy, or from the tensor that this one "
            "was made of."
        )
    return root, plan_request(root.spec, held.offset, target, target)


def plan_request(base: Spec, base_offset: int, place: Layout, target: Layout) -> routes.Wanted:
    """Shards the view whose geometry is `target`, and which lies at `place` in a dense base."""
    placements = own_placements(specs.sharded(base, base_offset), place, base.placements)
    spec = specs.make_spec(base.mesh, placements, target, base.tensor_meta.dtype)
    return routes.Wanted(routes.route(base, base_offset, place, spec), spec, target.offset)


@lru_cache(maxsize=1024)
def restate(source: Layout, target: Layout) -> tuple[Layout, Layout] | None:
    """A dense layout to stand in for `source`, and where `target` lies in it, if inside."""
    dense = Layout.dense(source.size, source.order)
    if target.is_empty:
        return dense, target._replace(offset=0)
    if source.is_dense:
        inside = (
            not source.is_empty and source.offset <= target.offset and target.last <= source.last
        )
        return (dense, target.shifted(-source.offset)) if inside else None
    chain = solve(source, target)
    place = None if chain is None else replay(chain, dense)
    return None if place is None else (dense, place)


def check_bounds(target: Layout, root: Layout, itemsize: int) -> None:
    if max(target.ndim, root.ndim) > MAX_DIMS:
        raise StridedError(f"as_strided on a DTensor supports at most {MAX_DIMS} dims")
    available = 0 if root.is_empty else root.last + 1
    if not target.is_empty and target.last >= available:
        raise RuntimeError(
            f"setStorage: sizes {list(target.size)}, strides {list(target.stride)}, storage offset "
            f"{target.offset}, and itemsize {itemsize} requiring a storage size of "
            f"{(target.last + 1) * itemsize} are out of bounds for storage of size "
            f"{available * itemsize}"
        )
