"""Lists an irregular parcel element by element, on the host, so that no device is waited for."""

import torch

from .._torch.core import _are_we_tracing
from ..sharding.plan.holding import Holding
from ..sharding.plan.parcels import Irregular
from .local import positions
from .tracing import unobserved

_CPU = torch.device("cpu")


class IndexList:
    """Indices that are copied to a device once."""

    def __init__(self, indices: torch.Tensor) -> None:
        self._copies = {_CPU: indices}
        self._length = len(indices)

    def __len__(self) -> int:
        return self._length

    def on(self, device: torch.device) -> torch.Tensor:
        if _are_we_tracing():
            with unobserved():
                values = self._copies[_CPU].tolist()
            return torch.tensor(values, dtype=torch.int64, device=device)
        if device not in self._copies:
            with unobserved():
                self._copies[device] = self._copies[_CPU].to(device, non_blocking=True)
        return self._copies[device]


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
