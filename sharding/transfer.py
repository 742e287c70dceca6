"""Who sends which elements to whom. Every rank derives its own part from the request alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .boxes import Box, IrregularError
from .footprint import Footprint, bounding, footprint
from .holding import Holding
from .layout import Layout
from .overlap import overlaps
from .ownership import Coordinate
from .request import Request


class Parcel(NamedTuple):
    """The elements that one rank's piece of the view shares with one rank's piece of the root."""

    viewer: Coordinate
    owner: Coordinate
    # (place in the viewer's buffer, place in the owner's piece); None if too irregular for boxes
    boxes: tuple[Box, ...] | None

    @property
    def ends(self) -> tuple[Coordinate, Coordinate]:
        return self.viewer, self.owner


class Transfer(NamedTuple):
    """One rank's part in moving elements between a view and its root, in one direction."""

    request: Request
    mesh_dims: tuple[int, ...]  # those that elements cross: the same on every rank
    footprint: Footprint
    owned: Layout  # this rank's piece of the root, were it dense
    as_viewer: tuple[Parcel, ...]
    as_owner: tuple[Parcel, ...]


def fetch_mesh_dims(request: Request) -> tuple[int, ...]:
    held = request.root.sharding
    return tuple(sorted(c.mesh_dim for dim in request.crossing_dims() for c in held.cuts_of(dim)))


def store_mesh_dims(request: Request) -> tuple[int, ...]:
    """A replicated view needs no messages: each owner takes its elements from its own copy."""
    settled = set(request.root.sharding.cutting_mesh_dims) - set(fetch_mesh_dims(request))
    if request.view.layout.is_empty:
        return ()
    return tuple(m for m in request.view.sharding.cutting_mesh_dims if m not in settled)


def plan_transfer(request: Request, mesh_dims: tuple[int, ...], me: Coordinate) -> Transfer:
    (root, held), (target, wanted) = request
    mine, holding = footprint_at(request, me), request.holding(me)
    alone = [range(c, c + 1) for c in me]
    peers = [range(n) if m in mesh_dims else alone[m] for m, n in enumerate(request.mesh)]

    def meet(viewers: Sequence[range], owners: Holding) -> bool:
        piece = wanted.hull(target.size, viewers)
        return all(piece) and owners.may_meet(bounding(target, piece))

    owners = _search(peers, lambda ranks: meet(alone, Holding(root, held.hull(root.size, ranks))))
    viewers = _search(peers, lambda ranks: meet(ranks, holding))
    as_viewer = [Parcel(me, p, _shared(mine, request.holding(p))) for p in owners]
    as_owner = [Parcel(p, me, _shared(footprint_at(request, p), holding)) for p in viewers]
    return Transfer(
        request,
        mesh_dims,
        mine,
        holding.local,
        tuple(p for p in as_viewer if p.boxes != ()),
        tuple(p for p in as_owner if p.boxes != ()),
    )


def parcel(request: Request, viewer: Coordinate, owner: Coordinate) -> Parcel:
    return Parcel(viewer, owner, _shared(footprint_at(request, viewer), request.holding(owner)))


def footprint_at(request: Request, coordinate: Coordinate) -> Footprint:
    target, sharding = request.view
    return footprint(target, sharding.piece(target.size, coordinate))


def _shared(needed: Footprint, holding: Holding) -> tuple[Box, ...] | None:
    blocks = [block for block in needed.blocks if holding.may_meet(block[1])]
    if any(overlaps(addresses) for _, addresses in blocks):
        return None
    try:
        return tuple(part for block in blocks for part in holding.parts(block))
    except IrregularError:
        return None


def _search(
    ranks: list[range], may_matter: Callable[[Sequence[range]], bool]
) -> Iterator[Coordinate]:
    """The ranks of a box of the mesh that matter, in order, found by halving the box."""
    if not may_matter(ranks):
        return
    for mesh_dim, span in enumerate(ranks):
        if len(span) > 1:
            for half in (span[: len(span) // 2], span[len(span) // 2 :]):
                yield from _search([*ranks[:mesh_dim], half, *ranks[mesh_dim + 1 :]], may_matter)
            return
    yield tuple(span.start for span in ranks)
