"""`explain(view)`, for a view that has already been taken."""

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import dtensor_strided as ds
from tests.harness import Collectives, on_ranks


@on_ranks(2, 4)
def test_it_reports_what_a_refresh_moves(world):
    cases = [
        ("alias", lambda x: x),
        ("alias", lambda x: x.detach()),
        ("local view", lambda x: x.t()),
        ("local view", lambda x: x.unsqueeze(0)),
        ("exchange", lambda x: x[2:5]),
        ("exchange", lambda x: x[2:5].t()[1]),
        ("exchange", lambda x: x.unfold(0, 3, 1)),
        ("exchange", lambda x: x.unfold(0, 3, 1)[1:4]),
    ]
    plain = world.numbered(9, 4)
    for mesh in world.meshes():
        x = world.place(plain, [Shard(0)] * mesh.ndim, mesh)
        for kind, take in cases:
            view = take(x)
            x.add_(0)
            with Collectives() as refresh:
                view.clone()
            with Collectives() as explaining:
                plan = ds.explain(view)
            assert explaining.count == 0
            assert (plan.kind, plan.out_of_date) == (kind, False)
            assert plan.received_bytes[plan.ranks.index(world.rank)] == refresh.bytes_received
            assert plan.result.placements == view.placements
            assert plan.source.layout.size == plain.shape
            assert torch.equal(eval(plan.chain, {"x": plain}), take(plain))
            assert (plan.remedy is None) == (kind != "exchange")
            assert plan.grids() in str(plan)


@on_ranks(2, 4)
def test_the_remedy_makes_the_same_ops_local(world):
    cases = [
        ((8,), lambda x: x[::2]),
        ((8, 4), lambda x: x[1:]),
        ((8, 4), lambda x: x[4, 1]),
        ((8, 4), lambda x: x[1:, ::2]),
        ((8, 4), lambda x: x.view(-1)[4:].view(7, 4)),
    ]
    for mesh in world.meshes():
        for size, take in cases:
            placements = [Shard(m % len(size)) for m in range(mesh.ndim)]
            x = world.place(world.numbered(*size), placements, mesh)
            mended = x.redistribute(placements=ds.explain(take(x)).remedy)
            with Collectives() as sent:
                take(mended)
            assert sent.count == 0, (size, mended.placements)
    x = world.place(world.numbered(8, 4), [Shard(0)])
    assert ds.explain(x[1:]).remedy == (Shard(1),)


@on_ranks(2)
def test_it_says_when_a_view_is_out_of_date_and_leaves_it_so(world):
    x = world.place(world.numbered(8, 4), [Shard(0)])
    view = x[2:5]
    x.add_(1)
    if world.rank == 0:
        assert ds.explain(view).out_of_date
        assert "out of date" in str(ds.explain(view))
    assert "out of date" in repr(view)
    view.clone()
    assert not ds.explain(view).out_of_date


@on_ranks(2)
def test_views_to_other_dtypes_and_bad_arguments(world):
    x = world.place(world.numbered(8, 4), [Shard(0)])
    halves = ds.explain(x.view(torch.int32))
    assert (halves.received_bytes, halves.result.layout.size) == ((0, 0), (8, 8))
    assert "exchange" not in str(halves)
    reduced = ds.explain(world.place(world.numbered(8, 4), [Partial()]).view(torch.int64))
    assert (reduced.kind, reduced.received_bytes) == ("exchange", (256, 256))
    assert "exchange" in str(reduced)
    with pytest.raises(TypeError, match="both size and stride"):
        ds.explain(x, (2,))
