"""Lets ranks confirm, through the job's store, that all of them are about to do the same thing.

Meetings are numbered. Each rank adds 1 to a count that is named after the number and its subject,
and the rank that completes the count writes the verdict. A rank that gives up, or that finds
another subject, writes the verdict instead. Only the first verdict stands, so all ranks read one.
A rank may also raise a flag, which goes in the count's high bits, and from there into the verdict.

A compiled graph comes to no meeting. So a rank that traces an exchange vouches for what a first
exchange would compare, and the ranks that run it eagerly do not wait for that rank. Ranks that
compile leave their settings in the store instead, where those that come later compare them.
"""

import hashlib
import os
import time
import warnings
import weakref
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.distributed as dist

from .._torch.core import _get_default_store, _world
from ..errors import StridedError
from ..settings import Settings, settings, state
from .call_site import call_site

Serial = tuple[int, ...]
Phase = tuple[int, int]  # the settings' history, and how many of them exchanges were made with
Orders = frozenset[tuple[int, ...]]  # of the dims in memory, for sources that are not row-major

_MOST_KINDS = 2**14
_FLAG = 2**24  # more than there are ranks
_AGREEMENTS = _AGREED, _FLAGGED = "agreed", "agreed, with a flag"
_ABANDONED, _VOUCHED, _NONE = "abandoned", "vouched for ", "?"
_COMPARE_AFTER, _GRACE, _WARN_AFTER, _LONGEST_NAP = 0.05, 1.0, 5.0, 0.05  # seconds
# Giving up a little early lets this rank raise first, while the others still wait in a collective.
_SHARE_OF_TIMEOUT = 0.9
_SAME_SETTINGS = (
    "Call enable() with the same arguments on every rank, and take a view on all of them."
)
_SAME_ORDER = (
    "A DTensor's strides must order its dims alike on every rank. from_local takes them from each "
    "rank's local tensor, unless you pass shape and stride."
)


