"""Tests that go wrong on purpose. test_harness.py runs them, in order, and reads the report."""

import resource
import signal
import threading

import pytest
import torch.distributed as dist

from tests.harness import on_ranks

seen_on_this_rank = []


def wait_for_ever():
    threading.Event().wait()


@on_ranks(2, timeout=600)
def test_fails_while_its_peer_waits(world):
    if world.rank == 1:
        print("said before failing")
        assert [world.rank, 2] == [1, 3]
    dist.barrier()


@on_ranks(2)
def test_passes(world):
    seen_on_this_rank.append(world.rank)
    assert dist.get_world_size() == 2


@on_ranks(2)
def test_reuses_the_ranks(world):
    assert seen_on_this_rank == [world.rank]


@on_ranks(2, timeout=600)
def test_crashes(world):
    if world.rank == 1:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    dist.barrier()


@on_ranks(2, timeout=2)
def test_hangs(world):
    if world.rank == 1:
        wait_for_ever()


@on_ranks(2)
def test_does_not_raise(world):
    with pytest.raises(ZeroDivisionError):
        divmod(1, world.rank)


@on_ranks(2)
def test_skips(world):
    pytest.skip("not today")


@on_ranks(2)
@pytest.mark.xfail(raises=ZeroDivisionError)
def test_fails_as_expected(world):
    divmod(1, world.rank)


@on_ranks(2)
@pytest.mark.xfail(strict=True)
def test_passes_unexpectedly(world):
    assert world.size == 2


@on_ranks(2)
def test_passes_after_all_that(world):
    ranks = [None, None]
    dist.all_gather_object(ranks, world.rank)
    assert ranks == [0, 1]
