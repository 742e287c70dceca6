"""In-place and out= ops keep their targets, whether or not torch has a rule that does."""

import pytest
import torch
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.experimental import implicit_replication

import dtensor_strided as ds
from tests.harness import Collectives, assert_same, on_ranks

from .common import check_write, noting, scope, shardings

LEVELS = [{}, {"keep_sharded": True}, {"domain_parallel": True}]

# On a tensor of size (4, 4).
STATEMENTS = [
    "x.cumsum_(0)",
    "x.tril_(1)",
    "x.clamp_(3, 9)",
    "x.add_(1)",
    "x.mul_(x.t() + 0)",
    "x.addmm_(V(4, 2), V(2, 4))",
    "x.copy_(V(4).long())",
    "torch.mm(V(4, 2), V(2, 4), out=x)",
    "torch.mm(x.t() + 0, x + 0, out=x)",
    "torch.sum(V(3, 4, 4).float(), 0, out=x)",
    "torch.cat([V(1, 4), V(3, 4)], out=x)",
    "torch.sort(-x, 0, out=(x, x.long()))",
    "torch.index_add(V(4, 4), 0, T([3]), V(1, 4), out=x)",
    "torch._foreach_maximum_([x], [V(4, 4) + 20])",
]


@on_ranks(3, 4)
def test_targets_keep_their_placements_and_memory(world):
    plain = world.numbered(4, 4)
    others = [(world.mesh(2), [Partial()]), (world.mesh(), [Replicate()])] * (world.size < 4)
    for mesh, placements in shardings(world, 2)[::2] + others:
        for statement in STATEMENTS:
            check_write(world, statement, plain, placements, mesh)


@on_ranks(2)
def test_what_torch_cached_for_one_out_is_not_used_for_another(world):
    plain = world.numbered(4, 4)
    for statement in [
        "torch.mm(V(4, 2), V(2, 4), out=x)",
        "torch.add(V(4, 4), 1, out=x)",
        "torch.cumsum(V(4, 4), 0, out=x)",
        "torch.sum(V(3, 4, 4), 0, out=x)",
        "torch.tril(V(4, 4), out=x)",
        "torch.max(V(3, 4, 4), 0, out=(x, x.long()))",
    ]:
        for placement in (Replicate(), Shard(0), Shard(1), Replicate()):
            check_write(world, statement, plain, [placement])


@on_ranks(2, 3)
def test_a_target_with_fewer_rows_than_ranks_is_updated_with_no_message(world):
    for statement in ["x.add_(V(1, 2), alpha=3)", "x.copy_(V(2))", "x.lerp_(V(1, 1), V(1, 2))"]:
        sent = Collectives()
        check_write(world, statement, world.numbered(1, 2), [Shard(0)], during=sent)
        assert sent.count == 0, statement
    check_write(world, "torch._foreach_add_([x], [V(1, 2)])", world.numbered(1, 2), [Shard(0)])


@on_ranks(2, 3)
@pytest.mark.parametrize("level", LEVELS, ids=str)
def test_item_assignment_at_every_position(world, level):
    with ds.enable(**level):
        for t in range(8):
            statement = f"x[:, :, {t}:{t + 1}] = V(1, 2, 1, 4)"
            check_write(world, statement, world.numbered(1, 2, 8, 4), [Shard(2)])
        for statement in [
            "x[:1] = x[-2:-1]",
            "x[-1:] += x[:1]",
            "torch.mm(V(4, 2), V(2, 3), out=x[1:5])",
            "torch.kron(V(2, 1), V(2, 3), out=x[1:5])",
            "x[1:].cumsum_(0)",
            "torch.as_strided_copy(x[3:], (2, 3), (7, 1), 1, out=x[5:])",
        ]:
            check_write(world, statement, world.numbered(7, 3), [Shard(0)])


@on_ranks(2)
def test_whole_numbers_are_not_divided_into_shares(world):
    plain = world.numbered(3, dtype=torch.int64)
    for statement in ["x.add_(T([1, 3, 5]))", "x.copy_(T([1, 3, 5]))", "x[1:] = T([1, 3])"]:
        check_write(world, statement, plain, [Partial()])


@on_ranks(2)
def test_a_random_fill_gives_each_rank_other_numbers(world):
    x = world.place(world.numbered(6), [Shard(0)])
    assert len(x.random_().full_tensor().unique()) == 6


