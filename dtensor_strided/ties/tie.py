"""A buffer that copies elements of a base, and knows when it is out of date.

Every alias of a root shares one wrapper storage, which counts the writes to any of them. Whether
a tie is out of date depends on that count alone, so all ranks agree on when to communicate.

A tie that sends nothing may exist on some ranks only, where local strides allow no true view. So
such a tie must never change what is sent, or in which order.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ..errors import StridedError
from ..local import below_autograd
from ..roots import Root
from ..settings import state
from ..specs import Spec

# While this is empty, nothing needs to know of writes.
live: set[weakref.ref["Tie"]] = set()


class Write(NamedTuple):
    """An op's write to a view of a tie's buffer."""

    local: torch.Tensor
    spec: Spec
    offset: int
    root: Root
    overwrites: bool = False  # the old values play no part
    is_fill: bool = False  # every element gets the same value
    replicas_differ: bool = False  # each rank drew its own random numbers


class Tie(ABC):
    crosses_ranks: bool  # the same on every rank

    def __init__(self, base: Root, source: DTensor) -> None:
        self.base = base
        self.storage: Any = source.untyped_storage()
        self._fills = 0
        self._seen: tuple[int, ...] | None = None
        live.add(weakref.ref(self, live.discard))

    @abstractmethod
    def local(self) -> torch.Tensor:
        """This rank's piece of the view, as a view of the buffer."""

    @classmethod
    @abstractmethod
    def fill(cls, ties: Sequence[Any]) -> None:
        """Copies the base into the buffers of ties that have the same `batch`."""

    @property
    def batch(self) -> object:
        return self

    @abstractmethod
    def check(self, write: Write) -> None:
        """Raises, before anything changes, if `write` could not reach the base."""

    @abstractmethod
    def needs_old_values(self, write: Write) -> bool: ...

    @abstractmethod
    def push(self, write: Write, was_current: bool) -> bool:
        """Passes `write` on to the base, and says whether the buffer now equals it."""

    def lineage(self) -> Iterator["Tie"]:
        """This tie, then those that it copies from."""
        yield self
        if self.base.tie is not None:
            yield from self.base.tie.lineage()

    @property
    def is_current(self) -> bool:
        return self._seen == self._stamp()

    @property
    def needs_other_ranks(self) -> bool:
        return any(tie.crosses_ranks for tie in self.lineage())

    @property
    def needs_collective(self) -> bool:
        return any(tie.crosses_ranks and not tie.is_current for tie in self.lineage())

    def mark_filled(self) -> None:
        self._fills += 1
        self._seen = self._stamp()

    def invalidate(self) -> None:
        self._seen = None

    def _stamp(self) -> tuple[int, ...]:
        parent = self.base.tie
        return state.interruptions, write_count(self.storage), parent._fills if parent else 0


def write_count(storage: Any) -> int:
    return getattr(storage, "_strided_writes", 0)


def count_write(storage: Any) -> None:
    storage._strided_writes = write_count(storage) + 1


def require_enabled() -> None:
    if state.current is None:
        raise StridedError(
            "this view holds elements from other ranks, and cannot follow its base while "
            "dtensor_strided is disabled. Call enable(), or clone() the view before disable()."
        )


def refresh(ties: Iterable[Tie]) -> None:
    """Brings ties up to date: a collective if any that crosses ranks is not."""
    require_enabled()
    lineages = [list(tie.lineage())[::-1] for tie in ties]
    crossing = [[tie for tie in lineage if tie.crosses_ranks] for lineage in lineages]
    for depth in range(max(map(len, crossing), default=0)):
        level = [lineage[depth] for lineage in crossing if depth < len(lineage)]
        for tie in level:
            _refresh_locally(tie.base.tie)
        _fill(level)
    for lineage in lineages:
        _refresh_locally(lineage[-1])


def prepare(tie: Tie, write: Write) -> list[Tie]:
    """Checks a write, and returns the ties that must be refreshed for it."""
    require_enabled()
    for link in tie.lineage():
        link.check(write)
    crossing = [link for link in tie.lineage() if link.crosses_ranks]
    if any(link.needs_old_values(write) for link in crossing):
        return [tie]
    _refresh_locally(tie)
    return []


def commit(tie: Tie, write: Write) -> None:
    """Carries a write that was made in a buffer to the root."""
    lineage = list(tie.lineage())
    states = [link.is_current for link in lineage]
    count_write(tie.storage)  # first, so that a store that fails leaves every view out of date
    with below_autograd():
        matches = [link.push(write, was) for link, was in zip(lineage, states, strict=True)]
    for link, current in zip(lineage[::-1], matches[::-1], strict=True):
        if current:
            link.mark_filled()


def _refresh_locally(tie: Tie | None) -> None:
    if tie is not None and not tie.crosses_ranks:
        _refresh_locally(tie.base.tie)
        _fill([tie])


def _fill(ties: list[Tie]) -> None:
    batches: dict[object, list[Tie]] = {}
    for tie in dict.fromkeys(ties):
        if not tie.is_current:
            batches.setdefault(tie.batch, []).append(tie)
    for batch in batches.values():
        with below_autograd():
            batch[0].fill(batch)
        for tie in batch:
            tie.mark_filled()


class _Deferral(threading.local):
    due: list[Tie] | None = None


deferral = _Deferral()


@contextmanager
def deferred() -> Iterator[list[Tie]]:
    """New ties fetch nothing until they are read, and are listed instead.

    Autograd replays a view op when its base has changed, on whichever rank happens to look at the
    view, and item assignment takes a view only to overwrite it. Neither needs the values.
    """
    outer, deferral.due = deferral.due, []
    try:
        yield deferral.due
    finally:
        deferral.due = outer


def refresh_soon(ties: Sequence[Tie]) -> None:
    """Refreshes now, unless that is deferred."""
    if deferral.due is not None:
        deferral.due += ties
    else:
        refresh(tie for tie in ties if tie.crosses_ranks or not tie.needs_collective)
