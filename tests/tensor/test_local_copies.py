"""A view that is a copy on some ranks, and a true view on the rest, keeps the ranks in step."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from tests.harness import assert_same, on_ranks

# Each takes views that cross ranks inside one call, and reads or overwrites them there.
COMPOSITES = {
    "circular pad": lambda v: F.pad(v[None], (3, 2), "circular"),
    "circular crop": lambda v: F.pad(v[None], (-3, 0), "circular"),
    "diff": torch.diff,
    "diff by keyword": lambda v: torch.diff(input=v, n=2),
    "trapezoid": torch.cumulative_trapezoid,
    "reshape of windows": lambda v: v.unfold(0, 3, 2).reshape(-1),
    "with a view that crosses": lambda v: torch.diff(v, prepend=v[-2:]),
}


def column_major_on_rank_0(world, plain):
    local = world.place(plain, [Shard(0)]).to_local()
    if world.rank == 0:
        local = local.t().contiguous().t()
    return DTensor.from_local(
        local, world.mesh(), [Shard(0)], shape=plain.shape, stride=plain.stride()
    )


@on_ranks(2, 3)
@pytest.mark.parametrize("level", [{}, {"keep_sharded": True}, {"domain_parallel": True}], ids=str)
def test_a_composite_op_sends_alike_on_every_rank(world, level):
    ds.enable(**level)
    for name, composite in COMPOSITES.items():
        plain = world.numbered(6, 3).square()
        x = column_major_on_rank_0(world, plain)
        flat = x.view(-1)
        assert (type(flat) is DTensor) == (world.rank != 0), name
        for _ in range(2):
            assert_same(composite(flat), composite(plain.view(-1)), geometry=False)
            x.mul_(2), plain.mul_(2)


@on_ranks(2, 3)
def test_gradients_pass_through_a_composite_op_after_a_write(world):
    ds.enable(keep_sharded=True)
    plain = world.numbered(6, 3).square()
    leaves = column_major_on_rank_0(world, plain).requires_grad_(), plain.requires_grad_()
    for leaf in leaves:
        base = leaf.clone()
        flat = base.view(-1)
        base.mul_(2)
        torch.diff(flat).square().sum().backward()
    assert_same(leaves[0].grad, leaves[1].grad, geometry=False)
