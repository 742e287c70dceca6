"""Which indices of a sharded tensor each rank holds.

A sharding is a sequence of cuts. Each cut divides what the earlier ones left of one tensor dim
among the ranks of one mesh dim, as ``torch.chunk`` does, so late chunks may be short or empty.
A cut with a split factor first chunks the dim that many ways, then cuts every part.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Coordinate = tuple[int, ...]


class Comb(NamedTuple):
    """`teeth` runs of `length` consecutive indices, one every `period`, from `start`."""

    start: int
    length: int
    teeth: int = 1
    period: int = 0

    @property
    def total(self) -> int:
        return self.length * self.teeth

    @property
    def stop(self) -> int:
        return self.start + (self.teeth - 1) * self.period + self.length


Indices = tuple[Comb, ...]  # ascending and disjoint
Piece = tuple[Indices, ...]  # one entry per tensor dim
Ranks = Sequence[range]  # a box of the mesh


class Cut(NamedTuple):
    mesh_dim: int
    dim: int
    split_factor: int = 1


class Sharding(NamedTuple):
    """
    >>> Sharding((2,), (Cut(mesh_dim=0, dim=0),)).local_size((5, 4), (1,))
    (2, 4)
    """

    mesh: tuple[int, ...]
    cuts: tuple[Cut, ...]

    def cuts_of(self, dim: int) -> list[Cut]:
        """The cuts that really divide `dim`: one over a single rank does not."""
        return [cut for cut in self.cuts if cut.dim == dim and self.mesh[cut.mesh_dim] > 1]

    @property
    def cut_dims(self) -> list[int]:
        return sorted({cut.dim for cut in self.cuts if self.mesh[cut.mesh_dim] > 1})

    @property
    def cutting_mesh_dims(self) -> list[int]:
        return sorted(cut.mesh_dim for cut in self.cuts if self.mesh[cut.mesh_dim] > 1)

    def piece(self, size: Sequence[int], coordinate: Coordinate) -> Piece:
        return self.hull(size, alone(coordinate))

    def local_size(self, size: Sequence[int], coordinate: Coordinate) -> tuple[int, ...]:
        return tuple(map(count, self.piece(size, coordinate)))

    def hull(self, size: Sequence[int], ranks: Ranks) -> Piece:
        """A piece that contains those of all the ranks in a box of the mesh."""
        piece: list[Indices] = [(Comb(0, n),) if n else () for n in size]
        merged: set[int] = set()  # a later cut divides each rank's chunk, not their union
        for mesh_dim, dim, split_factor in self.cuts:
            if dim not in merged:
                chunks = ranks[mesh_dim]
                kept = _chunks(count(piece[dim]), self.mesh[mesh_dim], chunks, split_factor)
                piece[dim] = _coalesced(_picked(piece[dim], kept))
                if len(chunks) > 1:
                    merged.add(dim)
        return tuple(piece)


def alone(coordinate: Coordinate) -> list[range]:
    return [range(c, c + 1) for c in coordinate]


def count(indices: Indices) -> int:
    return sum(comb.total for comb in indices)


def count_below(indices: Indices, index: int) -> int:
    """How many of `indices` are less than `index`: for one of them, its local position."""
    below = 0
    for comb in indices:
        teeth, within = divmod(max(index - comb.start, 0), comb.period or comb.length)
        below += min(teeth * comb.length + min(within, comb.length), comb.total)
    return below


def clipped(indices: Indices, start: int, stop: int) -> Indices:
    """Those of `indices` from `start` up to `stop`."""
    return _coalesced(_between(indices, count_below(indices, start), count_below(indices, stop)))


def index_at(indices: Indices, at: int) -> int:
    """The index that comes at `at` in the local tensor."""
    for comb in indices:
        if at < comb.total:
            tooth, within = divmod(at, comb.length)
            return comb.start + tooth * comb.period + within
        at -= comb.total
    raise IndexError(at)


def chunk_size(n: int, parts: int) -> int:
    return -(-n // parts)


def divides_evenly(sharding: Sharding, dim: int, n: int) -> bool:
    """Whether the cuts of `dim` would leave equal pieces, were its size `n`."""
    for mesh_dim, _, split_factor in sharding.cuts_of(dim):
        if n % (sharding.mesh[mesh_dim] * split_factor):
            return False
        n //= sharding.mesh[mesh_dim]
    return True


def scales_evenly(sharding: Sharding, dim: int, n: int, m: int) -> bool:
    """Whether the cuts of `dim` fall at the same fractions of it at size `n` as at size `m`."""
    if n == m or (divides_evenly(sharding, dim, n) and divides_evenly(sharding, dim, m)):
        return True
    cut, *more = sharding.cuts_of(dim)
    parts = sharding.mesh[cut.mesh_dim]
    simple = not more and cut.split_factor == 1
    return simple and chunk_size(n, parts) * m == chunk_size(m, parts) * n


def _chunks(n: int, parts: int, chosen: range, split_factor: int) -> Iterator[Comb]:
    if n == 0:
        return
    period = chunk_size(n, split_factor)
    whole, rest = divmod(n, period)
    for start, length, teeth in ((0, period, whole), (whole * period, rest, 1)):
        chunk = chunk_size(length, parts)
        first, stop = min(chosen.start * chunk, length), min(chosen.stop * chunk, length)
        if first < stop:
            yield Comb(start + first, stop - first, teeth, period)


def _picked(indices: Indices, positions: Iterable[Comb]) -> Iterator[Comb]:
    """The indices that stand at `positions` of the local tensor."""
    for wanted in positions:
        if len(indices) == 1 and indices[0].teeth == 1:
            yield wanted._replace(start=indices[0].start + wanted.start)
            continue
        for tooth in range(wanted.teeth):
            first = wanted.start + tooth * wanted.period
            yield from _between(indices, first, first + wanted.length)


def _between(indices: Indices, first: int, stop: int) -> Iterator[Comb]:
    for comb in indices:
        at, end = max(first, 0), min(stop, comb.total)
        while at < end:  # at most a part of a tooth, whole teeth, and a part of a tooth
            within = at % comb.length
            length = min(comb.length - within, end - at)
            teeth = (end - at) // length if length == comb.length else 1
            yield Comb(index_at((comb,), at), length, teeth, comb.period)
            at += length * teeth
        first, stop = first - comb.total, stop - comb.total


def _coalesced(combs: Iterable[Comb]) -> Indices:
    result: list[Comb] = []
    for comb in combs:
        solid = comb.teeth == 1 or comb.length == comb.period
        result.append(Comb(comb.start, comb.total) if solid else comb)
        while len(result) > 1 and (joined := _joined(*result[-2:])):
            result[-2:] = [joined]
    return tuple(result)


def _joined(a: Comb, b: Comb) -> Comb | None:
    if a.teeth == b.teeth == 1 and a.stop == b.start:
        return Comb(a.start, a.length + b.length)
    period = b.start - (a.stop - a.length)
    if a.length == b.length and {a.period, b.period} <= {0, period}:
        return Comb(a.start, a.length, a.teeth + b.teeth, period)
    return None
