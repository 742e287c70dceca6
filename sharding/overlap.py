"""Whether a layout uses an address twice.

Two indices collide when their difference ``d`` is not zero and ``sum(d[i] * stride[i]) == 0``.
That bounded Diophantine problem is NP-hard, but fixing ``d`` from the largest stride down leaves
few candidates: the smaller strides must reach what is left, and their gcd must divide it.
"""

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
    candidates = _collisions(dims, 0, moved=False)
    return any(islice(candidates, _MOST_CANDIDATES)) or next(candidates, None) is not None


def repeats(layout: Layout) -> bool:
    """Whether a dim is expanded: the one kind of overlap that torch itself detects."""
    return not layout.is_empty and any(n > 1 and s == 0 for n, s in layout.dims)


def _collisions(dims: list[tuple[int, int]], gap: int, moved: bool) -> Iterator[bool]:
    """Yields, for each candidate, whether it closes `gap` with some dim moved."""
    yield moved and gap == 0
    if not dims:
        return
    (n, stride), rest = dims[0], dims[1:]
    reach, unit = sum((m - 1) * s for m, s in rest), gcd(*(s for _, s in rest))
    low = max(-((reach - gap) // stride), 1 - n if moved else 0)
    high = min((gap + reach) // stride, n - 1)
    step = 1
    if unit:
        common = gcd(stride, unit)
        step = unit // common
        low += (gap // common * pow(stride // common, -1, step) - low) % step
    for d in range(low, high + 1, step):
        yield from _collisions(rest, gap - d * stride, moved or d != 0)
