"""Faults of torch's compiler: mended for DTensor always, and for plain tensors on request."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_strided as ds
from tests.harness import assert_same, on_ranks

from .common import backends, check, compiled, whole


def write_beside_the_diagonal(a):
    h = a * 2
    h.diagonal().as_strided((2,), (1,), 0).add_(1)
    h[1].detach().as_strided((2,), (2,)).add_(5)
    return h, a.diagonal().as_strided((2,), (1,), 0) * 3


def write_to_the_input(a):
    a.diagonal().as_strided((2,), (1,), 0).add_(1)
    return (a + 0,)


@on_ranks(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_as_strided_replaces_a_dtensors_geometry(world, dynamic, dim):
    for program, grad in ((write_beside_the_diagonal, True), (write_to_the_input, False)):
        plain = world.numbered(2, 4).requires_grad_(grad)
        check(world, compiled(program, dynamic=dynamic), program, plain, [Shard(dim)])


@backends
@pytest.mark.parametrize("dynamic", [False, True])
def test_as_strided_replaces_a_plain_tensors_geometry(backend, dynamic):
    def program(a, b):
        return *write_beside_the_diagonal(a), *write_to_the_input(b)

    def run(function):
        a, b = torch.arange(8.0).view(2, 4).clone().requires_grad_(), torch.zeros(2, 4)
        outputs = function(a, b)
        sum(output.square().sum() for output in outputs).backward()
        return outputs, a.grad, b

    with ds.enable(plain_tensors=True):
        got = run(compiled(program, backend, dynamic=dynamic))
    torch.testing.assert_close(got, run(program), rtol=0, atol=0)
    assert got[2].tolist() == [[1, 1, 0, 0], [0, 0, 0, 0]]


def test_plain_tensors_are_left_alone_by_default():
    with ds.enable(), pytest.raises(RuntimeError, match="mutation on a view chain"):
        compiled(write_to_the_input)(torch.zeros(2, 4))


def test_a_write_outside_an_input_view_is_refused_and_not_lost():
    program = lambda v: v[1:].as_strided((2,), (1,), 0).add_(1)
    with ds.enable(plain_tensors=True), pytest.raises(RuntimeError, match="mutation on a view"):
        compiled(program)(torch.zeros(8)[4:])


def scatters(b, s):
    def expanded(factor):
        return (b * factor).expand(4, 4)

    return (
        expanded(2).diagonal_scatter(s) + 1,
        expanded(3).select_scatter(s, 0, 1) + 1,
        expanded(4).slice_scatter(s[None], 0, 2, 3) + 1,
        (b @ b.t() @ b).expand(4, 4).select_scatter(s, 0, 1),
        (b @ b.t() @ (b + 1)).expand(4, 4).slice_scatter(s[None], 0, 2, 3),
        expanded(5).as_strided_scatter(s, (4,), (5,), 0) + 1,
    )


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(("width", "placement"), [(4, Shard(1)), (1, Replicate())], ids=str)
def test_scatters_into_an_expanded_dtensor(world, width, placement):
    program = lambda x: scatters(x[:1, :width] + 1, x[1] * 10)
    check(world, compiled(program, "inductor"), program, world.numbered(2, 4), [placement])


def compare_plain_scatters():
    seen = []

    def users_pass(graph):
        seen.append(len(graph.nodes))

    inputs = torch.arange(4.0)[None] + 1, torch.full((1, 1), 3.0), torch.arange(4.0) * 10
    program = lambda wide, single, s: (scatters(wide, s), scatters(single, s))
    options = {"post_grad_custom_post_pass": users_pass}
    with ds.enable(plain_tensors=True):
        got = compiled(program, "inductor", options=options)(*inputs)
    torch.testing.assert_close(got, program(*inputs), rtol=0, atol=0)
    assert len(seen) == 1


@pytest.mark.slow
def test_scatters_into_an_expanded_plain_tensor(pytestconfig):
    """In a process of its own, since the fault writes out of bounds."""
    script = "from tests.compiler.test_faults import *; compare_plain_scatters()"
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr


@on_ranks(2)
def test_collectives_of_booleans_on_inductor(world):
    def program(x):
        mask = x.detach() > 7
        if isinstance(x, DTensor):
            moved = mask.redistribute(placements=[Shard(1)])
            reduced = mask.any(0).redistribute(placements=[Shard(0)])
            return x.full_tensor().masked_fill(mask.full_tensor(), 0), moved, reduced
        return x.masked_fill(mask, 0), mask, mask.any(0)

    plain = world.numbered(2, 6).requires_grad_()
    x = world.place(plain, [Shard(0)])
    got, want = compiled(program, "inductor")(x), program(plain)
    torch.testing.assert_close([whole(t) for t in got], list(want), rtol=0, atol=0)
    got[0].sum().backward(), want[0].sum().backward()
    assert_same(x.grad, plain.grad)


@on_ranks(2)
def test_a_gathered_mask_that_is_saved_for_backward_on_inductor(world):
    def region(x):
        future = torch.ones_like(x, dtype=torch.bool).triu(1)  # which gathers it
        return x.masked_fill(future, 0) * x[1]

    program = lambda x: (checkpoint(region, x, use_reentrant=False),)
    plain = world.numbered(2, 4, 4).requires_grad_()
    check(world, compiled(program, "inductor"), program, plain, [Shard(0)])


@on_ranks(2)
def test_filling_an_expanded_view(world):
    def program(x):
        a, b = x + 1, x + 2
        a.expand(3, 4, 2).fill_(6)
        b.expand(3, 4, 2).zero_()
        return a - b

    plain = world.numbered(4, 2)
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    assert_same(compiled(world.place(plain, [Shard(0)])), program(plain))


@on_ranks(2)
@backends
def test_a_dynamic_stride_with_three_factors(world, backend):
    plain = world.numbered(4, 3, 9, 11), world.numbered(5, 3, 2, 2)
    x, weight = world.place(plain[0], [Shard(0)]), world.place(plain[1], [Replicate()])
    convolve = lambda *operands: torch.nn.functional.conv2d(*operands)
    assert_same(compiled(convolve, backend, dynamic=True)(x, weight), convolve(*plain))


@on_ranks(2)
@backends
def test_a_dynamic_stride_that_is_a_square(world, backend):
    plain = world.numbered(2, 3, 3).permute(2, 1, 0)
    x = world.place(plain.permute(2, 1, 0), [Shard(1)]).permute(2, 1, 0).clone().requires_grad_()
    result = compiled(lambda t: t * 2, backend, dynamic=True)(x)
    assert_same(result, plain * 2)
    result.sum().backward()
    assert_same(x.grad, torch.full_like(plain, 2), geometry=False)


@on_ranks(2)
@pytest.mark.parametrize("placement", [Replicate(), Shard(0)], ids=str)
def test_an_op_on_fixed_sizes_with_dynamic_strides(world, placement):
    def program(x):
        x[:, 2].neg_()
        return (x[:1, :3] * 2,)

    function = compiled(program, dynamic=True)
    for width in (6, 7):
        check(world, function, program, world.numbered(1, width), [placement])


@on_ranks(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_flattening_a_transposed_piece_across_a_dim_of_one(world, dynamic):
    plain = world.numbered(4, 1, 6)
    local = plain.chunk(2, 2)[world.rank].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    x = DTensor.from_local(local, world.mesh(), [Shard(2)], shape=plain.shape, stride=(6, 6, 1))
    program = lambda t: t.view(-1).add_(7) * 2
    assert_same(compiled(program, dynamic=dynamic)(x), program(plain))
    assert_same(x, plain)


@on_ranks(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("width", [5, 6])
def test_ops_on_a_strided_shard(world, dynamic, width):
    def program(x):
        flat = (x + 1).view(-1)
        flat.copy_(flat * 3)
        return flat.neg(), flat * flat, flat.cumsum(0)

    plain, placements = world.numbered(4, width).requires_grad_(), [Replicate(), Shard(1)]
    check(world, compiled(program, dynamic=dynamic), program, plain, placements, world.mesh(1, 2))
