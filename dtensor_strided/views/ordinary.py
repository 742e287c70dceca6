"""The view ops other than `as_strided`: each names a layout, and the planner serves it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _torch, specs
from ..layouts import layout_of, run_chain
from ..local import WRITABLE_WHEN_TRACED, is_functional
from ..patching import Handler, Op, untraced
from ..roots import Root, offset_of, root_of, stored_local, wrap, wrap_view
from ..sharding.chain import Unfold
from ..sharding.solver import solve
from ..specs import Spec
from ..ties.kinds import outside_mesh
from ..ties.tensor import current_local, make_view, tie_of
from . import memo, routes, stock
from .notes import note_placements
from .planning import RESHAPES, ViewPlan, plan_view
from .unused import expect_unused_pieces

aten = torch.ops.aten

_SINGLE = (
    aten.diagonal.default,
    aten.expand.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.t.default,
    aten.transpose.int,
    aten.unfold.default,
    aten.unsqueeze.default,
    aten.view.default,
)
_DETACH = aten.detach.default
_MANY = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# Their gradient ops are told the source's size, but not its placements.
_NOTED = (aten.diagonal.default, aten.select.int, aten.slice.Tensor, aten.unfold.default)
# A method is quicker to call than its op.
_METHODS = {
    getattr(aten, name).default: getattr(torch.Tensor, name)
    for name in ("diagonal", "expand", "permute", "t", "unfold", "unsqueeze", "view")
} | {aten.select.int: torch.Tensor.select, aten.transpose.int: torch.Tensor.transpose}


def handlers() -> dict[Op, Handler]:
    return {
        **{op: _view_handler(op) for op in _SINGLE + _MANY},
        **dict.fromkeys((aten.alias.default, aten.detach.default), _alias),
        aten._unsafe_view.default: _unsafe_view_handler(),
    }


def take_views(op: Op, source: DTensor, args: Sequence[Any], plan: ViewPlan) -> list[DTensor]:
    if plan.reduced is not None:
        return _by_routes(routes.reduced(source, plan.reduced), plan)
    if plan.local_call is None or (pieces := _local_results(source, plan)) is None:
        if plan.dense_source is None:
            fixed = specs.with_layout(source._spec, specs.concrete(specs.layout_in(source._spec)))
            plan = plan_view(op, fixed, specs.concrete(args))
        return _by_routes(source, plan)
    root, tie, offset = root_of(source), tie_of(source), offset_of(source)
    return [
        make_view(source, local, result.spec, offset + result.shift, root, tie)
        for local, result in zip(pieces, plan.results, strict=True)
    ]


def _local_results(source: DTensor, plan: ViewPlan) -> Sequence[torch.Tensor] | None:
    """None if the local tensor's strides allow no true view."""
    assert plan.local_call is not None
    (op, args), local = plan.local_call, stored_local(source)
    if not specs.in_mesh(source._spec):
        return [outside_mesh(local, result.spec.ndim) for result in plan.results]
    if op is aten.unfold.default and is_functional(local) and local.ndim and args[1] <= args[2]:
        target = Unfold(args[0] % local.ndim, *args[1:]).apply(layout_of(local))
        chain = target and solve(layout_of(local), target, WRITABLE_WHEN_TRACED)
        return [run_chain(chain, local)] if chain else None
    try:
        if plan.dense_source is None:
            with stock.without_new_symbols():
                results = op(local, *args)
        else:
            results = op(local, *args)
    except (RuntimeError, ValueError):
        if op not in RESHAPES or not (-1 in args[0] or local.numel() == math.prod(args[0])):
            raise
        return None
    return results if isinstance(results, list | tuple) else [results]


def _by_routes(source: DTensor, plan: ViewPlan) -> list[DTensor]:
    assert plan.dense_source is not None
    offset = specs.concrete(source.storage_offset())

    def wanted(base: Root, addressed: bool) -> list[routes.Wanted]:
        found = []
        for spec, shift, logical in plan.results:
            assert logical is not None
            target = specs.layout_in(spec, offset + shift) if addressed else logical
            key = (id(spec), target, specs.concrete(base.offset))  # the entry keeps `spec` alive
            if (item := memo.recall(base.spec, key)) is None:
                route = routes.route(base.spec, key[2], target, spec)
                item = routes.Wanted(route, spec, offset + shift)
                memo.remember(base.spec, key, item)
            found.append(item)
        return found

    # Going to the root finds each element's owner, and sends a repeated element once. It takes
    # a dense root, and is a waste if the source's own buffer has the elements.
    root = root_of(source)
    addressable = specs.concrete(root.layout).is_dense
    if not addressable or tie_of(source) is not root.tie:
        base = routes.stand_in(source, plan.dense_source)
        nearby = wanted(base, addressed=False)
        if not addressable or not any(item.route.crosses_ranks for item in nearby):
            return routes.follow(source, base, nearby, addressed=False)
    return routes.follow(source, root, wanted(root, addressed=True), addressed=True)


