"""Caches, and what compiled before the package was enabled."""

import gc
import io
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dtensor_strided as ds
from dtensor_strided.compiler import guards
from tests.harness import assert_same, on_ranks

from .common import check, compiled, counted


def zero_rows(x):
    h = x + 1
    h[2:5].zero_()
    return h, h[1:] * 2


def assert_right(world, function, placement):
    plain = world.numbered(6, 6)
    results = function(world.place(plain, [Shard(0)]))
    for got, want in zip(results, zero_rows(plain), strict=True):
        assert_same(got, want)
    assert results[1].placements == (placement,)


def run_on_stock(world, function):
    ds.disable()
    try:
        h, _ = function(world.place(world.numbered(6, 6), [Shard(0)]))
    finally:
        ds.enable()
    assert_same(h, world.numbered(6, 6) + 1)  # stock loses the write


@on_ranks(4)
def test_a_disk_cache_tells_equal_meshes_on_other_groups_apart(world):
    """As in a larger job, where the same mesh has groups of other names."""
    tags, plain = [], world.numbered(6, 4)

    def backend(graph, _):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph.forward

    for _ in range(2):
        mesh = DeviceMesh.from_group(dist.new_group(), world.device)
        torch.compiler.reset()
        x = world.place(plain, [Shard(0)], mesh)
        assert_same(torch.compile(lambda t: t[1:5] * 1, backend=backend)(x), plain[1:5] * 1)
    assert len(set(tags)) == 2


def test_the_cache_key_covers_source_in_every_subfolder(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or b"")
    guards._source_digest.__wrapped__()
    assert {"scheduling.py", "rule.py", "switch.py"} <= set(read)


@on_ranks(2)
def test_a_warm_function_follows_the_switch_and_its_settings(world):
    function, counter = counted(zero_rows)
    for _ in range(2):
        run_on_stock(world, function)
        assert_right(world, function, Replicate())
        with ds.enable(keep_sharded=True):
            assert_right(world, function, Shard(0))
    assert counter.frame_count == 3


@on_ranks(2)
@pytest.mark.slow
def test_a_disk_cache_shared_by_ranks_and_settings(world, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(world.tmp_path))
    for warm in (False, True):
        counters.clear()
        run_on_stock(world, compiled(zero_rows, "inductor"))
        assert_right(world, compiled(zero_rows, "inductor"), Replicate())
        with ds.enable(keep_sharded=True):
            assert_right(world, compiled(zero_rows, "inductor"), Shard(0))
        if warm:
            assert counters["aot_autograd"]["autograd_cache_hit"] == 3


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


class Halo(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x[1:4] * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.cat([grad, grad[1:]]) * 3


@on_ranks(2)
def test_custom_autograd_functions_on_views(world):
    program = lambda x: (Double.apply(x[1:4]), Double.apply(x[:, 1:]), Halo.apply(x))
    check(world, compiled(program), program, world.numbered(5, 6).requires_grad_(), [Shard(0)])


def graphs_of(program, *inputs):
    seen = []

    def backend(module, _):
        seen.append([str(node.target) for node in module.graph.nodes])
        return module

    compiled(program, backend)(*inputs)
    return seen


def test_plain_programs_compile_as_on_stock():
    apply = Double.apply

    def program(x):
        h = Double.apply(x) + apply(x)
        h[0] = 1
        return h, h[1:], x.as_strided((2,), (2,))

    x = torch.ones(4, requires_grad=True)
    stock = graphs_of(program, x)
    with ds.enable():
        assert graphs_of(program, x) == stock
        function = compiled(lambda x: Double.apply(x) + 1)
        function(x).sum().backward()
        assert x.grad.tolist() == [5] * 4
        apply = Double.apply
        assert graphs_of(program, x) == stock


@on_ranks(2)
def test_dtensors_made_and_unwrapped_inside_a_graph(world):
    mesh, plain = world.mesh(), world.numbered(6, 6)

    def program(local):
        x = DTensor.from_local(local[1:], mesh, [Shard(0)], run_check=False)
        return x, x[:, 1:], x[1:5].to_local(), x[2:4] * 2

    piece = plain[3 * world.rank : 3 * world.rank + 3]
    x, columns, rows, doubled = compiled(program)(torch.cat([piece[:1], piece]))
    assert_same(x, plain)
    assert_same(columns, plain[:, 1:])
    assert torch.equal(rows, plain[1:5])
    assert_same(doubled, plain[2:4] * 2)


@on_ranks(2)
def test_a_write_through_to_local_inside_a_graph(world):
    plain = world.numbered(6, 6)
    x = world.place(plain, [Shard(0)])
    compiled(lambda x: x.to_local().add_(1))(x)
    assert_same(x, plain + 1)


@on_ranks(2)
def test_export(world):
    class Model(torch.nn.Module):
        def forward(self, x):
            return x[:, 1:].t() * 2, x[1:4] + 1

    plain = world.numbered(6, 6)
    x = world.place(plain, [Shard(0)])
    exported = torch.export.export(Model(), (x,), strict=False).module()
    for got, want in zip(exported(x), Model()(plain), strict=True):
        assert_same(got, want)


@on_ranks(2)
def test_a_compiled_function_keeps_none_of_its_tensors(world):
    function = compiled(lambda x: (x[1:4], (x * 2)[:, 1:]))
    x = world.place(world.numbered(6, 6), [Shard(0)])
    real = [weakref.ref(tensor) for tensor in (x, *function(x))]
    del x
    gc.collect()
    assert [ref() for ref in real] == [None] * 3


@on_ranks(2)
def test_eager_results_can_be_saved_after_a_compile(world):
    plain = world.numbered(6, 13)
    x = world.place(plain, [Shard(0)]).requires_grad_()
    compiled(lambda x: x[1:].sin())(x)  # traces a cosine for its backward
    file = io.BytesIO()
    torch.save(x[1:].cos().detach(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(loaded.full_tensor(), plain[1:].cos())
