"""Reads a tensor's layout, and runs a chain of views on it."""

from typing import cast

import torch

from ..sharding.layout import Layout
from ..sharding.solver.chain import Chain, Diagonal, Expand, Permute, Select, Slice, Unfold, View


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tuple(tensor.stride()), cast(int, tensor.storage_offset()))


def run_chain(chain: Chain, tensor: torch.Tensor) -> torch.Tensor:
    """Apply each step as one view op. The empty chain gives `tensor` itself."""
    for step in chain:
        match step:
            case View():
                tensor = tensor.view(step.size)
            case Permute():
                tensor = tensor.permute(step.dims)
            case Slice():  # indexing would skip a whole slice, or dispatch alias for it
                tensor = torch.ops.aten.slice.Tensor(
                    tensor, step.dim, step.start, step.stop, step.step
                )
            case Select():
                tensor = tensor.select(step.dim, step.index)
            case Expand():
                tensor = tensor.expand(step.size)
            case Unfold():
                tensor = tensor.unfold(step.dim, step.size, step.step)
            case Diagonal():
                tensor = tensor.diagonal(step.offset, step.dim1, step.dim2)
    return tensor