@on_ranks(3)
def test_bad_calls_fail_on_every_rank_and_write_nothing(world):
    plain = world.numbered(2, 4, dtype=torch.int64)
    x = world.place(plain, [Shard(0)])
    other = world.place(world.numbered(4, 4), [Replicate()])
    for number, call in enumerate(
        [
            lambda: x.add_(other),
            lambda: x.add_(other[:2]),
            lambda: torch.mm(other.long(), other.long(), out=x),
            lambda: torch.mm(other[:2], other, out=x),
            lambda: torch.neg(other.long(), out=x),
            lambda: x.copy_(world.place(plain, [Replicate()], world.mesh(3, 1)["dim1"])),
        ]
    ):
        with noting(number):
            with pytest.raises((RuntimeError, ValueError)):
                call()
            assert_same(x, plain)


@on_ranks(2)
def test_writes_that_torch_can_run_stay_on_its_fast_path(world):
    x = world.place(world.numbered(4, 4), [Shard(0)])
    index = world.place(torch.tensor([1], device=world.device), [Replicate()])
    y, column = x * 2, x[:, :1] * 2

    def write():
        x.add_(y), torch.mul(y, 2, out=x), torch._foreach_add_([x], [y])
        x.index_fill_(1, index, 0), x.index_add_(1, index, column)
        x[:, index] = column

    write(), write()
    _, misses = torch._C._get_DTensor_sharding_propagator_cache_stats()
    write()
    assert torch._C._get_DTensor_sharding_propagator_cache_stats()[1] == misses


@on_ranks(2)
def test_what_torch_cached_while_the_package_was_off_is_forgotten(world):
    ds.disable()
    index, one = (world.place(world.numbered(1, dtype=torch.int64), [Replicate()]),) * 2
    for _ in range(2):
        world.place(world.numbered(6, dtype=torch.int64), [Shard(0)]).index_add_(0, index, one)
    with ds.enable():
        plain = world.numbered(6, dtype=torch.int64)
        check_write(world, "x.index_add_(0, T([4]), T([1]))", plain, [Shard(0)])


@on_ranks(2, 3)
def test_a_scatter_into_shares_is_exact(world):
    plain, values = world.numbered(4, dtype=torch.int64), world.numbered(2, dtype=torch.int64) + 7
    want, replica = plain.slice_scatter(values, 0, 1, 3), world.place(values, [Replicate()])
    factor = plain if world.rank == 1 else torch.ones_like(plain)
    product = DTensor.from_local(factor, world.mesh(), [Partial("product")])
    for x in (world.place(plain, [Partial()]), product):
        assert_same(x.slice_scatter(replica, 0, 1, 3), want)


@on_ranks(2)
def test_a_pending_norm_can_be_clamped(world):
    plain = world.numbered(4, 3)
    norms = world.place(plain, [Shard(0)]).norm(dim=0).clamp_min_(12)
    torch.testing.assert_close(norms.full_tensor(), plain.norm(dim=0).clamp_min_(12))
    with pytest.raises(ds.StridedError, match="cannot hold"):
        norms.sub_(99)


@on_ranks(2)
def test_pending_rows_of_an_embedding_survive_a_refused_write(world):
    table, ids = world.numbered(4, 3), torch.tensor([3, 0], device=world.device)
    rows = torch.embedding(world.place(table, [Shard(0)]), world.place(ids, [Replicate()]))
    with pytest.raises(ds.StridedError, match="redistribute it first"):
        rows.cumsum_(0)
    assert_same(rows, table[ids])


@on_ranks(2)
def test_writes_in_inference_mode(world):
    with torch.inference_mode():
        for statement in ["x[T([3, 0])] = 5", "x[x > 6] = 0", "x.cumsum_(0)", "x[1:].square_()"]:
            check_write(world, statement, world.numbered(4, 3), [Shard(0)])


@on_ranks(2)
def test_an_empty_out_takes_the_size_of_the_result(world):
    plain = world.numbered(4, 3)
    x = world.place(plain, [Shard(0)])
    for call in (
        torch.neg,
        torch.tril,
        lambda t, **out: torch.renorm(t, 1, 0, 99, **out),
        lambda t, **out: torch.kron(t, t, **out),
        lambda t, **out: torch.eye(4, **out or {"dtype": t.dtype, "device": t.device}),
    ):
        out = world.place(plain[0, :0], [Replicate()])
        assert call(x, out=out) is out
        assert_same(out, call(plain))
        assert_same(out[1:3], call(plain)[1:3])


