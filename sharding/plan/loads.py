"""Turns parcels into loads: runs of elements that are picked up and put down in one step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod

from ..layout import Layout
from .boxes import Box
from .ownership import Coordinate, Ranks
from .parcels import Irregular, ParcelFinder
from .planner import MeshDims, Plan
from .program import Listing, Part

Lister = Callable[[Irregular], Listing]


class Way(Enum):
    """Which way a program carries the elements of its requests."""

    FETCH = "from the sources to the buffer"
    RELOAD = "to the buffer, but only what this rank's buffer would store"
    STORE = "from the buffer to the sources"
    ADD = "from the buffer to the sources, where all the copies of an element are added to it"

    __hash__ = object.__hash__  # quicker than that of an Enum, and a way is part of hot keys

    @property
    def is_backward(self) -> bool:
        return self in (Way.STORE, Way.ADD)

    def mesh_dims(self, plan: Plan, source: int) -> MeshDims:
        if self is Way.FETCH:
            return plan.source_dims[source]
        stored = plan.store_dims_of(source)
        return stored if self.is_backward else tuple(set(stored) & set(plan.source_dims[source]))


@dataclass(slots=True)
class Load:
    """One box of a parcel, or all of an irregular one."""

    sender: Coordinate
    receiver: Coordinate
    order: tuple[int, ...]  # among the loads of this pair of ranks
    place: Part  # in the viewer's buffer
    position: Part  # in the owner's piece, with each element once
    flipped: tuple[int, ...] = ()
    listing: Listing | None = None  # if set, it replaces the layouts of the two parts
    at: Part | None = None  # where this rank has it now

    @property
    def key(self) -> tuple[object, ...]:
        return self.sender, self.receiver, self.order

    @property
    def size(self) -> tuple[int, ...]:
        return (self.listing.count,) if self.listing else self.position.layout.size

    @property
    def numel(self) -> int:
        return prod(self.size)


class LoadFinder:
    def __init__(self, plans: Sequence[Plan], way: Way, lister: Lister) -> None:
        self._plans, self._way, self._lister = plans, way, lister
        # Storing a span would overwrite the elements that its view skips.
        self.finders = [ParcelFinder(plan.request, exact=way is Way.STORE) for plan in plans]

    def between(self, senders: Ranks, receivers: Ranks) -> list[Load]:
        ends = (senders, receivers) if self._way.is_backward else (receivers, senders)
        loads: list[Load] = []
        first = 0
        for at, plan in enumerate(self._plans):
            buffer = first + len(plan.request.sources)
            for index, copy in enumerate(plan.request.copies):
                viewers, owners = _in_line(*ends, self._way.mesh_dims(plan, copy.source))
                for viewer, owner, contents in self.finders[at].between(index, viewers, owners):
                    pair = (viewer, owner) if self._way.is_backward else (owner, viewer)
                    for number, (place, position, flipped, listing) in enumerate(
                        self._of(contents)
                    ):
                        parts = Part(buffer, place), Part(first + copy.source, position)
                        loads.append(Load(*pair, (at, index, number), *parts, flipped, listing))
            first = buffer + 1
        return [load for load in loads if load.numel]

    def _of(
        self, contents: list[Box] | Irregular
    ) -> Iterator[tuple[Layout, Layout, tuple[int, ...], Listing | None]]:
        if isinstance(contents, Irregular):
            yield Layout((), ()), Layout((), ()), (), self._lister(contents)
            return
        for box in contents:
            place, position = _simplified(box)
            flipped = place.backward_dims
            yield place.flipped(flipped), position.unexpanded(), flipped, None


def _in_line(viewers: Ranks, owners: Ranks, crossed: MeshDims) -> tuple[Ranks, Ranks]:
    """Narrows two boxes of the mesh to where they agree, along the dims that are not crossed."""
    viewers, owners = list(viewers), list(owners)
    for m, (a, b) in enumerate(zip(viewers, owners, strict=True)):
        if m not in crossed:
            viewers[m] = owners[m] = range(max(a.start, b.start), min(a.stop, b.stop))
    return viewers, owners


def _simplified(box: Box) -> Box:
    """The same elements in as few dims as can be, in the order of the owner's memory."""
    place, position = box
    dims: list[tuple[int, int, int]] = []
    for dim in position.order:
        n, here, there = place.size[dim], place.stride[dim], position.stride[dim]
        if dims and dims[-1][1:] == (n * here, n * there):
            n *= dims.pop()[0]
        if n != 1:
            dims.append((n, here, there))
    return (
        Layout.of_dims(((n, here) for n, here, _ in dims), place.offset),
        Layout.of_dims(((n, there) for n, _, there in dims), position.offset),
    )
