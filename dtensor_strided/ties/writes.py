"""Counts the writes to ordinary DTensors, which version counters miss too often to rely on."""

from types import FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from .. import _torch
from ..errors import StridedError
from ..local import is_functional
from ..patching import Handler, Op, Patches, run_stock, untraced
from ..roots import is_view
from ..specs import real_mesh, with_placements
from .rules import check_unchanged, count_writes, written_arguments, written_tensors
from .tie import deferred, live

aten = torch.ops.aten

_NEUTRAL = {"sum": 0, "product": 1}


def install(patches: Patches) -> None:
    _watch_dispatch_tail(patches)
    patches.handle({aten.fill_.Scalar: _fill, aten.fill_.Tensor: _fill, aten.zero_.default: _zero})
    patches.handle({aten.eye.out: _eye, aten.eye.m_out: _eye})
    known = {*_torch.strategies, *_torch.single_dim_strategies, *_torch.current("handlers")}
    patches.handle({op: _watched(op) for op in known if _escapes_tail(op)})
    patches.wrap((DTensor, "__setitem__"), _set_item)


def note_writes(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Compile needs to know which inputs its graph writes, since that graph bypasses DTensor.
    if live or torch.compiler.is_compiling():
        count_writes(written_tensors(op, args, kwargs))


def _watch_dispatch_tail(patches: Patches) -> None:
    """Torch's C++ ends every in-place and out= op by calling one Python method.

    It keeps the method that it first found, so the method's code is what must be replaced.
    """
    tail = _torch.dispatch_tail
    stock = FunctionType(tail.__code__, tail.__globals__, tail.__name__, tail.__defaults__)

    def noting_tail(dispatcher: Any, op: Op, args: Any, kwargs: Any, *rest: Any) -> Any:
        if rest[1].needs_redistribute:
            _check_not_lost(op, args, kwargs, rest[1].output_spec)
        note_writes(op, args, kwargs)
        return stock(dispatcher, op, args, kwargs, *rest)

    @untraced
    def trampoline(dispatcher: Any, *args: Any) -> Any:  # runs with torch's globals
        return dispatcher._strided_tail(dispatcher, *args)

    patches.set(_torch.dispatcher, "_strided_tail", noting_tail)
    patches.callback(setattr, tail, "__code__", tail.__code__)
    tail.__code__ = trampoline.__code__


def _check_not_lost(op: Op, args: Any, kwargs: Any, result: Any) -> None:
    """For a few ops torch redistributes the target itself, and so writes to a copy of it."""
    written = written_tensors(op, args, kwargs)
    if len(written) == 1 and is_view(written[0]) and isinstance(result, _torch.DTensorSpec):
        check_unchanged(op, written[0]._spec, result)


def _escapes_tail(op: Op) -> bool:
    """Torch tells in-place and out= ops by their names, and a custom handler comes first."""
    if not hasattr(op, "_schema") or not written_arguments(op):
        return False
    if handler := _torch.current("handlers").get(op):
        return not handler.__module__.startswith(__name__.partition(".")[0])
    return not (op._schema.name.endswith("_") or "out" in op._schema.overload_name)


def _watched(op: Op) -> Handler:
    stock = _torch.current("handlers").get(op)

    @untraced
    def handler(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        note_writes(op, args, kwargs)
        return (stock or run_stock)(op, args, kwargs)

    return handler


@untraced
def _fill(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Item assignment needs `fill_.Tensor`, and torch fills every share of a Partial sum."""
    target, value = args
    if isinstance(value, DTensor):
        whole = with_placements(value._spec, [Replicate()] * value.device_mesh.ndim)
        value = _torch.redistribute_local(value._local_tensor, value._spec, whole)
    if not isinstance(target, DTensor):
        return target.fill_(value)
    for mesh_dim, placement in enumerate(target.placements):
        if placement.is_partial() and type(placement) is not Partial:
            raise StridedError(f"cannot fill a tensor that is {placement}; redistribute it first")
        if type(placement) is Partial and placement.reduce_op in _NEUTRAL:
            place = real_mesh(target._spec).get_coordinate()
            if place is not None and place[mesh_dim] != 0:
                value = _NEUTRAL[placement.reduce_op]
    _each_once(target._local_tensor).fill_(value)
    note_writes(op, args, kwargs)
    return target


@untraced
def _zero(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    _each_once(args[0]._local_tensor).zero_()
    note_writes(op, args, kwargs)
    return args[0]


def _each_once(local: torch.Tensor) -> torch.Tensor:
    """Functionalization adds up the changes to all the copies in an expanded dim."""
    if is_functional(local):
        for dim, stride in enumerate(local.stride()):
            if type(stride) is int and stride == 0 and local.shape[dim] > 1:
                local = local.narrow(dim, 0, 1)
    return local


@untraced
def _eye(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    """Torch resizes the local tensor to the global size, over the elements next to a view."""
    out = kwargs["out"]
    if out.shape != (args[0], args[-1]):
        raise StridedError(f"eye cannot resize a DTensor of size {tuple(out.shape)}")
    with deferred():
        out.zero_().diagonal().fill_(1)
    return out


def _set_item(stock: Any, tensor: DTensor, index: Any, value: Any) -> None:
    with deferred():
        stock(tensor, index, value)
