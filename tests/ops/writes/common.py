"""Runs one statement on plain tensors and on DTensors."""

import contextlib

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from tests.harness import assert_same


def shardings(world, ndim):
    """Pairs of a mesh and placements: every dim in turn, and on four ranks pairs of dims."""
    if world.size < 4:
        return [(world.mesh(), [Shard(dim)]) for dim in range(ndim)]
    pairs = [
        [Shard(0), Shard(ndim - 1)],
        [Shard(0), Shard(0)],
        [_StridedShard(0, split_factor=2), Shard(0)],
        [_StridedShard(0, split_factor=2), Replicate()],
        [Partial(), Shard(0)],
    ]
    return [(world.mesh(2, 2), placements) for placements in pairs]


@contextlib.contextmanager
def noting(*context):
    try:
        yield
    except BaseException as error:
        error.add_note(" ".join(map(str, context)))
        raise


def scope(world, **names):
    """`T` makes a tensor from a list, and `V` a tensor of values of the given size."""
    return {
        "torch": torch,
        "T": lambda values: torch.tensor(values, device=world.device),
        "V": lambda *size: -world.numbered(*size) - 1,
        **names,
    }


def replicating(world, mesh, names):
    """`names`, with `T` and `V` making replicated DTensors."""

    def replica(make):
        return lambda *args: world.place(make(*args), [Replicate()] * mesh.ndim, mesh)

    return {**names, "T": replica(names["T"]), "V": replica(names["V"])}


def check_write(world, statement, plain, placements, mesh=None, during=None):
    """`statement` writes to `x`, which must keep its placements and its memory."""
    mesh, plain = mesh or world.mesh(), plain.clone()
    x = world.place(plain, placements, mesh, ragged=True)
    local = x.to_local()
    exec(statement, scope(world, x=plain))
    with noting(statement, placements):
        with during or contextlib.nullcontext():
            exec(statement, replicating(world, mesh, scope(world, x=x)))
        assert x.placements == tuple(placements)
        assert x.to_local().is_set_to(local)
        assert_same(x, plain)
