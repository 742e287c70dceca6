"""Plans and runs an op whose result is copies of its operands, or leaves it to torch's rule."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ..._torch.core import OutputSharding, _pytree
from ..._torch.patches import Op
from ...errors import StridedError
from ...runtime import specs
from ...runtime.exchange import fetch, plan_for
from ...runtime.fallbacks import propagate
from ...runtime.layouts import layout_of
from ...runtime.specs import Placements, Spec
from ...runtime.tracing import unobserved
from ...sharding.layout import Layout
from ...sharding.plan.planner import Plan
from ...sharding.plan.request import Copy, Destination, Request, Sharded
from ...sharding.plan.runs import Box, copies_of
from ...tensor.wrapper import wrap
from ..placements import resized_placements
from ..scatter import as_dtensor
from ..writes.operands import local_piece

REDUCE_OPS = ("sum", "avg", "max", "min")


class Assembly(NamedTuple):
    result: Spec
    plan: Plan | None  # None if the op itself, run on the local tensors, gives each rank's piece
    # For each operand, what it must first become if it is Partial where the result is not.
    reductions: tuple[Placements | None, ...] = ()

    def run(self, op: Op, operands: Sequence[DTensor]) -> DTensor:
        assert self.plan is not None
        dtype, pieces = specs.dtype_of(self.result), []
        for operand, reduced in zip(operands, self.reductions, strict=True):
            local = (
                local_piece(op, operand, self.result, reduced) if reduced else operand._local_tensor
            )
            pieces.append(local if local.dtype == dtype else local.to(dtype))
        return wrap(fetch(operands[0]._spec, self.plan, *pieces), self.result)


def assembly_of(
    result: Spec, operands: Sequence[Spec], copies: Sequence[Copy], fill: complex | None = None
) -> Assembly:
    """The windows of `copies` address their operands as `dense` lays them out."""
    layout = specs.layout_in(result)
    destination = Destination(layout.size, layout.order, specs.sharding_of(result))
    request = Request(destination, tuple(map(dense, operands)), tuple(copies), fill)
    reductions = tuple(reduction_of(spec.placements, result.placements) for spec in operands)
    return Assembly(result, plan_for(result, request), reductions)


def rearranged(
    source: Spec,
    layout: Layout,
    boxes: Iterable[Box],
    reduce_ops: Sequence[str] = REDUCE_OPS,
    fill: complex | None = None,
) -> Assembly:
    """For a result with one operand, which stays Partial where that is by one of `reduce_ops`."""
    copies = copies_of(dense(source).layout, boxes)
    return assembly_of(resized(source, layout, reduce_ops), [source], copies, fill)


def resized(source: Spec, layout: Layout, reduce_ops: Sequence[str]) -> Spec:
    kept = tuple(p if survives(p, reduce_ops) else Replicate() for p in source.placements)
    placements = resized_placements(kept, specs.real_mesh(source).shape, source.shape, layout.size)
    return specs.make_spec(source.mesh, placements, layout, specs.dtype_of(source))


def survives(placement: Placement, reduce_ops: Sequence[str]) -> bool:
    """Torch's subclasses of Partial hold more than a share of each element."""
    return (
        placement.reduce_op in reduce_ops
        if type(placement) is Partial
        else not placement.is_partial()
    )


def reduction_of(operand: Placements, result: Placements) -> Placements | None:
    pairs = zip(operand, result, strict=True)
    reduced = tuple(Replicate() if p.is_partial() and p != q else p for p, q in pairs)
    return None if reduced == operand else reduced


def dense(spec: Spec) -> Sharded:
    layout = specs.layout_in(spec)
    return Sharded(Layout.dense(layout.size, layout.order), specs.sharding_of(spec))


def local_layout(spec: Spec) -> Layout | None:
    """For this rank's piece of a new tensor. None outside the mesh."""
    if (me := specs.coordinate(spec)) is None:
        return None
    layout = specs.layout_in(spec)
    return Layout.dense(specs.sharding_of(spec).local_size(layout.size, me), layout.order)


def as_dtensors(op: Op, tensors: Sequence[torch.Tensor]) -> list[DTensor]:
    """Plain tensors count as replicas where torch allows that, and in a gradient formula."""
    first = next(tensor for tensor in tensors if isinstance(tensor, DTensor))
    return [t if isinstance(t, DTensor) else as_dtensor(op, t, first) for t in tensors]


def require_one_mesh(op: Op, operands: Sequence[Spec]) -> None:
    if any(spec.mesh != operands[0].mesh for spec in operands):
        raise StridedError(f"the operands of {op} are on different meshes")


def sharded_dims(spec: Spec) -> set[int]:
    return {dim for dim in map(specs.shard_dim, spec.placements) if dim is not None}


def plain_result(op: Callable[..., torch.Tensor], *args: Any) -> tuple[Layout, torch.dtype]:
    """What `op` gives for plain tensors in place of the specs in `args`, or the error they get."""

    def run(stand_in: Callable[[Spec], torch.Tensor]) -> torch.Tensor:
        return op(*_pytree.tree_map_only(Spec, stand_in, args))

    with unobserved():
        try:
            result = run(_meta_tensor)
        except Exception:
            result = None
        if result is None:  # Meta kernels word their errors otherwise than the real ones.
            result = run(
                lambda spec: torch.zeros((), dtype=specs.dtype_of(spec)).expand(spec.shape)
            )
        return layout_of(result), result.dtype


def in_format_of(source: Spec, size: Sequence[int]) -> Layout:
    """Channels last if `source` is. Some real kernels keep that where their meta kernels do not."""
    return Layout.dense(size, plain_result(torch.cat, [source])[0].order)


def stock_answer(op: Op, args: tuple[Any, ...]) -> OutputSharding | None:
    """None if torch's rule refuses the call. Planning it then finds out whose fault that is."""
    try:
        return propagate(op, args, {})
    except (AttributeError, TypeError):  # torch has changed, which must not pass for a refusal
        raise
    except Exception:
        return None


def _meta_tensor(spec: Spec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=specs.dtype_of(spec), device="meta")
