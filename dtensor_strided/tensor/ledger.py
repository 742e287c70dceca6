"""The record of writes to a root, which tells its ties where they are out of date.

All aliases of a root share one wrapper storage, and that holds the ledger. A write that passes
through DTensor is *seen*, with the region where it fell. One that goes straight into a local tensor
shows only in that tensor's version counter, and is taken to have fallen everywhere.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._torch.core import (
    DisableTorchFunction,
    FakeTensor,
    _disable_current_modes,
    _len_torch_dispatch_stack,
)
from ..runtime import specs
from ..runtime.cache import cached
from ..runtime.local import toggle_flags
from ..runtime.tracing import is_traced
from ..sharding.layout import Layout
from ..sharding.overlap import intersect
from .roots import global_layout, is_view, root_of, stored_local

if TYPE_CHECKING:
    from .tie import Tie


live_ties: set[weakref.ref["Tie"]] = set()  # of all ledgers. Many programs never have one.


class Region(NamedTuple):
    """Elements of a root's storage. Where a region is asked for, None is all of them."""

    layout: Layout
    itemsize: int


class Ledger:
    _version: int
    _owners: Collection[weakref.ref["Ledger"]] = ()  # of all the roots in the storage of `own`
    is_passing_on = False  # a write to another root, which need not tell this one of it

    def __init__(self, own: torch.Tensor, spare_counter: torch.Tensor | None = None) -> None:
        self.ties: set[weakref.ref[Tie]] = set()
        self.writes = 0
        self._spare_counter = spare_counter  # for when `own` has no version counter to share
        self._watch(own)

    def add(self, tie: "Tie") -> None:
        self.ties.add(weakref.ref(tie, self.ties.discard))
        live_ties.add(weakref.ref(tie, live_ties.discard))

    def record(self, region: Region | None, spared: Collection["Tie"] = (), count: int = 1) -> None:
        self.writes += count
        for reference in tuple(self.ties):
            if (tie := reference()) is not None and tie not in spared:
                tie.note_write(region, count)

    def tell_other_roots(self) -> None:
        """Of a write to this one, since `from_local` can make a second root in the same memory."""
        if len(self._owners) > 1:
            _record_in_other_roots(self._owners, self.own, self)

    def look_for_unseen_writes(self) -> None:
        version = 0
        for tensor in self._watched:
            version += tensor._version
        if version != self._version:
            count, self._version = abs(version - self._version), version
            self.record(None, count=count)

    def record_local_writes(self) -> None:
        """For a write that all ranks know of, though only some local tensors may show it."""
        self._watch(self.own)
        self.record(None)

    def follow(self, own: torch.Tensor) -> None:
        """For a root that has a new local tensor with the same values."""
        self.look_for_unseen_writes()
        self._watch(own)

    def watched(self, local: torch.Tensor) -> torch.Tensor:
        """The same memory as `local`, in a tensor whose version this ledger reads."""
        if local is self.own and not local.is_inference():
            return local
        if is_traced(local):  # a trace is short, so each of its tensors can be watched
            if not local.is_inference():
                self._watched.append(local)
                self._version += local._version
            return local
        return sharing_version(local if local.numel() else self._token_for(local), self._counter())

    def lend_to(self, borrower: DTensor, lender: DTensor) -> "Ledger":
        """The ledger of a new root in a tie's buffer, which sees writes as if it lay in `own`."""
        counter = self._counter()
        ledger = Ledger(self.own, None if counter is self.own else counter)
        storage = borrower.untyped_storage()
        vars(storage).update(_strided_ledger=ledger, _strided_origin=origin_of(lender))
        return ledger

    def _counter(self) -> torch.Tensor:
        """One version counter for all of a root's memory, so that every root in it sees a write."""
        if type(self.own) is torch.Tensor and not self.own.is_inference():
            return self.own
        if self._spare_counter is None:
            self._spare_counter = new_counter()
            self.follow(self.own)
        return self._spare_counter

    def _token_for(self, empty: torch.Tensor) -> torch.Tensor:
        """An empty piece has no address that would tell whose it is, so its storage does."""
        if type(self.own) is not torch.Tensor or _memory_of(empty) is not empty:
            return empty
        if not self.own.numel() and empty.untyped_storage() is self.own.untyped_storage():
            return empty  # all of an empty shard
        with _as_in_plain_code():
            token = toggle_flags(empty.new_empty_strided(empty.shape, empty.stride()), empty)
        owners = vars(self.own.untyped_storage()).setdefault("_strided_owners", set())
        vars(token.untyped_storage()).update(_strided_owners=owners, _part_of=_memory_of(self.own))
        return token

    def _watch(self, own: torch.Tensor) -> None:
        self.own = own  # the root's local tensor
        if type(own) is torch.Tensor or not is_traced(own):
            self._owners = owners = vars(own.untyped_storage()).setdefault("_strided_owners", set())
            owners.add(weakref.ref(self, owners.discard))
        counters = own, self._spare_counter
        self._watched = [t for t in counters if t is not None and not t.is_inference()]
        self._version = sum([tensor._version for tensor in self._watched])


def ledger_of(tensor: DTensor) -> Ledger:
    storage = tensor.untyped_storage()
    if (ledger := getattr(storage, "_strided_ledger", None)) is None:
        ledger = storage._strided_ledger = Ledger(root_of(tensor).local)  # type: ignore[attr-defined]
    return ledger


