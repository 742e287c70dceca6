"""Trains a Hugging Face Llama under FSDP2 and tensor parallelism, with the package on and off.

    torchrun --standalone --nproc-per-node=2 launch/examples/hugging_face.py

A program that works on stock torch must not notice the package: not one bit of a loss or a weight
may change. The model is built from a small config, so nothing is downloaded.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import dtensor_strided as ds

VOCABULARY = 128
STEPS, BATCH, LENGTH = 3, 2, 32


def small_llama(device: str) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    nn.Module.to(model, device)
    return model


def with_fsdp(mesh: DeviceMesh) -> nn.Module:
    model = small_llama(mesh.device_type)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def with_tensor_parallelism(mesh: DeviceMesh) -> nn.Module:
    model = small_llama(mesh.device_type)
    by_column = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    plan = {
        **{name: ColwiseParallel() for name in by_column.split()},
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train(model: nn.Module, batches: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The losses, and this rank's final weights."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = torch.stack([step(model, optimizer, tokens) for tokens in batches])
    return losses, {
        name: weight.to_local() if isinstance(weight, DTensor) else weight
        for name, weight in model.state_dict().items()
    }


def main(device: str) -> None:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    seeded = torch.Generator().manual_seed(0)  # Every rank trains on the same batches.
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH), generator=seeded).to(device)
    on_one_device, _ = train(small_llama(device), batches)

    for shard in (with_fsdp, with_tensor_parallelism):
        ds.disable()
        stock_losses, stock_weights = train(shard(mesh), batches)
        with ds.enable():
            losses, weights = train(shard(mesh), batches)
        torch.testing.assert_close(losses, stock_losses, rtol=0, atol=0)
        torch.testing.assert_close(weights, stock_weights, rtol=0, atol=0)
        torch.testing.assert_close(losses, on_one_device)
        if dist.get_rank() == 0:
            shown = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"{shard.__name__}: {shown} (bit for bit as on stock, and as on one device)")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from devices import launched  # launch/devices.py: --device, and the process group

    with launched() as arguments:
        main(arguments.device)
