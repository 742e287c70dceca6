"""`cat` and `stack`, which the gradient of a split gives plain zeros for its unused pieces."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch.patches import Handler, Op, untraced
from ..runtime import specs
from ..runtime.cache import recall, remember
from ..runtime.fallbacks import propagate, run_stock
from ..tensor.wrapper import wrap
from .zero_grads import makes_plain_zeros, replicated

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    return dict.fromkeys((aten.cat.default, aten.stack.default), _join)


@untraced
def _join(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """A join that needs no redistribution is remembered, and is then as quick as torch's own."""
    tensors, rest = args[0], args[1:]
    operands = [getattr(tensor, "_spec", None) for tensor in tensors]
    if (first := operands[0]) is None or not all(operands):
        if makes_plain_zeros():
            mesh = next(t.device_mesh for t in tensors if isinstance(t, DTensor))
            tensors = [t if isinstance(t, DTensor) else replicated(t, mesh) for t in tensors]
        return run_stock(op, (tensors, *rest), kwargs)
    key = (op, rest, *[None if spec is first else spec for spec in operands])
    if (result := recall(first, key)) is None:
        sharding = propagate(op, args, kwargs)
        if sharding.needs_redistribute or specs.is_symbolic(operands) or not specs.in_mesh(first):
            return run_stock(op, args, kwargs)
        remember(first, key, result := sharding.output_spec)
    return wrap(op([tensor._local_tensor for tensor in tensors], *rest), result)
