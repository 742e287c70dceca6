"""Runs a window op on DTensors and on plain tensors, and compares values and gradients."""

import torch
from torch.distributed.tensor import Replicate, Shard

import dtensor_strided as ds

LEVELS = ({}, {"keep_sharded": True}, {"domain_parallel": True})


def domain_parallel(**more):
    return ds.enable(domain_parallel=True, **more)


def randn(world, *size, dtype=torch.float64):
    return torch.randn(size, dtype=dtype).to(world.device)


def replicated(mesh):
    return [Replicate()] * mesh.ndim


def draw_placements(rng, mesh, ndim, also=()):
    """Mostly shards of the dims after the batch and the channels."""
    options = [*map(Shard, [*range(ndim), *range(2, ndim), *range(2, ndim)]), Replicate(), *also]
    return [rng.choice(options) for _ in range(mesh.ndim)]


def assert_close(got, want, label="", tolerance=1e-9):
    __tracebackhide__ = True
    torch.testing.assert_close(
        got.detach().full_tensor(),
        want.detach(),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda detail: f"{label}, placed as {got.placements}: {detail}",
    )


def compare(world, function, plains, placements, mesh=None, label="", **options):
    """Operands with no `placements` are replicated. Returns the first result, and the operands.

    Options are `incoming`, the placements of the incoming gradient; `tolerance`; and `placed`, a
    function to run on the DTensors in place of `function`.
    """
    __tracebackhide__ = True
    mesh = mesh or world.mesh()
    label, tolerance = f"{label} on {placements}", options.get("tolerance", 1e-9)
    plains = [t.detach().requires_grad_(t.is_floating_point()) for t in plains]
    placements = [*placements, *[replicated(mesh)] * (len(plains) - len(placements))]
    operands = [world.place(t, p, mesh) for t, p in zip(plains, placements, strict=True)]
    wanted, found = function(*plains), options.get("placed", function)(*operands)
    wanted, found = ((r if isinstance(r, tuple) else (r,)) for r in (wanted, found))
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, label, tolerance)
    if wanted[0].requires_grad:
        incoming = torch.randn(wanted[0].shape, dtype=wanted[0].dtype).to(world.device)
        like = [Replicate() if p.is_partial() else p for p in found[0].placements]
        found[0].backward(world.place(incoming, options.get("incoming") or like, mesh))
        wanted[0].backward(incoming)
        for at, (ours, theirs) in enumerate(zip(operands, plains, strict=True)):
            assert_close(ours.grad, theirs.grad, f"gradient {at} of {label}", tolerance)
    return found[0], operands


def accepts(function, *plains):
    try:
        function(*plains)
    except RuntimeError:
        return False
    return True