@on_ranks(2)
def test_each_entry_of_a_foreach_op_sees_the_writes_before_it(world):
    plain = world.numbered(4, 2)
    check_write(world, "torch._foreach_add_([x, x], 2)", plain, [Partial()])
    check_write(world, "torch._foreach_mul_([x, x, x], [V(2), x, V(2)])", plain[:1], [Shard(0)])


@on_ranks(2)
def test_one_row_among_the_entries_of_a_foreach_op_moves_none_of_them(world):
    plain = [world.numbered(4, 2), world.numbered(1, 2), world.numbered(3, 2)]
    meshes = [world.mesh(), world.mesh(), world.mesh(2, 1)["dim0"]]
    targets, steps = (
        [world.place(t, [placement], mesh) for t, mesh in zip(plain, meshes, strict=True)]
        for placement in (Shard(0), Replicate())
    )
    with Collectives() as sent:
        torch._foreach_addcmul_(targets, steps, steps, [1, 2, 3])
        torch._foreach_lerp_(targets, steps, 0.5)
    assert sent.count == 0
    for factor, (target, start) in enumerate(zip(targets, plain, strict=True), 1):
        assert_same(target, start + factor * start * start / 2)


@on_ranks(2)
def test_shares_are_not_rounded_or_mistaken_for_another_kind(world):
    plain = world.numbered(2, 2, dtype=torch.int64)
    check_write(world, "x.addmm_(T([[1], [3]]), T([[5, 7]]))", plain, [Partial()])
    share = world.numbered(2, 2) + 0.75
    pending = DTensor.from_local(share, world.mesh(), [Partial()])
    for source in (pending, world.place(2 * share, [Replicate()])):
        for target, kind in ((plain, "sum"), (share, "max"), (share, "avg")):
            x, y = (world.place(target.clone(), [Partial(kind)]) for _ in range(2))
            x.copy_(source), torch._foreach_copy_([y], [source])
            assert_same(x, (2 * share).to(x.dtype)), assert_same(y, (2 * share).to(y.dtype))


@on_ranks(2)
def test_one_rank_holds_what_is_written_to_a_pending_xor(world):
    x = DTensor.from_local(world.numbered(2, dtype=torch.int64), world.mesh(), [Partial("bxor")])
    x[[1]] = 5
    assert x.to_local()[1] == (5, 0)[world.rank]


@on_ranks(2)
def test_composite_writes_in_inference_mode(world):
    with torch.inference_mode():
        for statement, placement in [
            ("x.true_divide_(V(1, 2))", Shard(0)),
            ("torch.matmul(x + 0, V(2, 2), out=x)", Shard(0)),
            ("x.square_()", Partial()),
        ]:
            check_write(world, statement, world.numbered(1, 2), [placement])


@on_ranks(2, 3)
def test_operands_are_cut_by_group_rank_on_a_mesh_that_is_out_of_order(world):
    mesh = DeviceMesh(world.device, [1, 0, 2][: world.size])
    plain = world.numbered(2 * world.size, 2)
    x = distribute_tensor(plain.clone(), mesh, [Shard(0)])
    for statement in [
        "x.cumsum_(0)",
        "x.index_add_(1, T([1]), V(len(x), 1))",
        "x[T(range(len(x))) == 0] = 99",
    ]:
        for target in (plain, x):
            exec(statement, scope(world, x=target))
        assert torch.equal(x.full_tensor(), plain), statement


@on_ranks(2)
def test_the_scalars_of_a_foreach_op_may_be_a_tensor(world):
    statement = "torch._foreach_addcmul_([x, x], [V(1)] * 2, [V(1)] * 2, torch.tensor([2.0, 3.0]))"
    check_write(world, statement, world.numbered(1), [Shard(0)], during=implicit_replication())


@on_ranks(2)
def test_a_fused_optimizer_that_torch_has_no_rule_for_sends_nothing(world):
    plain = [world.numbered(3, 2), world.numbered(1, 2)]
    sharded = [world.place(t.clone(), [Shard(0)]) for t in plain]
    with Collectives() as sent:
        for weights in (plain, sharded):
            optimizer = torch.optim.SGD(weights, lr=0.5, momentum=0.5, fused=True)
            for weight in weights:
                weight.grad = weight + 1
            optimizer.step(), optimizer.step()
    assert sent.count == 0
    for got, want in zip(sharded, plain, strict=True):
        assert_same(got, want)
