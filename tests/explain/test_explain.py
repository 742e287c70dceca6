"""`explain` tells what `as_strided` then does, and does none of it."""

import logging
import random
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import dtensor_strided as ds
from dtensor_strided.explain.inquiry import described
from tests.harness import Collectives, assert_same, on_ranks
from tests.harness.scripts import run_in_checkout
from tests.harness.world import World

SHAPE = (7, 6)
REQUESTS = [
    ((7, 6), (6, 1), 0),
    ((6, 7), (1, 6), 0),
    ((42,), (1,), 0),
    ((5, 4), (6, 1), 13),
    ((6,), (7,), 0),
    ((38, 5), (1, 1), 0),  # windows
    ((9, 5), (2, 3), 4),  # an irregular overlap
    ((3, 6), (0, 1), 36),
    ((), (), 41),
    ((0, 3), (6, 1), 2),
]
PLACEMENTS = {
    1: [[Shard(0)], [Shard(1)], [Partial()], [_StridedShard(1, split_factor=2)]],
    2: [[Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]],
}


def random_requests(count, numel):
    draw = random.Random(0)
    while count:
        size = tuple(draw.randint(1, 9) for _ in range(draw.randint(1, 3)))
        stride = tuple(draw.choice([0, 1, 1, 2, 3, 5, 6, 7, 12]) for _ in size)
        reach = sum((n - 1) * s for n, s in zip(size, stride, strict=True))
        if reach < numel:
            count -= 1
            yield size, stride, draw.randrange(numel - reach)


def explained_and_run(x, request):
    """Checks an explanation against this rank's run of the request, and returns both."""
    with Collectives() as asking:
        plan = ds.explain(x, *request)
    with Collectives() as running:
        view = x.as_strided(*request)
    assert asking.count == 0
    assert plan.received_bytes[plan.ranks.index(dist.get_rank())] == running.bytes_received, plan
    assert (plan.kind == "exchange") == any(plan.received_bytes) == (plan.remedy is not None), plan
    assert plan.kind == "exchange" or running.count == 0, plan
    assert plan.result == ((view.shape, view.stride(), view.storage_offset()), view.placements)
    return plan, view


