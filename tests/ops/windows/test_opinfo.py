"""PyTorch's own samples for the window ops, under random placements."""

import random

import pytest
import torch

import dtensor_strided as ds
from tests.harness import on_ranks

from .common import compare, draw_placements

FAMILIES = {
    "convolution": ("nn.functional.conv",),
    "pooling": ("nn.functional.max_pool", "nn.functional.avg_pool", "nn.functional.adaptive_"),
    "others": (
        "nn.functional.interpolate",
        "nn.functional.upsample_",
        "nn.functional.unfold",
        "stft",
    ),
}
MOST_SAMPLES = 16  # of one op; max pooling has over a thousand


@pytest.mark.slow
@on_ranks(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_samples(world, family):
    from torch.testing._internal.common_methods_invocations import op_db

    rng, infos = random.Random(0), [op for op in op_db if op.name.startswith(FAMILIES[family])]
    assert len(infos) >= 6
    for info in infos:
        samples = list(info.sample_inputs(world.device, torch.float64))
        for sample in rng.sample(samples, min(len(samples), MOST_SAMPLES)):
            given = dict(enumerate((sample.input, *sample.args))) | sample.kwargs
            tensors = {key: v for key, v in given.items() if isinstance(v, torch.Tensor)}

            def function(*operands, info=info, given=given, tensors=tensors):
                args = given | dict(zip(tensors, operands, strict=True))
                named = {key: args.pop(key) for key in given if isinstance(key, str)}
                return info.op(*args.values(), **named)

            mesh, label = rng.choice(world.meshes()), f"{info.full_name} of {sample.summary()}"
            placed = list(tensors.values())[: rng.choice([1, 3])]
            placements = [draw_placements(rng, mesh, t.ndim) for t in placed]
            level = ds.enable(domain_parallel=rng.random() < 0.8)
            with level, torch.set_grad_enabled(info.supports_autograd):
                compare(world, function, tensors.values(), placements, mesh, label)
