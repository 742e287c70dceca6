"""A view that is a copy on some ranks, and a true view on the rest, keeps the ranks in step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import wrap_torch_function

import dtensor_strided as ds
from tests.harness import assert_same, on_ranks
from tests.tensor.test_loans import BASE_WRITES, WRITES, again, local


@wrap_torch_function(lambda v: (v,))
def overridable(v):
    return torch.cumulative_trapezoid(v[2:])


# Each takes views that cross ranks inside one call, and reads or overwrites them there.
COMPOSITES = {
    "circular pad": lambda v: F.pad(v[None], (3, 2), "circular"),
    "circular crop": lambda v: F.pad(v[None], (-3, 0), "circular"),
    "diff": torch.diff,
    "diff by keyword": lambda v: torch.diff(input=v, n=2),
    "trapezoid": torch.cumulative_trapezoid,
    "reshape of windows": lambda v: v.unfold(0, 3, 2).reshape(-1),
    "with a view that crosses": lambda v: torch.diff(v, prepend=v[-2:]),
    "a function that can be overridden": overridable,
    "a method that calls its base class": lambda v: torch.diff(v.unflatten(0, (-1, 1)), dim=0),
    "of a loan": lambda v: overridable(again(v)),
    "after an in-place view": lambda v: overridable(v[:].unsqueeze_(1)[:, 0]),
}


def column_major_on_rank_0(world, plain):
    piece = world.place(plain, [Shard(0)]).to_local()
    if world.rank == 0:
        piece = piece.t().contiguous().t()
    return DTensor.from_local(
        piece, world.mesh(), [Shard(0)], shape=plain.shape, stride=plain.stride()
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


@on_ranks(2, 3)
def test_its_local_tensor_and_a_loan_of_that_follow_the_base(world):
    ds.enable(keep_sharded=True)
    plain = world.numbered(6, 3)
    x = column_major_on_rank_0(world, plain)
    piece, loan = x.view(-1).to_local(), again(x.view(-1))
    held = loan[2:11]
    for write in BASE_WRITES.values():
        write(x), write(plain)
        wanted = plain.view(-1).chunk(world.size)[world.rank]
        assert torch.equal(copy.deepcopy(piece), wanted)
        write(x), write(plain)
        assert torch.equal(piece, wanted)
        assert_same(held, plain.view(-1)[2:11])
        assert_same(loan, plain.view(-1))
    x.add_(1), local(loan).mul_(2), x.add_(1), piece.neg_()
    torch._foreach_add_([loan, x], 1)
    assert_same(x, plain.add_(1).mul_(2).add_(1).neg_().add_(2))


@on_ranks(2)
def test_a_write_to_a_loan_of_it_reaches_the_base_and_its_views(world):
    ds.enable(keep_sharded=True)
    for write in WRITES.values():
        plain = world.numbered(10, 4)
        x = column_major_on_rank_0(world, plain)
        loan = again(x.view(-1)).view(10, 4)
        held = x[3:8], loan[3:8]
        x.add_(1), plain.add_(1)
        if write is not WRITES["copy"]:  # whose sizes are those of five rows
            write(loan), write(plain)
        for view in held:
            assert_same(view, plain[3:8])
