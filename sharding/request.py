"""A sharded view of a sharded dense tensor, and whether its elements are already in place."""

from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple

from .footprint import blocks
from .holding import Holding
from .layout import Layout
from .ownership import Coordinate, Sharding, chunk_size, count, index_at, scales_evenly


class Sharded(NamedTuple):
    layout: Layout
    sharding: Sharding


class Request(NamedTuple):
    """`view` addresses elements of `root`, which is dense. Both are on the same mesh."""

    root: Sharded
    view: Sharded

    @property
    def mesh(self) -> tuple[int, ...]:
        return self.root.sharding.mesh

    def holding(self, coordinate: Coordinate) -> Holding:
        layout, sharding = self.root
        return Holding(layout, sharding.piece(layout.size, coordinate))

    def crossing_dims(self) -> Iterator[int]:
        """The sharded dims of the root along which some rank lacks part of its piece."""
        if not self.view.layout.is_empty:
            for dim in self.root.sharding.cut_dims:
                if not (self._is_aligned(dim) or self._holds_everywhere(dim)):
                    yield dim

    def is_in_place(self) -> bool:
        return next(self.crossing_dims(), None) is None

    def local_view(self, coordinate: Coordinate) -> Layout | None:
        """One rank's piece of the view in its piece of the root, if it is a strided view of it."""
        target, sharding = self.view
        piece = sharding.piece(target.size, coordinate)
        size = tuple(map(count, piece))
        if 0 in size:
            return Layout.dense(size, target.order)
        holding = self.holding(coordinate)
        if not all(holding.holds(block) for _, block in blocks(target, target, piece)):
            return None
        first = target.offset + sum(
            indices[0].start * s for indices, s in zip(piece, target.stride, strict=True)
        )
        corner = Layout.of_dims(
            (
                (n, (index_at(indices, 1) - indices[0].start) * s if n > 1 else 0)
                for n, indices, s in zip(size, piece, target.stride, strict=True)
            ),
            first,
        )
        local = holding.locate(corner)
        pairs = blocks(local, target, piece)
        return local if all(holding.locate(block).same_as(at) for at, block in pairs) else None

    def _is_aligned(self, dim: int) -> bool:
        """Whether a view dim is cut at the same addresses as `dim`, decided for all ranks at once.

        Sufficient, not necessary: it spares ordinary views a walk over the mesh.
        """
        (root, held), (target, wanted) = self
        cuts = held.cuts_of(dim)
        mesh_dims = [cut.mesh_dim for cut in cuts]
        twins = [j for j in wanted.cut_dims if [c.mesh_dim for c in wanted.cuts_of(j)] == mesh_dims]
        if not twins or root.size[dim] == 1:
            return False
        twin_cuts, others = wanted.cuts_of(twins[0]), target.dims
        (n, stride), (m, step) = root.dims[dim], others.pop(twins[0])
        factors, twin_factors = ([c.split_factor for c in side] for side in (cuts, twin_cuts))
        if len(cuts) == 1 and n % factors[0] == 0 and m % twin_factors[0] == 0:
            n, m = n // factors[0], m // twin_factors[0]  # the parts are a dim of their own
            others.append((twin_factors[0], m * step))
            factors = twin_factors = [1]
        period = n * stride
        step %= period
        rest = (target.offset - root.offset) % period + sum(
            (k - 1) * (s % period) for k, s in others
        )
        if factors == twin_factors == [1]:
            parts = self.mesh[mesh_dims[0]]
            chunk, twin_chunk = chunk_size(n, parts), chunk_size(m, parts)
            in_step = chunk * stride == twin_chunk * step
            return in_step and rest < step and rest + (m - 1) * step < period
        alike = scales_evenly(held, dim, n, m)
        return factors == twin_factors and alike and m * step == period and rest < step

    def _holds_everywhere(self, dim: int) -> bool:
        (root, held), (target, wanted) = self
        period = root.size[dim] * root.stride[dim] if root.size[dim] > 1 else 0
        relevant = {cut.mesh_dim for cut in held.cuts_of(dim)} | {
            cut.mesh_dim for cut in wanted.cuts if not period or target.stride[cut.dim] % period
        }
        extents = [n if mesh_dim in relevant else 1 for mesh_dim, n in enumerate(self.mesh)]
        # Most requests that fail do so at the ends of the mesh.
        ends = product(*({0, min(1, n - 1), n // 2, n - 1} for n in extents))
        for coordinate in chain(ends, _all_unless_small(extents)):
            holding, piece = self.holding(coordinate), wanted.piece(target.size, coordinate)
            if not all(holding.holds(block, dim) for _, block in blocks(target, target, piece)):
                return False
        return True


def _all_unless_small(extents: Sequence[int]) -> Iterator[Coordinate]:
    if any(n > 4 for n in extents):
        yield from product(*map(range, extents))
