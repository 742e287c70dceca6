"""Whether the elements of a request are already on the ranks that need them."""

from collections.abc import Iterator, Sequence
from itertools import chain, product

from ..layout import Layout
from .footprint import blocks, part_of
from .ownership import Coordinate, alone, chunk_size, count, index_at, scales_evenly
from .request import Copy, Request


def is_in_place(request: Request) -> bool:
    return not any(True for copy in request.copies for _ in crossing_dims(request, copy))


def crossing_dims(request: Request, copy: Copy) -> Iterator[int]:
    """The sharded dims of a copy's source along which some rank lacks what it needs."""
    if not copy.window.is_empty:
        for dim in request.sources[copy.source].sharding.cut_dims:
            if not (_is_aligned(request, copy, dim) or _holds_everywhere(request, copy, dim)):
                yield dim


def local_view(request: Request, coordinate: Coordinate) -> Layout | None:
    """One rank's piece of a view in its piece of the root, if it is a strided view of it."""
    target, sharding = request.view
    piece = sharding.piece(target.size, coordinate)
    size = tuple(map(count, piece))
    if 0 in size:
        return Layout.dense(size, target.order)
    holding = request.sources[0].holding(alone(coordinate))
    if not all(holding.holds(block) for _, block in blocks(target, target, piece)):
        return None
    corner = Layout.of_dims(
        (
            (n, (index_at(indices, 1) - indices[0].start) * s if n > 1 else 0)
            for n, indices, s in zip(size, piece, target.stride, strict=True)
        ),
        target.narrowed([indices[0].start for indices in piece], size).offset,
    )
    local = holding.locate(corner)
    pairs = blocks(local, target, piece)
    if all(holding.locate(block).same_as(at) for at, block in pairs):
        return _with_unit_dims_in_order(local, target.order)
    return None


def _with_unit_dims_in_order(layout: Layout, order: tuple[int, ...]) -> Layout:
    """Their strides address nothing here, but `from_local` works out global strides from them."""
    stride, step = list(layout.stride), 1
    for dim in reversed(order):
        if layout.size[dim] == 1:
            stride[dim] = step
        step = max(step, layout.size[dim] * stride[dim])
    return layout._replace(stride=tuple(stride))


def _is_whole(request: Request, copy: Copy, dim: int) -> bool:
    """Whether each rank needs, of `copy`, just the indices along `dim` that the cuts give it."""
    size, _, _, reaches = request.destination
    return copy.window.size[dim] == size[dim] and not (reaches and reaches[dim])


def _is_aligned(request: Request, copy: Copy, dim: int) -> bool:
    """Whether a destination dim is cut at the same addresses as `dim`, for all ranks at once.

    Sufficient, not necessary: it spares ordinary requests a walk over the mesh.
    """
    (root, held), wanted = request.sources[copy.source], request.destination.sharding
    cuts = held.cuts_of(dim)
    mesh_dims = [cut.mesh_dim for cut in cuts]
    twins = [j for j in wanted.cut_dims if [c.mesh_dim for c in wanted.cuts_of(j)] == mesh_dims]
    backward = copy.window.backward_dims
    if not twins or root.size[dim] == 1 or twins[0] in backward:
        return False
    if not _is_whole(request, copy, twins[0]):
        return False
    target = copy.window.flipped(backward)
    twin_cuts, others = wanted.cuts_of(twins[0]), target.dims
    (n, stride), (m, step) = root.dims[dim], others.pop(twins[0])
    factors, twin_factors = ([c.split_factor for c in side] for side in (cuts, twin_cuts))
    if len(cuts) == 1 and n % factors[0] == 0 and m % twin_factors[0] == 0:
        n, m = n // factors[0], m // twin_factors[0]  # the parts are a dim of their own
        others.append((twin_factors[0], m * step))
        factors = twin_factors = [1]
    period = n * stride
    step %= period
    rest = (target.offset - root.offset) % period + sum((k - 1) * (s % period) for k, s in others)
    if factors == twin_factors == [1]:
        parts = request.mesh[mesh_dims[0]]
        chunk, twin_chunk = chunk_size(n, parts), chunk_size(m, parts)
        in_step = chunk * stride == twin_chunk * step
        return in_step and rest < step and rest + (m - 1) * step < period
    alike = scales_evenly(held, dim, n, m)
    return factors == twin_factors and alike and m * step == period and rest < step


def _holds_everywhere(request: Request, copy: Copy, dim: int) -> bool:
    source = root, held = request.sources[copy.source]
    period = root.size[dim] * root.stride[dim] if root.size[dim] > 1 else 0
    relevant = {cut.mesh_dim for cut in held.cuts_of(dim)} | {
        cut.mesh_dim
        for cut in request.destination.sharding.cuts
        if not period
        or copy.window.stride[cut.dim] % period
        or not _is_whole(request, copy, cut.dim)
    }
    extents = [n if mesh_dim in relevant else 1 for mesh_dim, n in enumerate(request.mesh)]
    # Most requests that fail do so at the ends of the mesh.
    ends = product(*({0, min(1, n - 1), n // 2, n - 1} for n in extents))
    for coordinate in chain(ends, _all_unless_small(extents)):
        holding = source.holding(alone(coordinate))
        target, part = part_of(copy, request.destination.piece(coordinate))
        for _, block in blocks(target, target, part):
            if not holding.holds(block.flipped(block.backward_dims), dim):
                return False
    return True


def _all_unless_small(extents: Sequence[int]) -> Iterator[Coordinate]:
    if any(n > 4 for n in extents):
        yield from product(*map(range, extents))
