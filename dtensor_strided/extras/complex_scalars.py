"""Lets a DTensor be multiplied by a complex `Scalar`, as every complex convolution does.

Torch's dispatch cannot hash one for its cache of plans, but takes the same number as a tensor.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch.patches import Patches, untraced


def install(patches: Patches) -> None:
    patches.override_kernel(torch.ops.aten.mul.Scalar, "Python", _multiply)


@untraced
def _multiply(stock: Any, keyset: Any, tensor: torch.Tensor, factor: Any) -> torch.Tensor:
    if isinstance(factor, complex) and isinstance(tensor, DTensor):
        return torch.mul(tensor, factor)
    return stock(keyset, tensor, factor)
