"""Runs one program three ways: compiled on DTensors, eagerly on DTensors, and on plain tensors."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.harness import assert_same

backends = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
# Inductor is slow to compile, so it takes only the harder mode.
both_modes = pytest.mark.parametrize(
    ("backend", "grad"), [("aot_eager", False), ("aot_eager", True), ("inductor", True)]
)


def compiled(program, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(program, backend=backend, **{"fullgraph": True, **options})


def counted(program, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return compiled(program, counter, **options), counter


def check(world, function, program, plain, placements, mesh=None, then=None):
    """`function` is `program` compiled. `then` goes on eagerly with the results."""
    inputs = [world.place(plain, placements, mesh) for _ in range(2)]
    inputs.append(plain.detach().clone().requires_grad_(plain.requires_grad))
    results = [run(x) for run, x in zip((function, program, program), inputs, strict=True)]
    for outputs in results if then else ():
        then(outputs)
    for at, (got, eager, want) in enumerate(zip(*results, strict=True)):
        try:
            assert_same(got, want)
            assert got.placements == eager.placements
            assert got.requires_grad == want.requires_grad
        except AssertionError as error:
            error.add_note(f"in output {at}")
            raise
    assert_same(inputs[0], inputs[2])
    if plain.requires_grad:
        for outputs in results:
            losses = [whole(t).square().sum() * (at + 1) for at, t in enumerate(outputs)]
            sum(losses).backward()
        assert_same(inputs[0].grad, inputs[2].grad, geometry=False)
        assert inputs[0].grad.placements == inputs[1].grad.placements


def whole(tensor):
    return tensor if type(tensor) is torch.Tensor else tensor.full_tensor()
