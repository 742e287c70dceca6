import warnings

import pytest
from torch.distributed.tensor import Shard
from torch.distributed.tensor._utils import ExplicitRedistributionContext

import dtensor_strided as ds
from tests.harness import Collectives, assert_same, on_ranks


@on_ranks(2)
def test_raise_names_the_cause_and_a_remedy_that_works(world):
    x = world.place(world.numbered(6, 4), [Shard(0)])
    moved = x.redistribute(placements=[Shard(1)])
    with ds.enable(communication="raise"), Collectives() as sent:
        with pytest.raises(ds.StridedError) as error:
            x[2:5]
        x[:, 1:], moved[2:5]
    assert sent.count == 0
    for part in ("96 bytes", "dim 0 sharded", "mesh dim 0", "placements=[Shard(dim=1)]"):
        assert part in str(error.value)


@on_ranks(2)
def test_raise_governs_refreshes_writes_and_gradients(world):
    plain = world.numbered(6, 4)
    x, leaf = world.place(plain, [Shard(0)]), world.place(plain, [Shard(0)]).requires_grad_()
    shifted, windows = x.as_strided((5, 4), (4, 1), 4), leaf.unfold(0, 2, 1)
    with ds.enable(communication="raise"):
        with pytest.raises(ds.StridedError):
            shifted.zero_()
        with pytest.raises(ds.StridedError):
            windows.backward(windows.detach() * 1)
        x[1] = plain[1] = -1  # which needs no message
        with pytest.raises(ds.StridedError):
            shifted + 1
    assert_same(x, plain)
    assert_same(shifted, plain[1:])


@on_ranks(2)
def test_warn_warns_once_per_call_site(world):
    x = world.place(world.numbered(6, 4), [Shard(0)])
    with ds.enable(communication="warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for stop in (4, 5, 6):
            x[2:stop]
        x.unfold(0, 3, 1)
    assert [w.filename for w in caught] == [__file__] * 2
    assert "64 bytes" in str(caught[0].message)


@on_ranks(2)
def test_torchs_explicit_redistribution_context(world):
    x = world.place(world.numbered(6, 4), [Shard(0)])
    with ExplicitRedistributionContext(), Collectives() as sent:
        x.as_strided((6,), (4,))
        with pytest.raises(RuntimeError, match="bytes between ranks"):
            x.unfold(0, 3, 1)
    assert sent.count == 0
