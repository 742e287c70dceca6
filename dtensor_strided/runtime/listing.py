"""Lists an irregular parcel element by element, on the host, so that no device is waited for."""

import torch

from .._torch.core import _are_we_tracing
from ..sharding.plan.holding import Holding
from ..sharding.plan.parcels import Irregular
from . import cuda
from .local import positions
from .tracing import unobserved

_CPU = torch.device("cpu")


class IndexList:
    """Indices on the host, and a copy for each stream, so that no stream waits for another."""

    def __init__(self, indices: torch.Tensor) -> None:
        self._host, self._is_pinned = indices, False
        self._copies: dict[object, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._host)

    def beside(self, like: torch.Tensor) -> torch.Tensor:
        """The indices on the device of `like`."""
        if _are_we_tracing():
            with unobserved():
                values = self._host.tolist()
            return torch.tensor(values, dtype=torch.int64, device=like.device)
        stream = cuda.current_stream(like)
        if stream is not None and (capture := cuda.current_capture()):
            # The graph gets a copy of its own: a cached one may be evicted before a replay.
            copy = self._copy(like.device, pinned=True)
            capture.kept.add(self._host)
            return copy
        if (key := (like.device, stream)) not in self._copies:
            self._copies[key] = self._copy(like.device, pinned=stream is not None)
        return self._copies[key]

    def _copy(self, device: torch.device, pinned: bool) -> torch.Tensor:
        """A copy from pageable memory may wait for the device, and cannot be captured."""
        with unobserved():
            if pinned and not self._is_pinned:
                self._host, self._is_pinned = self._host.pin_memory(), True
            return self._host.to(device, non_blocking=pinned)


class IndexLists:
    """A `Listing`."""

    def __init__(self, parcel: Irregular) -> None:
        with unobserved():
            places, addresses = (
                torch.cat([positions(block[end], _CPU) for block in parcel.blocks])
                for end in (0, 1)
            )
            held, found = _locate(parcel.holding, addresses)
            distinct, uses = found[held].unique(return_inverse=True)
            self.positions, self.places, self.uses = map(IndexList, (distinct, places[held], uses))
        self.count = len(self.positions)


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
