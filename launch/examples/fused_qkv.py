"""Initialises a fused QKV weight block by block, after it has been sharded.

    torchrun --standalone --nproc-per-node=4 launch/examples/fused_qkv.py

The blocks are slices of the sharded dim, and their edges fall inside shards. Without the package
each slice is a copy, so the weight silently keeps whatever `to_empty` left in it.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dtensor_strided as ds

WIDTH, KV_WIDTH = 16, 4  # grouped-query attention: fewer keys and values than queries


def fused_projection() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH + 2 * KV_WIDTH, device="meta")


@torch.no_grad()
def initialise(qkv: nn.Linear, device: str) -> nn.Linear:
    """Written for one device, and used unchanged on many."""
    qkv.to_empty(device=device)
    torch.manual_seed(0)  # The blocks are replicated views, so all ranks must draw alike.
    query, key, value = qkv.weight.split([WIDTH, KV_WIDTH, KV_WIDTH])
    nn.init.normal_(query, std=0.02)
    nn.init.xavier_uniform_(key)
    nn.init.zeros_(value)
    value.diagonal().fill_(1.0)

    nn.init.zeros_(qkv.bias)
    qkv.bias[WIDTH : WIDTH + KV_WIDTH] = 0.5
    return qkv


def with_fsdp(device: str) -> nn.Linear:
    qkv = fused_projection()
    fully_shard(qkv, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    return qkv


def with_fsdp_and_tensor_parallelism(device: str) -> nn.Linear:
    mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    qkv = fused_projection()
    parallelize_module(qkv, mesh["tp"], ColwiseParallel())
    fully_shard(qkv, mesh=mesh["dp"])
    return qkv


def main(device: str) -> None:
    expected = initialise(fused_projection(), device).state_dict()
    with ds.enable():
        for shard in (with_fsdp, with_fsdp_and_tensor_parallelism):
            state = initialise(shard(device), device).state_dict()
            gathered = {name: tensor.full_tensor() for name, tensor in state.items()}
            torch.testing.assert_close(gathered, expected, rtol=0, atol=0)
            if dist.get_rank() == 0:
                print(f"{shard.__name__}: {state['weight'].placements}, same as on one device")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from devices import launched  # launch/devices.py: --device, and the process group

    with launched() as arguments:
        main(arguments.device)
