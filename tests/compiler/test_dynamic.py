"""Symbolic sizes."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

import dtensor_strided as ds
from tests.harness import assert_same, on_ranks

from .common import both_modes, check, compiled, counted


def local_views(x):
    rows, columns = x.shape
    h = x * 2
    h[:, 1:3].mul_(3)
    return (
        x[:, 2:],
        h,
        h.t(),
        x[:, 1] + 1,
        x.view(-1) + 1,
        x.unsqueeze(0).expand(3, rows, columns) + 1,
        x.unfold(1, 2, 2) + 1,
        x.as_strided((rows, 2), (columns, 2), 1) + 1,
        x.as_strided((rows,), (columns,), 3),
    )


@on_ranks(2)
@both_modes
def test_local_views_compile_once(world, backend, grad):
    function, counter = counted(local_views, backend, dynamic=True)
    for rows in (8, 12, 20):
        check(
            world, function, local_views, world.numbered(rows, 7).requires_grad_(grad), [Shard(0)]
        )
    assert counter.frame_count == 1


@on_ranks(2)
@pytest.mark.parametrize(
    ("take", "dim"),
    [(lambda x: x[2:], 1), (lambda x: x.view(-1), 0), (lambda x: x[2:], 0), (lambda x: x[:, 1], 0)],
    ids=["rows", "flat", "exchanged", "column"],
)
def test_a_view_as_a_dynamic_input_compiles_once(world, take, dim):
    function, counter = counted(lambda view: view * 2, dynamic=True)
    for rows in (8, 12, 20):
        plain = world.numbered(rows, 14)
        assert_same(function(take(world.place(plain, [Shard(dim)]))), take(plain) * 2)
    assert counter.frame_count == 1


@on_ranks(2)
@pytest.mark.parametrize("dynamic", [True, None])
def test_exchanges_are_planned_for_each_size(world, dynamic):
    def program(x):
        h = x + 1
        h[1:-1].mul_(2)
        return h, h[2:], x.unfold(0, 2, 1) * 2

    function = compiled(program, dynamic=dynamic)
    for rows in (8, 12, 9):
        check(world, function, program, world.numbered(rows, 4).requires_grad_(), [Shard(0)])


@on_ranks(2)
def test_a_slice_that_depends_on_data(world):
    def program(x, end):
        n = end.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[1])
        return x[:, :n] * 2, x[:, :n]

    plain = world.numbered(4, 6)
    x, (function, counter) = world.place(plain, [Shard(0)]), counted(program)
    for end in map(torch.tensor, (2, 5)):
        for got, want in zip(function(x, end), program(plain, end), strict=True):
            assert_same(got, want)
    assert counter.frame_count == 1


@on_ranks(4)
def test_flattening_a_dim_that_divides_by_each_mesh_dim_but_not_by_both(world):
    program = lambda x: (x.view(-1, 8).t(),)
    function = compiled(program, dynamic=True)
    for rows in (12, 6, 2):
        plain = world.numbered(rows, 4, 8)
        check(world, function, program, plain, [Shard(0), Shard(0)], world.mesh(2, 2))


@on_ranks(4)
def test_symbolic_bounds_on_empty_shards(world):
    def program(x, columns=slice(0, 5, 1)):
        h = x + 1
        h[:, columns].permute(0, 1).mul_(2)
        return (h,)

    function = partial(compiled(program, dynamic=True), columns=slice(0, 5, 1))
    check(world, function, program, world.numbered(2, 8).requires_grad_(), [Shard(0)])


@on_ranks(2)
@pytest.mark.parametrize(
    ("size", "take"),
    [((2, 7, 4), lambda t: t.permute(1, 2, 0)), ((8,), lambda t: t.unfold(0, 2, 2).view(2, 2, 2))],
    ids=["permuted", "windows"],
)
def test_an_output_written_through_a_view_with_a_local_dim_of_one(world, size, take):
    def program(x):
        y = x + 1
        take(y).mul_(2)
        return (y,)

    plain = world.numbered(*size).requires_grad_()
    check(world, compiled(program, dynamic=True), program, plain, [Shard(0)])


@on_ranks(2)
def test_strides_can_be_read_once_an_exchange_has_fixed_them(world):
    def function(x):
        padded = torch.nn.functional.pad(x, [9, 4, 1, 3])
        x.mul_(x)  # after which dynamo takes the strides again
        return padded * x.stride()[0] + x.stride(0)

    plain = world.numbered(2, 8)
    with ds.enable(domain_parallel=True):
        got = compiled(function, dynamic=True)(world.place(plain, [Shard(1)]))
        assert_same(got, function(plain))


@on_ranks(2)
def test_so_can_those_of_a_plain_tensor_that_shares_the_symbols(world):
    def function(x):
        whole = x.full_tensor() if isinstance(x, DTensor) else x.clone()
        padded = torch.nn.functional.pad(x, [9, 4, 1, 3])
        whole.mul_(whole)
        return padded * whole.stride()[0] + whole.stride(0)

    plain = world.numbered(2, 8)
    with ds.enable(domain_parallel=True):
        got = compiled(function, dynamic=True)(world.place(plain, [Shard(1)]))
        assert_same(got, function(plain))
