"""Indexed writes give the plain tensor's values, and each rank writes only what it holds."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_strided as ds
from tests.harness import Collectives, assert_same, on_ranks

from .common import check_write, noting, replicating, scope, shardings

# On a tensor of size (4, 5, 2). Both few entries and more entries than a shard has rows.
LINEAR = [
    "x[T([3, 0])] = V(2, 5, 2)",
    "x[T([-1])] = V(2)",
    "x[:, T([4, -5, 2])] = V(4, 3, 1)",
    "x[:, T([[0], [4]]), T([1, 0])] = V(4, 2, 2)",
    "x[T([0, 3]), :, T([1, 1])] = V(2, 5)",
    "x[T([1, 1, 3])] = 7",
    "x[T([0])[:0]] = 7",
    "x.index_put_([T([3, 3, -1, 0]), T([4, 4, 4, 0])], V(4, 2), accumulate=True)",
    "x[T([True, False, False, True])] = V(5, 1)",
    "x[T([True, False, False, True])] = V(2, 5, 2)",
    "x[:, T([[True, False]] * 4 + [[False, True]])] = 0",
    "x[:, T([[True, False]] * 4 + [[False, True]])] = V(4, 5)",
    "x.index_add_(0, T([3]), V(1, 5, 2))",
    "x.index_add_(-2, T([4, 0, 4]), V(4, 3, 2), alpha=2)",
    "x.index_copy_(1, T([3]), V(4, 1, 2))",
    "x.index_copy_(0, T([3, 1, 0]), V(3, 5, 2))",
    "x.index_fill_(0, T([-1, 0]), 9)",
    "x.index_fill_(1, T(4), V(1)[0])",
    "x.scatter_(0, T([[[3, 0]] * 5]), V(1, 5, 2))",
    "x.scatter_(1, T([[[4], [0]]] * 3), V(4, 3, 2))",
    "x.scatter_(2, T([[[1]] * 5] * 4), 8)",
    "x.scatter_add_(1, T([[[4, 0], [4, 2]]] * 4), V(4, 2, 2))",
    "x.scatter_add_(2, T([[[1]] * 5] * 4), V(6, 7, 2))",
    "x.put_(T([[39, -40], [12, 39]]), V(4), accumulate=True)",
    "x.masked_fill_(T([True, False]), V(1)[0])",
    "x.masked_scatter_(T([[True], [False], [False], [False], [True]]), V(3, 6))",
]
REDUCING = [
    "x.index_reduce_(0, T([3, 3, 0]), V(3, 5, 2), 'prod')",
    "x.index_reduce_(1, T([4, 4]), V(4, 2, 2), 'mean', include_self=False)",
    "x.scatter_reduce_(0, T([[[3, 0]], [[3, 1]]]), V(2, 1, 2), 'amax', include_self=False)",
    "x.scatter_(1, T([[[4, 0]]] * 4), 3, reduce='multiply')",
]


class Waits(TorchDispatchMode):
    """Counts the ops for which a host would have to wait for its device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.count += func.overloadpacket.__name__ in ("nonzero", "_local_scalar_dense", "equal")
        return func(*args, **(kwargs or {}))


@on_ranks(3, 4, timeout=240)
def test_replicated_operands_are_written_with_no_message_and_no_wait(world):
    for mesh, placements in shardings(world, 3):
        for statement in LINEAR + REDUCING:
            sent = Collectives()
            check_write(world, statement, world.numbered(4, 5, 2), placements, mesh, sent)
            must_reduce = Partial() in placements and statement in REDUCING
            assert sent.count == 0 or must_reduce, (statement, placements, sent)
    for statement in LINEAR + REDUCING:
        waits = Waits()
        check_write(world, statement, world.numbered(4, 5, 2), [Shard(1)], during=waits)
        assert waits.count == 0, statement


