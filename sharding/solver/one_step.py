"""Recognise a target that is a single view op away from its source."""

from collections.abc import Iterator, Set
from itertools import combinations

from ..layout import Layout
from .chain import Chain, Diagonal, Expand, Permute, Select, Slice, Step, Unfold, View


def matches(got: Layout | None, target: Layout) -> bool:
    """Equality, but for the strides of dims shorter than 2."""
    return (
        got is not None
        and got.ndim == target.ndim
        and got.size == target.size
        and got.offset == target.offset
        and all(n < 2 or s == t for (n, s), t in zip(got.dims, target.stride, strict=True))
    )


def one_step(source: Layout, target: Layout, ops: Set[str]) -> Chain | None:
    """The plainest chain of one step within `ops` that turns `source` into `target`."""
    for guesses in (_along_one_dim, _in_place, _diagonals):
        for step in guesses(source, target):
            if step.name in ops and matches(step.apply(source), target):
                return (step,)
    return None


def _along_one_dim(source: Layout, target: Layout) -> Iterator[Step]:
    size, ndim, extra = source.size, source.ndim, target.ndim - source.ndim
    if abs(extra) > 1:
        return
    for dim, (n, s) in enumerate(source.dims):
        after = target.size[dim:] if extra == -1 else target.size[dim + 1 : ndim]
        if size[:dim] != target.size[:dim] or size[dim + 1 :] != after:
            continue
        start = (target.offset - source.offset) // s if s > 0 else 0
        if extra == -1:
            yield Select(dim, start)
            continue
        m, t = target.size[dim], target.stride[dim]
        step = t // s if m > 1 and t > s > 0 else 1
        if extra == 0:
            yield Slice(dim, start, start + (m - 1) * step + 1, step)
        elif m > 1 and s > 0:
            yield Unfold(dim, target.size[-1], step)
        elif m > 0:  # the stride says nothing, and any step that gives `m` windows will do
            yield Unfold(dim, target.size[-1], (n - target.size[-1]) // m + 1)


def _in_place(source: Layout, target: Layout) -> Iterator[Step]:
    if source.offset != target.offset:
        return
    if source.ndim == target.ndim:
        dims, order = source.dims, list[int]()
        for m, t in target.dims:
            fits = (d for d, (n, s) in enumerate(dims) if n == m and (m < 2 or s == t))
            order.append(next((d for d in fits if d not in order), -1))
        yield Permute(tuple(order))
    yield View(target.size)
    yield Expand(target.size)


def _diagonals(source: Layout, target: Layout) -> Iterator[Step]:
    if not 0 < target.ndim == source.ndim - 1:
        return
    (m, t), shift = target.dims[-1], target.offset - source.offset

    def skipped(dim: int) -> int:
        n, s = source.size[dim], source.stride[dim]
        return shift // s if s > 0 and m > 0 else n - m

    for i, j in combinations(range(source.ndim), 2):
        if m < 2 or source.stride[i] + source.stride[j] == t:
            yield Diagonal(skipped(j), i, j)
            yield Diagonal(-skipped(i), i, j)
