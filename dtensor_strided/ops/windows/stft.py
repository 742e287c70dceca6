"""`stft` is a view, a product and an FFT. A short window and a rank with no frames need help."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from ..._torch.patches import Handler, Op, Patches, untraced
from ...runtime import specs
from ...runtime.specs import Spec
from ...tensor.wrapper import wrap
from .calls import Call, serve
from .pieces import Passage, Result
from .placing import stock_result

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    transforms = aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default
    return dict.fromkeys(transforms, serve(_plan_fft, lambda operands: True))


def install(patches: Patches) -> None:
    patches.override_kernel(aten.stft.default, "PythonTLSSnapshot", _stft)


class _Fft(NamedTuple):
    """As torch runs it, except that the kernel is never given an empty piece, which it refuses."""

    operand: Passage
    arguments: tuple[Any, ...]
    spec: Spec
    idle: Result | None

    def run(self, op: Op, x: torch.Tensor) -> DTensor:
        x = self.operand.take(x)
        if self.idle is None:
            return wrap(op(x, *self.arguments), self.spec)
        return wrap(self.idle.zeros(x.new_empty(0, dtype=specs.dtype_of(self.spec))), self.spec)


def _plan_fft(call: Call) -> _Fft:
    x, spec = call.named["self"], stock_result(call)
    result = Result.of(spec, spec.shape, spec.placements)
    idle = result if result.is_empty and 0 not in spec.shape else None
    return _Fft(Passage.of(x, spec.placements, by_torch=True), call.plain_arguments(), spec, idle)


@untraced
def _stft(
    stock: Callable[..., torch.Tensor],
    keyset: Any,
    signal: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: torch.Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> torch.Tensor:
    """Torch pads a short window by copying it into a plain tensor, so it is padded here first."""
    is_short = win_length is not None and 0 < win_length < n_fft
    if (
        isinstance(signal, DTensor)
        and is_short
        and (window is None or window.shape == (win_length,))
    ):
        assert win_length is not None
        if window is None:
            ones = torch.ones(win_length, dtype=signal.dtype, device=signal.device)
            window = DTensor.from_local(
                ones, signal.device_mesh, [Replicate()] * signal.device_mesh.ndim
            )
        before = (n_fft - win_length) // 2
        window = torch.constant_pad_nd(window, (before, n_fft - win_length - before))
        if align_to_window:
            signal = torch.constant_pad_nd(signal, (before, before))
        win_length = n_fft
    options = normalized, onesided, return_complex, align_to_window
    return stock(keyset, signal, n_fft, hop_length, win_length, window, *options)
