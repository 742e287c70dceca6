"""The tie of a DTensor that `from_local` made of the `to_local()` of a tied view, its lender.

Such a DTensor is a root in the lender's buffer. It copies nothing, and so is never out of date.
"""

from collections.abc import Sequence
from typing import Any

from .._torch.core import DisableTorchFunctionSubclass
from .ledger import Region, ledger_of, region_of
from .local_piece import as_plain
from .roots import root_of, set_root, stored_local
from .tie import Store, Tie, Write
from .tied import TiedDTensor
from .write_through import pass_on, prepare_for_write, write_to_current


class LoanTie(Tie):
    was_filled = True

    def __init__(self, borrower: Any, lender: Any) -> None:
        crosses_ranks = lender._tie.needs_other_ranks
        super().__init__(root_of(borrower), ledger_of(borrower), region_of(borrower), crosses_ranks)
        self.lender, self.local, self.stale = lender, stored_local(borrower), ()
        self.counter = lender._tie.counter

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
        self.tie.ledger.disregard_versions()  # That bumped the counter, and is no second write.
        return True


def borrow(tensor: Any, lender: Any) -> None:
    """Makes the writes to a new DTensor, whose local tensor is in `lender`, go on to its base."""
    with DisableTorchFunctionSubclass():
        tensor._local_tensor = as_plain(stored_local(tensor))
        tie = LoanTie(tensor, lender)
        set_root(tensor, tie.base._replace(tie=tie))
    tensor.__class__, tensor._tie = TiedDTensor, tie
