"""Whether a layout uses an address twice, or two layouts share one.

Two indices collide when their difference ``d`` is not zero and ``sum(d[i] * stride[i]) == 0``.
That bounded Diophantine problem is NP-hard, but fixing ``d`` from the largest stride down leaves
few candidates: the smaller strides must reach what is left, and their gcd must divide it.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from math import gcd

from .layout import Layout

_MOST_CANDIDATES = 20_000


def overlaps(layout: Layout) -> bool:
    """Exact, except that a layout too tangled to decide counts as overlapping.

    >>> overlaps(Layout((3, 3), (1, 1))), overlaps(Layout((2, 3), (3, 2)))
    (True, False)
    """
    if layout.is_empty:
        return False
    if layout.numel > layout.last - layout.offset + 1 or repeats(layout):
        return True
    dims = sorted(((n, s) for n, s in layout.dims if n > 1), key=lambda dim: -dim[1])
    return _any(_collisions(dims, 0, moved=False)) is not False


def intersect(a: Layout, b: Layout) -> bool:
    """Exact, except that layouts too tangled to decide may count as sharing an address.

    An address of `a`, counted up from its first, must equal one of `b`, counted down from its last.

    >>> column = Layout((8,), (4,))
    >>> intersect(column, Layout((3, 3), (4, 1), 9)), intersect(column, Layout((3, 3), (4, 1), 8))
    (False, True)
    """
    if a.is_empty or b.is_empty or a.last < b.offset or b.last < a.offset:
        return False
    steps: Counter[int] = Counter()
    for n, stride in a.dims + b.dims:
        if n > 1 and stride:
            steps[stride] += n - 1
    while True:
        dims = [(steps[stride] + 1, stride) for stride in sorted(steps, reverse=True)]
        if (found := _any(_sums(dims, b.last - a.offset))) is not None:
            return found
        # Taking a stride apart, as a diagonal's into a row and a column, can only add addresses.
        (_, largest), (_, second) = dims[:2]
        count, (times, rest) = steps.pop(largest), divmod(largest, second)
        steps[second] += times * count
        if rest:
            steps[rest] += count


def continued(run: Layout, step: Layout) -> Layout | None:
    """Both layouts as one, if `step` is `run` moved forward, or the next of its outermost dim.

    >>> continued(Layout((3, 8), (1, 5)), Layout((8,), (5,), 3))
    Layout(size=(4, 8), stride=(1, 5), offset=0)
    """
    gap = step.offset - run.offset
    if run.dims == step.dims and gap > 0:
        return Layout.of_dims([(2, gap), *step.dims], run.offset)
    if run.ndim and run.dims[1:] == step.dims and gap == run.size[0] * run.stride[0]:
        return run._replace(size=(run.size[0] + 1, *step.size))
    return None


def repeats(layout: Layout) -> bool:
    """Whether a dim is expanded: the one kind of overlap that torch itself detects."""
    return not layout.is_empty and any(n > 1 and s == 0 for n, s in layout.dims)


def _any(candidates: Iterator[bool]) -> bool | None:
    """None if there are too many to look at."""
    if any(islice(candidates, _MOST_CANDIDATES)):
        return True
    return False if next(candidates, None) is None else None


def _collisions(dims: list[tuple[int, int]], gap: int, moved: bool) -> Iterator[bool]:
    """Yields, for each candidate, whether it closes `gap` with some dim moved."""
    yield moved and gap == 0
    if dims:
        (n, stride), rest = dims[0], dims[1:]
        reach = sum((m - 1) * s for m, s in rest)
        low = max(-((reach - gap) // stride), 1 - n if moved else 0)
        for d in _steps(low, min((gap + reach) // stride, n - 1), stride, rest, gap):
            yield from _collisions(rest, gap - d * stride, moved or d != 0)


def _sums(dims: list[tuple[int, int]], gap: int) -> Iterator[bool]:
    """Yields, for each candidate, whether its steps forward add up to `gap`."""
    yield gap == 0
    if dims:
        (n, stride), rest = dims[0], dims[1:]
        reach = sum((m - 1) * s for m, s in rest)
        low = max(-((reach - gap) // stride), 0)
        for d in _steps(low, min(gap // stride, n - 1), stride, rest, gap):
            yield from _sums(rest, gap - d * stride)


def _steps(low: int, high: int, stride: int, rest: list[tuple[int, int]], gap: int) -> range:
    """The counts of `stride`, from `low` to `high`, that leave a multiple of the gcd of `rest`."""
    unit = gcd(*(s for _, s in rest)) or stride
    common = gcd(stride, unit)
    if gap % common:
        return range(0)
    step = unit // common
    return range(
        low + (gap // common * pow(stride // common, -1, step) - low) % step, high + 1, step
    )
