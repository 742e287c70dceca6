"""Trains sliding-window attention on a sequence that stays sharded from the tokens to the loss.

    torchrun --standalone --nproc-per-node=2 launch/examples/sliding_window.py

The model is written for one device. `unfold` fetches the few keys and values that a rank's windows
need from its neighbour, and under `keep_sharded=True` the shifted loss gathers nothing either.
"""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import dtensor_strided as ds

VOCABULARY, WIDTH, WINDOW = 32, 16, 5
BATCH, LENGTH, STEPS = 2, 45, 4  # the length need not divide among the ranks


class WindowedModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Logits for each position that has a whole window behind it. The sequence is dim 0."""
        x = self.embed(tokens)
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        keys, values = key.unfold(0, WINDOW, 1), value.unfold(0, WINDOW, 1)
        scores = (query[WINDOW - 1 :].unsqueeze(-1) * keys).sum(-2, keepdim=True) / WIDTH**0.5
        attended = (scores.softmax(-1) * values).sum(-1)
        return self.head(x[WINDOW - 1 :] + attended)


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:-1].mT, tokens[WINDOW:])


def new_model(device: str) -> nn.Module:
    torch.manual_seed(0)
    return WindowedModel().to(device, torch.float64)


def train(model: nn.Module, tokens: torch.Tensor) -> list[torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(STEPS):
        loss = next_token_loss(model(tokens), tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def main(device: str) -> None:
    reference = new_model(device)
    tokens = torch.randint(VOCABULARY, (LENGTH, BATCH)).to(device)
    expected = train(reference, tokens)

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    with ds.enable(keep_sharded=True):
        model = distribute_module(new_model(device), mesh)
        sharded = distribute_tensor(tokens, mesh, [Shard(0)])
        losses = [whole(loss) for loss in train(model, sharded)]
        weights = {name: whole(tensor) for name, tensor in model.state_dict().items()}
        # The mode hooks every module's backward, and torch warns of that for the embedding.
        with CommDebugMode() as collectives, warnings.catch_warnings(action="ignore"):
            logits = model(sharded)
            next_token_loss(logits, sharded).backward()
        shifted = logits[:-1], sharded[WINDOW:]

    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(weights, reference.state_dict())
    counts = {op.__name__: count for op, count in collectives.get_comm_counts().items()}
    assert set(counts) <= {"all_to_all_single", "all_reduce"}, f"something was gathered: {counts}"
    assert all(isinstance(t, DTensor) and t.placements == (Shard(0),) for t in shifted)
    if dist.get_rank() == 0:
        print("losses:", *(f"{loss:.4f}" for loss in losses), "(same as on one device)")
        print("collectives in one forward and backward pass:", counts)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1]))
    from devices import launched  # launch/devices.py: --device, and the process group

    with launched() as arguments:
        main(arguments.device)
