"""The two reasons for a view to be a copy: its elements lie elsewhere, or are not yet reduced."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch
from torch.distributed.tensor import DTensor

from .. import _torch
from ..errors import StridedError
from ..exchange.folding import fold
from ..exchange.movement import Job, cached_transfer, fetch, store
from ..exchange.policy import apply_policy, permit
from ..layouts import run_chain
from ..local import plans_by_rank, toggle_flags
from ..roots import Root
from ..sharding.footprint import footprint
from ..sharding.overlap import overlaps
from ..sharding.ownership import Coordinate, Sharding
from ..sharding.request import Request
from ..sharding.transfer import Transfer, fetch_mesh_dims, store_mesh_dims
from ..specs import Spec, coordinate, real_mesh, sharded
from .tie import Tie, Write


@lru_cache(maxsize=1024)
def crossed_mesh_dims(request: Request) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The mesh dims that a fetch crosses, and those that a store does."""
    return fetch_mesh_dims(request), store_mesh_dims(request)


class Exchange(Tie):
    """A buffer with the elements of this rank's piece of a view.

    `addressed` says that the base is the root of the views of this buffer, so that their layouts
    tell which of its elements they write. Otherwise every write stores the whole buffer.
    """

    def __init__(self, base: Root, source: DTensor, request: Request, addressed: bool) -> None:
        super().__init__(base, source)
        self._request, self._addressed = request, addressed
        self._fetch_dims, self._store_dims = crossed_mesh_dims(request)
        self.crosses_ranks = bool(self._fetch_dims or self._store_dims)
        plans_by_rank.count += self.crosses_ranks
        self._me: Coordinate | None = coordinate(base.spec)
        self._buffer: torch.Tensor | None = None

    def local(self) -> torch.Tensor:
        if self._me is None:
            return outside_mesh(self.base.local, self._request.view.layout.ndim)
        needed = self._transfer(self._request, self._fetch_dims).footprint
        if self._buffer is None:
            self._buffer = self.base.local.new_empty(needed.shape)
        return toggle_flags(run_chain(needed.chain, self._buffer), self.base.local)

    @property
    def batch(self) -> object:
        return real_mesh(self.base.spec), self._fetch_dims, self.base.local.dtype

    @classmethod
    def fill(cls, ties: Sequence["Exchange"]) -> None:
        for tie in ties:
            permit(tie._request, tie._fetch_dims, tie.base.spec)
        if (me := ties[0]._me) is None:
            return
        jobs = [Job(t._transfer(t._request, t._fetch_dims), t.base.local, t._buffer) for t in ties]
        for tie, buffer in zip(ties, fetch(real_mesh(ties[0].base.spec), me, jobs), strict=True):
            tie._buffer = buffer

    def check(self, write: Write) -> None:
        request = self._written_request(write)
        if request is None and not self._stores_each_element_once:
            raise StridedError(
                "cannot write through this view: it overlaps itself, and the copies of one "
                "element lie on different ranks or in different places. clone() it first, or "
                "write through a part of it that does not overlap."
            )
        spec = self.base.spec if request is None else write.root.spec
        permit(request or self._request, self._dims_to_store(request), spec)

    def needs_old_values(self, write: Write) -> bool:
        return not write.overwrites or self._written_request(write) is None

    def push(self, write: Write, was_current: bool) -> bool:
        request = self._written_request(write)
        if self._me is not None:
            transfer = self._transfer(request or self._request, self._dims_to_store(request))
            job = Job(transfer, self.base.local, self._buffer)
            if request is not None:
                values = fold(transfer.footprint, toggle_flags(write.local, write.local), add=False)
                job = Job(transfer, write.root.local, values)
            store(real_mesh(self.base.spec), self._me, job)
        if write.replicas_differ or not self._stores_each_element_once:
            return False
        return was_current or request == self._request

    def _written_request(self, write: Write) -> Request | None:
        """The elements that `write` changes, unless the whole buffer must be stored."""
        if not self._addressed or write.root.tie is not self.base.tie:
            return None
        view = sharded(write.spec, write.offset)
        if not write.is_fill and overlaps(view.layout):
            return None
        return Request(sharded(write.root.spec, write.root.offset), view)

    def _dims_to_store(self, request: Request | None) -> tuple[int, ...]:
        return crossed_mesh_dims(request or self._request)[1] if self.crosses_ranks else ()

    def _transfer(self, request: Request, mesh_dims: tuple[int, ...]) -> Transfer:
        assert self._me is not None
        return cached_transfer(request, mesh_dims, self._me)

    @cached_property
    def _stores_each_element_once(self) -> bool:
        layout, sharding = self._request.view
        if not overlaps(layout):
            return True
        if self._store_dims or any(cut.split_factor > 1 for cut in sharding.cuts):
            return False
        whole = footprint(layout, Sharding((), ()).piece(layout.size, ()))
        return not any(overlaps(addresses) for _, addresses in whole.blocks)


class Reduction(Tie):
    """A Partial tensor reduced, for the views that do not commute with its reduction."""

    crosses_ranks = True

    def __init__(self, base: Root, source: DTensor, reduced: Spec) -> None:
        super().__init__(base, source)
        self._reduced = reduced
        self._buffer = torch.empty_like(base.local)

    def local(self) -> torch.Tensor:
        return self._buffer

    @classmethod
    def fill(cls, ties: Sequence["Reduction"]) -> None:
        for tie in ties:
            spec, local = tie.base.spec, tie.base.local
            _torch.observe_redistribution(spec, tie._reduced, _torch.LazyString(tie._describe))
            apply_policy(tie._describe)
            tie._buffer.copy_(_torch.redistribute_local(local.contiguous(), spec, tie._reduced))

    def check(self, write: Write) -> None:
        raise StridedError(f"cannot write through this view. {self._describe()}")

    def needs_old_values(self, write: Write) -> bool:
        return True

    def push(self, write: Write, was_current: bool) -> bool:
        raise AssertionError("check() refuses every write")

    def _describe(self) -> str:
        spec = self.base.spec
        return (
            f"The view reduces all {self.base.layout.numel * spec.tensor_meta.dtype.itemsize} "
            f"bytes of its base, which is {spec.placements}. It would be local after "
            f"base.redistribute(placements={list(self._reduced.placements)})."
        )


def outside_mesh(like: torch.Tensor, ndim: int) -> torch.Tensor:
    """The placeholder that DTensor keeps on a rank outside its mesh."""
    return toggle_flags(like.new_zeros((0,) if ndim else ()), like)
