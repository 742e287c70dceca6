"""`explain`: the plan for a view, without running it."""

from collections.abc import Sequence

import torch

from .report import Explanation

__all__ = ["Explanation", "explain"]


def explain(
    dtensor: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Explanation:
    """How ``dtensor.as_strided(size, stride, storage_offset)`` would be served.

    It sends nothing and reads no values, so one rank alone may call it. A request that
    `as_strided` would refuse raises the same error.
    """
    from .inquiry import inquire  # which imports DTensor

    return inquire(dtensor, size, stride, storage_offset)
