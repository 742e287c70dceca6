"""Stores a view that shows elements many times in a buffer that holds each of them once.

Dims ``(m, s)`` and ``(n, k * s)`` with ``k <= m`` are sliding windows over the single dim
``(m + (n - 1) * k, s)``. Joining such dims until none are left gives the buffer's dims, and undoing
each join with ``unfold`` gives the view back.

Dims that overlap in another way, such as ``(n, 3)`` and ``(n, 2)``, are dilated windows over the
span that they cover. That span may have a few addresses that the view skips.
"""

from collections.abc import Iterator
from itertools import permutations
from math import gcd
from typing import NamedTuple

from ..layout import Layout
from ..solver.chain import Chain, Expand, Permute, Slice, Step, Unfold, View


class _Axis(NamedTuple):
    size: int
    stride: int
    dim: int = -1  # of the view, unless this is a join
    joined: "tuple[_Axis, _Axis] | None" = None  # the window, and what steps it


def shared_storage(view: Layout, exact: bool) -> tuple[Layout, Chain]:
    """The addresses to keep in a contiguous buffer, and the chain from that buffer to `view`."""
    axes = [_Axis(n, s, dim) for dim, (n, s) in enumerate(view.dims) if n > 1 and s > 0]
    while True:
        axes.sort(key=lambda axis: (axis.stride, axis.size))
        pairs = list(permutations(axes, 2))
        # True windows first, so that no reshape comes between them and their gradient.
        joinable = sorted((p for p in pairs if _slides(*p)), key=lambda p: _only_merges(*p))
        if not exact:
            joinable += [p for p in pairs if _join(*p).size < p[0].size * p[1].size]
        if not joinable:
            break
        window, mover = joinable[0]
        axes = [axis for axis in axes if axis is not window and axis is not mover]
        axes.append(_join(window, mover))
    axes.reverse()
    stored = Layout.of_dims(((axis.size, axis.stride) for axis in axes), view.offset)
    return stored, tuple(_unjoin(axes, view.size))


def _slides(window: _Axis, mover: _Axis) -> bool:
    return mover.stride % window.stride == 0 and mover.stride <= window.size * window.stride


def _only_merges(window: _Axis, mover: _Axis) -> bool:
    return mover.stride == window.size * window.stride


def _join(window: _Axis, mover: _Axis) -> _Axis:
    stride = gcd(window.stride, mover.stride)
    reach = (window.size - 1) * window.stride + (mover.size - 1) * mover.stride
    return _Axis(reach // stride + 1, stride, joined=(window, mover))


def _unjoin(axes: list[_Axis], size: tuple[int, ...]) -> Iterator[Step]:
    axes, at = list(axes), 0
    shape = [axis.size for axis in axes]
    while at < len(axes):
        if (joined := axes[at].joined) is None:
            at += 1
            continue
        window, mover = joined
        if _only_merges(window, mover):
            axes[at : at + 1] = [mover, window]
            continue
        if shape != [axis.size for axis in axes]:
            yield View(tuple(axis.size for axis in axes))
        dilation, step = (axis.stride // axes[at].stride for axis in joined)
        extent = (window.size - 1) * dilation + 1
        yield Unfold(at, extent, step)
        if dilation > 1:
            yield Slice(len(axes), 0, extent, dilation)
        axes[at] = mover
        axes.append(window)
        shape = [axis.size for axis in axes]
    if shape != [axis.size for axis in axes]:
        yield View(tuple(axis.size for axis in axes))
    dims = [axis.dim for axis in axes]
    if dims != sorted(dims):
        yield Permute(tuple(dims.index(dim) for dim in sorted(dims)))
    stored = tuple(n if dim in dims else 1 for dim, n in enumerate(size))
    if len(dims) < len(size):
        yield View(stored)
    if stored != size:
        yield Expand(size)
