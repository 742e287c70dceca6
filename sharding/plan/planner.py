"""Decides how a request is served: in its source's own memory, or by an exchange."""

from dataclasses import dataclass
from typing import NamedTuple

from ..layout import Layout
from .locality import crossing_dims, local_view
from .ownership import Coordinate
from .request import Request

MeshDims = tuple[int, ...]


class Local(NamedTuple):
    """A rank's piece of a view, as a window of what it holds."""

    held: Layout  # its piece of the root, were that dense
    window: Layout


@dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """Compared by identity, which makes it a quick key. Only `local` differs between ranks."""

    request: Request
    source_dims: tuple[MeshDims, ...]  # the mesh dims that a fetch crosses, for each source
    fetch_dims: MeshDims  # all of those
    store_dims: MeshDims  # those that the way back crosses
    local: Local | None

    @property
    def crosses_ranks(self) -> bool:
        return bool(self.fetch_dims or self.store_dims)

    def store_dims_of(self, source: int) -> MeshDims:
        return _store_dims(self.request, source, self.source_dims[source])


def plan(request: Request, me: Coordinate | None) -> Plan:
    """`me` is None on a rank outside the mesh."""
    crossed: list[set[int]] = [set() for _ in request.sources]
    for copy in request.copies:
        held = request.sources[copy.source].sharding
        if len(crossed[copy.source]) < len(held.cutting_mesh_dims):
            dims = crossing_dims(request, copy)
            crossed[copy.source] |= {cut.mesh_dim for dim in dims for cut in held.cuts_of(dim)}
    source_dims = tuple(tuple(sorted(dims)) for dims in crossed)
    fetched = set().union(*crossed)
    stored = {m for at, dims in enumerate(source_dims) for m in _store_dims(request, at, dims)}
    # A rank that lacks nothing needs no buffer, unless its piece must stay equal to other ranks'.
    local = _local(request, me) if me is not None and fetched <= stored else None
    return Plan(request, source_dims, tuple(sorted(fetched)), tuple(sorted(stored)), local)


def _store_dims(request: Request, source: int, fetched: MeshDims) -> MeshDims:
    """Where the destination is replicated, each owner takes its elements from its own replica."""
    if all(copy.window.is_empty for copy in request.copies if copy.source == source):
        return ()
    settled = set(request.sources[source].sharding.cutting_mesh_dims) - set(fetched)
    return tuple(m for m in request.destination.sharding.cutting_mesh_dims if m not in settled)


def _local(request: Request, me: Coordinate) -> Local | None:
    if not request.shares_repeats or (window := local_view(request, me)) is None:
        return None
    root, sharding = request.sources[0]
    return Local(Layout.dense(sharding.local_size(root.size, me), root.order), window)
