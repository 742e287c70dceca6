"""Runs a function on sharded and on plain operands, and compares what comes of it."""

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_leaves

from tests.harness import Collectives

LEVELS = {"default": {}, "domain_parallel": {"domain_parallel": True}}


class Sent(Collectives):
    """Also counts the elements that this rank puts into collectives of any kind."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.count
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.count > before:
            self.elements += sum(t.numel() for t in tree_leaves(args) if torch.is_tensor(t))
        return result


def placings(world, ndim=3):
    """(placements, mesh) pairs that shard each dim, and on four ranks two dims at once."""
    if world.size != 4:
        return [([Shard(dim)], world.mesh()) for dim in range(ndim)]
    last = Shard(ndim - 1)
    grids = [[Shard(0), last], [last, Shard(1)], [last, last], [Partial(), last]]
    return [(placements, world.mesh(2, 2)) for placements in grids]


def strided(dim):
    return [_StridedShard(dim, split_factor=2), Shard(dim)]


def random(world, *size, grad=False, dtype=torch.float64):
    return torch.randn(size, dtype=dtype, device=world.device).requires_grad_(grad)


def replicated(world, plain, mesh=None):
    mesh = mesh or world.mesh()
    return world.place(plain, [Replicate()] * mesh.ndim, mesh)


def assert_close(got, want, label="", **tolerances):
    __tracebackhide__ = True
    whole = [t.full_tensor() if isinstance(t, DTensor) else t for t in tree_leaves(got)]
    torch.testing.assert_close(
        whole, tree_leaves(want), equal_nan=True, msg=lambda text: f"{label}: {text}", **tolerances
    )


def with_gradients(function, operands, order=1):
    """The results, then the gradients of a function of those, and so on up to `order`."""
    leaves = [t for t in operands if isinstance(t, torch.Tensor) and t.requires_grad]
    found = [tree_leaves(function(*operands))]
    for left in reversed(range(order)):
        loss = sum(t.sin().sum() for t in found[-1] if t.requires_grad)
        gradients = torch.autograd.grad(loss, leaves, create_graph=left > 0, allow_unused=True)
        found.append([gradient for gradient in gradients if gradient is not None])
    return found
