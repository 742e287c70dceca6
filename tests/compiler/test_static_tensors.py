"""Tensors of static address, which dynamo builds into a graph and does not pass to it."""

import pytest
import torch
from torch.distributed.tensor import Shard

import dtensor_strided as ds
from tests.cases import table
from tests.harness import assert_same, on_ranks


@on_ranks(2)
@table("parts", {"the base": lambda x: [x], "its chunks": lambda x: x.chunk(3)})
def test_views_follow_a_compiled_optimizer(world, parts):
    plain = world.numbered(9, 4)
    x = world.place(plain, [Shard(0)])

    def train(base):
        held, seen = base[2:7], []
        parameters = [torch.nn.Parameter(part) for part in parts(base)]
        optimizer = torch.optim.SGD(parameters, lr=0.125)
        step = torch.compile(optimizer.step, backend="aot_eager")
        for _ in range(2):
            optimizer.zero_grad()
            sum((p * p).sum() for p in parameters).backward()
            step()
            seen.append(held.clone())
        return seen

    for got, expected in zip(train(x), train(plain), strict=True):
        assert_same(got, expected)
    assert_same(x, plain)


@on_ranks(2)
def test_a_graph_that_writes_a_static_tensor_refuses_a_view_of_it(world):
    plain = world.numbered(8, 4)
    x = world.place(plain, [Shard(0)])
    torch._dynamo.mark_static_address(x, guard=True)
    step = torch.compile(lambda view: x.add_(1).sum() + view.sum(), backend="aot_eager")
    with pytest.raises(ds.StridedError, match="another is a view"):
        step(x[2:7])
    assert_same(x, plain)
