"""`traffic()`: the rows, the lines that they name, and the limit."""

import inspect
import json
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._higher_order_ops.wrap import InductorCompiledCallable, inductor_compiled_code
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._debug_mode import DebugMode
from torch.utils.checkpoint import checkpoint

import dtensor_strided as ds
from tests.harness import Collectives, assert_same, on_ranks

ROW = 4 * 8  # bytes in a row of `rows`

pytestmark = pytest.mark.filterwarnings("ignore:Error detected in")


def rows(world, count=8, placements=None, mesh=None):
    return world.place(world.numbered(count, 4), placements or [Shard(0)], mesh)


def here():
    return inspect.currentframe().f_back.f_lineno


def summary(seen):
    return [(row.line, row.op, row.kind, row.calls, row.bytes) for row in seen.rows]


@on_ranks(2)
def test_torchs_own_collectives_are_seen_with_the_package_disabled(world):
    ds.disable()
    x, shares = rows(world), rows(world, 2, [Partial()])
    with ds.traffic() as seen:
        for _ in range(3):
            _, sliced = x[1:], here()
        _, reduced = shares.relu(), here()
        _, gathered = x.full_tensor(), here()
        x + x
    assert summary(seen) == [
        (sliced, "slice", "gather", 3, 3 * 4 * ROW),
        (gathered, "full_tensor", "gather", 1, 4 * ROW),
        (reduced, "relu", "reduction", 1, seen.rows[2].bytes),
    ]
    assert seen.rows[2].bytes in (ROW, 2 * ROW)  # torch may scatter the sum, or replicate it
    assert (seen.rows[1].before, seen.rows[1].after) == ("S(0)", "R")
    assert (seen.calls, seen.bytes) == (5, sum(row.bytes for row in seen.rows))
    assert json.loads(json.dumps(seen.rows[1]._asdict()))["file"] == __file__
    table = [line.split() for line in str(seen).splitlines()]
    assert table[2] == f"test_traffic.py:{gathered} full_tensor S(0) -> R gather 1 128".split()
    assert not ds.is_enabled()
    assert not torch.is_anomaly_enabled()


@on_ranks(2, 3)
def test_halos_gathers_and_refreshes_are_told_apart(world):
    x = rows(world, 4 * world.size)
    with Collectives() as sent, ds.traffic() as seen:
        windows, taken = x.unfold(0, 3, 1), here()
        x.add_(1)
        _, read = windows * 2, here()
        _, sliced = x[1:], here()
    by_line = {row.line: row for row in seen.rows}
    assert {line: (row.op, row.kind) for line, row in by_line.items()} == {
        taken: ("unfold", "halo"),
        read: ("mul", "refresh"),
        sliced: ("slice", "gather"),
    }
    assert (by_line[taken].before, by_line[taken].after) == ("S(0)", "S(0)")
    assert by_line[taken].bytes == by_line[read].bytes <= 2 * ROW
    assert seen.bytes == sent.bytes_received


@on_ranks(2)
@pytest.mark.parametrize("enabled", [True, False])
def test_backward_traffic_is_charged_to_the_forward_line(world, enabled):
    if not enabled:
        ds.disable()
    x = rows(world).requires_grad_()
    whole = rows(world, placements=[Replicate()]).requires_grad_()
    with ds.traffic() as seen:
        cut, cutting = whole.redistribute(placements=[Shard(0)]), here()
        y = cut * x
        y.to_local().sum().backward()
    assert summary(seen) == [(cutting, "redistribute", "gather", 1, 4 * ROW)]
    assert seen.rows[0].backward
    assert "redistribute (backward)" in str(seen)


