"""PyTorch's own samples for reductions and norms, with one dim of the input sharded."""

import random
import warnings

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_flatten, tree_unflatten

import dtensor_strided as ds
from tests.cases import table
from tests.harness import on_ranks

from .common import LEVELS, assert_close, replicated, with_gradients

NAMES = {
    "moments": ["mean", "var", "std", "var_mean", "std_mean", "logsumexp"],
    "extremes": ["max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "linalg.vector_norm"],
    "norms": [
        *(f"nn.functional.{kind}_norm" for kind in ("batch", "group", "instance")),
        *("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
    ],
}


def check(world, info, sample, dim):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    plain = [
        t.detach().clone().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t
        for t in leaves
    ]
    placed = [replicated(world, t) if torch.is_tensor(t) else t for t in plain]
    placed[0] = world.place(plain[0], [Shard(dim)])

    def run(*operands):
        first, args, kwargs = tree_unflatten(list(operands), tree)
        results = info.op(first, *args, **kwargs)
        return results[0] if "batch_norm" in info.name and isinstance(results, tuple) else results

    order = int(info.supports_autograd)
    got, want = (
        [with_gradients(run, operands, order), [t for t in operands if torch.is_tensor(t)]]
        for operands in (placed, plain)
    )
    assert_close(got, want, f"{info.name} {sample.summary()} on dim {dim}")


@pytest.mark.slow
@on_ranks(3)
@table("names", NAMES)
def test_pytorchs_own_samples(world, names):
    from torch.testing._internal.common_methods_invocations import op_db

    rng = random.Random(0)
    infos = [info for info in op_db if info.name in names]
    infos = [info for info in infos if info.variant_test_name not in ("binary", "without_cudnn")]
    assert {info.name for info in infos} == set(names)
    for info in infos:
        samples = info.sample_inputs(
            world.device, torch.float64, requires_grad=info.supports_autograd
        )
        for sample in samples:
            if sample.input.ndim:
                ds.enable(**rng.choice(list(LEVELS.values())))
                with warnings.catch_warnings(action="ignore"):
                    check(world, info, sample, rng.randrange(sample.input.ndim))
