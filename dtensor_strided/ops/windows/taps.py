"""Resizes one dim of a block where torch's kernel cannot, because it takes no starting position.

Each owned index is a weighted sum of a few indices of the block, its *taps*. They are worked out
from global positions, in the kernel's own precision, so that they are the ones that it would read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import torch

from ...sharding.plan.halos import Frame, adaptive_reach, sampling_reach
from ...sharding.plan.request import Reach

Tap = tuple[torch.Tensor, torch.Tensor | None]  # an index for each owned one, and any weights
_EXACT_IN_FLOAT32 = 2**22  # halves of whole numbers, and products with powers of two
_BATCH = 2**16


@dataclass(frozen=True)
class Sampling:
    """Interpolation, from a dim of size `length` to one of size `count`."""

    length: int
    count: int
    step: float  # how far apart samples are
    linear: bool
    centred: bool  # whether a sample's position is that of its middle

    @property
    def reach(self) -> Reach:
        step = Fraction(self.step)
        start = (step - self.linear) / 2 if self.centred else Fraction(0)
        error = Fraction(0 if self._factor else self.length, _EXACT_IN_FLOAT32)
        return sampling_reach(
            self.count, step, start, 2 if self.linear and self._factor != 1 else 1, error
        )

    def kernel_frame(self, own: range, block: range) -> Frame | None:
        """Where the step is exact, a block's samples fall where those of the whole dim do."""
        if not (factor := self._factor):
            return None
        return Frame(block, 0, (own.start - block.start * factor, block.stop * factor - own.stop))

    def is_unambiguous(self, dtype: torch.dtype) -> bool:
        """Torch picks a kernel by size, and for some arguments they read different elements."""
        if self.count in (self.length, 2 * self.length) and (self.centred or not self.linear):
            return self.step * self.count == self.length  # some kernels then ignore the step
        if self.reach.of(range(self.count - 1, self.count)).start >= self.length:  # a misfit scale
            return False
        if self.linear or self._factor or dtype != torch.float64:
            return True
        for start in range(0, self.count, _BATCH):
            some = range(start, min(start + _BATCH, self.count))
            single, double = (self._positions(some, d, "cpu") for d in (torch.float32, dtype))
            if not torch.equal(single.floor(), double.float().floor()):
                return False
        return True

    def taps(self, own: range, like: torch.Tensor) -> Iterator[Tap]:
        position = self._positions(own, like.dtype if self.linear else torch.float32, like.device)
        index = position.float().floor().long().clamp(max=self.length - 1)
        if not self.linear:
            yield index, None
            return
        weight = (position - index).clamp(0, 1)
        yield index, 1 - weight
        yield (index + 1).clamp(max=self.length - 1), weight

    def _positions(
        self, own: range, dtype: torch.dtype, device: torch.device | str
    ) -> torch.Tensor:
        samples = torch.arange(own.start, own.stop, device=device).to(dtype)
        if not self.centred:
            return samples * self.step
        return ((samples + 0.5) * self.step - 0.5 * self.linear).clamp(min=0)

    @property
    def _factor(self) -> int:
        """The power of two that it enlarges by, or 0."""
        factor, rest = divmod(self.count, self.length)
        is_exact = not rest and factor.bit_count() == 1 and self.step * factor == 1
        is_periodic = self.centred or not self.linear or factor == 1
        return factor if is_exact and is_periodic and self.count <= _EXACT_IN_FLOAT32 else 0


@dataclass(frozen=True)
class Averaging:
    """The gradient of adaptive average pooling, from `length` averages to `count` elements."""

    length: int
    count: int

    @property
    def reach(self) -> Reach:
        return adaptive_reach(self.count, self.length)

    def kernel_frame(self, own: range, block: range) -> Frame | None:
        """Where a rank's elements are just those of some windows, the kernel finds those."""
        ends = (own.start, block.start), (own.stop, block.stop)
        return Frame(block) if all(i * self.length == j * self.count for i, j in ends) else None

    def taps(self, own: range, like: torch.Tensor) -> Iterator[Tap]:
        elements = torch.arange(own.start, own.stop, device=like.device)
        first = elements * self.length // self.count
        last = ((elements + 1) * self.length - 1) // self.count
        for at in range(-(-self.length // self.count) + 1):
            window = torch.minimum(first + at, last)
            start = window * self.count // self.length
            stop = ((window + 1) * self.count + self.length - 1) // self.length
            yield window, (first + at <= last).to(like.dtype) / (stop - start)


@dataclass(frozen=True)
class Resizing:
    """Between a block and the owned indices, along one dim."""

    rule: Sampling | Averaging
    dim: int
    own: range
    block: range

    def apply(self, block: torch.Tensor) -> torch.Tensor:
        values, total = _widened(block), None
        for index, weight in self._taps(values):
            term = self._weighted(values.index_select(self.dim, index), weight)
            total = term if total is None else total.add_(term)
        assert total is not None
        return total.to(block.dtype)

    def apply_transpose(self, own: torch.Tensor) -> torch.Tensor:
        values, size = _widened(own), list(own.shape)
        size[self.dim] = len(self.block)
        total = values.new_zeros(size)
        for index, weight in self._taps(values):
            total.index_add_(self.dim, index, self._weighted(values, weight))
        return total.to(own.dtype)

    def _taps(self, like: torch.Tensor) -> Iterator[Tap]:
        for index, weight in self.rule.taps(self.own, like):
            # Only a tap with no weight can lie outside the block.
            yield (index - self.block.start).clamp(0, len(self.block) - 1), weight

    def _weighted(self, values: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return values
        weight = weight.view(-1, *[1] * (values.ndim - self.dim - 1))
        return (values * weight).masked_fill_(weight == 0, 0)  # or an infinity would give a NaN


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels compute in float32 at least."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
