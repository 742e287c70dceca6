"""`cat` and `stack`, which are also the gradients of `split` and `unbind`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ..._torch.core import OutputSharding, _pytree, _StridedShard
from ..._torch.patches import Handler, Op, untraced
from ...runtime import specs
from ...runtime.cache import planned, recall, remember
from ...runtime.fallbacks import run_stock
from ...runtime.specs import Placements, Spec
from ...settings import settings
from ...sharding.layout import Layout
from ...sharding.plan.request import Copy
from ...tensor.wrapper import wrap
from ..placements import gradient_placements, map_placements, resized_placements
from ..source_placements import noted_spec
from .assembly import (
    REDUCE_OPS,
    Assembly,
    as_dtensors,
    assembly_of,
    dense,
    plain_result,
    require_one_mesh,
    sharded_dims,
    stock_answer,
    survives,
)
from .empty_operands import expect_plain_gradient, is_skipped

aten = torch.ops.aten

_STACK = aten.stack.default


def handlers() -> dict[Op, Handler]:
    return dict.fromkeys((aten.cat.default, _STACK), _join)


@untraced
def _join(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    tensors, dim = args[0], args[1] if len(args) > 1 else 0
    try:
        operands = [tensor._spec for tensor in tensors]
    except AttributeError:
        return _join(op, (as_dtensors(op, tensors), dim), kwargs)
    first, was_split = operands[0], None
    if settings().domain_parallel:
        was_split = noted_spec("Unbind" if op is _STACK else "Split")
    # A key that held `first` would keep it alive.
    key = (op, dim, was_split, *[None if spec is first else spec for spec in operands])
    is_real = type(tensors[0]._local_tensor) is torch.Tensor
    if not (is_real and (assembly := recall(first, key))):
        for tensor in (skipped := list(filter(is_skipped, tensors))):
            expect_plain_gradient(tensor)
        if (assembly := _choose(op, tensors, dim, was_split)) is None:
            return run_stock(op, args, kwargs)
        if is_real and not skipped:
            remember(first, key, assembly)
    if assembly.plan is None:
        return wrap(op([tensor._local_tensor for tensor in tensors], dim), assembly.result)
    return assembly.run(op, tensors)


def _choose(
    op: Op, tensors: Sequence[DTensor], dim: int, was_split: Spec | None
) -> Assembly | None:
    """None leaves the call to torch, which keeps sizes symbolic."""
    first, *others = operands = [tensor._spec for tensor in tensors]
    if specs.rank_is_symbolic():
        return None
    symbolic = specs.is_symbolic(operands)
    if was_split is not None and not (was_split.mesh == first.mesh and sharded_dims(was_split)):
        was_split = None
    if settings().domain_parallel and (was_split or any(map(sharded_dims, operands))):
        wanted = {spec.placements for spec in (*operands, was_split or first)}
        if not (symbolic and len(wanted) == 1 and _joins_locally(op, first, dim)):
            return _plan(first, op, tuple(others), dim, was_split)
    answer = stock_answer(op, (tensors, dim))
    if answer is None or not _can_redistribute(operands, answer):
        return _plan(first, op, tuple(others), dim, was_split)
    if answer.needs_redistribute or symbolic or not specs.in_mesh(first):
        return None
    assert isinstance(answer.output_spec, Spec)
    return Assembly(answer.output_spec, None)


def _joins_locally(op: Op, operand: Spec, dim: int) -> bool:
    return op is _STACK or dim % max(operand.ndim, 1) not in sharded_dims(operand)


def _can_redistribute(operands: Sequence[Spec], answer: OutputSharding) -> bool:
    """Torch's rule asks for some placements that it then cannot give an operand."""
    if answer.redistribute_schema is None:
        return True
    assert isinstance(answer.output_spec, Spec)
    leaves = _pytree.tree_leaves(answer.redistribute_schema.args_schema)
    needed = [leaf for leaf in leaves if isinstance(leaf, Spec)]
    for operand, target in zip(operands, needed, strict=True):
        if any(dim >= operand.ndim for dim in sharded_dims(target)):
            return False
        if _strands_strided_shard(operand.placements, target.placements):
            return False
        # It makes the shares of a sum by dividing, which turns integers into floats.
        dtype = specs.dtype_of(operand)
        divides = (
            dtype.is_floating_point
            or dtype.is_complex
            or specs.dtype_of(answer.output_spec) == torch.get_default_dtype()
        )
        for p, q in zip(operand.placements, target.placements, strict=True):
            if q.is_partial() and p != q and not (p.is_replicate() and (divides or q != Partial())):
                return False
    return True


