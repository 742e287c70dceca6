"""Ordinary view ops as values, and what each does to a layout.

``step.apply(layout)`` is the layout that torch would give, or None where torch would refuse, and
``str(step)`` is the same op in Python. Dims and indices count from the front: a negative one is
refused. Only arithmetic and comparisons are used, so symbolic integers pass through.

>>> chain = (View((2, 6)), Slice(1, 1, 6, 2))
>>> "x" + "".join(map(str, chain))
'x.view(2, 6)[:, 1:6:2]'
>>> replay(chain, Layout.contiguous((12,)))
Layout(size=(2, 3), stride=(6, 2), offset=1)
"""

from dataclasses import dataclass
from typing import ClassVar, get_args

from ..layout import Layout


@dataclass(frozen=True, slots=True)
class View:
    size: tuple[int, ...]
    name: ClassVar[str] = "view"

    def apply(self, layout: Layout) -> Layout | None:
        result = Layout(self.size, (), layout.offset)
        if any(n < 0 for n in self.size) or result.numel != layout.numel:
            return None
        if layout.is_empty:
            unchanged = layout.ndim == result.ndim and layout.size == self.size
            return layout if unchanged else Layout.contiguous(self.size, layout.offset)

        # Each run of dims that are adjacent in memory must be covered by whole new dims.
        stride, new = [0] * len(self.size), len(self.size) - 1
        for count, step in _runs(layout):
            covered = 1
            while new >= 0 and (covered != count or self.size[new] == 1):
                stride[new] = covered * step
                covered *= self.size[new]
                new -= 1
            if covered != count:
                return None
        return Layout(self.size, tuple(stride), layout.offset)

    def __str__(self) -> str:
        return f".view({_arguments(self.size)})"


@dataclass(frozen=True, slots=True)
class Permute:
    dims: tuple[int, ...]
    name: ClassVar[str] = "permute"

    def apply(self, layout: Layout) -> Layout | None:
        return layout.permuted(self.dims) if sorted(self.dims) == [*range(layout.ndim)] else None

    def __str__(self) -> str:
        return f".permute({_arguments(self.dims)})"


@dataclass(frozen=True, slots=True)
class Slice:
    dim: int
    start: int
    stop: int
    step: int = 1
    name: ClassVar[str] = "slice"

    def apply(self, layout: Layout) -> Layout | None:
        if not 0 <= self.dim < layout.ndim or self.start < 0 or self.stop < 0 or self.step < 1:
            return None
        n, s = layout.size[self.dim], layout.stride[self.dim]
        start = min(self.start, n)
        stop = max(min(self.stop, n), start)
        return Layout(
            _replaced(layout.size, self.dim, (stop - start + self.step - 1) // self.step),
            _replaced(layout.stride, self.dim, s * self.step),
            layout.offset + start * s,
        )

    def __str__(self) -> str:
        step = "" if str(self.step) == "1" else f":{self.step}"  # printing must add no guard
        return f"[{':, ' * self.dim}{self.start}:{self.stop}{step}]"


@dataclass(frozen=True, slots=True)
class Select:
    dim: int
    index: int
    name: ClassVar[str] = "select"

    def apply(self, layout: Layout) -> Layout | None:
        if not 0 <= self.dim < layout.ndim or not 0 <= self.index < layout.size[self.dim]:
            return None
        return Layout(
            _replaced(layout.size, self.dim),
            _replaced(layout.stride, self.dim),
            layout.offset + self.index * layout.stride[self.dim],
        )

    def __str__(self) -> str:
        return f"[{':, ' * self.dim}{self.index}]"


@dataclass(frozen=True, slots=True)
class Expand:
    size: tuple[int, ...]
    name: ClassVar[str] = "expand"

    def apply(self, layout: Layout) -> Layout | None:
        if len(self.size) < layout.ndim:
            return None
        old, stride, next_stride = layout.dims, [], 0
        for wanted in reversed(self.size):
            n, s = old.pop() if old else (1, next_stride)
            if n != wanted:
                if n != 1 or wanted < 0:
                    return None
                s = 0
            stride.append(s)
            next_stride = wanted * s
        return Layout(self.size, tuple(reversed(stride)), layout.offset)

    def __str__(self) -> str:
        return f".expand({_arguments(self.size)})"


@dataclass(frozen=True, slots=True)
class Unfold:
    dim: int
    size: int
    step: int
    name: ClassVar[str] = "unfold"

    def apply(self, layout: Layout) -> Layout | None:
        if not 0 <= self.dim < max(layout.ndim, 1) or self.size < 0 or self.step < 1:
            return None
        if layout.ndim == 0:
            return Layout((self.size,), (1,), layout.offset) if self.size <= 1 else None
        n, s = layout.size[self.dim], layout.stride[self.dim]
        if self.size > n:
            return None
        return Layout(
            (*_replaced(layout.size, self.dim, (n - self.size) // self.step + 1), self.size),
            (*_replaced(layout.stride, self.dim, s * self.step), s),
            layout.offset,
        )

    def __str__(self) -> str:
        return f".unfold({self.dim}, {self.size}, {self.step})"


@dataclass(frozen=True, slots=True)
class Diagonal:
    offset: int
    dim1: int
    dim2: int
    name: ClassVar[str] = "diagonal"

    def apply(self, layout: Layout) -> Layout | None:
        pair = (self.dim1, self.dim2)
        if self.dim1 == self.dim2 or not all(0 <= dim < layout.ndim for dim in pair):
            return None
        dims = layout.dims
        (n1, s1), (n2, s2) = dims[self.dim1], dims[self.dim2]
        skip1, skip2 = (0, self.offset) if self.offset >= 0 else (-self.offset, 0)
        n = max(min(n1 - skip1, n2 - skip2), 0)
        kept = [dims[dim] for dim in range(layout.ndim) if dim not in pair]
        shift = skip1 * s1 + skip2 * s2 if n > 0 else 0
        return Layout.of_dims([*kept, (n, s1 + s2)], layout.offset + shift)

    def __str__(self) -> str:
        return f".diagonal({self.offset}, {self.dim1}, {self.dim2})"


Step = View | Permute | Slice | Select | Expand | Unfold | Diagonal
Chain = tuple[Step, ...]

ALL: frozenset[str] = frozenset(kind.name for kind in get_args(Step))


def replay(chain: Chain, layout: Layout) -> Layout | None:
    """The layout after every step of `chain`, or None if torch would refuse one."""
    for step in chain:
        result = step.apply(layout)
        if result is None:
            return None
        layout = result
    return layout


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """The (size, stride) left by merging all neighbouring dims that allow it, innermost first."""
    runs = [(1, layout.stride[-1] if layout.ndim else 1)]
    for n, s in reversed(layout.dims):
        count, step = runs[-1]
        if n == 1 or s == count * step:
            runs[-1] = (count * n, step)
        else:
            runs.append((n, s))
    return runs


def _replaced(values: tuple[int, ...], dim: int, *new: int) -> tuple[int, ...]:
    return (*values[:dim], *new, *values[dim + 1 :])


def _arguments(values: tuple[int, ...]) -> str:
    return ", ".join(map(str, values)) or "()"
