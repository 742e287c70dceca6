"""Convolution's backward kernel, for a padding of more than half of the window.

A halo gives it such a padding. oneDNN's fast kernels for the weight's gradient refuse that, and
its others take up to three times as long. So the same sums are asked for in another way.
"""

from typing import Any

import torch

from .pieces import pad, widths

_kernel = torch.ops.aten.convolution_backward.default


def is_on_onednn(x: torch.Tensor) -> bool:
    """Torch's other kernels gain nothing, and would unfold the gradient instead of the input."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_on) and x.is_cpu and x.dtype == torch.float32


def backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *arguments: Any
) -> tuple[torch.Tensor | None, ...]:
    """Takes and gives what `aten.convolution_backward` does, if that is not transposed."""
    bias_sizes, stride, padding, dilation, _, _, groups, mask = arguments
    reaches = [d * (k - 1) for k, d in zip(weight.shape[2:], dilation, strict=True)]

    def run(
        x: torch.Tensor, weight: torch.Tensor, padding: Any, transposed: bool, mask: Any
    ) -> Any:
        geometry = stride, padding, dilation, transposed, [0] * len(stride), groups
        return _kernel(grad, x, weight, bias_sizes, *geometry, mask)

    # With a stride of 1, this is a transposed convolution whose padding is what ours leaves over.
    rest = [reach - p for reach, p in zip(reaches, padding, strict=True)]
    if max(stride) == 1 and min(rest) >= 0:
        of_x, of_weight, of_bias = run(x, _turned(weight, groups), rest, True, mask)
        return of_x, _turned(of_weight, groups), of_bias
    # Otherwise a copy of the input holds the zeros. Its gradient would need another, to crop them.
    zeros = widths({dim: (p, p) for dim, p in enumerate(padding, 2)}, x.ndim)
    _, *others = run(pad(x, zeros), weight, [0] * len(padding), False, (False, *mask[1:]))
    return run(x, weight, padding, False, (True, False, False))[0] if mask[0] else None, *others


def _turned(weight: torch.Tensor, groups: int) -> torch.Tensor:
    """Reversed in space, with each group's inputs and outputs swapped. It is its own inverse."""
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(list(range(2, weight.ndim))).contiguous()
