"""Reaching the elements of a local tensor by the positions that a plan gives.

Plans assume a dense local tensor, described by a `canonical` layout. The real one may have other
strides, and a compiler may change them again, so `as_strided` is only a shortcut for eager tensors.
"""

from contextlib import AbstractContextManager
from functools import cache, lru_cache, reduce
from typing import Any

import torch

from . import _torch
from .errors import StridedError
from .layouts import layout_of, run_chain
from .sharding.chain import ALL, Chain, replay
from .sharding.layout import Layout
from .sharding.solver import solve

# Functionalization zeroes the elements that an `unfold` skips when it is written through.
WRITABLE_WHEN_TRACED = ALL - {"unfold"}


class _PlansByRank:
    """Counts the plans under which ranks run different ops. Compile must know if it traced one."""

    count = 0


plans_by_rank = _PlansByRank()
# The index ops have no kernels for these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def below_autograd() -> AbstractContextManager[Any]:
    """Local ops run as they do inside DTensor's dispatch, wherever they are started from."""
    return _torch.exclude_keys(_upper_keys())


def is_functional(local: torch.Tensor) -> bool:
    return isinstance(local, _torch.FunctionalTensor)


def view_at(
    local: torch.Tensor, canonical: Layout, layout: Layout, writable: bool = True
) -> torch.Tensor | None:
    """The elements at `layout` as a view of `local`, if its real strides allow one."""
    if layout.is_empty:
        return local.new_empty_strided(layout.size, layout.stride)
    if local.shape != canonical.size:
        raise StridedError(
            f"the local tensor has size {tuple(local.shape)}, but the DTensor's size and "
            f"placements call for {canonical.size}. Pass shape and stride to from_local."
        )
    if type(local) is torch.Tensor and (
        local.stride() == canonical.stride
        or canonical.same_as(Layout(canonical.size, local.stride()))
    ):
        return local.as_strided(layout.size, layout.stride, local.storage_offset() + layout.offset)
    ops = WRITABLE_WHEN_TRACED if writable and is_functional(local) else ALL
    chain = _chain(canonical, layout, ops)
    if chain is None or replay(chain, layout_of(local)) is None:
        return None
    return run_chain(chain, local) if chain else torch.ops.aten.alias.default(local)


def toggle_flags(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Flips the conjugate and negative bits that `like` has, so that raw values travel."""
    if like.is_conj():
        tensor = tensor.conj()
    return _torch.neg_view(tensor) if like.is_neg() else tensor


class LocalArray:
    """Reads and writes a local tensor, through a dense copy if no view will do."""

    def __init__(self, local: torch.Tensor, canonical: Layout) -> None:
        self._local = self._working = local
        self._canonical = canonical

    def read(self, layout: Layout) -> torch.Tensor:
        view = view_at(self._working, self._canonical, layout, writable=False)
        if view is None:
            flat = self._flat()
            view = view_at(flat, Layout.contiguous((self._canonical.numel,)), layout, False)
        assert view is not None, "every layout is a view of a flat tensor"
        return view

    def write(self, layout: Layout, values: torch.Tensor, add: bool) -> None:
        view = view_at(self._working, self._canonical, layout)
        if view is None:
            self.put(positions(layout, values.device), values.reshape(-1), add)
        elif add:
            view.add_(values)
        else:
            view.copy_(values)

    def take(self, index: torch.Tensor) -> torch.Tensor:
        return take(self._flat(), index)

    def put(self, index: torch.Tensor, values: torch.Tensor, add: bool) -> None:
        put(self._flat(), index, values, add)

    def finish(self) -> None:
        """Must follow the writes."""
        if self._working is not self._local:
            self._local.copy_(self._working)

    def _flat(self) -> torch.Tensor:
        order = self._canonical.order
        if not self._working.permute(order).is_contiguous():
            dense = self._local.new_empty_strided(self._canonical.size, self._canonical.stride)
            self._working = dense.copy_(self._local)
        return self._working.permute(order).view(-1)


def take(flat: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    if flat.dtype in _SIGNED:
        return take(flat.view(_SIGNED[flat.dtype]), index).view(flat.dtype)
    return flat.index_select(0, index)


def put(flat: torch.Tensor, index: torch.Tensor, values: torch.Tensor, add: bool) -> torch.Tensor:
    if signed := _SIGNED.get(flat.dtype):
        return put(flat.view(signed), index, values.view(signed), add).view(flat.dtype)
    return flat.index_put_((index,), values, accumulate=add)


def positions(layout: Layout, device: torch.device) -> torch.Tensor:
    """Every address of `layout`, in order."""
    found = torch.full((), layout.offset, device=device)
    for n, stride in layout.dims:
        found = found.unsqueeze(-1) + torch.arange(n, device=device) * stride
    return found.view(-1)


@lru_cache(maxsize=1024)
def _chain(canonical: Layout, layout: Layout, ops: frozenset[str]) -> Chain | None:
    return solve(canonical, layout, ops)


@cache
def _upper_keys() -> Any:
    names = "AutogradFunctionality AutogradOther ADInplaceOrView FuncTorchDynamicLayerFrontMode"
    keys = (_torch.DispatchKeySet(getattr(_torch.DispatchKey, name)) for name in names.split())
    return reduce(lambda a, b: a | b, keys)
