"""Undoes the windows and expansions that show a rank's buffer as its piece of a view."""

import torch

from ..sharding.plan.footprint import Footprint
from ..sharding.solver.chain import Expand, Permute, Slice, Unfold, View, replay

_SHORT_WINDOW = 16


def fold(footprint: Footprint, piece: torch.Tensor, add: bool) -> torch.Tensor:
    """The buffer that shows as `piece`. Repeated elements are summed, or else must be equal."""
    for at, step in reversed(list(enumerate(footprint.chain))):
        before = replay(footprint.chain[:at], footprint.buffer)
        assert before is not None
        match step:
            case View():
                piece = piece.reshape(before.size)
            case Permute():
                piece = piece.permute([step.dims.index(dim) for dim in range(before.ndim)])
            case Expand() if add:
                piece = piece.sum_to_size(before.size)
            case Expand():
                piece = piece[tuple(slice(n) for n in before.size)]
            case Slice():
                bounds = step.dim, step.start, step.stop, step.step
                piece = torch.ops.aten.slice_backward(piece, before.size, *bounds)
            case Unfold() if add:
                piece = _add_windows(piece, before.size, step)
            case Unfold():  # only a fill may write through windows
                piece = piece[(0,) * piece.ndim].expand(before.size)
    return piece


def _add_windows(windows: torch.Tensor, size: tuple[int, ...], unfold: Unfold) -> torch.Tensor:
    if unfold.size > _SHORT_WINDOW:
        return torch.ops.aten.unfold_backward(windows, size, unfold.dim, unfold.size, unfold.step)
    total = windows.new_zeros(size)  # torch's kernel is slower here, and needs more memory
    reach = (windows.shape[unfold.dim] - 1) * unfold.step + 1
    for at in range(unfold.size):
        column = torch.ops.aten.slice.Tensor(total, unfold.dim, at, at + reach, unfold.step)
        column.add_(windows.select(-1, at))
    return total
