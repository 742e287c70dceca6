import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from dtensor_strided.runtime import cache
from tests.harness import assert_same, on_ranks


@on_ranks(2)
def test_plans_keep_no_tensor_or_mesh_alive(world):
    mesh = DeviceMesh.from_group(world.mesh().get_group(), world.device)
    x = DTensor.from_local(world.numbered(4, 6), mesh, [Shard(0)])
    x.as_strided((8,), (6,)), x.as_strided((5, 4), (5, 3)), x.unfold(1, 2, 1), x.unfold(0, 3, 1)
    references = [weakref.ref(mesh), weakref.ref(x._local_tensor)]
    del x, mesh
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@on_ranks(2)
def test_the_cache_and_the_memo_are_bounded(world, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_WEIGHT", 20)
    x = world.place(world.numbered(4, 100), [Shard(0)])
    for column in range(100):
        assert x.as_strided((4,), (100,), column).to_local()[0] == 200 * world.rank + column
    tables = [table for mesh in cache._by_mesh.values() for table in mesh.by_value.values()]
    assert sum(map(len, tables)) <= 21
    assert len(cache._plans) <= 20


@on_ranks(2)
def test_a_new_but_equal_spec_is_not_planned_again(world, monkeypatch):
    """Tensor parallelism makes such specs at every step, in `from_local` and `redistribute`."""
    plain = world.numbered(4, 6)
    fresh = lambda: DTensor.from_local(plain.chunk(2)[world.rank], world.mesh(), [Shard(0)])
    view = lambda t: t.view(4, 2, 3).transpose(1, 2).unfold(0, 2, 1)
    view(fresh())
    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_from_cache", lambda *_: pytest.fail("it missed the memo"))
        got = view(fresh())
    assert_same(got, view(plain))


@on_ranks(2)
def test_a_result_is_on_the_very_mesh_of_its_source(world):
    first = DeviceMesh.from_group(world.mesh().get_group(), world.device)
    DTensor.from_local(world.numbered(2, 6), first, [Shard(0)]).t()
    assert b"dtensor_strided" not in pickle.dumps(first)
    for mesh in (first, copy.copy(first), copy.deepcopy(first)):
        assert DTensor.from_local(world.numbered(2, 6), mesh, [Shard(0)]).t().device_mesh is mesh


@on_ranks(2)
def test_a_spec_edited_in_place_is_planned_anew(world):
    x = world.place(world.numbered(4, 4), [Shard(0)])
    assert x.t().placements == (Shard(1),)
    x._spec.placements, x._local_tensor = (Shard(1),), x._local_tensor.reshape(4, 2)
    x._spec.shard_order = x._spec.compute_default_shard_order(x.placements)
    assert x.t().placements == (Shard(0),)


@on_ranks(2)
def test_views_from_several_threads(world, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_WEIGHT", 30)  # so that it is emptied meanwhile
    plain = world.numbered(4, 40)
    x = world.place(plain, [Shard(0)])
    view = lambda t, k: t[:, k % 37 :].t().as_strided((4, 3), (40, 1))
    with ThreadPoolExecutor(4) as pool:
        views = list(pool.map(lambda k: view(x, k), range(400)))
    for k, got in enumerate(views):
        assert torch.equal(got.to_local(), view(plain, k).chunk(2)[world.rank])
    assert_same(views[-1], view(plain, 399))