@contextmanager
def fake_rank(rank, size):
    """One rank of a world whose collectives have the right sizes, and no values."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        with ds.enable():
            yield World("cpu", None)
    finally:
        dist.destroy_process_group()


@on_ranks(2, 4)
def test_the_plan_is_what_then_happens(world):
    plain, mesh = world.numbered(*SHAPE), world.meshes()[-1]
    kinds = set()
    for placements in PLACEMENTS[mesh.ndim]:
        x = world.place(plain, placements, mesh, ragged=True)
        for request in REQUESTS:
            plan, _ = explained_and_run(x, request)
            kinds.add(plan.kind)
            assert torch.equal(eval(plan.chain, {"x": plain}), plain.as_strided(*request))
            at = plan.ranks.index(world.rank)
            assert plan.gather_bytes[at] == (x.numel() - x.to_local().numel()) * 8
            if plan.remedy:
                mended, _ = explained_and_run(world.place(plain, plan.remedy, mesh), request)
                assert mended.kind == "local view"
    assert kinds == {"alias", "local view", "exchange"}


@pytest.mark.parametrize(
    ("size", "ranks"),
    [(3, [0, 1, 2]), (5, [4, 0, 3, 1, 2]), (6, [[0, 1, 2], [3, 4, 5]]), (5, [[1, 2], [3, 4]])],
    ids=["uneven", "empty shards, out of order", "2-D", "relayed in a sub-mesh"],
)
def test_every_rank_receives_the_bytes_that_are_listed(size, ranks):
    for rank in torch.tensor(ranks).flatten().tolist():
        with fake_rank(rank, size) as world:
            mesh, moved = DeviceMesh("cpu", ranks), 0
            for placements in PLACEMENTS[mesh.ndim]:
                x = world.place(world.numbered(*SHAPE, dtype=torch.int16), placements, mesh)
                for request in [*REQUESTS, *random_requests(4, 42)]:
                    moved += sum(explained_and_run(x, request)[0].received_bytes)
            assert moved


@on_ranks(2)
def test_a_request_that_leaves_its_view_is_served_from_the_base(world):
    plain = world.numbered(8, 6)
    x = world.place(plain, [Shard(0)])
    plan, view = explained_and_run(x[:, 2:4], ((4, 6), (6, 1), 0))
    assert plan.source == (((8, 2), (6, 1), 2), (Shard(0),))
    assert plan.base == (((8, 6), (6, 1), 0), (Shard(0),))
    assert plan.chain == "base[0:4]"
    assert "base.redistribute(placements=[Shard(dim=1)])" in str(plan)
    assert_same(view, plain[:4])
    assert ds.explain(x[:, 2:4], (8,), (6,)).chain == "x[:, 0]"


@on_ranks(2)
def test_an_out_of_date_view_is_explained_on_one_rank_and_left_so(world):
    x = world.place(world.numbered(8, 6), [Shard(0)])
    view = x.as_strided((4, 6), (6, 1), 0)
    assert not ds.explain(view, (4, 3), (6, 1)).out_of_date
    x.add_(1)
    if world.rank == 0:
        with Collectives() as sent, ds.enable(communication="raise"):
            plans = [ds.explain(view, size, (6, 1)) for size in [(4, 6), (4, 3), (1, 6), (2, 6)]]
            assert "out of date" in str(plans[0])
        assert sent.count == 0
        # An exchange goes to the base, which is never out of date.
        assert [plan.out_of_date for plan in plans] == [True, True, True, False]
    assert "out of date" in repr(view)


@on_ranks(2)
def test_the_bytes_include_the_refresh_that_an_exchange_needs(world):
    local = world.numbered(4, 12)[:, :6]
    x = DTensor.from_local(local, world.mesh(), [Shard(0)], shape=(8, 6), stride=(12, 1))
    view = x.as_strided((4, 6), (12, 1), 0)
    request = (3, 6), (12, 1), 12
    fresh, _ = explained_and_run(view, request)
    x.add_(1)
    stale, _ = explained_and_run(view, request)
    assert (fresh.received_bytes, stale.received_bytes) == ((48, 0), (48, 96))
    assert (fresh.out_of_date, stale.out_of_date) == (False, True)


@on_ranks(2)
def test_while_disabled_it_tells_what_enabling_would_do(world):
    ds.disable()
    x = world.place(world.numbered(8, 6), [Shard(0)], ragged=True)
    plan = ds.explain(x, (4, 6), (6, 1))
    assert not ds.is_enabled()
    ds.enable()
    assert plan == explained_and_run(x, ((4, 6), (6, 1)))[0]


def test_bad_requests_raise_what_as_strided_would():
    x = described((8, 6), (2,), (Shard(0),), torch.float32)
    with pytest.raises(RuntimeError, match="out of bounds for storage of size 192"):
        ds.explain(x, (49,), (1,))
    with pytest.raises(RuntimeError, match="mismatch in length"):
        ds.explain(x, (4, 2), (1,))
    with pytest.raises(TypeError, match="must be tuple of ints"):
        ds.explain(x, 4, 1)
    with pytest.raises(TypeError, match="takes a DTensor, not Tensor"):
        ds.explain(torch.ones(4), (4,), (1,))


def test_only_the_mesh_dim_that_is_crossed_is_blamed():
    x = described((8, 6), (2, 2), (Shard(0), Shard(1)), torch.float32)
    plan = ds.explain(x, (8, 3), (6, 1), 3)
    assert plan.forced_by == ((1, 1),)
    assert plan.remedy == (Shard(0), Shard(0))


def test_the_grids_mark_the_elements_that_move():
    x = described((4, 3), (2,), (Shard(0),), torch.float32)
    rows = ds.explain(x, (2, 2), (3, 1), 1).grids().splitlines()
    assert rows[1:5] == ["  0  0+ 0+", "  0  0* 0*", "  1  1  1", "  1  1  1"]
    assert rows[6:] == ["  0   0", "  1<0 1<0"]
    assert ds.explain(x, (0,), (1,)).grids() is None
    assert ds.explain(x, (300,), (0,)).grids() is None


def test_the_grids_agree_with_the_byte_counts():
    x = described((2, 3, 7), (3,), (Shard(2),), torch.uint8)
    for request in [((42,), (1,), 0), ((2, 2, 5), (20, 5, 1), 3), ((8,), (5,), 1)]:
        plan = ds.explain(x, *request)
        cells = plan.grids().partition("from rank b)")[2].split()
        drawn = [sum(cell.startswith(f"{rank}<") for cell in cells) for rank in range(3)]
        assert tuple(drawn) == plan.received_bytes


def test_each_new_plan_is_logged_once(caplog):
    logger = logging.getLogger("dtensor_strided")
    with fake_rank(0, 2) as world, caplog.at_level(logging.DEBUG, logger.name):
        for _ in range(2):
            x = world.place(world.numbered(22, 13), [Shard(0)])
            x.as_strided((22,), (13,), 5)
            x.as_strided((11,), (13,), 5)
    local, exchange = (r.getMessage() for r in caplog.records if r.name == logger.name)
    assert local.startswith("local view on mesh (2,): size (22,), stride (13,), offset 5")
    assert exchange.startswith("exchange on mesh (2,): size (11,), stride (13,), offset 5")


LOGGED_PROGRAM = """
import {}
import torch.distributed as dist
from torch.distributed.tensor import Shard, init_device_mesh, zeros
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
dtensor_strided.enable()
x = zeros(8, 6, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
for _ in range(2):
    x.as_strided((4, 6), (6, 1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["torch, dtensor_strided", "dtensor_strided, torch"])
def test_torch_logs_turns_the_log_on(imports, monkeypatch):
    """Torch imports every package that TORCH_LOGS names, in the middle of its own import."""
    monkeypatch.setenv("TORCH_LOGS", "+dtensor_strided")
    done = run_in_checkout([sys.executable, "-c", LOGGED_PROGRAM.format(imports)])
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("] exchange on mesh (2,): size (4, 6)") == 1
