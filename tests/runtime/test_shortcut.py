"""A plain halo skips the general way of running a program, which no other rank can tell."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from dtensor_strided.runtime import steps, transport
from dtensor_strided.runtime.shortcut import Shortcut
from tests.harness import assert_same, on_ranks


def stencil_step(t):
    t[1:-1] += 0.5 * (t[2:] + t[:-2] - 2 * t[1:-1])


@on_ranks(2, 3)
def test_a_halo_needs_no_general_steps(world, monkeypatch):
    ds.enable(keep_sharded=True)
    plain = world.numbered(24, 3).square()
    x = world.place(plain, [Shard(0)])
    with monkeypatch.context() as patch:
        if world.rank == 0:  # the last rank's windows may need no buffer
            patch.setattr(steps, "run", None)
        windows = x.unfold(0, 3, 1)
    assert_same(windows, plain.unfold(0, 3, 1))
    for t in (x, plain, x, plain):
        stencil_step(t)
    assert_same(x, plain)


@on_ranks(2, 3)
def test_both_ways_send_the_same_messages_in_the_same_order(world, monkeypatch):
    ds.enable(keep_sharded=True)
    start, sent = transport.start, []

    def noting_start(route, hop, messages, tag, like):
        sent[-1] += [(hop, tag, out, peer, data.shape) for out, peer, data in messages]
        return start(route, hop, messages, tag, like)

    monkeypatch.setattr(transport, "start", noting_start)
    for try_run in (Shortcut.try_run, lambda *_: False):
        monkeypatch.setattr(Shortcut, "try_run", try_run)
        sent.append([])
        x = world.place(world.numbered(24, 3), [Shard(0)])
        stencil_step(x)
        x.unfold(0, 5, 1)
    assert sent[0] and sent[0] == sent[1]


@on_ranks(2, 3)
@pytest.mark.parametrize("memory", ["offset", "column-major", "gaps"])
def test_ranks_with_other_memory_pair_up_with_it(world, monkeypatch, memory):
    ds.enable(keep_sharded=True)
    plain = world.numbered(11, 3).square()
    local = world.place(plain, [Shard(0)]).to_local()
    if world.rank == 1:
        stride = {"offset": (3, 1), "column-major": (1, len(local)), "gaps": (6, 2)}[memory]
        local = local.new_zeros(99).as_strided(local.shape, stride, 5).copy_(local)
    mesh = world.mesh(world.size)
    x = DTensor.from_local(local, mesh, [Shard(0)], shape=plain.shape, stride=plain.stride())
    for t in (x, plain, x, plain):
        stencil_step(t)
    try_run, taken = Shortcut.try_run, []
    monkeypatch.setattr(Shortcut, "try_run", lambda *a: taken.append(try_run(*a)) or taken[-1])
    assert_same(x.unfold(0, 3, 1), plain.unfold(0, 3, 1))
    if world.rank == 0:
        assert taken == [True]
    elif world.rank == 1 and memory != "offset":
        assert not any(taken)


@on_ranks(2)
def test_a_failed_copy_still_delivers_to_the_other_rank(world, monkeypatch):
    plain = world.numbered(6, 4)
    x = world.place(plain, [Shard(0)])
    x[2:5]
    x.add_(1), plain.add_(1)
    if world.rank == 0:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(torch.Tensor, "copy_", lambda *_: 1 / 0)
            x[2:5]
    else:
        assert torch.equal(x[2:5].to_local(), plain[2:5])
    x.add_(1)
    assert_same(x[2:5], (plain + 1)[2:5])
