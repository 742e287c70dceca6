"""Trains a compiled transformer with FSDP2 and tensor parallelism, and resumes it half way.

    torchrun --standalone --nproc-per-node=4 launch/examples/transformer.py

The model is written for one device. Its fused projections are sharded by column, so the `chunk`
that parts them crosses ranks. Under `keep_sharded=True` each part stays sharded.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dtensor_strided as ds

VOCABULARY, WIDTH, HEADS, LAYERS = 32, 16, 4, 2
STEPS, BATCH, LENGTH = 4, 4, 8
MAX_NORM = 0.1  # low enough to clip every step


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + checkpoint(self.attend, F.rms_norm(x, (WIDTH,)), use_reentrant=False)
        gate, up = self.gate_up(F.rms_norm(x, (WIDTH,))).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).permute(2, 0, 1, 3)  # head, batch, position, feature
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        scores = query @ key.mT * query.size(-1) ** -0.5
        future = scores.new_ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        attended = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        return self.out(attended.permute(1, 2, 0, 3).flatten(2))


class Transformer(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.double()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.mT, tokens[:, 1:])


def parallelise(model: Transformer, mesh: DeviceMesh, backend: str) -> Transformer:
    plan = {
        "embed": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.qkv": ColwiseParallel(use_local_output=False),
        "blocks.*.out": RowwiseParallel(input_layouts=Shard(-1)),
        "blocks.*.gate_up": ColwiseParallel(use_local_output=False),
        "blocks.*.down": RowwiseParallel(input_layouts=Shard(-1)),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model.to(mesh.device_type), mesh["tp"], plan)
    for block in model.blocks:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return model


class Trainer:
    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss, and the gradient's norm, since clipping and Adam would hide a wrong scale."""
        loss = self.model(tokens)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(
            [loss.detach(), norm.full_tensor() if isinstance(norm, DTensor) else norm]
        )

    # These two are what a distributed checkpoint calls.
    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def main(device: str, folder: str, backend: str) -> None:
    reference = Trainer(Transformer(seed=0).to(device))
    batches = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1)).to(device)
    expected = torch.stack([reference.step(tokens) for tokens in batches])

    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    my_batches = batches.chunk(2, dim=1)[mesh.get_local_rank("dp")]
    with ds.enable(keep_sharded=True):
        trainer = Trainer(parallelise(Transformer(seed=0), mesh, backend))
        before = [trainer.step(tokens) for tokens in my_batches[: STEPS // 2]]
        dcp.save({"trainer": trainer}, checkpoint_id=folder)

        trainer = Trainer(parallelise(Transformer(seed=1), mesh, backend))
        dcp.load({"trainer": trainer}, checkpoint_id=folder)
        after = [trainer.step(tokens) for tokens in my_batches[STEPS // 2 :]]
        weights = {name: part.full_tensor() for name, part in trainer.model.state_dict().items()}

    figures = torch.stack(before + after)
    dist.all_reduce(figures, dist.ReduceOp.AVG, mesh.get_group("dp"))
    torch.testing.assert_close(figures, expected)
    torch.testing.assert_close(weights, reference.model.state_dict())
    if dist.get_rank() == 0:
        print("losses:", *(f"{loss:.4f}" for loss in figures[:, 0]), "(same as on one device)")


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from devices import launched  # launch/devices.py: --device, and the process group

    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="inductor", help="torch.compile's backend")
    with launched(parser) as arguments, tempfile.TemporaryDirectory() as own_folder:
        folders = [own_folder]
        dist.broadcast_object_list(folders)  # All ranks use rank 0's.
        main(arguments.device, folders[0], arguments.backend)
