"""`kron(out=)`, which writes through `_unsafe_view`. On a DTensor that op may give a copy."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..._torch.patches import Patches, untraced
from ...errors import StridedError


def install(patches: Patches) -> None:
    # The op is composite, so no handler would see it. Plain tensors do not have this key.
    patches.override_kernel(torch.ops.aten.kron.out, "PythonTLSSnapshot", _kron)


@untraced
def _kron(stock: Any, keyset: Any, left: Any, right: Any, *, out: torch.Tensor) -> torch.Tensor:
    if not isinstance(out, DTensor):
        return stock(keyset, left, right, out=out)
    result = torch.kron(left, right)
    if result.shape != out.shape or not torch.can_cast(result.dtype, out.dtype):
        raise StridedError(
            f"kron cannot store {result.dtype} of size {tuple(result.shape)} in a DTensor of "
            f"{out.dtype} and size {tuple(out.shape)}"
        )
    return out.copy_(result)
