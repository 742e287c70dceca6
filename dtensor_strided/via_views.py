"""`as_strided` for any tensor, made of ordinary view ops."""

import operator
from collections.abc import Iterable, Sequence
from types import NotImplementedType
from typing import cast

import torch

from .errors import StridedError
from .sharding.chain import ALL, Chain, Diagonal, Expand, Permute, Select, Slice, Unfold, View
from .sharding.layout import Layout
from .sharding.solver import MAX_DIMS, solve

_INT64_MAX = 2**63 - 1


def as_strided_via_views(
    tensor: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
    *,
    ops: Iterable[str] = ALL,
) -> torch.Tensor | NotImplementedType:
    """``tensor.as_strided(size, stride, storage_offset)``, using only the view ops named in `ops`.

    The result is a view with that size and offset, and that stride in every dim longer than 1. It
    is NotImplemented if no chain of those ops is found, as for elements outside `tensor`.

    >>> as_strided_via_views(torch.arange(6), (2, 2), (3, 1), 1)
    tensor([[1, 2],
            [4, 5]])
    """
    allowed = checked_ops(ops)
    source = layout_of(tensor)
    offset = source.offset if storage_offset is None else _integer(storage_offset, "storage_offset")
    # A negative offset is only unreachable here, so it is kept from the check.
    unreachable = not _overflows(offset) and offset < 0
    target = checked_request(size, stride, 0 if unreachable else offset, tensor.element_size())
    if (ndim := max(source.ndim, target.ndim)) > MAX_DIMS:
        raise StridedError(f"as_strided_via_views supports at most {MAX_DIMS} dims, got {ndim}")
    chain = solve(source, target._replace(offset=offset), allowed)
    if chain is None:
        return NotImplemented
    chain = chain or _identity(source, allowed)
    return run_chain(chain, tensor) if chain else torch.ops.aten.alias.default(tensor)


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), cast(int, tensor.storage_offset()))


def run_chain(chain: Chain, tensor: torch.Tensor) -> torch.Tensor:
    """Apply each step as one view op. The empty chain gives `tensor` itself."""
    for step in chain:
        match step:
            case View():
                tensor = tensor.view(step.size)
            case Permute():
                tensor = tensor.permute(step.dims)
            case Slice():  # indexing would skip a whole slice, or dispatch alias for it
                tensor = torch.ops.aten.slice.Tensor(
                    tensor, step.dim, step.start, step.stop, step.step
                )
            case Select():
                tensor = tensor.select(step.dim, step.index)
            case Expand():
                tensor = tensor.expand(step.size)
            case Unfold():
                tensor = tensor.unfold(step.dim, step.size, step.step)
            case Diagonal():
                tensor = tensor.diagonal(step.offset, step.dim1, step.dim2)
    return tensor


def checked_ops(ops: Iterable[str]) -> frozenset[str]:
    """`ops` as a set, or a ValueError if it holds anything but names from `ALL`."""
    names = frozenset([ops] if isinstance(ops, str) else ops)
    if unknown := names - ALL:
        raise ValueError(f"unknown view ops {sorted(unknown, key=str)}; choose from {sorted(ALL)}")
    return names


def checked_request(
    size: Sequence[int], stride: Sequence[int], offset: int, itemsize: int = 1
) -> Layout:
    """The arguments of `as_strided` as a layout, or the error that a plain tensor would raise.

    Bounds depend on the storage, and are left to the caller.
    """
    layout = Layout(
        _integers(size, "size"), _integers(stride, "stride"), _integer(offset, "storage_offset")
    )
    if _overflows(layout.offset):
        raise ValueError("Overflow when unpacking long long")
    if len(layout.size) != len(layout.stride):
        raise RuntimeError("mismatch in length of strides and shape")
    if any(s < 0 for s in layout.stride):
        raise RuntimeError(
            "as_strided: Negative strides are not supported at the moment, "
            f"got strides: {list(layout.stride)}"
        )
    if layout.offset < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {layout.offset}")
    negative = any(n < 0 for n in layout.size)
    if negative or (not layout.is_empty and _overflows((layout.last + 1) * itemsize)):
        raise RuntimeError(
            f"Storage size calculation overflowed with sizes={list(layout.size)} and "
            f"strides={list(layout.stride)}" + (": sizes must not be negative" if negative else "")
        )
    if _overflows(layout.numel):
        raise RuntimeError("numel: integer multiplication overflow")
    return layout


def _integers(values: Sequence[int], name: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(
            f"as_strided(): argument '{name}' must be tuple of ints, not {type(values).__name__}"
        )
    result = tuple([_integer(value, name) for value in values])
    if any(map(_overflows, result)):
        raise TypeError(f"as_strided(): argument '{name}': Overflow when unpacking long long")
    return result


def _integer(value: int, name: str) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"as_strided(): argument '{name}' takes ints, not {type(value).__name__}")
    return operator.index(value)


def _overflows(value: int) -> bool:
    # A symbolic value is not compared, since that would only add a guard.
    return type(value) is int and not -_INT64_MAX - 1 <= value <= _INT64_MAX


def _identity(layout: Layout, ops: frozenset[str]) -> Chain:
    """One allowed step that changes nothing, so that the result is a new tensor."""
    steps: Chain = (Permute(tuple(range(layout.ndim))), Expand(layout.size), View(layout.size))
    if layout.ndim > 0:
        steps += (Slice(0, 0, layout.size[0]),)
    return tuple(step for step in steps if step.name in ops)[:1]
