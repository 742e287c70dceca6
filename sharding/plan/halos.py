"""Which indices of its operand a rank needs for its part of a window op, one dim at a time.

A rank *owns* a range of one side of the op. A `Reach` says what that range needs of the other side.
A `Frame` says how to run torch's kernel on those few indices so that it gives the owned ones.
"""

from collections.abc import Mapping
from fractions import Fraction
from math import ceil, floor
from typing import NamedTuple

from .ownership import Coordinate, Sharding
from .request import Copy, Destination, Reach, Request, Sharded


class Frame(NamedTuple):
    block: range  # what the kernel is given: all that is needed, and zeros around that
    padding: int = 0  # what the kernel adds to each end of the block
    surplus: tuple[int, int] = (0, 0)  # what it gives before and after the owned indices


class Window(NamedTuple):
    """Along a dim of size `length`, window ``i`` starts at ``i * stride - padding``.

    >>> window = Window(length=8, count=8, extent=3, stride=1, padding=1)
    >>> window.padded_frame(range(0, 4)).block
    range(-1, 5)
    """

    length: int
    count: int  # type: ignore[assignment]
    extent: int  # from a window's first element to its last, with dilation
    stride: int
    padding: int

    @property
    def under(self) -> Reach:
        """From windows to the elements under them."""
        return Reach(self.count, self.stride, 1, -self.padding, self.extent - 1 - self.padding)

    @property
    def over(self) -> Reach:
        """From elements to the windows over them."""
        low = self.padding - self.extent + self.stride
        return Reach(self.length, 1, self.stride, low, self.padding)

    def padded_frame(self, windows: range) -> Frame:
        """For a kernel whose padding is zeros, which the block can then hold itself."""
        return Frame(self.under.of(windows))

    def clipped_frame(self, windows: range, ceil_mode: bool) -> Frame:
        """For a kernel that must see where the dim really ends, as pooling does."""
        needed = self.under.of(windows)
        if needed.start >= 0 and needed.stop <= self.length:
            return Frame(needed)
        # The kernel pads both ends, so its windows are ours only if the block starts at a multiple
        # of the stride. Some kernels also refuse a block that is shorter than a window.
        stop = min(max(needed.stop, self.extent), self.length)
        first = max(min(needed.start, stop - self.extent), 0) // self.stride
        block = range(first * self.stride, stop)
        given = window_count(len(block), self.extent, self.stride, self.padding, ceil_mode)
        return Frame(block, self.padding, (windows.start - first, first + given - windows.stop))

    def transposed_frame(self, elements: range) -> Frame:
        """A block of windows that is just what the kernel would slide over `elements`, so padded.

        The transposed kernel then gives all that falls on those elements, and nothing else.
        """
        needed = self.over.of(elements)
        first = needed.start
        while True:
            padding = elements.start + self.padding - first * self.stride
            count = window_count(len(elements), self.extent, self.stride, padding)
            if padding >= 0 and count > 0 and first + count >= needed.stop:
                return Frame(range(first, first + count), padding)
            first -= 1


def window_count(
    length: int, extent: int, stride: int, padding: int, ceil_mode: bool = False
) -> int:
    """With `ceil_mode` the last window may overhang, unless it starts past the last element."""
    room = length + 2 * padding - extent
    if not ceil_mode:
        return room // stride + 1
    return min(-(-room // stride) + 1, -(-(length + padding) // stride))


def adaptive_reach(length: int, count: int) -> Reach:
    """From elements to those of `count` adaptive windows that are over them."""
    return Reach(length, count, length, 0, count - 1)


def sampling_reach(
    count: int, step: Fraction, start: Fraction, taps: int, error: Fraction
) -> Reach:
    """Sample ``i`` reads `taps` elements from ``floor(start + i * step)``, give or take `error`."""
    den = step.denominator * start.denominator
    low, high = floor((start - error) * den), ceil((start + error + taps - 1) * den)
    return Reach(count, int(step * den), den, low, high)


def owned(sharding: Sharding, dim: int, size: int, me: Coordinate) -> range:
    """This rank's indices of a dim whose cuts have no split factors."""
    along = Sharding(sharding.mesh, tuple(cut._replace(dim=0) for cut in sharding.cuts_of(dim)))
    (indices,) = along.piece((size,), me)
    return range(indices[0].start, indices[0].stop) if indices else range(0)


def halo_request(
    source: Sharded,
    order: tuple[int, ...],
    sharding: Sharding,
    reaches: Mapping[int, Reach],
    zero_padded: bool,
) -> Request:
    """Each rank gets what it needs of `source`. With `zero_padded`, that may pass the ends."""
    size, start = list(source.layout.size), [0] * source.layout.ndim
    shifted = dict(reaches)
    for dim, reach in reaches.items() if zero_padded else ():
        everything = reach.of(range(reach.size))
        start[dim] = max(-everything.start, 0)
        size[dim] = start[dim] + max(everything.stop, size[dim])
        by = start[dim] * reach.den
        shifted[dim] = reach._replace(low=reach.low + by, high=reach.high + by)
    each_dim = tuple(shifted.get(dim) for dim in range(len(size))) if reaches else ()
    destination = Destination(tuple(size), order, sharding, each_dim)
    return Request(destination, (source,), (Copy(source.layout, tuple(start)),), fill=0)


def fetched_ranges(request: Request, me: Coordinate) -> dict[int, range]:
    """For each dim of a `halo_request` that has a reach, the source's indices that a rank gets."""
    destination, (copy,) = request.destination, request.copies
    ranges = {}
    for dim, reach in enumerate(destination.reaches):
        if reach is not None:
            own = owned(destination.sharding, dim, reach.size, me)
            span = reach.span(own.start, own.stop, destination.size[dim])
            ranges[dim] = range(span.start - copy.start[dim], span.stop - copy.start[dim])
    return ranges
