"""One rank's part in an exchange, as a flat list of steps. Running it decides nothing.

Steps work on numbered *slots*. The first are the operands: for each request its sources' local
tensors, and then its buffer. The rest are flat scratch tensors.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..layout import Layout
from .footprint import Footprint


class Part(NamedTuple):
    slot: int
    layout: Layout


class Listing(Protocol):
    """An irregular parcel, element by element. A repeated element travels once."""

    count: int  # of the distinct elements
    positions: Any  # of each distinct element, in the owner's piece
    places: Any  # of each use of one, in the viewer's buffer
    uses: Any  # for each place, which of the distinct elements it is


class Allocate(NamedTuple):
    slot: int
    numel: int
    zeroed: bool = False


class Release(NamedTuple):
    slots: tuple[int, ...]


class Fill(NamedTuple):
    to: Part
    value: complex


class Move(NamedTuple):
    """Copies or adds, after reversing the dims `flipped`, and summing over the dims `summed`."""

    to: Part
    source: Part
    add: bool = False
    flipped: tuple[int, ...] = ()
    summed: tuple[int, ...] = ()


class Gather(NamedTuple):
    """Makes `slot` of the listed elements of `source`, taken flat."""

    slot: int
    source: Part
    indices: Any


class Scatter(NamedTuple):
    """Puts or adds `source` at the listed elements of `slot`, taken flat."""

    slot: int
    indices: Any
    source: Part
    add: bool


class Message(NamedTuple):
    peer: int  # its rank in the hop's group
    part: Part  # flat and contiguous


class Swap(NamedTuple):
    """Starts sends and receives, point to point."""

    hop: int
    sends: tuple[Message, ...]
    receives: tuple[Message, ...]


class AllToAll(NamedTuple):
    """Starts a collective that sends all of `source`, and makes `slot` of what arrives."""

    hop: int
    source: int
    sent: list[int]
    slot: int
    received: list[int]


class Wait(NamedTuple):
    """Ends the `Swap` or `AllToAll` before it."""


Step = Allocate | Release | Fill | Move | Gather | Scatter | Swap | AllToAll | Wait


@dataclass(frozen=True, slots=True)
class Program:
    steps: tuple[Step, ...]
    slots: int
    operands: tuple[Layout, ...]  # as the steps take them to be: dense
    footprints: tuple[Footprint, ...]  # for each request
    received: int  # elements that reach this rank from others, those that it relays too
    listed: int  # entries in its index lists

    @property
    def weight(self) -> int:
        """Its memory, in units of a small program's."""
        return 1 + len(self.steps) // 16 + self.listed // 2048
