"""Lets torch gather the shards of a conjugate view.

Its collectives refuse one. Padding resolves it, but only on ranks with a short shard, which then
hang.
"""

from typing import Any

import torch

from .._torch.core import GATHER_SHARDS, MOVE_SHARDS
from .._torch.patches import Patches


def install(patches: Patches) -> None:
    patches.wrap(GATHER_SHARDS, _resolved)
    patches.wrap(MOVE_SHARDS, _resolved)


def _resolved(stock: Any, shard: Any, local_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    resolved = local_tensor.resolve_conj() if local_tensor.is_conj() else local_tensor
    return stock(shard, resolved, *args, **kwargs)
