"""Picks a parcel's elements out of the tensor at one end, and puts them into that at the other."""

import torch

from .. import _torch
from ..local import LocalArray, positions, put, take
from ..sharding.boxes import Box
from ..sharding.holding import Holding
from ..sharding.request import Request
from ..sharding.transfer import Parcel, footprint_at

VIEWER, OWNER = 0, 1
_CPU = torch.device("cpu")


class Boxed:
    """A regular parcel: a few strided views."""

    def __init__(self, boxes: tuple[Box, ...]) -> None:
        self._boxes = boxes
        self.count = sum(box[0].numel for box in boxes)

    def pick(self, array: LocalArray, end: int, add: bool = False) -> list[torch.Tensor]:
        return [array.read(box[end]) for box in self._boxes]

    def unpack(self, message: torch.Tensor) -> list[torch.Tensor]:
        parts = message.split_with_sizes([box[0].numel for box in self._boxes])
        return [part.view(box[0].size) for part, box in zip(parts, self._boxes, strict=True)]

    def place(self, array: LocalArray, end: int, parts: list[torch.Tensor], add: bool) -> None:
        for box, part in zip(self._boxes, parts, strict=True):
            array.write(box[end], part, add)


class Indexed:
    """An irregular parcel, listed element by element. A repeated element travels once.

    The lists are made on the host, so that the device is never waited for.
    """

    def __init__(self, request: Request, parcel: Parcel, device: torch.device) -> None:
        holding = request.holding(parcel.owner)
        blocks = footprint_at(request, parcel.viewer).blocks
        with _torch.no_modes():
            places, addresses = (
                torch.cat([positions(block[end], _CPU) for block in blocks]) for end in (0, 1)
            )
            held, found = _locate(holding, addresses)
            distinct, slots = found[held].unique(return_inverse=True)
            lists = places[held], slots, distinct
        self.count = len(distinct)
        self._places, self._slots, self._positions = (_on(device, index) for index in lists)

    def pick(self, array: LocalArray, end: int, add: bool = False) -> list[torch.Tensor]:
        if end == OWNER:
            return [array.take(self._positions)]
        values = array.take(self._places)
        return [put(values.new_zeros(self.count), self._slots, values, add)]

    def unpack(self, message: torch.Tensor) -> list[torch.Tensor]:
        return [message]

    def place(self, array: LocalArray, end: int, parts: list[torch.Tensor], add: bool) -> None:
        if end == OWNER:
            array.put(self._positions, parts[0], add)
        else:
            array.put(self._places, take(parts[0], self._slots), add)


Contents = Boxed | Indexed


def contents(request: Request, parcel: Parcel, device: torch.device = _CPU) -> Contents:
    return Indexed(request, parcel, device) if parcel.boxes is None else Boxed(parcel.boxes)


def _locate(holding: Holding, addresses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`Holding.position` for many addresses, and which of them are held at all."""
    addresses = addresses - holding.root.offset
    held, found = torch.ones_like(addresses, dtype=torch.bool), torch.zeros_like(addresses)
    dims = zip(holding.piece, holding.root.dims, holding.local.stride, strict=True)
    for indices, (n, stride), local_stride in dims:
        index, in_dim, before = addresses // stride % n, torch.zeros_like(held), 0
        for comb in indices:
            period = comb.period or comb.length
            tooth, within = (index - comb.start) // period, (index - comb.start) % period
            in_comb = (index >= comb.start) & (index < comb.stop) & (within < comb.length)
            found += in_comb * (before + tooth * comb.length + within) * local_stride
            in_dim |= in_comb
            before += comb.total
        held &= in_dim
    return held, found


def _on(device: torch.device, index: torch.Tensor) -> torch.Tensor:
    if not _torch.is_tracing():
        return index.to(device, non_blocking=True)
    with _torch.no_modes():
        values = index.tolist()
    return torch.tensor(values, dtype=torch.int64, device=device)
