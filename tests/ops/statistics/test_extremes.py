"""`max` and its kind, where some ranks have nothing to reduce."""

import math

import pytest
import torch
from torch.distributed.tensor import Partial, Shard

import dtensor_strided as ds
from tests.cases import table
from tests.harness import on_ranks

from .common import LEVELS, Sent, assert_close, placings, random, strided, with_gradients

VALUES = {
    "max": lambda x: x.max(),
    "min": lambda x: x.min(),
    "amax": lambda x: x.amax((0, 2)),
    "amin": lambda x: x.amin(-1, keepdim=True),
    "aminmax": lambda x: tuple(x.aminmax()),
    "aminmax of a dim": lambda x: tuple(x.aminmax(dim=2)),
}
WITH_INDICES = {
    "max of a dim": lambda x: tuple(x.max(2)),
    "min of a dim": lambda x: tuple(x.min(0, keepdim=True)),
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: x.argmin(keepdim=True),
    "argmin of a dim": lambda x: x.argmin(2),
}
NORMS = {
    "infinity": lambda x: x.norm(math.inf),
    "minus infinity": lambda x: torch.linalg.vector_norm(x, -math.inf, dim=2),
    "negative": lambda x: torch.linalg.vector_norm(x, -2, dim=(0, 2), keepdim=True),
    "of a matrix": lambda x: torch.linalg.matrix_norm(x, math.inf),
    "dist": lambda x: x.dist(x * 3, math.inf),
}


@on_ranks(3)
@table("level", LEVELS)
def test_empty_shards(world, level):
    ds.enable(**level)
    check_all(world)


@pytest.mark.slow
@on_ranks(4)
def test_empty_shards_on_two_mesh_dims(world):
    ds.enable(domain_parallel=True)
    check_all(world)


@on_ranks(3)
@table("level", LEVELS)
def test_empty_shards_that_torch_makes_of_a_partial(world, level):
    ds.enable(**level)
    plain = random(world, 4, 2, 4)
    for name, extreme in (VALUES | WITH_INDICES | NORMS).items():
        for placements, shape in (([Partial()], (3,)), ([Shard(0), Partial()], (1, 3))):
            x = world.place(plain, placements, world.mesh(*shape))
            assert_close(extreme(x), extreme(plain), f"{name} {placements}")


def check_all(world):
    plain = random(world, 1, 4, 2, grad=True)
    for name, extreme in (VALUES | WITH_INDICES | NORMS).items():
        order = 0 if "arg" in name else 1
        want = with_gradients(extreme, [plain], order)
        for placements, mesh in placings(world):
            got = with_gradients(extreme, [world.place(plain, placements, mesh)], order)
            assert_close(got, want, f"{name} {placements}")


@on_ranks(3)
def test_windows_that_leave_the_last_rank_empty(world):
    windows = world.place(world.numbered(6), [Shard(0)]).unfold(0, 3, 1)
    found = windows.argmax(), windows.max(), windows.amin(), windows.norm(math.inf)
    assert [number.item() for number in found] == [11, 5, 0, 5]


@on_ranks(3)
def test_the_value_of_an_empty_shard_never_wins(world):
    lowest = torch.iinfo(torch.int64).min
    cases = [[-math.inf] * 2, [math.inf] * 2, [1.0, math.nan], [math.nan, 1.0], [lowest] * 2]
    tensors = [torch.tensor([[values]], device=world.device) for values in cases]
    for dtype in (torch.int8, torch.uint8, torch.bfloat16):
        tensors.append(torch.tensor([[[3, 7]]], dtype=dtype, device=world.device))
    for plain in tensors:
        x = world.place(plain, [Shard(2)])
        for name, extreme in (VALUES | WITH_INDICES).items():
            assert_close(extreme(x), extreme(plain), f"{name} {plain}")
    flags = torch.tensor([True, True], device=world.device)
    x = world.place(flags, [Shard(0)])
    assert_close([x.min(), *x.max(0), x.all()], [flags.min(), *flags.max(0), flags.all()])


@on_ranks(4)
def test_the_first_index_wins_a_tie(world):
    cases = [([Shard(1)], world.mesh()), ([Shard(1), Shard(0)], world.mesh(2, 2))]
    cases += [(strided(1), world.mesh(2, 2)), ([strided(1)[0]], world.mesh())]
    for _ in range(5):
        plain = (torch.rand(3, 16, device=world.device) > 0.8).double()
        for placements, mesh in cases:
            x = world.place(plain, placements, mesh)
            assert_close([x.argmax(), *x.max(1)], [plain.argmax(), *plain.max(1)], placements)


@on_ranks(3)
def test_full_shards_stay_pending_and_indices_gather_nothing(world):
    x = world.place(random(world, 2, 1000), [Shard(1)])
    with Sent() as sent:
        assert x.max().placements == (Partial("max"),)
        assert sent.count == 0
        x.max(1)
    assert sent.elements < 10


@on_ranks(3)
@table("level", LEVELS)
def test_clipping_gradients_by_their_largest_element(world, level):
    ds.enable(**level)
    plain = [random(world, 1, 4), random(world, 6)]
    placed = [world.place(t, [Shard(0)]) for t in plain]
    for foreach in (True, False):
        got, want = (
            torch.nn.utils.get_total_norm(t, math.inf, foreach=foreach) for t in (placed, plain)
        )
        assert_close(got, want)
    assert_close(torch._foreach_max(placed), torch._foreach_max(plain))


@on_ranks(3)
def test_out_arguments(world):
    plain = random(world, 3, 2)
    x = world.place(plain, [Shard(1)])
    calls = [
        lambda t, **out: torch.amax(t, 1, **out),
        lambda t, **out: torch.argmin(t, 1, **out),
        lambda t, **out: torch.max(t, 1, **out),
        lambda t, **out: torch.aminmax(t, dim=1, **out),
        lambda t, **out: torch.linalg.vector_norm(t, math.inf, 1, **out),
        lambda t, **out: torch.mean(t, 1, **out),
        lambda t, **out: torch.var(t, 1, **out),
    ]
    for at, call in enumerate(calls):
        want, like = call(plain), call(x)
        out = (
            tuple(map(torch.zeros_like, like))
            if isinstance(like, tuple)
            else torch.zeros_like(like)
        )
        call(x, out=out)
        assert_close(out, tuple(want) if isinstance(want, tuple) else want, at)


@on_ranks(3)
def test_no_elements_at_all_raises_on_every_rank(world):
    x = world.place(random(world, 0, 4), [Shard(1)])
    for extreme in (torch.max, torch.argmax, lambda t: t.amin(0)):
        with pytest.raises((RuntimeError, IndexError)):
            extreme(x)