class Meeting:
    def __init__(
        self, groups: Sequence[dist.ProcessGroup], ranks: list[int], device: torch.device
    ) -> None:
        self._groups = [weakref.ref(group) for group in groups]
        self._ranks, self._device = ranks, device
        self._name = _digest((ranks, groups[0].group_name if len(groups) == 1 else len(groups)))
        self._process = os.getpid()
        self._number = self._last_agreed = 0
        self._litter: list[tuple[int, list[str]]] = []  # keys to delete, by their meeting's number
        self._is_fake = dist.get_backend(groups[0]) == "fake"  # there are no other ranks to meet
        self._settings: Settings | None = None  # as last confirmed
        self._phase: Phase | None = None  # of the last exchange
        self._shared, self._switches = "", 0  # its settings, and how often those have changed
        self._compared: Phase | None = None  # the one in which the settings were last compared
        self._orders: Orders = frozenset()  # that were confirmed
        self._vouched: set[str] = set()
        self._exchanges: dict[int, int] = {}  # how many of each kind, since the last agreement

    def begin_exchange(self, tag: int, orders: Orders = frozenset()) -> Serial:
        """Compares the settings and `orders`, if new. Returns a serial that is equal on all ranks.

        A compiled graph counts nothing, and one rank may compile what another runs eagerly. So
        each kind of exchange has its own count, and every agreement starts the counts again.
        """
        if (now := settings()) is not self._settings:
            if self._settings is None or now.shared != self._settings.shared:
                action = f"making its first exchange with {now.shared}"
                self.confirm("settings", action, _SAME_SETTINGS)
            self._settings = now
            self._enter_phase()
        if not orders <= self._orders:  # messages are packed in the order of their source's memory
            for order in sorted(orders - self._orders):
                action = f"making its first exchange with dims in the order {order}"
                self.confirm(order, action, _SAME_ORDER)
            self._orders |= orders
        kind = tag % _MOST_KINDS
        count = self._exchanges[kind] = self._exchanges.get(kind, 0) + 1
        return self._last_agreed, kind, count

    def trace_exchange(self, orders: Orders) -> None:
        if self._is_fake:
            return
        # One rank may export by itself, with settings of its own.
        is_for_all = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
        if is_for_all and self._compared != (phase := self._enter_phase()):
            self._compare_with_first(phase)
            self._compared = phase
        for subject in ("settings", *orders):
            self._vouch(_subject_digest(subject))

    def confirm(self, subject: object, action: str, remedy: str, flag: bool = False) -> bool:
        """Returns once every rank has come with an equal `subject`, and raises if they will not.

        The result says whether any of them came with `flag` set. One that only vouches has none.
        """
        if self._is_fake:
            return flag
        self._require_reachable(action)
        digest, start = _subject_digest(subject), time.monotonic()
        while True:
            self._number += 1
            verdict = self._attend(digest, start, action, remedy, flag)
            if verdict in _AGREEMENTS:
                self._last_agreed = self._number
                self._exchanges.clear()
                return verdict == _FLAGGED
            if verdict == _VOUCHED + digest:
                return flag
            if verdict != _ABANDONED and not verdict.startswith(_VOUCHED):
                raise StridedError(f"{verdict} Nothing was sent. {remedy}")

    def _attend(self, digest: str, start: float, action: str, remedy: str, flag: bool) -> str:
        count_key = f"{self._number}/{digest}"
        flags, place = divmod(self._store.add(count_key, 1 + flag * _FLAG), _FLAG)
        if place == len(self._ranks):
            return self._decide(_FLAGGED if flags else _AGREED)
        self._tidy()
        keys = [str(self._number), count_key]
        if place == 1:
            self._litter.append((self._number, keys))
        try:
            verdict = self._wait(time.monotonic(), _COMPARE_AFTER)
            if verdict != _NONE:  # Any quarrel was over before this rank came, and is not its own.
                return verdict if verdict in (*_AGREEMENTS, _VOUCHED + digest) else _ABANDONED
            keys += [f"{self._number}/first", f"{self._number}/present"]
            return self._wait_aloud(digest, start, action, remedy)
        except BaseException:
            self._decide(_ABANDONED)
            raise

    def _wait_aloud(self, digest: str, start: float, action: str, remedy: str) -> str:
        """The slow way: says what this rank waits for, and who is missing."""
        site = call_site()
        mine = f"rank {dist.get_rank()} is {action} at {site}"
        self._store.append(f"{self._number}/present", f"{dist.get_rank()} ")  # type: ignore[attr-defined]
        first = self._store.compare_set(f"{self._number}/first", "", f"{digest} {mine}").decode()
        patience = self._timeout() * _SHARE_OF_TIMEOUT
        if not first.startswith(digest):
            deadline = time.monotonic() + min(_GRACE, patience / 2)
            while self._absent() and time.monotonic() < deadline:  # so that they hear of it too
                time.sleep(_LONGEST_NAP)
            theirs = first.partition(" ")[2]
            return self._decide(f"The ranks are not doing the same thing: {mine}, but {theirs}.")
        if (verdict := self._wait(start, min(_WARN_AFTER, patience / 2), digest)) != _NONE:
            return verdict
        message = f"{mine}, and still waits for {self._missing()}. {remedy}"
        warnings.warn(message, stacklevel=site.stacklevel)
        if (verdict := self._wait(start, patience, digest)) != _NONE:
            return verdict
        missing = self._missing()
        if (verdict := self._decide(_ABANDONED)) != _ABANDONED:
            return verdict
        raise StridedError(
            f"{mine}, and {missing} did not join it in {patience:.3g} s. Nothing was sent. {remedy}"
        )

    def _wait(self, start: float, seconds: float, digest: str | None = None) -> str:
        """Polls, since a store's own `wait` locks out other threads and logs each timeout."""
        key = str(self._number)
        while (verdict := self._store.compare_set(key, _NONE, _NONE).decode()) == _NONE:
            if digest and self._all_vouch(digest):
                return self._decide(_VOUCHED + digest)
            if (waited := time.monotonic() - start) > seconds:
                break
            time.sleep(min(waited / 8, _LONGEST_NAP) + len(self._ranks) * 1e-5)
        return verdict

    def _enter_phase(self) -> Phase:
        """History alone would match a rank that tried a setting by itself with a later phase."""
        if self._phase is None or self._phase[0] != state.history:
            self._phase = state.history, self._switches
            self._switches += settings().shared != self._shared
            self._shared = settings().shared
        return self._phase

    def _compare_with_first(self, phase: Phase) -> None:
        """Among the ranks that came to their settings by the same changes and exchanges.

        It waits for nobody, since an eager rank may be held up by an earlier collective. A count
        of traces would not match ranks up, since a cached graph's backward is not traced again.
        """
        key, rank, mine = f"settings after {phase}", dist.get_rank(), settings().shared
        first, _, theirs = (
            self._store.compare_set(key, "", f"{rank} {mine}").decode().partition(" ")
        )
        if theirs != mine:
            raise StridedError(
                f"rank {rank} is compiling its first exchange with {mine}, but rank {first} "
                f"compiled it with {theirs}. {_SAME_SETTINGS}"
            )

    def _vouch(self, digest: str) -> None:
        if digest not in self._vouched:
            self._vouched.add(digest)
            self._store.add(_VOUCHED + digest, 1)

    def _all_vouch(self, digest: str) -> bool:
        """A rank that waits adds its own word, once some rank has traced."""
        if not self._store.check([_VOUCHED + digest]):
            return False
        self._vouch(digest)
        return self._store.add(_VOUCHED + digest, 0) == len(self._ranks)

    def _decide(self, verdict: str) -> str:
        return self._store.compare_set(str(self._number), "", verdict).decode()

    def _absent(self) -> list[int]:
        present = set(map(int, self._store.get(f"{self._number}/present").split()))
        return [rank for rank in self._ranks if rank not in present]

    def _missing(self) -> str:
        missing = list(map(str, self._absent()))
        more = f" and {len(missing) - 16} more" if len(missing) > 16 else ""
        return f"rank{'s' * (len(missing) > 1)} {', '.join(missing[:16])}{more}"

    def _tidy(self) -> None:
        """Every rank has left the meetings before the last one that they all came to."""
        while self._litter and self._litter[0][0] < self._last_agreed:
            for key in self._litter.pop(0)[1]:
                self._store.delete_key(key)

    def _require_reachable(self, action: str) -> None:
        if os.getpid() != self._process:
            where = "in a forked process"
        elif any(group() not in _world.pg_map for group in self._groups):
            where = "after its process group was destroyed"
        else:
            return
        raise StridedError(
            f"{action} needs the other ranks, which cannot be reached {where}. "
            "Use a clone() that every rank made before."
        )

    def _timeout(self) -> float:
        backends = (group._get_backend(self._device) for ref in self._groups if (group := ref()))
        return min(backend.options._timeout.total_seconds() for backend in backends)

    @cached_property
    def _store(self) -> dist.Store:
        # A job that destroys its groups and starts again may find its old keys in the store.
        store, name = _get_default_store(), f"dtensor_strided/{self._name}"
        life = store.add(f"{name}/opened by {dist.get_rank()}", 1)
        return dist.PrefixStore(f"{name}/{life}", store)


def _subject_digest(subject: object) -> str:
    return _digest((subject, settings().shared))


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
