"""Carries a write that is made in a tie's buffer through all the ties above it, to the root."""

from collections.abc import Collection
from typing import Any

from ..errors import StridedError
from ..runtime.tracing import has_values, upkeep
from .ledger import Region, region_of
from .roots import root_of, stored_local
from .tie import Tie, Write, require_enabled, stale_links


class WriteThrough:
    """Refresh its `needs`, call `begin`, write into the view's local tensor, and call `commit`.

    Making one raises if the write cannot be carried, and changes nothing.
    """

    def __init__(self, view: Any, **traits: bool) -> None:
        require_enabled()
        self._tie: Tie = view._tie
        local, region = stored_local(view), region_of(view)
        self.write = write = Write(local, view._spec, region, root_of(view), **traits)
        self._stores = [link.store_for(write) for link in self._tie.lineage()]
        for store in self._stores:
            store.tie.join_stream()
        self.sends = any(store.sends for store in self._stores)
        self._reading = [s for s in self._stores if s.is_whole or not write.overwrites]
        self.needs: list[tuple[Tie | None, Region]] = [
            (store.tie, store.tie.extent if store.is_whole else region)
            for store in self._reading
            if store.tie.crosses_ranks and not store.tie.is_untouched()
        ]

    def confirm(self) -> None:
        for store in self._stores:
            if store.sends:
                store.confirm()

    def begin(self, refreshed: Collection[Tie] = ()) -> None:
        self.confirm()
        # Whole buffers are read from the root down, and then the written part from the root itself.
        stores = [store for store in reversed(self._reading) if store.is_whole]
        stores += [store for store in self._reading if not store.is_whole]
        is_real = has_values(self.write.local)  # a trace sees every write
        with upkeep():
            for store in stores:
                if not store.tie.crosses_ranks or (is_real and store.tie not in refreshed):
                    store.reload()

    def commit(self, everywhere: bool = False) -> None:
        ledger, region = self._tie.ledger, None if everywhere else self.write.region
        ledger.look_for_unseen_writes()
        faithful: list[Tie] = []
        try:
            with upkeep():
                matches = [store.run() for store in self._stores]
            for store, match in zip(reversed(self._stores), reversed(matches), strict=True):
                if not match:
                    break
                faithful.append(store.tie)
                store.tie.bump_version()
        finally:  # a store that fails leaves every view out of date
            ledger.record(region, faithful)


def pass_on(view: Any) -> None:
    """For a write that has already been made, straight into the local tensor of a tied view."""
    tie = view._tie
    try:
        write = WriteThrough(view)
        if any(stale_links(*need) for need in [(tie, write.write.region), *write.needs]):
            raise StridedError(
                "this tensor is the to_local() of a view whose base has been written since, so a "
                "write to it cannot be passed on. Take the view again."
            )
        write.confirm()
    except BaseException:
        tie.note_write(None)  # the buffer has a write that the base has not
        raise
    # Ranks that have a true view in this tie's place do not know where the write fell.
    write.commit(everywhere=not tie.needs_other_ranks)
