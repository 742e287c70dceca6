"""Autograd for the `as_strided` family.

Torch's formula builds a flat buffer of the whole storage out of plain index tensors, and its
formula for `as_strided_scatter` is wrong. These kernels take their place for DTensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _torch, specs
from ..arguments import checked_request
from ..layouts import layout_of, run_chain
from ..local import below_autograd, plans_by_rank
from ..patching import Handler, Op, Patches, untraced
from ..roots import Root, root_of, stored_local, wrap
from ..settings import settings
from ..sharding.layout import Layout
from ..sharding.overlap import overlaps
from ..sharding.solver import solve
from ..specs import Placements
from ..ties.tensor import current_local, view_handlers
from . import routes
from .scatter import spread
from .strided import requested, restate
from .strided_scatter import as_strided_scatter
from .symbolic import local_chain

aten = torch.ops.aten
Kernel = Callable[..., torch.Tensor]
_eagerly = torch.compiler.disable  # compiled autograd cannot trace a plan


def install(patches: Patches) -> None:
    patches.override_autograd(aten.as_strided.default, _as_strided)
    patches.override_autograd(aten.as_strided_.default, _as_strided_in_place)
    patches.override_autograd(aten.as_strided_copy.default, _as_strided_copy)
    patches.override_autograd(aten.as_strided_scatter.default, _as_strided_scatter)
    handlers: dict[Op, Handler] = {aten.as_strided_scatter.default: _scatter_handler}
    view_handlers.update(handlers)
    patches.handle(handlers)


class _Place(NamedTuple):
    """A window of a dense base, and how each of the two is sharded."""

    window: Layout
    window_placements: Placements
    base: Layout
    base_placements: Placements


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: DTensor, place: _Place) -> DTensor:
        ctx.place = place._replace(window_placements=values.placements)
        return spread(values, place.window, place.base, place.base_placements)

    @staticmethod
    @_eagerly
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        return _Pick.apply(grad, ctx.place), None


class _Pick(torch.autograd.Function):
    """The adjoint of `_Spread`: a copy of the window."""

    @staticmethod
    def forward(ctx: Any, base: DTensor, place: _Place) -> DTensor:
        ctx.place = place._replace(base_placements=base.placements)
        placements = specs.window_placements(base.placements, place.window_placements)
        size = place.window.size
        spec = specs.make_spec(base.device_mesh, placements, Layout.contiguous(size), base.dtype)
        root = Root(specs.with_layout(base._spec, place.base), current_local(base))
        route = routes.route(root.spec, place.base.offset, place.window, spec)
        with below_autograd():
            plain = wrap(root.local, root.spec)
            (view,) = routes.follow(plain, root, [routes.Wanted(route, spec, 0)], addressed=False)
            return wrap(current_local(view).clone(memory_format=torch.contiguous_format), spec)

    @staticmethod
    @_eagerly
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        return _Spread.apply(grad, ctx.place), None


class _AsStrided(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: DTensor, op: Op, keyset: Any, args: Sequence[Any]) -> DTensor:
        root = root_of(source)
        ctx.source, ctx.placements = layout_of(source), source.placements
        ctx.root, ctx.root_placements = root.layout, root.spec.placements
        if op is aten.as_strided.default:
            view = op.redispatch(keyset & _torch.after_autograd, *replayable(source, *args))
        else:
            view = op.redispatch(keyset & _torch.after_autograd, source, *args)
        if view is source:
            ctx.mark_dirty(source)
        ctx.target = layout_of(view)
        return view

    @staticmethod
    @_eagerly
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None, None]:
        if ctx.target == ctx.source and not overlaps(specs.concrete(ctx.source)):
            return grad, None, None, None
        source, target, root = map(specs.concrete, (ctx.source, ctx.target, ctx.root))
        repeated = overlaps(source)
        if not repeated and (restated := restate(source, target)):
            place = _Place(restated[1], grad.placements, restated[0], ctx.placements)
            return _Spread.apply(grad, place), None, None, None
        # As in torch: add into the storage, share out among the copies of an element, and read.
        placements = ctx.root_placements
        if not root.is_dense:
            root = Layout.contiguous((root.last + 1,))
            placements = tuple(p if specs.shard_dim(p) is None else Shard(0) for p in placements)
        total = _Spread.apply(grad, _Place(target, grad.placements, root, placements))
        place = _Place(source, ctx.placements, root, total.placements)
        result = _Pick.apply(total, place)
        if repeated:
            whole = [Replicate() if p.is_partial() else p for p in result.placements]
            ones = wrap(
                torch.ones_like(result._local_tensor), specs.with_placements(result._spec, whole)
            )
            result = result / _Pick.apply(_Spread.apply(ones, place), place)
        return result, None, None, None


@untraced
def _as_strided(stock: Kernel, keyset: Any, source: torch.Tensor, *args: Any) -> torch.Tensor:
    if not isinstance(source, DTensor):
        return _on_other_tensor(stock, keyset, source, *args)
    if type(stored_local(source)) is not torch.Tensor:
        if chain := local_chain(source, *args):
            return run_chain(chain, source)
        plans_by_rank.count += 1
    if not torch.is_grad_enabled():
        return stock(keyset, source, *args)
    if not source.requires_grad:
        return stock(keyset, *replayable(source, *args))
    view = _AsStrided.apply(source, aten.as_strided.default, keyset, args)
    # Autograd forbids writing to a view that a Function made, lest that skip its backward. Here a
    # write replays `as_strided`, which comes back to this kernel.
    origin = _torch.get_creation_meta(source) if source._is_view() else _torch.CreationMeta.DEFAULT
    _torch.set_creation_meta(view, origin)
    if torch.compiler.is_compiling():
        vars(view)["_strided_version"] = view._version
    return view


def is_replayed(traced: DTensor) -> bool:
    """Whether this is the result of an `as_strided`, and its base has been written since."""
    taken_at = vars(traced).get("_strided_version")
    return taken_at is not None and taken_at != traced._version


def replayable(source: DTensor, *args: Any) -> tuple[Any, ...]:
    """The same request made of the base, if it leaves its source.

    After a write, autograd replays the chain of views, whose gradient would stop at the source.
    """
    base = source._base
    if not isinstance(base, DTensor) or root_of(base).spec is not root_of(source).spec:
        return (source, *args)
    own = specs.concrete(layout_of(source))
    target = checked_request(*requested(own, *specs.concrete(args)))
    return (source, *args) if restate(own, target) else (base, *target)


def _on_other_tensor(stock: Kernel, keyset: Any, source: torch.Tensor, *args: Any) -> torch.Tensor:
    if _torch.is_functorch_wrapper(source) and _holds_dtensor(source) and source.requires_grad:
        # A Function cannot run inside a transform, but every ordinary view has its own formula.
        own = layout_of(source)
        if not overlaps(own) and (chain := solve(own, requested(own, *args))):
            return run_chain(chain, source)
    return stock(keyset, source, *args)


@untraced
def _as_strided_in_place(
    stock: Kernel, keyset: Any, source: torch.Tensor, *args: Any
) -> torch.Tensor:
    tracked = isinstance(source, DTensor) and source.requires_grad and torch.is_grad_enabled()
    if not tracked or (source if source._base is None else source._base).is_leaf:
        return stock(keyset, source, *args)  # which refuses a leaf before it changes
    return _AsStrided.apply(source, aten.as_strided_.default, keyset, args)


@untraced
def _as_strided_copy(stock: Kernel, keyset: Any, source: torch.Tensor, *args: Any) -> torch.Tensor:
    if not _holds_dtensor(source):
        return stock(keyset, source, *args)
    return source.as_strided(*args).to(copy=True, memory_format=torch.contiguous_format)


@untraced
def _as_strided_scatter(
    stock: Kernel, keyset: Any, base: torch.Tensor, values: torch.Tensor, *args: Any
) -> torch.Tensor:
    tracked = (base.requires_grad or values.requires_grad) and torch.is_grad_enabled()
    if _holds_dtensor(base) or (tracked and settings().plain_tensors):
        return as_strided_scatter(base, values, *args)
    return stock(keyset, base, values, *args)


@untraced
def _scatter_handler(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    return as_strided_scatter(*args)


def _holds_dtensor(tensor: torch.Tensor) -> bool:
    while _torch.is_functorch_wrapper(tensor):
        tensor = _torch.functorch_unwrap(tensor)
    return isinstance(tensor, DTensor)
