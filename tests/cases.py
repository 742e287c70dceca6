"""Placements to sweep, and small helpers that several test files share."""

from contextlib import contextmanager

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import dtensor_strided as ds

FSDP_OVER_TP = [_StridedShard(0, split_factor=2), Shard(0)]


def placings(world, partial=True):
    """(placements, mesh) for a tensor of two or more dims whose first is even."""
    flat = [[Shard(0)], [Shard(1)], [Replicate()]] + [[Partial()]] * partial
    found = [(placements, world.mesh()) for placements in flat]
    if world.size == 4:
        grid = [[Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)], FSDP_OVER_TP]
        grid += [[Shard(0), Partial()]] * partial
        found += [(placements, world.mesh(2, 2)) for placements in grid]
    return found


def table(name, cases):
    """Parametrizes `name` over the values of a dict, with its keys as ids."""
    return pytest.mark.parametrize(name, cases.values(), ids=cases.keys())


@contextmanager
def stock():
    ds.disable()
    try:
        yield
    finally:
        ds.enable()


def shares_memory(a, b):
    a, b = a.to_local(), b.to_local()
    return a.numel() == 0 or torch._C._is_alias_of(a, b)