def _strands_strided_shard(before: Placements, after: Placements) -> bool:
    """Whether one stays while a shard of the same dim, which gives it its meaning, goes."""
    pairs = list(zip(before, after, strict=True))
    left = {specs.shard_dim(p) for p, q in pairs if p != q}
    return any(isinstance(p, _StridedShard) and p == q and p.dim in left for p, q in pairs)


@planned
def _plan(
    first: Spec, op: Op, others: tuple[Spec, ...], dim: int, was_split: Spec | None
) -> Assembly:
    operands = [first, *others]
    layout, dtype = plain_result(op, operands, dim)
    require_one_mesh(op, operands)
    dim %= layout.ndim
    windows = [dense(spec).layout for spec in operands]
    placed = [spec.placements for spec in operands]
    if op is _STACK:
        windows = [Layout.of_dims([*w.dims[:dim], (1, 1), *w.dims[dim:]]) for w in windows]
        shifted = {d: d + (d >= dim) for d in range(first.ndim)}
        placed = [map_placements(placements, shifted) for placements in placed]
    # `cat` skips an empty tensor with one dim, however many the others have.
    parts = [at for at, window in enumerate(windows) if window.ndim == layout.ndim]
    parts_by_size = sorted(parts, key=lambda at: -windows[at].numel)

    placements: Placements = tuple(
        _common(choices, all(specs.dtype_of(spec) == dtype for spec in operands))
        for choices in zip(*(placed[at] for at in parts_by_size), strict=True)
    )
    mesh = specs.real_mesh(first).shape
    placements = resized_placements(placements, mesh, windows[parts_by_size[0]].size, layout.size)
    if was_split is not None and tuple(was_split.shape) == layout.size:
        placements = _as_source(was_split.placements, placements)
    result = specs.make_spec(first.mesh, placements, layout, dtype)

    is_local = (
        all(own == placements for own in placed)
        and len(parts) == len(operands)
        and _joins_locally(op, first, dim)
        and all(_cut_order(spec) == _cut_order(result) for spec in operands)
    )
    if is_local and specs.in_mesh(first):
        return Assembly(result, None)
    copies, start = [], 0
    for at in parts:
        if not windows[at].is_empty:
            corner = tuple(start if d == dim else 0 for d in range(layout.ndim))
            copies.append(Copy(windows[at], corner, at))
        start += windows[at].size[dim]
    return assembly_of(result, operands, copies)


def _common(choices: Sequence[Placement], same_dtype: bool) -> Placement:
    """Along one mesh dim: the first shard, or else a Partial that all operands have."""
    for placement in choices:
        if specs.shard_dim(placement) is not None:
            return placement
    agreed = same_dtype and len(set(choices)) == 1 and survives(choices[0], REDUCE_OPS)
    return choices[0] if agreed else Replicate()


def _as_source(source: Placements, joined: Placements) -> Placements:
    """A gradient is sharded as its source, even if the pieces were too short to be."""
    is_covered = all(
        specs.shard_dim(q) is None or specs.shard_dim(p) is not None
        for p, q in zip(source, joined, strict=True)
    )
    return gradient_placements(source, joined) if is_covered else joined


def _cut_order(spec: Spec) -> list[list[int]]:
    """For each sharded dim, the mesh dims that cut it, in turn."""
    sharding = specs.sharding_of(spec)
    return [[cut.mesh_dim for cut in sharding.cuts_of(dim)] for dim in sharding.cut_dims]
