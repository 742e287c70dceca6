"""Cutting a box of elements down to those whose address lies in a periodic range.

A rank that holds rows ``[a, b)`` of one dim of a dense tensor holds the addresses with
``a * stride <= address % (size * stride) < b * stride``. The elements of a strided layout that
meet such a condition are a union of strided layouts, and for ordinary views there are only a few.
"""

from collections.abc import Iterator
from math import gcd

from ..layout import Layout

# Layouts of one size, each giving the place of the same elements in another array.
Box = tuple[Layout, ...]

MOST_BOXES = 256


class IrregularError(Exception):
    """The elements take more than `MOST_BOXES` boxes to describe."""


def clip(box: Box, modulus: int, low: int, high: int) -> Iterator[Box]:
    """The parts of `box` where ``low <= value % modulus < high``, for its last layout's values.

    In each part that last layout is replaced by ``value % modulus - low``.
    """
    if whole := fit(box, modulus, low, high):
        yield whole
        return
    size, stride, offset = box[-1]
    half = modulus // 2
    form = Layout(size, tuple(half - (half - s) % modulus for s in stride), offset % modulus)
    box = (*box[:-1], form)
    for dim, (n, step) in enumerate(form.dims):
        cycle = modulus // gcd(modulus, step)
        if step and n > cycle:
            for part in _split_into_cycles(box, dim, cycle):
                yield from clip(part, modulus, low, high)
            return
    least, most = _bounds(form)
    for turn in _few(range(least // modulus, most // modulus + 1)):
        yield from _within((*box[:-1], form.shifted(-turn * modulus - low)), high - low)


def fit(box: Box, modulus: int, low: int, high: int) -> Box | None:
    """What `clip` gives if it can keep `box` in one part, and None otherwise."""
    size, stride, offset = box[-1]
    first = offset % modulus
    form = Layout(size, tuple((first + s) % modulus - first for s in stride), first - low)
    least, most = _bounds(form)
    return (*box[:-1], form) if least >= 0 and most < high - low else None


def may_meet(layout: Layout, modulus: int, low: int, high: int) -> bool:
    """False only if `clip` would keep nothing of `layout`."""
    first = (layout.offset - low) % modulus
    reach = sum((n - 1) * (s % modulus) for n, s in layout.dims)
    return first < high - low or first + reach >= modulus


def _within(box: Box, stop: int) -> Iterator[Box]:
    """The parts of `box` where its last layout's values are in ``[0, stop)``."""
    form = box[-1]
    least, most = _bounds(form)
    if most < 0 or least >= stop:
        return
    if least >= 0 and most < stop:
        yield box
        return
    dim = max(range(form.ndim), key=lambda d: (form.size[d] - 1) * abs(form.stride[d]))
    n, step = form.size[dim], form.stride[dim]
    least, most = _bounds(_narrowed(box, dim, 0, 1)[-1])
    touching = _steps_between(n, step, -most, stop - 1 - least)
    inside = _steps_between(n, step, -least, stop - 1 - most)
    edges = [touching]
    if inside:
        yield _narrowed(box, dim, inside.start, len(inside))
        edges = [range(touching.start, inside.start), range(inside.stop, touching.stop)]
    for edge in edges:
        for index in _few(edge):
            yield from _within(_narrowed(box, dim, index, 1), stop)


def _bounds(form: Layout) -> tuple[int, int]:
    least = most = form.offset
    for n, step in zip(form.size, form.stride, strict=True):
        if step < 0:
            least += (n - 1) * step
        else:
            most += (n - 1) * step
    return least, most


def _steps_between(n: int, step: int, low: int, high: int) -> range:
    """The ``i`` in ``range(n)`` with ``low <= i * step <= high``."""
    if step < 0:
        step, low, high = -step, -high, -low
    return range(max(0, -(-low // step)), min(n, high // step + 1))


def _few(cases: range) -> range:
    if len(cases) > MOST_BOXES:
        raise IrregularError
    return cases


def _narrowed(box: Box, dim: int, start: int, length: int) -> Box:
    size = (*box[0].size[:dim], length, *box[0].size[dim + 1 :])
    return tuple(Layout(size, stride, offset + start * stride[dim]) for _, stride, offset in box)


def _split_into_cycles(box: Box, dim: int, cycle: int) -> Iterator[Box]:
    cycles, rest = divmod(box[0].size[dim], cycle)
    yield tuple(
        Layout((cycles, *size), (cycle * stride[dim], *stride), offset)
        for size, stride, offset in _narrowed(box, dim, 0, cycle)
    )
    if rest:
        yield _narrowed(box, dim, cycles * cycle, rest)
