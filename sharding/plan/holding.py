"""One rank's piece of a dense tensor, as a set of addresses."""

from collections.abc import Iterator
from itertools import islice

from ..layout import Layout
from .boxes import MOST_BOXES, Box, IrregularError, clip, fit, may_meet
from .ownership import Piece, count, count_below


class Holding:
    """Maps global address to logical index to local position.

    Local positions are those of a dense local tensor whose dims are ordered like the global
    tensor's. The real local strides may differ by rank, so no plan depends on them.
    """

    def __init__(self, root: Layout, piece: Piece) -> None:
        order = root.order
        self.root = Layout.dense(root.size, order, root.offset)
        self.piece = piece
        self.local = Layout.dense([count(indices) for indices in piece], order)
        self._partly_held = [d for d in order if self.local.size[d] < root.size[d]]

    def position(self, address: int) -> int:
        address -= self.root.offset
        return sum(
            count_below(indices, address // stride % n) * local_stride
            for indices, (n, stride), local_stride in zip(
                self.piece, self.root.dims, self.local.stride, strict=True
            )
        )

    def locate(self, addresses: Layout) -> Layout:
        """The local positions of a part that `parts` or `holds` vouches for."""
        first = self.position(addresses.offset)
        return Layout.of_dims(
            (
                (n, self.position(addresses.offset + s) - first if n > 1 else 0)
                for n, s in addresses.dims
            ),
            first,
        )

    def holds(self, addresses: Layout, dim: int | None = None) -> bool:
        """Whether `addresses` are a strided view of this piece, judging by `dim` or by all."""
        box = (addresses.shifted(-self.root.offset),)
        for d in self._partly_held:
            if dim in (None, d) and not any(self._fits(box, ranges) for ranges in self._ranges(d)):
                return False
        return True

    def may_meet(self, addresses: Layout) -> bool:
        addresses = addresses.shifted(-self.root.offset)
        return all(
            any(may_meet(addresses, *ranges[0]) for ranges in self._ranges(d))
            for d in self._partly_held
        )

    def parts(self, box: Box) -> list[Box]:
        """The held parts of `box`, with its last layout turned from addresses into positions."""
        parts = [box]
        for dim in self._partly_held:
            clipped = (kept for part in parts for kept in self._clip(part, dim))
            parts = list(islice(clipped, MOST_BOXES + 1))
            if len(parts) > MOST_BOXES:
                raise IrregularError
        return [(*part[:-1], self.locate(part[-1])) for part in parts]

    def _ranges(self, dim: int) -> Iterator[list[tuple[int, int, int]]]:
        """For each comb of `dim`, the periodic ranges that select it, one inside the other."""
        n, stride = self.root.size[dim], self.root.stride[dim]
        for comb in self.piece[dim]:
            span = (n * stride, comb.start * stride, comb.stop * stride)
            tooth = (comb.period * stride, 0, comb.length * stride)
            yield [span, tooth] if comb.teeth > 1 else [span]

    @staticmethod
    def _fits(box: Box | None, ranges: list[tuple[int, int, int]]) -> bool:
        for bounds in ranges:
            box = box and fit(box, *bounds)
        return box is not None

    def _clip(self, box: Box, dim: int) -> Iterator[Box]:
        for span, *tooth in self._ranges(dim):
            for part in clip((*box, box[-1].shifted(-self.root.offset)), *span):
                for kept in clip(part, *tooth[0]) if tooth else [part]:
                    yield kept[:-1]
