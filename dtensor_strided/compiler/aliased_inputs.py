"""A graph takes its inputs for separate tensors, and no guard says that they still are."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from .._torch.compiler import compute_overlapping_tensors
from ..errors import StridedError
from ..tensor.ledger import origin_of
from ..tensor.loan_tie import first_lender
from ..tensor.local_piece import LocalPiece


def check_written_aliases(args: Sequence[Any], places: list[int], written: list[int]) -> None:
    """`places` are those of the DTensors, and of the written local tensors of tied views."""
    if not written:
        return
    aliases: dict[int, list[int]] = {}
    for at in places:
        if type(args[at]) is not LocalPiece or args[at]._view._tie.needs_other_ranks:
            aliases.setdefault(origin_of(_owner(args[at])), []).append(at)
    for group in aliases.values():
        for target, other in permutations(group, 2):
            if target in written and _would_change(args[target], args[other]):
                raise StridedError(
                    "a compiled function cannot write to one of its inputs when another is a view "
                    "of the same base. Take the view inside the function."
                )


def _would_change(target: Any, other: Any) -> bool:
    if type(other) is LocalPiece:  # It follows no DTensor, and torch knows of plain aliases.
        return False
    if _root(target) != _root(other):
        if _origin(target) is target:  # As on stock torch, a loan counts as a separate tensor.
            return False
        target, other = _origin(target), _origin(other)
    if target.dtype != other.dtype:
        return True
    return bool(compute_overlapping_tensors([target, other], symbolic=False))


def _origin(tensor: Any) -> Any:
    return first_lender(_owner(tensor))


def _owner(tensor: Any) -> Any:
    return tensor._view if type(tensor) is LocalPiece else tensor


def _root(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)
