"""Views of a gapped source in which two dims are adjacent in memory, though none were before.

``x`` with size (3, 5) and stride (6, 1) cannot be flattened, but ``x[:, ::2]`` can.
"""

import math
from collections.abc import Iterator
from itertools import combinations, islice

from ..layout import Layout
from .embedding import Budget, Digits, decodings

_TRIES = 12


def may_hold(source: Layout, target: Layout, budget: Budget) -> bool:
    """Whether a few of the target's addresses are all found among the source's."""
    order = source.order
    strides, limits = [source.stride[d] for d in order], [source.size[d] - 1 for d in order]
    first, last = target.offset - source.offset, target.last - source.offset
    moves = [k * t for m, t in target.dims for k in (1, 2, m // 2, m - 1) if 0 < k < m]
    for address in (first, last, *(first + by for by in moves), *(last - by for by in moves)):
        if not budget.spend() or next(decodings(address, strides, limits, budget), None) is None:
            return False
    return True


def regridded(source: Layout, target: Layout, budget: Budget) -> Iterator[Layout]:
    """Views of `source` with the dims ``(rows, count * step), (count, step)``.

    Each of the two moves along any of the source's dims. The room that they leave in those dims
    is kept too, so that the offset and the other target dims can still use it.
    """
    order = source.order
    strides = [int(source.stride[d]) for d in order]
    limits = [int(source.size[d]) - 1 for d in order]
    for step in _steps(strides, [int(t) for m, t in target.dims if m > 1 and t > 0]):
        if not budget.spend():
            return
        for inner in islice(decodings(step, strides, limits, budget), _TRIES):
            most = min(limits[i] // a for i, a in inner) + 1
            exact = [s // step for s in strides if s % step == 0 and 1 < s // step <= most]
            for count in dict.fromkeys([*exact, *_down_from(most)]):
                room = _after(limits, inner, count)
                for outer in islice(decodings(count * step, strides, room, budget), _TRIES):
                    if outer == [(i, a * count) for i, a in inner]:
                        continue  # no new adjacency: the rows only continue the inner dim
                    tallest = min(room[i] // a for i, a in outer) + 1
                    # Fewer rows matter only if they free room that more rows cannot stand in for.
                    along_one_dim = len(outer) == 1 and outer[0][1] == 1
                    for rows in [tallest] if along_one_dim else _down_from(tallest):
                        left = _after(room, outer, rows)
                        dims = [(left[order.index(d)] + 1, s) for d, s in enumerate(source.stride)]
                        at = order[inner[0][0]]
                        dims[at:at] = [(rows, count * step), (count, step)]
                        yield Layout.of_dims([(n, s) for n, s in dims if n > 1], source.offset)


def _steps(strides: list[int], wanted: list[int]) -> list[int]:
    """Strides that a merged dim could have, the likeliest first."""
    steps = [math.gcd(s, *wanted) for s in strides]
    steps += [math.gcd(s, t) for s in strides for t in wanted]
    steps += wanted
    steps += [math.gcd(t, u) for t, u in combinations(wanted, 2)]
    steps += [n // k for k in range(1, _TRIES + 1) for n in strides + wanted if n % k == 0]
    return [step for step in dict.fromkeys(steps) if step > 0]


def _after(room: list[int], digits: Digits, count: int) -> list[int]:
    used = dict(digits)
    return [r - (count - 1) * used.get(i, 0) for i, r in enumerate(room)]


def _down_from(most: int) -> range:
    return range(most, max(1, most - _TRIES), -1)