@on_ranks(2)
def test_few_entries_in_a_long_shard(world):
    """Entries that repeat a row, or that belong to another rank, leave other rows bit for bit."""
    plain = world.numbered(41, 2)
    plain[[0, 21]] = torch.tensor([-0.0, torch.inf], dtype=plain.dtype, device=world.device)
    for statement in [
        "x.index_add_(0, T([40, 1, 40, 20, 1]), V(5, 2))",
        "x.index_reduce_(0, T([40, 1, 40, 20, 1]), V(5, 2), 'mean')",
        "x.index_reduce_(0, T([21, 0, 21]), V(3, 2), 'amin', include_self=False)",
        "x.index_put_([T([-1, 40, 0]), T([1, 1, 0])], V(3), accumulate=True)",
        "x.scatter_add_(0, T([[40, 3], [40, 22]]), V(2, 2))",
        "x[T([5, 30, 5])] = V(3, 2)" if world.device == "cpu" else "x[T([5, 30])] = V(2, 2)",
    ]:
        check_write(world, statement, plain, [Shard(0)])
    x = world.place(plain, [Shard(0)]).index_add_(0, torch.tensor([30]), plain[1:2])
    assert x.full_tensor()[[0, 21], 0].signbit().all()


@on_ranks(3)
def test_lists_and_plain_tensors_stand_for_replicas(world):
    for statement in [
        *LINEAR,
        "x[[1, -1]] = 0",
        "x[:, [0, 4], 1] = V(4, 2)",
        "x[range(1, 3), None, (0, 1)] = 3",
        "x[[True, False, True, False]] = 3",
        "x[[]] = 3",
        "x[T([3, 0]).cpu().numpy()] = 3",
        "x.index_add_(dim=0, index=T([0, 3]), source=V(2, 5, 2))",
    ]:
        plain = world.numbered(4, 5, 2)
        x = world.place(plain, [Shard(0)])
        with noting(statement):
            exec(statement, scope(world, x=plain))
            exec(statement, scope(world, x=x))
            assert_same(x, plain)


@on_ranks(3)
def test_operands_may_be_placed_in_any_way(world):
    plain, values = world.numbered(4, 5), -world.numbered(4, 2)
    index = torch.tensor([4, 0], device=world.device)
    grid, mask = index.expand(4, 2).contiguous(), plain % 10 < 2
    writes = [
        (lambda x, i, v: x.index_add_(1, i, v), index),
        (lambda x, i, v: x.__setitem__((slice(None), i), v), index),
        (lambda x, i, v: x.scatter_(1, i, v), grid),
        (lambda x, i, v: x.masked_scatter_(i, v), mask),
        (lambda x, i, v: x.__setitem__(i, 0), mask),
        (lambda x, i, v: x.__setitem__((i[:, 0], i[0]), v[0]), mask),
    ]
    for target in (Shard(0), Shard(1), Replicate(), Partial()):
        for of_values in (Shard(0), Shard(1), Partial()):
            for number, (write, where) in enumerate(writes):
                want, x = plain.clone(), world.place(plain, [target])
                write(want, where, values)
                with noting(number, target, of_values):
                    write(x, world.place(where, [Shard(0)]), world.place(values, [of_values]))
                    assert x.placements == (target,)
                    assert_same(x, want)


@on_ranks(2)
def test_operands_sharded_like_the_target_stay_where_they_are(world):
    for statement in [
        "x[x > 6] = 0",
        "x[x[:, 0] > 6] = V(3)",
        "x.index_add_(1, T([2, 2]), x[:, :2] * 2)",
        "x.scatter_add_(1, x.long() % 2, x * 2)",
    ]:
        sent = Collectives()
        check_write(world, statement, world.numbered(5, 3), [Shard(0)], during=sent)
        assert sent.count == 0, statement


@on_ranks(2)
def test_shares_of_every_kind(world):
    for kind in ("sum", "avg", "max", "min"):
        for statement in LINEAR[:1] + LINEAR[7:8] + LINEAR[12:] + REDUCING:
            check_write(world, statement, world.numbered(4, 5, 2), [Partial(kind)])
    whole_numbers = world.numbered(4, dtype=torch.int64)
    check_write(world, "x[T([1, 2])] = T([1, 3])", whole_numbers, [Partial()])


