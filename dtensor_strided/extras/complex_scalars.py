"""Lets indexed fills, and the products in a complex convolution, take a complex `Scalar`.

Torch's dispatch cannot hash one for its cache of plans, but takes the same number as a tensor.
"""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch.patches import Op, Patches, untraced
from ..ops.zero_grads import replicated

aten = torch.ops.aten

# An op whose last argument is a number, and the name of its overload for a tensor.
_TENSOR_FORMS = {
    aten.mul.Scalar: "Tensor",
    aten.masked_fill.Scalar: "Tensor",
    aten.masked_fill_.Scalar: "Tensor",
    aten.index_fill.int_Scalar: "int_Tensor",
    aten.index_fill_.int_Scalar: "int_Tensor",
    aten.scatter.value: "src",
    aten.scatter_.value: "src",
}


def install(patches: Patches) -> None:
    for op, overload in _TENSOR_FORMS.items():
        patches.override_kernel(op, "Python", partial(_run, getattr(op.overloadpacket, overload)))


@untraced
def _run(tensor_form: Op, stock: Any, keyset: Any, *args: Any) -> torch.Tensor:
    target, number = args[0], args[-1]
    if not (isinstance(number, complex) and isinstance(target, DTensor)):
        return stock(keyset, *args)
    if tensor_form is aten.mul.Tensor:
        return torch.mul(target, number)
    size = args[-2].shape if tensor_form._overloadname == "src" else ()
    value = torch.full(size, number, dtype=target.dtype, device=target.device)
    return tensor_form(*args[:-1], replicated(value, target.device_mesh))
