"""Exchanged views and index lists, used from several streams."""

import pytest
import torch
from torch.distributed.tensor import Shard

from dtensor_strided.runtime import cuda
from dtensor_strided.runtime.listing import IndexList
from tests.cuda.stand_ins import capture, faked, gpu
from tests.harness import assert_same, on_ranks


@pytest.fixture
def cpu(faked, world):
    if world is not None and not faked:
        pytest.skip("reads what the stand-ins recorded")


@on_ranks(2)
def test_each_stream_waits_for_the_last_that_used_a_view(world, cpu, monkeypatch):
    recorded = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, stream: recorded.append(stream))
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    with first:
        x = world.place(world.numbered(8, 4), [Shard(0)])
        view = x[2:6]
        x.add_(1)
        view * 2  # refreshes it
    assert first.waited_for == recorded == []
    with second:
        view * 2, view.to_local()
    assert second.waited_for == [first]
    with third:
        view.zero_()
    with second:
        x[:1].add_(1), x.add_(1)  # a later refresh reads all of this
    with first:
        view[1] * 2
    assert (third.waited_for, first.waited_for) == ([second], [second])
    assert recorded == [second, third, second, first]


@on_ranks(2)
def test_an_index_list_is_pinned_once_and_copied_once_for_each_stream(
    world, cpu, capture, monkeypatch
):
    pinned, copies = [], []

    def pin(tensor):
        pinned.append(tensor.detach())
        return pinned[-1]

    def copy(tensor, device, non_blocking):
        assert tensor is pinned[-1] and non_blocking
        copies.append(tensor.detach())
        return copies[-1]

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.Tensor, "to", copy)
    indices, like = IndexList(torch.arange(5)), torch.empty(0)
    with capture():
        captured = indices.beside(like)
        assert pinned[0] in cuda.current_capture().kept
    usual = indices.beside(like)
    assert usual is not captured  # which is empty until the graph is replayed
    assert indices.beside(like) is usual
    with torch.cuda.Stream():
        assert indices.beside(like) is not usual
    assert (len(pinned), len(copies)) == (1, 3)


@on_ranks(2)
def test_a_reader_does_not_overtake_a_refresh_on_a_slow_stream(gpu, world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    view, slow, quick = x.as_strided((7, 5), (3, 2), 1), torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(3):
        x.add_(1), plain.add_(1)
        torch.cuda.synchronize()
        with slow:
            torch.cuda._sleep(10**8)
            view * 1
        with quick:
            seen = view * 1
        torch.cuda.synchronize()
        assert_same(seen, plain.as_strided((7, 5), (3, 2), 1), geometry=False)


@on_ranks(2)
def test_no_exchange_waits_for_the_device(gpu, world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    x[2:6]  # NCCL makes its connections
    torch.cuda.set_sync_debug_mode("error")
    try:
        halo, irregular = x.unfold(0, 4, 1), x.as_strided((6, 4), (3, 5), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(halo, plain.unfold(0, 4, 1))
    assert_same(irregular, plain.as_strided((6, 4), (3, 5), 1))