@on_ranks(2)
def test_the_backward_of_a_halo_at_any_order_and_under_checkpointing(world):
    def windows(x):
        return x.unfold(0, 3, 1).square()

    line = windows.__code__.co_firstlineno + 1
    x = rows(world).requires_grad_()
    with ds.traffic() as seen:
        y = checkpoint(windows, x, use_reentrant=False)
        (first,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        torch.autograd.grad(first, x, torch.ones_like(first))
    assert {(row.line, row.kind) for row in seen.rows} == {(line, "halo")}
    assert {row.backward for row in seen.rows} == {False, True}


@on_ranks(2)
def test_only_what_dtensor_causes_is_counted(world):
    plain = world.numbered(8, 4)
    with ds.traffic(limit=0) as seen:
        dist.all_reduce(plain)
        dist.barrier()
    assert (seen.rows, str(seen)) == ([], "No DTensor op communicated.")
    with ds.traffic() as seen:
        _, line = distribute_tensor(plain, world.mesh(), [Shard(0)]), here()
    assert summary(seen) == [(line, "distribute_tensor", "gather", 1, 4 * ROW * world.rank)]


@on_ranks(2)
def test_plain_collectives_in_a_backward_pass_are_not_counted(world):
    x = rows(world).requires_grad_()
    x.register_hook(lambda grad: dist.all_reduce(world.numbered(100)))
    view = x.unfold(0, 3, 1)
    with ds.traffic(limit=ROW):
        view.backward(torch.ones_like(view))

    layer = fully_shard(torch.nn.Linear(4, 4), mesh=world.mesh(), reshard_after_forward=True)
    layer.register_forward_hook(lambda _, args, y: y + x.to_local().sum(), prepend=True)
    with ds.traffic(limit=0) as seen:
        layer(torch.ones(2, 4, device=world.device)).sum().backward()
        with CommDebugMode():
            dist.all_reduce(world.numbered(100))
    assert seen.rows == []


@on_ranks(2)
def test_a_group_of_one_rank_moves_nothing(world):
    x = rows(world, placements=[Shard(1), Shard(0)], mesh=world.mesh(1, 2))
    with ds.traffic(limit=0) as seen:
        x.var(1)
    assert seen.rows == []


@on_ranks(2)
def test_dtensors_inside_another_subclass_and_writes_to_local_tensors(world):
    x = rows(world)
    pair, view = TwoTensor(x, x.clone()), x.as_strided((7, 4), (4, 1), 4)
    with ds.traffic() as seen:
        _, line = pair.cumsum(0), here()
    assert summary(seen) == [(line, "cumsum", "gather", 2, 8 * ROW)]
    with ds.traffic() as seen:
        view.to_local().add_(1)
    assert {row.op for row in seen.rows} == {"add_"}


@on_ranks(4)
@pytest.mark.parametrize("inner", [nullcontext, CommDebugMode, lambda: ds.traffic(limit=1000)])
def test_a_limit_stops_all_groups_of_a_mesh_whatever_is_opened_inside_it(world, inner):
    mesh, plain = world.mesh(2, 2), world.numbered(3, 4)
    grid = world.place(plain, [Shard(0), Shard(1)], mesh)
    for run in (lambda: grid.var(1), lambda: distribute_tensor(plain, mesh, grid.placements)):
        refused = pytest.raises(ds.StridedError, match="It was not sent")
        with refused, ds.traffic(limit=8) as seen, inner():
            run()
        assert seen.rows == []


@on_ranks(4)
def test_ranks_with_different_limits_are_told_so(world):
    grid = world.place(world.numbered(3, 4), [Shard(0), Shard(1)], world.mesh(2, 2))
    dist.barrier()
    with pytest.raises(ds.StridedError, match="same limit"), ds.traffic(limit=100 + world.rank):
        grid.full_tensor()
    assert_same(grid, world.numbered(3, 4))


@on_ranks(4)
@pytest.mark.parametrize("enabled", [True, False])
def test_every_rank_raises_before_a_collective_over_the_limit(world, enabled):
    """In each case, some ranks would receive less than the limit, or nothing."""
    line = rows(world, 16)
    grid = world.place(world.numbered(3, 4), [Shard(0), Shard(1)], world.mesh(2, 2))
    cases = [("full_tensor", grid.full_tensor, 16), ("slice", lambda: line[2:6], ROW)]
    if enabled:
        cases.append(("as_strided", lambda: line.as_strided((15, 4), (4, 1), 4), ROW - 1))
    else:
        ds.disable()
    for name, run, limit in cases:
        refused = pytest.raises(ds.StridedError, match=rf"{name} at test_traffic.py:\d+ .*limit")
        with Collectives() as sent, refused, ds.traffic(limit=limit):
            run()
        assert sent.count == 0
    assert_same(line, world.numbered(16, 4))


@on_ranks(2)
def test_a_limit_lets_a_halo_through_and_a_refused_refresh_changes_nothing(world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    with ds.traffic(limit=ROW) as seen:
        windows = x.unfold(0, 3, 1)
    assert seen.bytes == ROW
    x.add_(1)
    with pytest.raises(ds.StridedError, match="refresh"), ds.traffic(limit=ROW - 1):
        windows * 2
    assert_same(windows, (plain + 1).unfold(0, 3, 1))
    with pytest.raises(ValueError, match="limit"), ds.traffic(limit=-1):
        pass


@on_ranks(2)
def test_blocks_nest_and_leave_other_modes_and_results_alone(world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    with ds.traffic() as outer:
        with CommDebugMode() as comm, ds.traffic() as inner:
            x.unfold(0, 3, 1).sum(-1)
            x[2:5].mul_(2)
        x.full_tensor()
    plain[2:5].mul_(2)
    assert_same(x, plain)
    assert inner.calls == comm.get_total_counts() == 2
    assert outer.bytes == inner.bytes + 4 * ROW
    for limits in ((None, None), (None, ROW), (ROW, None)):
        with ds.traffic(limits[0]) as outer, ds.traffic(limits[1]) as inner:
            x.unfold(0, 3, 1)
        assert outer.rows == inner.rows != []


@on_ranks(2)
def test_views_of_views_and_writes_are_named(world):
    ds.enable(keep_sharded=True)
    x = rows(world)
    with Collectives() as sent, ds.traffic() as seen:
        x[1:].unfold(0, 3, 1)
        x[1:].mul_(2)
    assert seen.bytes == sent.bytes_received
    assert {row.op for row in seen.rows} <= {"slice", "unfold", "mul_"}
    assert {(row.before, row.after) for row in seen.rows} == {("S(0)", "S(0)")}


@on_ranks(2)
def test_ops_that_are_served_above_dispatch_are_named(world):
    ds.enable(domain_parallel=True)
    x = world.place(world.numbered(1, 2, 8), [Shard(2)]).requires_grad_()
    with ds.traffic() as seen:
        for y in (torch.nn.CircularPad1d(2)(x), x.as_strided((5, 3), (3, 1), 1)):
            y.backward(torch.ones_like(y))
    assert {(row.op, row.backward) for row in seen.rows} == {
        (op, backward) for op in ("pad", "as_strided") for backward in (False, True)
    }


@on_ranks(3)
def test_a_compiled_halo_over_the_limit_leaves_no_rank_waiting(world):
    x = rows(world, 12)
    step = torch.compile(lambda x: x.unfold(0, 3, 1).sum(-1), backend="aot_eager", fullgraph=True)
    with pytest.raises(ds.StridedError, match="could not be stopped"), ds.traffic(limit=1):
        y = step(x)
    assert_same(y, world.numbered(12, 4).unfold(0, 3, 1).sum(-1), geometry=False)


@on_ranks(2)
def test_one_rank_alone_may_record(world):
    x = rows(world)
    if world.rank == 0:
        with ds.traffic(limit=4 * ROW) as seen:
            x.unfold(0, 3, 1).sum(-1), x.full_tensor()
        assert seen.bytes == 5 * ROW
    else:
        x.unfold(0, 3, 1).sum(-1), x.full_tensor()


@on_ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_graph_is_charged_to_its_function(world, backend):
    x = rows(world).requires_grad_()
    pool, line = lambda x: x.unfold(0, 3, 1).sum(-1), here()
    step = torch.compile(pool, backend=backend, fullgraph=True)
    with warnings.catch_warnings(action="ignore"), ds.traffic() as seen:
        y = step(x)
        y.backward(torch.ones_like(y))
    assert {row[:4] for row in summary(seen)} == {(line, "(compiled graph)", "halo", 1)}
    assert seen.bytes == 2 * ROW
    assert "ops and placements are not seen" in str(seen)
    assert_same(y, world.numbered(8, 4).unfold(0, 3, 1).sum(-1), geometry=False)
    with pytest.raises(ds.StridedError, match="compiled graph"), ds.traffic(limit=ROW - 1):
        step(x)


@on_ranks(2)
@pytest.mark.parametrize("outer", [nullcontext, DebugMode])
def test_a_graph_that_is_wrapped_as_one_op_is_seen_into(world, outer):
    def wrapped(graph, inputs):  # as inductor's option wrap_inductor_compiled_regions does
        region = InductorCompiledCallable(make_boxed_func(graph))
        return make_boxed_func(lambda *args: inductor_compiled_code(region, list(args)))

    step = torch.compile(
        lambda x: x.unfold(0, 3, 1).sum(-1), backend=aot_autograd(fw_compiler=wrapped)
    )
    x = rows(world)
    step(x)
    with outer() as trace, ds.traffic() as seen:
        step(x)
    assert [(row.op, row.bytes) for row in seen.rows] == [("(compiled graph)", ROW)]
    assert trace is None or "inductor_compiled_code" in trace.debug_string()
