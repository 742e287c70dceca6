"""Circular padding. Torch builds it from writes to slices, which would each be an exchange."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..._torch.patches import Op, Patches, untraced
from ...runtime import specs
from ...runtime.fallbacks import decompose
from ...runtime.specs import Spec
from ...runtime.tracing import below_autograd
from ...sharding.layout import Layout
from ...sharding.plan.runs import pad_pairs
from ...tensor.tied import current_local
from ...tensor.wrapper import wrap
from .assembly import sharded_dims
from .pads import pad_gradient, plan_pad

_PAD = torch.ops.aten._pad_circular.default


def install(patches: Patches) -> None:
    # This key comes before autograd, and only tensor subclasses and modes have it.
    patches.override_kernel(_PAD, "PythonTLSSnapshot", _pad)
    patches.handle({_PAD: _pad_in_inference_mode})


@untraced
def _pad(
    stock: Callable[..., torch.Tensor], keyset: Any, source: torch.Tensor, widths: Sequence[int]
) -> torch.Tensor:
    if isinstance(source, DTensor) and _is_served(source, widths):
        return _Pad.apply(source, specs.concrete(widths))
    return stock(keyset, source, widths)


@untraced
def _pad_in_inference_mode(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    source, widths = args
    if not _is_served(source, widths):
        return decompose(op, args, kwargs)
    return plan_pad(source._spec, op, tuple(widths), "circular").run(op, [source])


def _is_served(source: DTensor, widths: Sequence[int]) -> bool:
    """Torch refuses widths that wrap more than once, or reads memory that it has not written."""
    if specs.rank_is_symbolic() or not sharded_dims(source._spec):
        return False
    if len(widths) not in (2 * source.ndim - 2, 2 * source.ndim - 4):
        return False
    pairs = zip(source.shape, pad_pairs(source.ndim, widths), strict=True)
    return all(max(*pair, 0) <= n + sum(min(width, 0) for width in pair) for n, pair in pairs)


def _current(tensor: DTensor) -> DTensor:
    return wrap(current_local(tensor), tensor._spec)


class _Pad(torch.autograd.Function):
    @staticmethod
    @untraced
    def forward(ctx: Any, source: DTensor, widths: tuple[int, ...]) -> DTensor:
        ctx.source, ctx.widths = source._spec, widths
        with below_autograd():
            return plan_pad(source._spec, _PAD, widths, "circular").run(_PAD, [_current(source)])

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None]:
        return _PadGradient.apply(grad, ctx.source, ctx.widths), None


class _PadGradient(torch.autograd.Function):
    @staticmethod
    @untraced
    def forward(ctx: Any, grad: DTensor, source: Spec, widths: tuple[int, ...]) -> DTensor:
        ctx.widths, layout = widths, Layout.contiguous(source.shape)
        return pad_gradient(_PAD, _current(grad), source, layout, widths, "circular")

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: DTensor) -> tuple[DTensor, None, None]:
        return _Pad.apply(grad, ctx.widths), None, None
