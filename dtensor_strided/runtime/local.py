"""Reaching the elements of a local tensor by the positions that a plan gives.

Plans assume a dense local tensor. The real one may have other strides, and a compiler may change
them again, so `as_strided` is only a shortcut for eager tensors.
"""

import torch

from .._torch.core import _neg_view
from ..errors import StridedError
from ..sharding.layout import Layout
from ..sharding.solver.chain import ALL, replay
from ..sharding.solver.search import solve
from .cache import cached
from .layouts import layout_of, run_chain
from .tracing import is_functional

# Functionalization zeroes the elements that an `unfold` skips when it is written through.
WRITABLE_WHEN_TRACED = ALL - {"unfold"}
# The index ops have no kernels for these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_solve = cached(solve)


class LocalArray:
    """Reads and writes a local tensor as if it were `dense`: through a copy, if no view will do."""

    __slots__ = ("_dense", "_local", "_working", "start")

    def __init__(self, local: torch.Tensor, dense: Layout) -> None:
        self._local = self._working = local
        self._dense = dense
        if local.shape != dense.size and not dense.is_empty:
            raise StridedError(
                f"the local tensor has size {tuple(local.shape)}, but the DTensor's size and "
                f"placements call for {dense.size}. Pass shape and stride to from_local."
            )
        is_dense = type(local) is torch.Tensor and (
            local.stride() == dense.stride or dense.same_as(Layout(dense.size, local.stride()))
        )
        # The storage offset, if the memory itself is laid out as `dense`.
        self.start: int | None = local.storage_offset() if is_dense else None  # type: ignore[assignment]

    def view(self, layout: Layout, writable: bool = True) -> torch.Tensor | None:
        """The elements at `layout` as a view, if the real strides allow one."""
        local = self._working
        if 0 in layout.size:  # The flags decide which ops torch runs, so all ranks need them.
            return toggle_flags(local.new_empty_strided(layout.size, layout.stride), local)
        if self.start is not None:
            return local.as_strided(layout.size, layout.stride, self.start + layout.offset)
        ops = WRITABLE_WHEN_TRACED if writable and is_functional(local) else ALL
        chain = _solve(self._dense, layout, ops)
        if chain is None or replay(chain, layout_of(local)) is None:
            return None
        return run_chain(chain, local) if chain else torch.ops.aten.alias.default(local)

    def read(self, layout: Layout) -> torch.Tensor:
        if self.start is not None:
            return self._working.as_strided(layout.size, layout.stride, self.start + layout.offset)
        if (view := self.view(layout, writable=False)) is None:
            flat = LocalArray(self._flat(), Layout.contiguous((self._dense.numel,)))
            view = flat.view(layout, writable=False)
        assert view is not None, "every layout is a view of a flat tensor"
        return view

    def write(self, layout: Layout, values: torch.Tensor, add: bool = False) -> None:
        view: torch.Tensor | None
        if self.start is None:
            view = self.view(layout)
        else:
            view = self._working.as_strided(layout.size, layout.stride, self.start + layout.offset)
        if view is None:
            self.put(positions(layout, values.device), values.expand(layout.size).reshape(-1), add)
        elif add:
            view.add_(values)
        else:
            view.copy_(values)

    def put(self, index: torch.Tensor, values: torch.Tensor, add: bool) -> None:
        flat = self._flat()
        if signed := _SIGNED.get(flat.dtype):
            flat, values = flat.view(signed), values.view(signed)
        flat.index_put_((index,), values, accumulate=add)

    def write_back(self) -> None:
        """Copies the dense scratch tensor back, if a write needed one."""
        if self._working is not self._local:
            self._local.copy_(self._working)

    def _flat(self) -> torch.Tensor:
        order = self._dense.order
        if not self._working.permute(order).is_contiguous():
            dense = self._local.new_empty_strided(self._dense.size, self._dense.stride)
            self._working = dense.copy_(self._local)
        return self._working.permute(order).view(-1)


def take(flat: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    if flat.dtype in _SIGNED:
        return take(flat.view(_SIGNED[flat.dtype]), index).view(flat.dtype)
    return flat.index_select(0, index)


def positions(layout: Layout, device: torch.device) -> torch.Tensor:
    """Every address of `layout`, in order."""
    found = torch.full((), layout.offset, device=device)
    for n, stride in layout.dims:
        found = found.unsqueeze(-1) + torch.arange(n, device=device) * stride
    return found.view(-1)


def write_changes(local: torch.Tensor, new: torch.Tensor) -> None:
    """For a `local` that shows an element twice, so that an unchanged copy undoes no write."""
    old, new = (tensor.unsqueeze(-1).view(torch.uint8) for tensor in (local, new))
    layout, changed = layout_of(old), (old != new).reshape(-1)
    memory = old.as_strided((layout.last + 1,), (1,), 0)
    memory[positions(layout, local.device)[changed]] = new.reshape(-1)[changed]


def toggle_flags(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Flips the conjugate and negative bits that `like` has, so that raw values travel."""
    if like.is_conj():
        tensor = tensor.conj()
    return _neg_view(tensor) if like.is_neg() else tensor


def each_once(local: torch.Tensor) -> torch.Tensor:
    """`local` with one index in each expanded dim."""
    for dim, stride in enumerate(local.stride()):
        if type(stride) is int and stride == 0 and local.shape[dim] > 1:
            local = local.narrow(dim, 0, 1)
    return local


def outside_mesh(like: torch.Tensor, ndim: int) -> torch.Tensor:
    """The placeholder that DTensor keeps on a rank outside its mesh."""
    return toggle_flags(like.new_zeros((0,) if ndim else ()), like)
