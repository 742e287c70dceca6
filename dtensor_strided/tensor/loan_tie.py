"""The tie of a DTensor that `from_local` made of the `to_local()` of a tied view, its lender.

Such a DTensor is a root in the lender's buffer. It copies nothing, and so is never out of date.
"""

from collections.abc import Sequence
from typing import Any

from .._torch.core import DisableTorchFunctionSubclass
from .ledger import Region, new_counter, region_of, watch_only
from .local_piece import as_plain
from .roots import root_of, set_root, stored_local
from .tie import Store, Tie, Write
from .tied import TiedDTensor
from .tied_ops import tie_of
from .write_through import pass_on, prepare_for_write, write_to_current


class LoanTie(Tie):
    was_filled = True

    def __init__(self, borrower: Any, lender: Any) -> None:
        source = lender._tie
        if source.loan_counter is None:
            source.loan_counter = new_counter()
        # The buffer is the base's own memory on some ranks, which alone would see its writes.
        ledger = watch_only(borrower, source.loan_counter)
        super().__init__(root_of(borrower), ledger, region_of(borrower), source.needs_other_ranks)
        self.lender, self.local, self.stale = lender, stored_local(borrower), ()
        self.counter = source.counter

    @classmethod
    def fill(cls, ties: Sequence["LoanTie"], is_refresh: bool) -> None:
        raise AssertionError("a loan is never out of date")

    def store_for(self, write: Write) -> Store:
        return _Store(self)

    def is_untouched(self) -> bool:
        self.lender._tie.join_stream()
        return True

    def note_write(self, region: Region | None, count: int = 1) -> None:
        """Any write to the borrower is in its own memory already."""

    def bump_version(self) -> None:
        """The counter is the lender's to bump."""


class _Store(Store):
    tie: LoanTie
    is_whole = True

    def __init__(self, tie: LoanTie) -> None:
        self.tie, self.sends = tie, write_to_current(tie.lender).sends

    def confirm(self) -> None:
        """The lender does, in each of the two steps below."""

    def reload(self) -> None:
        prepare_for_write(self.tie.lender)

    def run(self) -> bool:
        pass_on(self.tie.lender)
        self.tie.ledger.disregard_versions()  # The lender counted this same write.
        return True


def borrow(tensor: Any, lender: Any) -> None:
    """Makes the writes to a new DTensor, whose local tensor is in `lender`, go on to its base."""
    with DisableTorchFunctionSubclass():
        tensor._local_tensor = as_plain(stored_local(tensor))
        tie = LoanTie(tensor, lender)
        set_root(tensor, tie.base._replace(tie=tie))
    tensor.__class__, tensor._tie = TiedDTensor, tie
    tensor._crossed_ranks = tie.crosses_ranks


def first_lender(tensor: Any) -> Any:
    """The view that `tensor` lies in through all its loans, or else `tensor` itself."""
    links = list(tie.lineage()) if (tie := tie_of(tensor)) else [None]
    return first_lender(links[-1].lender) if isinstance(links[-1], LoanTie) else tensor