def origin_of(tensor: DTensor) -> int:
    """Equal for all views of a root, and for the roots that lie in their buffers."""
    storage = tensor.untyped_storage()
    return getattr(storage, "_strided_origin", storage._cdata)


def existing_ledger(tensor: DTensor) -> Ledger | None:
    return getattr(tensor.untyped_storage(), "_strided_ledger", None)


def record_writes(tensors: Iterable[DTensor]) -> None:
    for tensor in tensors:
        local = stored_local(tensor)
        # Compile needs to know which inputs its graph writes, since that graph bypasses DTensor.
        ledger = ledger_of(tensor) if isinstance(local, FakeTensor) else existing_ledger(tensor)
        if ledger:
            ledger.record(region_of(tensor) if ledger.ties and is_view(tensor) else None)
        if type(local) is torch.Tensor and local.layout is torch.strided:
            whole = root_of(tensor).local  # since an empty piece of it may lie elsewhere
            owners = getattr(whole.untyped_storage(), "_strided_owners", ())
            if owners and "_is_twin" not in vars(tensor):
                _record_in_other_roots(owners, whole, ledger)
        elif is_traced(local):
            if _is_borrowed(tensor, local, ledger):
                torch.autograd.graph.increment_version(root_of(tensor).local)
        elif ledger:
            ledger.tell_other_roots()


def note_lent(tensor: DTensor) -> None:
    """For a traced tensor whose `to_local()` is taken, which `from_local` may then wrap."""
    storage = stored_local(tensor).untyped_storage()
    vars(storage).setdefault("_strided_lender", weakref.ref(ledger_of(tensor)))


def _is_borrowed(tensor: DTensor, local: torch.Tensor, ledger: Ledger | None) -> bool:
    """Its writes must then show in the version that it shares with the lender's `to_local()`."""
    lender = getattr(local.untyped_storage(), "_strided_lender", None)
    return lender is not None and lender() is not ledger and "_is_twin" not in vars(tensor)


def _record_in_other_roots(
    owners: Iterable[weakref.ref[Ledger]], written: torch.Tensor, ledger: Ledger | None
) -> None:
    is_plain = type(written) is torch.Tensor
    for reference in tuple(owners):
        if (other := reference()) is None or other is ledger or other.is_passing_on:
            continue
        if other.own is written or (is_plain and _spans_meet(written, other.own)):
            other.record(None)
            for tie in filter(None, [alive() for alive in other.ties]):
                tie.note_other_root_write()


def _memory_of(local: torch.Tensor) -> torch.Tensor:
    """`local`, or the whole that it is an empty piece of, since other ranks' pieces lie there."""
    return getattr(local.untyped_storage(), "_part_of", local)


def _spans_meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Two empty shards count, since those of the other ranks do."""
    a, b = _memory_of(a), _memory_of(b)
    if not (a.numel() and b.numel()):
        return a.numel() == b.numel()

    def end(t: torch.Tensor) -> int:
        return t.data_ptr() + (Layout(tuple(t.shape), t.stride()).last + 1) * t.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


@contextmanager
def writing_locally(tensors: Iterable[DTensor]) -> Iterator[None]:
    """Counts as one write on every rank, whatever the body does to each local tensor."""
    written = list(tensors)
    for ledger in filter(None, map(existing_ledger, written)):
        ledger.look_for_unseen_writes()  # or they would pass for a part of this one
    try:
        yield
    finally:
        for ledger in filter(None, map(existing_ledger, written)):
            ledger.record_local_writes()


def region_of(tensor: DTensor) -> Region:
    layout = global_layout(tensor)
    if type(stored_local(tensor)) is not torch.Tensor:
        layout = specs.concrete(layout)
    return tuple.__new__(Region, (layout, specs.dtype_of(tensor._spec).itemsize))  # for speed


def meet(a: Region | None, b: Region | None) -> bool:
    if a is None or b is None:
        other = a or b
        return other is None or not other.layout.is_empty
    return _meet(a, b)


@cached
def _meet(a: Region, b: Region) -> bool:
    if a.itemsize == b.itemsize:
        return intersect(a.layout, b.layout)
    return intersect(_in_bytes(a), _in_bytes(b))


def _in_bytes(region: Region) -> Layout:
    layout, itemsize = region
    dims = [*((n, stride * itemsize) for n, stride in layout.dims), (itemsize, 1)]
    return Layout.of_dims(dims, layout.offset * itemsize)


def new_counter() -> torch.Tensor:
    with _as_in_plain_code():
        return torch.empty(0, device="cpu")


def sharing_version(local: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    """An alias of `local` with the version counter of `counter`. Inference tensors have none."""
    with _as_in_plain_code():
        if local.is_inference():
            memory = local.untyped_storage(), local.storage_offset(), local.shape, local.stride()
            normal = torch.empty(0, dtype=local.dtype, device=local.device).set_(*memory)
            local = toggle_flags(normal, local)
        alias = counter.detach()
        alias.data = local
    return alias


def _as_in_plain_code() -> AbstractContextManager[Any]:
    """Leaving modes costs more than the rest of `to_local()`, so it is done only inside one."""
    if _len_torch_dispatch_stack() or torch.is_inference_mode_enabled():
        return _outside_modes()
    return DisableTorchFunction()


@contextmanager
def _outside_modes() -> Iterator[None]:
    with _disable_current_modes(), DisableTorchFunction(), torch.inference_mode(False):
        yield