def _view_handler(op: Op) -> Handler:
    """The warm path is written out in full, since every call that it saves shows."""
    name, noted, many = str(op), op in _NOTED, op in _MANY
    takes_list = any(str(a.type).startswith("List") for a in op._schema.arguments)
    tables, new_root = memo.tables, tuple.__new__
    new, share = _torch.new_dtensor, _torch.share_storage
    inference_mode = torch.is_inference_mode_enabled

    def wrapped(source: Any, local: torch.Tensor, spec: Spec, offset: int, root: Root) -> DTensor:
        if offset == local.storage_offset() and not inference_mode():
            view = new(DTensor, local, spec, False)
            share(view, source)
        else:
            view = wrap_view(source, local, spec, offset)
        view._strided_root = root
        return view

    @untraced
    def handler(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        source = args[0]
        spec = source._spec
        if noted and source.requires_grad:
            note_placements(source)
        elif many and source.requires_grad:
            expect_unused_pieces()
        key = (name, *args[1], args[2:]) if takes_list else (name, args[1:])
        try:
            placements, meta, table, _ = tables[id(spec)]
            call, local_args, results = table[key]
            warm = placements is spec.placements and meta is spec.tensor_meta
            if (
                warm
                and type(source) is DTensor
                and type(local := source._local_tensor) is torch.Tensor
            ):
                taken = call(local, *local_args)
            else:
                warm = False
        except (KeyError, TypeError, RuntimeError):
            warm = False
        if not warm:
            plan = plan_view(op, spec, args[1:])
            if _warm_up(source, args[1:], key, plan):
                return handler(op, args, kwargs)
            views = take_views(op, source, args[1:], plan)
            return views if many else views[0]
        start = source.storage_offset()
        root = getattr(source, "_strided_root", None) or new_root(Root, (spec, local, start, None))
        if many:
            return [
                wrapped(source, piece, result, start + shift, root)
                for piece, (result, shift, _) in zip(taken, results, strict=True)
            ]
        result, shift, _ = results[0]
        return wrapped(source, taken, result, start + shift, root)

    return handler


def _warm_up(source: DTensor, args: Sequence[Any], key: Any, plan: ViewPlan) -> bool:
    """Remembers the plan's local call, if it has one that was not yet known."""
    spec = source._spec
    plain = type(source) is DTensor and type(source._local_tensor) is torch.Tensor
    if plan.local_call is None or not plain or specs.is_symbolic(args) or specs.rank_is_symbolic():
        return False
    if memo.recall(spec, key) or not specs.in_mesh(spec):
        return False
    op, local_args = plan.local_call
    memo.remember(spec, key, (_METHODS.get(op, op._op), local_args, plan.results))
    return True


@untraced
def _alias(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    return take_alias(args[0], op)


def take_alias(source: Any, op: Op) -> DTensor:
    local = stored_local(source)
    local = local.detach() if op is _DETACH else op._op(local)
    spec, offset = source._spec, source.storage_offset()
    if root := getattr(source, "_strided_root", None):
        if tie_of(source) and _becomes_grad():
            return wrap(current_local(source), spec)
        return make_view(source, local, spec, offset, root, tie_of(source))
    # An alias of a root is a root, so the entries of a state dict carry nothing extra.
    simple = type(local) is torch.Tensor and not torch.is_inference_mode_enabled()
    if simple and offset == local.storage_offset():
        view = _torch.new_dtensor(DTensor, local, spec, False)
        _torch.share_storage(view, source)
        return view
    return wrap_view(source, local, spec, offset)


def _becomes_grad() -> bool:
    """A leaf keeps the view that a backward formula made, which must then not go out of date."""
    node = _torch.current_node()
    return node is not None and node.name().endswith("AccumulateGrad")


def _unsafe_view_handler() -> Handler:
    view = _view_handler(aten.view.default)

    @untraced
    def handler(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
        """A view of a temporary, which autograd and compile take for a new tensor."""
        result = view(aten.view.default, args, kwargs)
        return wrap(current_local(result), result._spec)

    return handler