@on_ranks(3)
def test_bad_arguments_fail_on_every_rank_and_write_nothing(world):
    if world.device != "cpu":
        pytest.skip("an accelerator does not survive a bad index")
    plain = world.numbered(4, 6)
    for statement in [
        "x[T([4])] = 1",
        "x[:, T([-7])] = 1",
        "x[T([0, 1])] = V(3, 6)",
        "x[T([0, 1])] = V(2, 2)",
        "x[T([0, 1])] = V(2, 6).float()",
        "x[T([True, False])] = 1",
        "x[T([True, False, True, True])] = V(2, 6)",
        "x.index_add_(0, T([-1]), V(1, 6))",
        "x.index_add_(0, T([1]), V(1, 2))",
        "x.index_copy_(1, T([6]), V(4, 1))",
        "x.index_fill_(1, T([6]), 1)",
        "x.index_fill_(2, T([0]), 1)",
        "x.scatter_(1, T([[0], [0], [0], [6]]), 1)",
        "x.scatter_(1, T([[0]] * 5), 1)",
        "x.put_(T([24]), V(1))",
        "x.masked_scatter_(T([True]), V(23))",
    ]:
        with noting(statement), pytest.raises((IndexError, RuntimeError)):
            exec(statement, scope(world, x=plain.clone()))
        for placement in (Shard(0), Shard(1)):
            x = world.place(plain, [placement])
            with noting(statement, placement):
                with pytest.raises((IndexError, RuntimeError)):
                    exec(statement, replicating(world, world.mesh(), scope(world, x=x)))
                assert_same(x, plain)


@on_ranks(3)
@pytest.mark.parametrize("level", [{}, {"keep_sharded": True}, {"domain_parallel": True}], ids=str)
def test_writes_through_views_and_under_them(world, level):
    with ds.enable(**level):
        for statement in LINEAR[::3] + REDUCING[:1]:
            through = "base, x = x, x[1:5]; " + statement
            check_write(world, through, world.numbered(7, 5, 2), [Shard(0)])
        plain = world.numbered(7, 2)
        x = world.place(plain, [Shard(0)])
        rows = x[1:6]
        x[[2, 5]] = plain[[2, 5]] = -1
        assert_same(rows, plain[1:6])


@on_ranks(3)
def test_ranks_outside_the_mesh_do_nothing(world):
    for statement in LINEAR[::4] + REDUCING[:1] + ["x.cumsum_(0)", "x.fill_(T(2))"]:
        check_write(world, statement, world.numbered(4, 5, 2), [Shard(0)], world.mesh(2))


@pytest.mark.slow
@on_ranks(2)
def test_out_of_place_results_are_placed_as_on_stock_unless_domain_parallel(world):
    plain, mesh = world.numbered(4, 5, 2), world.mesh()
    calls = [s.replace("_(", "(", 1) for s in LINEAR + REDUCING if s.startswith("x.")]
    names = replicating(world, mesh, scope(world, x=world.place(plain, [Shard(1)])))
    ds.disable()
    on_stock = {}
    for call in calls:
        if not call.startswith(("x.put", "x.masked", "x.scatter_reduce")) and "reduce=" not in call:
            on_stock[call] = eval(call, names).placements
    for call in calls:
        want = eval(call, scope(world, x=plain))
        with noting(call), ds.enable():
            got = eval(call, names)
            assert call not in on_stock or got.placements == on_stock[call]
            assert_same(got, want)
        with noting(call), ds.enable(domain_parallel=True):
            with Collectives() as sent:
                got = eval(call, names)
            assert (got.placements, sent.count) == ((Shard(1),), 0)
            assert_same(got, want)
    assert_same(names["x"], plain)


