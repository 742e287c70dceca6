"""Global strides that differ by rank, as `from_local` infers them from each local tensor."""

import pytest
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from dtensor_strided.runtime import meeting
from tests.harness import Collectives, assert_same, on_ranks

PROGRAMS = (
    lambda t: t[:, 1:5],
    lambda t: t.unfold(1, 3, 1),
    lambda t: t.transpose(1, 2)[..., 1:],
    lambda t: t.roll(1, 1),
    lambda t: F.max_pool2d(t, 3, 1, 1),
)


def batch_stride_of_its_own(local, rank):
    return local.as_strided(local.shape, (100 + rank, *local.stride()[1:]))


def between_halos(local, rank):
    return F.pad(local, (0, 0, rank, 1))[:, rank:-1]


@on_ranks(2, 3)
@pytest.mark.parametrize("domain_parallel", [False, True])
@pytest.mark.parametrize("lay_out", [batch_stride_of_its_own, between_halos])
def test_the_stride_of_a_batch_of_one_may_differ(world, lay_out, domain_parallel):
    plain = world.numbered(1, 6, 4)
    local = lay_out(plain.chunk(world.mesh().size(), 1)[world.rank].clone(), world.rank)
    with ds.enable(domain_parallel=domain_parallel):
        x = DTensor.from_local(local, world.mesh(), [Shard(1)])
        for program in PROGRAMS:
            assert_same(program(x), program(plain), geometry=False)
        held = x[:, 1:5]
        for whole, part in ((x, held), (plain, plain[:, 1:5])):
            whole.add_(1)
            part.mul_(2)
        assert_same(x, plain, geometry=False)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:rank . is")
def test_another_order_of_dims_is_refused_before_anything_is_sent(world, monkeypatch):
    mesh = DeviceMesh.from_group(dist.new_group(), world.device)
    plain = world.numbered(6, 4)
    world.place(plain, [Shard(0)], mesh)[1:5]  # The settings are compared here.
    monkeypatch.setattr(meeting, "_SHARE_OF_TIMEOUT", 1 / 1800)
    if world.rank == 1:
        x = DTensor.from_local(plain[3:].t().contiguous().t(), mesh, [Shard(0)])
        with Collectives() as sent, pytest.raises(ds.StridedError, match="pass shape and stride"):
            x[1:5]
        assert sent.count == 0
    dist.barrier()


@on_ranks(2)
def test_an_order_is_confirmed_once_for_all_sizes(world, monkeypatch):
    for rows in (6, 8, 11):
        plain = world.numbered(4, rows)
        x = world.place(plain, [Shard(1)]).t().clone()
        assert_same(x[1:5], plain.t()[1:5], geometry=False)
        monkeypatch.setattr(meeting.Meeting, "confirm", lambda *_: pytest.fail("it waited again"))
