"""Applies the entries of an indexed write that fall in this rank's shard.

Picking those entries out would give a tensor whose size depends on the indices, and the host would
have to wait for the device to learn it. So every entry is applied, by torch's own kernel, to a
table of the addressed rows. That table has one spare row, which takes the other ranks' entries.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...sharding.plan.ownership import Indices


class Entries(NamedTuple):
    """A write as a flat list. An entry addresses one *row*: all the dims that have no index."""

    # For each dim that has an index, the entries' indices along it, none of them negative.
    indices: dict[int, torch.Tensor]
    # Runs the op on a table whose first dim lists rows, given the row of each entry.
    apply: Callable[[torch.Tensor, torch.Tensor], object]
    # Which entries count, if some are only padding.
    valid: torch.Tensor | None = None


def write_owned(local: torch.Tensor, entries: Entries, held: dict[int, Indices]) -> None:
    """`held` has this rank's part of each dim whose indices are global. The others' are local."""
    dims = tuple(entries.indices)
    rows = local.movedim(dims, tuple(range(len(dims))))
    positions, owned = [], entries.valid
    for dim, index in entries.indices.items():
        if dim in held:
            position, is_held = _locate(index, held[dim])
            owned = is_held if owned is None else owned & is_held
        positions.append(position if dim in held else index)
    assert owned is not None
    row_numbers = positions[0]
    for position, length in zip(positions[1:], rows.shape[1:], strict=False):
        row_numbers = row_numbers * length + position

    count = math.prod(rows.shape[: len(dims)])
    spare = local.new_zeros(1, *rows.shape[len(dims) :])
    if count == 0 or statically_known_true(row_numbers.numel() >= count):
        # The whole shard is the smaller table.
        table = torch.cat([rows.reshape(count, *spare.shape[1:]), spare])
        entries.apply(table, row_numbers.where(owned, count))
        rows.copy_(table[:count].view(rows.shape))
        return
    # Entries that address the same row must share one row of the table.
    ascending, order = row_numbers.sort()
    slots = order[torch.searchsorted(ascending, row_numbers)]
    table = torch.cat([rows[tuple(positions)], spare])
    entries.apply(table, slots.where(owned, slots.numel()))
    rows.index_put_(tuple(positions), table[slots])


def _locate(index: torch.Tensor, held: Indices) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each index comes in the local tensor, and whether it does. If not, it is given 0."""
    position, is_held = torch.zeros_like(index), torch.zeros_like(index, dtype=torch.bool)
    before = 0
    for comb in held:
        offset = index - comb.start
        inside = (offset >= 0) & (index < comb.stop)
        if comb.teeth > 1:
            inside &= offset % comb.period < comb.length
            offset = offset // comb.period * comb.length + offset % comb.period
        position, is_held = torch.where(inside, offset + before, position), is_held | inside
        before += comb.total
    return position, is_held
