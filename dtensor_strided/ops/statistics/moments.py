"""Means, variances and standard deviations. Torch gathers the operand of all but an even mean."""

import math
from typing import Any

import torch

from ..._torch.patches import Handler, Op
from ...settings import settings
from .pool import accumulator
from .reduction import Reduction, reducing

aten = torch.ops.aten
_ROOTED = (aten.std.correction, aten.std_mean.correction)
_WITH_MEAN = (aten.var_mean.correction, aten.std_mean.correction)


def handlers() -> dict[Op, Handler]:
    return {
        **dict.fromkeys([aten.mean.default, aten.mean.dim], reducing(_mean)),
        **dict.fromkeys([aten.var.correction, *_ROOTED, *_WITH_MEAN], reducing(_spread)),
    }


def _mean(reduction: Reduction) -> Any:
    source, pool = reduction.source, reduction.pool
    dtype = reduction.call.get("dtype", source.dtype)
    if not _is_inexact(dtype) or (not settings().domain_parallel and _is_even(reduction)):
        return None
    total = reduction.local().sum(pool.dims, keepdim=True, dtype=accumulator(dtype))
    return reduction.results_as_on_stock((pool.all_reduce(total) / pool.count).to(dtype))


def _spread(reduction: Reduction) -> Any:
    call, count, dtype = reduction.call, reduction.pool.count, reduction.source.dtype
    if not _is_inexact(dtype):
        return None
    mean, biased = reduction.pool.moments(reduction.local())
    freedom = count - call.get("correction", 1)
    spread = biased * (count / freedom if freedom > 0 else math.inf)
    spread = (spread.sqrt() if call.op in _ROOTED else spread).to(dtype.to_real())
    return reduction.results_as_on_stock(spread, *[mean.to(dtype)] * (call.op in _WITH_MEAN))


def _is_even(reduction: Reduction) -> bool:
    """Whether all ranks reduce equally many elements, so that torch may average their means."""
    source, parts = reduction.source, dict.fromkeys(reduction.dims, 1)
    for mesh_dim in reduction.pool.mesh_dims:
        shard: Any = source.placements[mesh_dim]
        parts[shard.dim] *= source.device_mesh.size(mesh_dim) * getattr(shard, "split_factor", 1)
    return all(source.shape[dim] % n == 0 for dim, n in parts.items())


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
