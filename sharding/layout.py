"""Where the elements of a strided tensor lie in its storage."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Layout(NamedTuple):
    """Index ``i`` lies at address ``offset + sum(i[d] * stride[d])``.

    The methods use only arithmetic and comparisons, so symbolic integers pass through.

    >>> Layout.contiguous((2, 3)).permuted((1, 0))
    Layout(size=(3, 2), stride=(1, 3), offset=0)
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, size: Sequence[int], offset: int = 0) -> "Layout":
        return cls.dense(size, range(len(size)), offset)

    @classmethod
    def dense(cls, size: Sequence[int], order: Sequence[int], offset: int = 0) -> "Layout":
        """The layout without gaps whose dims run from outermost to innermost in `order`."""
        stride, step = [0] * len(size), 1
        for dim in reversed(order):
            stride[dim] = step
            step *= max(size[dim], 1)
        return cls(tuple(size), tuple(stride), offset)

    @classmethod
    def of_dims(cls, dims: Iterable[tuple[int, int]], offset: int = 0) -> "Layout":
        pairs = list(dims)
        return cls(tuple(n for n, _ in pairs), tuple(s for _, s in pairs), offset)

    @property
    def ndim(self) -> int:
        return len(self.size)

    @property
    def dims(self) -> list[tuple[int, int]]:
        """The (size, stride) of each dim."""
        return list(zip(self.size, self.stride, strict=True))

    @property
    def numel(self) -> int:
        count = 1
        for n in self.size:
            count *= n
        return count

    @property
    def is_empty(self) -> bool:
        return any(n == 0 for n in self.size)

    @property
    def last(self) -> int:
        """The highest address of a layout that is not empty."""
        return self.offset + sum((n - 1) * s for n, s in self.dims)

    @property
    def order(self) -> tuple[int, ...]:
        """The dims from the largest stride to the smallest."""
        return tuple(sorted(range(self.ndim), key=lambda dim: -self.stride[dim]))

    @property
    def is_dense(self) -> bool:
        """Whether every address from `offset` to `last` is used exactly once."""
        return self.is_empty or self.same_as(Layout.dense(self.size, self.order, self.offset))

    def permuted(self, dims: Sequence[int]) -> "Layout":
        return Layout(
            tuple(self.size[d] for d in dims), tuple(self.stride[d] for d in dims), self.offset
        )

    def shifted(self, by: int) -> "Layout":
        return Layout(self.size, self.stride, self.offset + by)

    def same_as(self, other: "Layout") -> bool:
        """Equality, but for the strides of size-1 dims, which address nothing."""
        return (
            self.size == other.size
            and self.offset == other.offset
            and all(n == 1 or s == t for (n, s), t in zip(self.dims, other.stride, strict=True))
        )
