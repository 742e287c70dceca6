"""Reads from a collective's arguments what it will bring this rank."""

from collections import Counter
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._torch.core import OpOverload, _pytree
from ..._torch.traffic import _resolve_process_group
from .table import Kind

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
# Torch's collectives have several names for each of these arguments.
_GROUPS = ("group_name", "process_group")
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensor", "tensors")
_OUTPUTS = ("output", "outputs", "output_tensor", "output_tensors")


class Collective(NamedTuple):
    group: dist.ProcessGroup
    device: torch.device
    kind: Kind
    received: int  # bytes from other ranks. A reduction counts as the size of its result.
    most: int  # the most that this rank knows any rank to receive
    is_uniform: bool = True  # every rank of the group finds the same `most`
    is_joint: bool = True  # every rank of the group calls it, unlike a send or a receive
    calls: int = 1


def measure(op: OpOverload, args: tuple[Any, ...]) -> Collective | None:
    """None for an op that moves no tensor between ranks."""
    if op.namespace not in _NAMESPACES:
        return None
    name = op.overloadpacket.__name__.replace("_", "")
    named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    group, inputs, tensors = _first(named, _GROUPS), _first(named, _INPUTS), _tensors(args)
    if group is None or not tensors or "barrier" in name:
        return None
    group = _process_group(group)
    ranks, me, given = group.size(), group.rank(), _nbytes(inputs)
    if ranks == 1:
        return None
    collective = partial(Collective, group, tensors[0].device)

    if "output_split_sizes" in named:
        rows = named["output_split_sizes"] or [len(inputs) // ranks] * ranks
        received = (sum(rows) - rows[me]) * prod(inputs.shape[1:]) * inputs.element_size()
        return collective("halo", received, received, is_uniform=False)
    if name == "batchp2pops":
        arriving: Counter[int] = Counter()
        for way, peer, data in zip(named["op_list"], named["peer_list"], inputs, strict=True):
            arriving[me if "recv" in way else peer] += data.nbytes * (peer != me)
        return collective("halo", arriving[me], max(arriving.values()), ranks == 2, False)
    if "recv" in name:
        return collective("halo", given, given, is_uniform=False, is_joint=False)
    if "send" in name:  # It is counted where it arrives.
        return collective("halo", 0, given, is_uniform=False, is_joint=False, calls=0)
    if "reduce" in name:
        result = given // ranks if "scatter" in name else given
        return collective("reduction", result, result)
    if "gather" in name or "alltoall" in name:
        received = given * (ranks - 1) // (1 if "gather" in name else ranks)
        return collective("gather", received, received)
    # What is left is a broadcast or a scatter.
    piece, source = _nbytes(_first(named, _OUTPUTS)) or given, _first(named, ("src", "root_rank"))
    return collective("gather", 0 if source == me else piece, piece)


def _first(named: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((named[name] for name in names if name in named), None)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _nbytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(tree))


def _process_group(group: Any) -> dist.ProcessGroup:
    if isinstance(group, torch.ScriptObject):
        return dist.ProcessGroup.unbox(group)
    return group if isinstance(group, dist.ProcessGroup) else _resolve_process_group(group)
