"""A training step of a small Hugging Face Llama, against stock torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .overhead import HEADER, compare
from .ranks import on_ranks
from .report import Options, table


def run(options: Options) -> str:
    rounds = 1 if options.quick else 48
    return table(HEADER, on_ranks(2, measure, rounds, device=options.device)[0])


def measure(mesh: DeviceMesh, rounds: int) -> list[list[str]]:
    from examples import hugging_face as example  # Only here: transformers is slow to import.

    torch.manual_seed(0)
    tokens = torch.randint(example.VOCABULARY, (example.BATCH, example.LENGTH)).to(mesh.device_type)

    def build(shard: Callable[[DeviceMesh], torch.nn.Module]) -> Callable[[], Any]:
        model = shard(mesh)
        return partial(example.step, model, torch.optim.AdamW(model.parameters()), tokens)

    ways = {"FSDP2": example.with_fsdp, "Tensor parallelism": example.with_tensor_parallelism}
    return [compare(name, partial(build, shard), rounds, 6) for name, shard in ways.items()]
