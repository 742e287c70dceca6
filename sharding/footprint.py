"""The buffer that one rank needs for its piece of a view, with shared elements stored once.

Dims ``(m, s)`` and ``(n, k * s)`` with ``k <= m`` are sliding windows over the single dim
``(m + (n - 1) * k, s)``. Joining such dims until none are left gives the buffer's dims, and
undoing each join with ``unfold`` gives the piece back.
"""

from collections.abc import Iterator
from itertools import accumulate, permutations, product
from typing import NamedTuple

from .boxes import Box
from .chain import Chain, Expand, Permute, Step, Unfold, View
from .layout import Layout
from .ownership import Piece, count


class Footprint(NamedTuple):
    shape: tuple[int, ...]  # of the contiguous buffer
    blocks: tuple[Box, ...]  # (place in the buffer, addresses), covering the buffer once
    chain: Chain  # from the buffer to the piece


class _Axis(NamedTuple):
    size: int
    stride: int
    dim: int = -1  # of the piece, unless this is a join
    joined: "tuple[_Axis, _Axis] | None" = None  # the window, and what steps it


def footprint(target: Layout, piece: Piece) -> Footprint:
    size = tuple(map(count, piece))
    if 0 in size or any(len(indices) > 1 or indices[0].teeth > 1 for indices in piece):
        order = target.order
        inverse = tuple(order.index(dim) for dim in range(len(size)))
        boxes = blocks(Layout.dense(size, order), target, piece)
        return Footprint(tuple(size[d] for d in order), tuple(boxes), (Permute(inverse),))
    addresses = bounding(target, piece)
    axes = _joined_axes(addresses)
    stored = Layout.of_dims(((axis.size, axis.stride) for axis in axes), addresses.offset)
    box = (Layout.contiguous(stored.size), stored)
    return Footprint(stored.size, (box,), tuple(_unjoin(axes, size)))


def bounding(target: Layout, piece: Piece) -> Layout:
    """The addresses from the first to the last index of a piece that is not empty."""
    return Layout(
        tuple(indices[-1].stop - indices[0].start for indices in piece),
        target.stride,
        target.offset + sum(i[0].start * s for i, s in zip(piece, target.stride, strict=True)),
    )


def blocks(local: Layout, target: Layout, piece: Piece) -> Iterator[Box]:
    """Pairs each strided part of a piece, placed as `local` says, with its addresses."""
    starts = [accumulate((comb.total for comb in indices), initial=0) for indices in piece]
    for combs in product(*map(zip, piece, starts)):
        here: list[tuple[int, int]] = []
        there: list[tuple[int, int]] = []
        offset, address = local.offset, target.offset
        for (comb, at), step, stride in zip(combs, local.stride, target.stride, strict=True):
            offset, address = offset + at * step, address + comb.start * stride
            if comb.teeth > 1:
                here.append((comb.teeth, comb.length * step))
                there.append((comb.teeth, comb.period * stride))
            here.append((comb.length, step))
            there.append((comb.length, stride))
        yield Layout.of_dims(here, offset), Layout.of_dims(there, address)


def _joined_axes(addresses: Layout) -> list[_Axis]:
    axes = [_Axis(n, s, dim) for dim, (n, s) in enumerate(addresses.dims) if n > 1 and s > 0]
    while True:
        axes.sort(key=lambda axis: (axis.stride, axis.size))
        pairs = [
            (window, mover)
            for window, mover in permutations(axes, 2)
            if mover.stride % window.stride == 0 and mover.stride <= window.size * window.stride
        ]
        if not pairs:
            return axes[::-1]
        # True windows first, so that no reshape comes between them and their gradient.
        window, mover = min(pairs, key=lambda p: p[1].stride == p[0].size * p[0].stride)
        axes = [axis for axis in axes if axis is not window and axis is not mover]
        size = window.size + (mover.size - 1) * (mover.stride // window.stride)
        axes.append(_Axis(size, window.stride, joined=(window, mover)))


def _unjoin(axes: list[_Axis], size: tuple[int, ...]) -> Iterator[Step]:
    axes, at = list(axes), 0
    shape = [axis.size for axis in axes]
    while at < len(axes):
        if (joined := axes[at].joined) is None:
            at += 1
            continue
        window, mover = joined
        step = mover.stride // window.stride
        if step == window.size:
            axes[at : at + 1] = [mover, window]
            continue
        if shape != [axis.size for axis in axes]:
            yield View(tuple(axis.size for axis in axes))
        yield Unfold(at, window.size, step)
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
