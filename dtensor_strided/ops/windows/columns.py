"""`F.unfold` and `F.fold`, each of which is the other's transpose.

The columns are a grid of windows, flattened. So a shard of the image's height becomes a `Shard` of
the columns, and one of its width a `_StridedShard`: the same part of every row of the grid.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Placement, Shard

from ..._torch.patches import Handler, Op
from ...runtime import specs
from ...runtime.specs import Placements, Spec
from ...sharding.plan.halos import Frame, Window, owned, window_count
from ...sharding.plan.request import Reach
from ...sharding.plan.strategy import is_unambiguous
from .calls import Call, rehearse, resized, serve, shortened
from .pieces import Halo, Passage, Result, Widths, crop, pad, widths
from .placing import following

aten = torch.ops.aten


def handlers() -> dict[Op, Handler]:
    return {
        aten.im2col.default: serve(_plan_unfold, _never, notes=True, gradient_node="Col2Im"),
        aten.col2im.default: serve(_plan_fold, _never, notes=True, gradient_node="Im2Col"),
    }


class _Kernel(NamedTuple):
    arguments: tuple[Any, ...]
    surplus: Widths


class _Unfold(NamedTuple):
    image: Passage
    kernel: _Kernel | None  # None on a rank that owns no columns
    result: Result

    def run(self, op: Op, image: torch.Tensor) -> DTensor:
        block, kernel = self.image.take(image), self.kernel
        if kernel is None:
            return self.result.wrap(self.result.zeros(block))
        return self.result.wrap(crop(op(block, *kernel.arguments), kernel.surplus))


class _Fold(NamedTuple):
    columns: Passage
    kernel: _Kernel | None
    back: Passage
    result: Result

    def run(self, op: Op, columns: torch.Tensor) -> DTensor:
        own, kernel = self.columns.take(columns), self.kernel
        block = None if kernel is None else op(pad(own, kernel.surplus), *kernel.arguments)
        return self.back.add_up(block, self.result, own)


def _plan_unfold(call: Call) -> _Unfold:
    image = call.named["self"]
    size, _ = rehearse(call, lambda: _shrunk(call, image))
    windows = _windows(call, image.shape)
    source = call.source(size)
    leader = _as_image(source, image.shape, windows) if source else image
    work, columns = _placements(leader, size, windows, linear=leader is image)
    result = Result.of(image, size, columns)
    halo, kernel = _geometry(call, resized(image, image.shape), work, result, windows)
    return _Unfold(Passage.of(image, work, halo=halo), kernel, result)


def _plan_fold(call: Call) -> _Fold:
    columns = call.named["self"]
    size, _ = rehearse(
        call, lambda: _shrunk(call, resized(columns, (1, *call.named["output_size"])))
    )
    windows = _windows(call, size)
    source = call.source(size)
    leader, linear = source or _as_image(columns, size, windows), source is None
    result = Result.of(columns, size, following(leader, size, 2, range(len(size)), linear))
    work, placements = _placements(leader, columns.shape, windows, linear)
    halo, kernel = _geometry(
        call, result.spec, work, Result.of(columns, columns.shape, placements), windows
    )
    back = Passage.of(result.spec, work, halo=halo)
    return _Fold(Passage.of(columns, placements), kernel, back, result)


def _windows(call: Call, size: Sequence[int]) -> list[Window]:
    names = "kernel_size", "dilation", "stride", "padding"
    windows = []
    for n, k, d, s, p in zip(size[-2:], *(call.each_dim(name, 2) for name in names), strict=True):
        extent = d * (k - 1) + 1
        windows.append(Window(n, window_count(n, extent, s, p), extent, s, p))
    return windows


def _placements(
    image: Spec, size: Sequence[int], windows: list[Window], linear: bool
) -> tuple[Placements, Placements]:
    """How ranks share out the image's windows, and the same for columns of `size`."""
    height, width, ranks = image.ndim - 2, image.ndim - 1, specs.real_mesh(image).shape
    rows, per_row = (window.count for window in windows)
    followed = following(image, (*size, size[-1]), 2, (height, width), linear)
    work = [Shard(height - 1) if specs.shard_dim(p) == height - 1 else p for p in followed]
    flat = tuple(Shard(height) if p == Shard(width) else p for p in work)
    strided, fits = list(flat), True
    for m, placement in enumerate(work):
        if placement == Shard(height):
            fits &= rows % ranks[m] == 0
            rows //= ranks[m]
        elif placement == Shard(width):
            fits &= per_row >= ranks[m]
            per_row //= ranks[m]
            strided[m] = specs.shard(height, max(rows, 1))
    columns = specs.with_placements(resized(image, size), strided)
    if fits and is_unambiguous(specs.sharding_of(columns), specs.layout_in(columns)):
        return tuple(work), tuple(strided)
    return flat, flat


def _as_image(columns: Spec, size: Sequence[int], windows: list[Window]) -> Spec:
    """An image of `size`, placed so that unfolding it would give the placements of `columns`."""
    last, rows, placements = columns.ndim - 1, windows[0].count, list[Placement]()
    for placement, ranks in zip(columns.placements, specs.real_mesh(columns).shape, strict=True):
        if (dim := specs.shard_dim(placement)) is None:
            placements.append(placement)
        elif dim == last and getattr(placement, "split_factor", 1) == rows:
            placements.append(Shard(last + 1))
        else:
            placements.append(Shard(dim))
            if dim == last:
                rows = 0 if rows % ranks else rows // ranks
    return specs.with_placements(resized(columns, size), placements)


def _geometry(
    call: Call, image: Spec, work: Placements, own: Result, windows: list[Window]
) -> tuple[Halo, _Kernel | None]:
    channel, height, width = range(image.ndim - 3, image.ndim)
    sharding, me = specs.sharding_of(specs.with_placements(image, work)), specs.coordinate(image)
    area, cut = prod(call.each_dim("kernel_size", 2)), sharding.cut_dims
    # Unless rows are cut too, a rank has a run of the flat grid, which may start or end in a row.
    per_row = 1 if width in cut else windows[1].count
    reaches = {
        channel: Reach(image.shape[channel], 1, 1, 0, 0).repeated(area),
        height: windows[0].under.repeated(per_row),
        width: windows[1].under,
    }
    reaches = {dim: reach for dim, reach in reaches.items() if dim in cut}
    if me is None or own.is_empty:
        return Halo(reaches, {}, zero_padded=True), None
    spans = {dim: owned(sharding, dim, reach.size, me) for dim, reach in reaches.items()}
    frames = {dim: Frame(reaches[dim].of(span)) for dim, span in spans.items()}
    surplus = {
        dim: (span.start % reaches[dim].repeats, -span.stop % reaches[dim].repeats)
        for dim, span in spans.items()
        if dim != width
    }
    pairs = list(zip((height, width), windows, strict=True))
    changes = {"padding": [0 if dim in frames else window.padding for dim, window in pairs]}
    if "output_size" in call.named:
        changes["output_size"] = [
            len(frames[d].block) if d in frames else w.length for d, w in pairs
        ]
    kernel = _Kernel(call.plain_arguments(**changes), widths(surplus, image.ndim - 1))
    return Halo(reaches, frames, zero_padded=True), kernel


def _shrunk(call: Call, image: Spec) -> Call:
    """Unfolds a small image, since folding takes the same dtypes."""
    small = shortened(image, [window.extent for window in _windows(call, image.shape)])
    named = {name: value for name, value in call.named.items() if name != "output_size"}
    return Call(aten.im2col.default, named | {"self": small})


def _never(operands: Sequence[Spec]) -> bool:
    """Torch has no rule for these ops."""
    return False
