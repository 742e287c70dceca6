"""What an op writes, and which writes torch refuses on a plain tensor."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from .. import _torch
from ..errors import StridedError
from ..layouts import layout_of
from ..patching import Op
from ..sharding.layout import Layout
from ..sharding.overlap import repeats
from ..specs import Spec, shard_dim
from .tie import count_write

Call = tuple[tuple[Any, ...], dict[str, Any]]

_FILLS = ("aten::fill_", "aten::zero_")
_REFUSAL = "unsupported operation: {} a single memory location. Please clone() the tensor before performing the operation."  # noqa: E501


def written_tensors(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[DTensor]:
    found: list[Any] = []
    for at, name in written_arguments(op):
        value = args[at] if at < len(args) else kwargs.get(name)
        found += value if isinstance(value, list | tuple) else [value]
    return [tensor for tensor in found if isinstance(tensor, DTensor)]


@lru_cache(maxsize=4096)
def written_arguments(op: Op) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(op._schema.arguments)
    return tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write)


def count_writes(tensors: Iterable[DTensor]) -> None:
    for tensor in tensors:
        count_write(tensor.untyped_storage())


def write_traits(op: Op) -> dict[str, bool]:
    name = op._schema.name
    random = torch.Tag.nondeterministic_seeded in op.tags
    return {
        "is_fill": name in _FILLS,
        "overwrites": name in (*_FILLS, "aten::copy_"),
        # Torch keeps replicas' random numbers alike only on the devices that it tracks.
        "replicas_differ": random and _torch.rng._rng_tracker is None,
    }


def one_by_one(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[DTensor]
) -> list[Call]:
    """Splits a foreach op whose entries alias, so that each sees the writes before it."""
    if not op._schema.name.startswith(("aten::_foreach_", "aten::_fused_")) or len(args[0]) < 2:
        return []
    storages = [id(t.untyped_storage()) for t in _dtensors((args, kwargs))]
    if all(storages.count(id(t.untyped_storage())) == 1 for t in written):
        return []

    def entry(value: Any, at: int) -> Any:
        is_list = isinstance(value, list | tuple) and len(value) == len(args[0])
        per_entry = op._overloadname == "Tensor" and len(args) == 4 and value is args[3]
        return value[at : at + 1] if is_list or per_entry else value

    return [
        (tuple(entry(v, at) for v in args), {k: entry(v, at) for k, v in kwargs.items()})
        for at in range(len(args[0]))
    ]


def check_overlap(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[DTensor]
) -> None:
    """Torch's own checks, which the local tensors of a tied view would slip past."""
    name = op._schema.name
    if name in _FILLS:
        return
    for target in written:
        if repeats(layout_of(target)):
            raise RuntimeError(
                _REFUSAL.format("more than one element of the written-to tensor refers to")
            )
        if is_elementwise(op) and any(
            _overlap_in_part(target, t) for t in _dtensors((args, kwargs))
        ):
            raise RuntimeError(
                _REFUSAL.format(
                    "some elements of the input tensor and the written-to tensor refer to"
                )
            )


def is_elementwise(op: Op) -> bool:
    name = op._schema.name
    return torch.Tag.pointwise in op.tags or name.startswith(("aten::copy_", "aten::_foreach"))


def placed_like(operand: DTensor, target: DTensor) -> DTensor:
    """Torch refuses to redistribute the operands of a target that has fewer rows than shards."""
    ranks = target.device_mesh.size()
    short = any(
        target.shape[d] < ranks for p in target.placements if (d := shard_dim(p)) is not None
    )
    if not short or operand.device_mesh != target.device_mesh or operand.ndim == 0:
        return operand
    if operand.shape != target.shape:
        operand = operand.redistribute(placements=[Replicate()] * operand.device_mesh.ndim)
        operand = operand.expand(target.shape)  # type: ignore[assignment]
    placements = [Replicate() if p.is_partial() else p for p in target.placements]
    return (
        operand
        if operand.placements == target.placements
        else operand.redistribute(None, placements)
    )


def check_unchanged(op: Op, view: Spec, result: Spec) -> None:
    if result.placements != view.placements or result.shape != view.shape:
        raise StridedError(
            f"{op} would turn a view of size {tuple(view.shape)} and placements "
            f"{view.placements} into {tuple(result.shape)} and {result.placements}, which "
            "its base cannot follow. Compute the result, then copy_() it into the view."
        )


def _dtensors(tree: Any) -> list[DTensor]:
    return [leaf for leaf in _torch.pytree.tree_leaves(tree) if isinstance(leaf, DTensor)]


def _overlap_in_part(a: DTensor, b: DTensor) -> bool:
    if a is b or not _torch.is_alias_of(a, b) or _torch.is_tracing():
        return False
    first, second = layout_of(a), layout_of(b)
    if first.is_empty or second.is_empty or not (first.is_dense and second.is_dense):
        return False  # torch does not look further either
    (start, stop), (other_start, other_stop) = _bytes(first, a), _bytes(second, b)
    if (start, stop) == (other_start, other_stop):
        return first.stride != second.stride
    return start < other_stop and other_start < stop


def _bytes(layout: Layout, tensor: DTensor) -> tuple[int, int]:
    return layout.offset * tensor.element_size(), (layout.last + 1) * tensor.element_size()
