"""The ways into dynamo other than one call of its backend, whose result is then run."""

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.functional_export import dynamo_graph_capture_for_export
from torch._dynamo.package import CompilePackage
from torch.distributed.tensor import Shard, distribute_tensor

from tests.harness import assert_same, on_ranks

from .common import backends, compiled


def transposed(x):
    return (x * 2).t()


def captured(program, x):
    return dynamo_graph_capture_for_export(program)(x)


def ahead_of_time(program, x):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return compiled(program).aot_compile(((x,), {}))


@on_ranks(2)
@pytest.mark.parametrize("build", [captured, ahead_of_time])
def test_a_graph_that_is_kept_returns_its_views(world, build):
    plain = world.numbered(6, 6)
    x = world.place(plain, [Shard(0)])
    assert_same(build(transposed, x)(x), transposed(plain))


@on_ranks(2)
def test_a_graph_that_is_precompiled_returns_its_views(world):
    kept, plain = [], world.numbered(6, 6)
    x = world.place(plain, [Shard(0)])
    torch.compiler.reset()
    backend = lambda module, _: kept.append(module) or module.forward
    torch._dynamo.optimize(backend, package=CompilePackage(transposed))(transposed)(x)
    assert_same(kept[0](x)[0], transposed(plain))


@on_ranks(2)
def test_a_graph_that_is_kept_cannot_write_to_an_exchanged_input(world):
    view = world.place(world.numbered(6, 6), [Shard(0)])[1:4]
    with pytest.raises(RuntimeError, match="ahead of time cannot write"):
        ahead_of_time(lambda view: view.add_(1), view)


@on_ranks(2)
def test_each_specialization_returns_its_views(world):
    function = compiled(transposed)
    for columns in (6, 8):
        plain = world.numbered(4, columns)
        x = world.place(plain, [Shard(0)])
        torch._dynamo.mark_dynamic(x, 1, specialize_on=[lambda n: n == 8])
        assert_same(function(x), transposed(plain))


@on_ranks(2)
@backends
def test_compiled_autograd_reads_exchanged_views_and_counts_its_writes(world, backend):
    plain, factors = world.numbered(6, 6).requires_grad_(), world.numbered(8, 6)
    # With `world.place`'s local tensors, compiled autograd fails on stock torch 2.16.
    x = distribute_tensor(plain.detach().clone(), world.mesh(), [Shard(0)]).requires_grad_()
    saved = distribute_tensor(factors.clone(), world.mesh(), [Shard(0)])[2:]
    (x * x).sum().backward(), (plain * plain).sum().backward()
    rows = x.grad[1:4]

    torch.compiler.reset()
    loss = (x * saved).sum()
    with compiled_autograd._enable(torch.compile(backend=backend)):
        loss.backward()
    (plain * factors[2:]).sum().backward()
    assert_same(x.grad, plain.grad)
    assert_same(rows, plain.grad[1:4])


@on_ranks(2)
def test_compiled_autograd_through_an_eager_as_strided(world):
    plain = world.numbered(6, 6).requires_grad_()
    x = distribute_tensor(plain.detach().clone(), world.mesh(), [Shard(0)]).requires_grad_()
    loss, wanted = (t.as_strided((4, 3, 6), (6, 6, 1)).square().sum() for t in (x, plain))
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    wanted.backward()
    assert_same(x.grad, plain.grad)
