"""Only a write that overlaps a view makes it out of date."""

import gc

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import local_map

import dtensor_strided as ds
from tests.cases import table
from tests.harness import Collectives, assert_same, on_ranks

DISJOINT = {
    "chunks": (lambda t: t.t().chunk(2, -1)[1], lambda t: t.t().chunk(2, -1)[0].mul_(0.5)),
    "a column": (lambda t: t[2:5, 1:], lambda t: t[:, 0].zero_()),
    "interleaved": (lambda t: t[::2], lambda t: t[1::2].neg_()),
    "off the diagonal": (lambda t: t.diagonal(), lambda t: t.diagonal(1).fill_(7)),
    "part of a view": (lambda t: t[2:6][:, 2:], lambda t: t[:, :2].add_(1)),
    "half of each element": (lambda t: t[2:6, :2], lambda t: t.view(torch.int32)[:, 4:].zero_()),
    "item assignment": (lambda t: t[3:5], lambda t: t.__setitem__(slice(5, None), 0)),
}


def silently(action):
    with Collectives() as sent:
        result = action()
    assert sent.count == 0
    return result


def whole_local(view):
    """The values of a view whose `to_local()` must not raise."""
    local = silently(view.to_local)
    return local if view.placements == (Replicate(),) else view.full_tensor()


@on_ranks(2, 3)
@table("case", DISJOINT)
def test_a_write_elsewhere_leaves_a_view_current(world, case):
    take, write = case
    for keep_sharded in (False, True):
        plain = world.numbered(8, 4)
        x = world.place(plain, [Shard(0)])
        with ds.enable(keep_sharded=keep_sharded):
            view = take(x)
            write(x), write(plain)
            assert torch.equal(whole_local(view), take(plain))
            x[3, 3] = x[4, 1] = x[4, 2] = plain[3, 3] = plain[4, 1] = plain[4, 2] = -9
            assert_same(view, take(plain))


@on_ranks(2)
def test_many_writes_are_remembered_in_bounded_memory(world):
    plain = world.numbered(4, 200)
    x = world.place(plain, [Shard(0)])
    rows, far = x[1:3, :100], x[1:3, 199]
    for column in range(199):
        x[:, column].add_(column), plain[:, column].add_(column)
    assert torch.equal(whole_local(far), plain[1:3, 199])
    for column in range(100):  # in no order that could be summed up
        x[:, column**2 % 199].neg_(), plain[:, column**2 % 199].neg_()
        assert len(rows._tie.stale) <= 32
    assert_same(rows, plain[1:3, :100])


@on_ranks(2)
def test_a_hook_that_clamps_one_gradient_of_a_cat(world):
    def gradients(a, b, weights):
        first, second = a * 1, (b.to_local() if isinstance(b, DTensor) else b) * 1
        if isinstance(b, DTensor):
            second = DTensor.from_local(second, b.device_mesh, b.placements)
        first.register_hook(lambda grad: grad.clamp_(max=3))
        joined = torch.cat([second, first]) * weights
        joined.backward(torch.ones_like(joined))
        return a.grad, b.grad

    plain = [world.numbered(4, 2).requires_grad_() for _ in "ab"] + [world.numbered(8, 2)]
    got = gradients(*(world.place(t, [Shard(0)]) for t in plain))
    for grad, expected in zip(got, gradients(*plain), strict=True):
        assert_same(grad, expected, geometry=False)


@on_ranks(2)
@pytest.mark.parametrize("options", [{}, {"foreach": True}], ids=str)
def test_an_optimizer_over_chunks_sends_nothing(world, options):
    plain = world.numbered(9, 4)
    x = world.place(plain, [Shard(0)])
    for t in (x, plain):
        parameters = [torch.nn.Parameter(chunk) for chunk in t.chunk(3)]
        optimizer = torch.optim.AdamW(parameters, lr=0.5, **options)
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
            # Torch 2.16 shards such chunks by column, and then each write must be sent.
            is_replicated = t is x and parameters[0].placements == (Replicate(),)
            silently(optimizer.step) if is_replicated else optimizer.step()
    assert_same(x, plain)


@on_ranks(2)
def test_foreach_over_many_rows_sends_nothing(world):
    plain = world.numbered(100)
    x = world.place(plain, [Shard(0)])
    for cut in (lambda: x.split(1), lambda: [x[at : at + 1] for at in range(100)]):
        rows = cut()
        for _ in range(2):
            silently(lambda: torch._foreach_add_(rows, 1))  # noqa: B023
            plain.add_(1)
    assert_same(x, plain)


@on_ranks(2)
def test_where_every_rank_makes_the_call_a_view_is_refreshed(world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    view, seen = x[2:6], []
    x.add_(1)
    doubled = local_map(lambda local: local * 2, out_placements=list(view.placements))(view)
    assert_same(doubled, (plain[2:6] + 1) * 2)

    x.add_(1)
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: seen.append(view.to_local().clone()))
    (leaf * 2).backward()
    assert torch.equal(seen[0], view.to_local())
    assert_same(view, (plain + 2)[2:6])


@on_ranks(2)
def test_a_tensor_from_before_a_freeze_and_enable_is_a_root(world):
    plain = world.numbered(6, 4)
    ds.disable()
    tensors = [world.place(plain, [Shard(0)], ragged=True) for _ in range(4)]
    gc.freeze()
    try:
        ds.enable()
        assert_same(tensors[0].as_strided((2, 3), (9, 1), 2), plain.as_strided((2, 3), (9, 1), 2))
        assert_same(tensors[1][2:5], plain[2:5])
        assert tensors[2].storage_offset() == 0
        assert_same(tensors[3].fill_diagonal_(-1, wrap=True), plain.fill_diagonal_(-1, wrap=True))
    finally:
        gc.unfreeze()


class Mine(DTensor):
    pass


class MineWithFunction(DTensor):
    __torch_function__ = classmethod(torch.Tensor.__torch_function__.__func__)


@on_ranks(2)
@pytest.mark.parametrize("cls", [Mine, MineWithFunction])
def test_a_users_subclass_mixes_with_an_exchanged_view(world, cls):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    view, ones = x[2:6], world.place(torch.ones_like(plain[2:6]), [Replicate()])
    mine = cls(ones.to_local(), ones._spec, requires_grad=False)
    for result in (lambda: view + mine, lambda: mine + view):
        x.add_(1), plain.add_(1)
        assert_same(result(), plain[2:6] + 1, geometry=False)
    view.add_(mine), plain[2:6].add_(1)
    torch.add(mine, mine, out=x[1:5]), plain[1:5].fill_(2)
    assert_same(x, plain)
