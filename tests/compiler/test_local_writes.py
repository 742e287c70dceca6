"""Writes into `to_local()` inside a compiled function."""

import pytest
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from launch.fuzzing.names import rewrapped
from tests.harness import assert_same, on_ranks

from .common import backends, compiled


def local(t):
    return t.to_local() if isinstance(t, DTensor) else t


def into_an_exchanged_view(x):
    local(x[2:]).t().mul_(-3)
    return x * 1


def behind_an_exchanged_view(x):
    view = x[1:5]
    local(x[:, 1:]).mul_(2)
    return view.clamp_(min=-1) * 1


def through_another_root(x):
    view = x[1:5]
    rewrapped(x).t().mul_(2)
    return view * 1


def through_a_root_over_a_view(x):
    sibling = x[1:5]
    rewrapped(x[2:]).mul_(-3)
    return sibling * 1


PROGRAMS = [
    into_an_exchanged_view,
    behind_an_exchanged_view,
    through_another_root,
    through_a_root_over_a_view,
]


@on_ranks(2)
@pytest.mark.parametrize("keep_sharded", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_they_reach_the_base_and_its_views(world, program, keep_sharded):
    plain = world.numbered(6, 4)
    x = world.place(plain, [Shard(0)])
    with ds.enable(keep_sharded=keep_sharded):
        held = x[2:]
        assert_same(compiled(program)(x), program(plain))
        assert_same(x, plain)
        assert_same(held, plain[2:])


@on_ranks(2)
@backends
def test_an_input_may_be_another_root_over_the_same_memory(world, backend):
    for take in (lambda t: t, lambda t: t[2:]):
        plain, double = world.numbered(6, 4), compiled(lambda t: t.mul_(2) + 1, backend)
        x = world.place(plain, [Shard(0)])
        with ds.enable(keep_sharded=True):
            held = x[1:5]
            assert_same(double(rewrapped(take(x))), take(plain).mul_(2) + 1)
            assert_same(x, plain)
            assert_same(held, plain[1:5])


@on_ranks(2)
def test_a_copy_that_an_earlier_write_makes_needless(world):
    def program(x):
        local(x.mul_(-2).view(-1)).mul_(-3)

    plain = world.numbered(4, 3)
    with_gaps = plain.new_zeros(2, 4)[:, 1:].copy_(plain.chunk(2)[world.rank])
    x = DTensor.from_local(with_gaps, world.mesh(), [Shard(0)], shape=(4, 3), stride=(3, 1))
    with ds.enable(keep_sharded=True):
        compiled(program)(x), program(plain)
    assert_same(x, plain)
