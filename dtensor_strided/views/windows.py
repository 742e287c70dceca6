"""Which dims of its source a view op passes through whole. Shards of those dims need no plan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Replicate
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..patching import Op
from ..specs import Placements, moved, shard_dim

aten = torch.ops.aten


def passing_dims(
    op: Op, size: Sequence[int], result_size: Sequence[int], args: Sequence[Any]
) -> dict[int, int]:
    """Maps source dims to result dims, for `slice`, `select`, `diagonal` and `unfold`."""
    ndim = len(size)
    if op is aten.diagonal.default:
        named = (*args, *(0, 0, 1)[len(args) :])[1:]
    else:
        named = tuple(args[:1]) or (0,)
    touched = {dim % max(ndim, 1) for dim in named}
    if op is aten.slice.Tensor:
        touched = {d for d in touched if not statically_known_true(size[d] == result_size[d])}
    kept = [dim for dim in range(ndim) if dim not in touched]
    if op in (aten.select.int, aten.diagonal.default):
        return {dim: at for at, dim in enumerate(kept)}
    return {dim: dim for dim in kept}


def carried(placements: Placements, dims: dict[int, int]) -> Placements:
    """`placements` after a map of dims. A shard of a dim that is not in it is gathered."""
    return tuple(
        p if (dim := shard_dim(p)) is None else moved(p, dims[dim]) if dim in dims else Replicate()
        for p in placements
    )


def all_pass(placements: Placements, dims: dict[int, int]) -> bool:
    return all(shard_dim(p) in (None, *dims) for p in placements)