@on_ranks(3)
def test_gradients_of_the_target_and_of_the_values(world):
    def gradients(statement, place):
        leaves = [place(world.numbered(4, 5, 2), Shard(0)).requires_grad_()]

        def values(*size):
            leaves.append(place(-world.numbered(*size) - 1, Replicate()).requires_grad_())
            return leaves[-1]

        names = scope(world, x=leaves[0] * 1, V=values)
        exec(statement, names)
        weights = place(world.numbered(4, 5, 2) % 7, Shard(0))
        return torch.autograd.grad(names["x"], leaves, weights)

    # Torch has no gradient for a source that is larger than its index, or for `reduce=`.
    larger = ("V(4, 3, 2))", "V(6, 7, 2))", "V(4), accumulate=True)")
    for statement in [s for s in LINEAR + REDUCING[:3] if not s.endswith(larger)]:
        wanted = gradients(statement, lambda plain, placement: plain)
        with noting(statement):
            got = gradients(statement, lambda plain, placement: world.place(plain, [placement]))
            for gradient, want in zip(got, wanted, strict=True):
                torch.testing.assert_close(gradient.full_tensor(), want)


@on_ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_write_sends_nothing(world, backend):
    def update(cache, position, new):
        cache.index_copy_(1, position, new)
        cache[:, position + 1] = new * 2
        cache[cache == 3] = 0
        return cache * 2

    compiled = torch.compile(update, backend=backend, fullgraph=True)
    plain, new = world.numbered(2, 9, 2), -world.numbered(2, 2, 2)
    cache = world.place(plain, [Shard(1)])
    for positions in ([0, 4], [7, 2]):
        position = torch.tensor(positions, device=world.device)
        with Collectives() as sent:
            got = compiled(cache, position, world.place(new, [Replicate()]))
        assert sent.count == 0
        assert_same(got, update(plain, position, new))
        assert_same(cache, plain)


@pytest.mark.slow
@on_ranks(2)
def test_a_compiled_write_with_dynamic_sizes_has_gradients(world):
    def update(x, index, new):
        return (x * 1).index_put_((index,), new, accumulate=True).index_add(0, index, new)

    compiled = torch.compile(update, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, positions in ((7, [6, 0, 6]), (9, [1, 8])):
        index = torch.tensor(positions, device=world.device)
        x, new = (world.numbered(n, 4).requires_grad_() for n in (rows, len(index)))
        placed = world.place(x, [Shard(0)]), *(world.place(t, [Replicate()]) for t in (index, new))
        got, want = compiled(*placed), update(x, index, new)
        assert_same(got, want)
        got.full_tensor().square().sum().backward(), want.square().sum().backward()
        assert_same(placed[0].grad, x.grad), assert_same(placed[2].grad, new.grad)


@on_ranks(2)
def test_a_static_cache_on_a_sharded_sequence(world):
    layer = pytest.importorskip("transformers.cache_utils").StaticLayer(max_cache_len=6)
    steps = world.numbered(1, 2, 5, 3).split([2, 2, 1], dim=2)
    layer.lazy_initialization(steps[0], steps[0])
    layer.keys, layer.values = (world.place(t, [Shard(2)]) for t in (layer.keys, layer.values))
    for step in steps:
        keys, values = layer.update(*(world.place(t, [Replicate()]) for t in (step, -step)))
    want = torch.nn.functional.pad(torch.cat(steps, 2), (0, 0, 0, 1))
    assert keys.placements == (Shard(2),)
    assert_same(keys, want), assert_same(values, -want)


@on_ranks(2)
def test_an_index_that_is_a_pending_count(world):
    for statement in ["x[(x[:, 0] >= 0).sum() - 1] = -1", "x[T([0]), (x[:, 0] >= 0).sum()] = -1"]:
        check_write(world, statement, world.numbered(4, 5), [Shard(0)])


@on_ranks(2)
def test_one_number_is_copied_into_a_vector_with_no_message(world):
    sent = Collectives()
    check_write(
        world, "x.index_copy_(0, T(3), V(1)[0])", world.numbered(5), [Shard(0)], during=sent
    )
    assert sent.count == 0
