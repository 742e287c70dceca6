"""Sums and moments of elements that are spread over ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh

from ...runtime.specs import Spec, shard_dim


@dataclass(frozen=True)
class Pool:
    """The elements that go into each statistic.

    They lie along `dims` of the local tensors of the ranks along `mesh_dims`, and there are `count`
    of them on all those ranks together. A rank may have none.
    """

    mesh: DeviceMesh
    mesh_dims: tuple[int, ...]
    dims: tuple[int, ...]
    count: int

    def local_sum(self, local: torch.Tensor) -> torch.Tensor:
        """Keeps `dims`, with size 1, and has at least single precision."""
        dtype = accumulator(local.dtype)
        return local.sum(self.dims, keepdim=True, dtype=dtype) if self.dims else local.to(dtype)

    def averages(self, *local_sums: torch.Tensor) -> Sequence[torch.Tensor]:
        """The mean that each local sum is a part of. They all travel in one message."""
        return (self.all_reduce(torch.stack(local_sums)) / self.count).unbind()

    def all_reduce(self, local: torch.Tensor, reduce_op: str = "sum") -> torch.Tensor:
        if local.is_complex():
            return torch.view_as_complex(self.all_reduce(torch.view_as_real(local), reduce_op))
        for mesh_dim in self.mesh_dims:
            pending = funcol.all_reduce(local.contiguous(), reduce_op, (self.mesh, mesh_dim))
            local = pending.wait() if isinstance(pending, funcol.AsyncCollectiveTensor) else pending
        return local

    def moments(self, local: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the biased variance.

        Squares of the elements themselves would cancel when the mean dwarfs the spread. So they are
        taken about a first mean, whose rounding error the second pass measures and removes.
        """
        (rough,) = self.averages(self.local_sum(local))
        deviation = local - rough
        sums = self.local_sum(deviation), self.local_sum(_squared(deviation))
        error, square = self.averages(*sums)
        return rough + error, (torch.real(square) - _squared(error)).clamp_min(0)


def pool_over(spec: Spec, dims: Sequence[int]) -> Pool:
    count = math.prod(spec.shape[dim] for dim in dims)
    return Pool(spec.mesh, mesh_dims_cutting(spec, dims), tuple(dims), count)


def mesh_dims_cutting(spec: Spec, dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(at for at, p in enumerate(spec.placements) if shard_dim(p) in dims)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _squared(values: torch.Tensor) -> torch.Tensor:
    return (values.abs() if values.is_complex() else values).square()
