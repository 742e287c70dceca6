"""Asks the installed torch what a view op gives: its geometry, and its placements on a DTensor."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..layouts import layout_of
from ..local import below_autograd
from ..patching import Op
from ..sharding.layout import Layout
from ..specs import Spec, is_symbolic


class StockAnswer(NamedTuple):
    results: list[Spec]
    needed: Spec  # what torch would redistribute the source to
    local_op: Op
    local_args: tuple[Any, ...]


def geometry(
    op: Op, source: Layout, dtype: torch.dtype, args: Sequence[Any]
) -> list[tuple[Layout, torch.dtype]]:
    """The results of `op` on a plain tensor, or that tensor's error."""
    with _unobserved(is_symbolic(source, args)):
        plain = torch.empty_strided(source.size, source.stride, dtype=dtype, device="meta")
        if type(source.offset) is not int or source.offset:
            span = source.offset if source.is_empty else source.last + 1
            plain = plain.new_empty(span).as_strided(*source)
        results = op(plain, *args)
        return [(layout_of(t), t.dtype) for t in _listed(results)]


def ask(
    op: Op, spec: Spec, args: Sequence[Any], layouts: list[Layout], traced: bool
) -> StockAnswer | None:
    """None if torch refuses the op, whose results have these `layouts`."""
    propagator = _torch.propagator if traced else _knowing(op, layouts, spec.tensor_meta.dtype)
    try:
        # A traced answer may hold new graph nodes, such as this rank's coordinate.
        with ExitStack() if traced else _unobserved(symbolic=False):
            answer = _torch.propagate(propagator, _torch.OpSchema(op, (spec, *args), {}))
    except Exception:  # its refusals are of any type, and the arguments are known to be valid
        return None
    results, schema = _listed(answer.output_spec), answer.redistribute_schema
    if not answer.needs_redistribute:
        return StockAnswer(results, spec, op, tuple(args))
    needed, *local_args = schema.args_schema
    rewritten = answer.use_val_from_redistribute_schema
    return StockAnswer(results, needed, schema.op, tuple(local_args if rewritten else args))


def _knowing(op: Op, layouts: list[Layout], dtype: torch.dtype) -> Any:
    """A propagator that skips running `op` on fake tensors, which is most of its time."""
    metas = [_torch.TensorMeta(torch.Size(size), stride, dtype) for size, stride, _ in layouts]
    many = isinstance(op._schema.returns[0].type, torch.ListType)
    propagator = copy.copy(_torch.propagator)
    setattr(propagator, _torch.propagate_meta.__name__, lambda _: metas if many else metas[0])
    return propagator


@contextmanager
def without_new_symbols() -> Iterator[None]:
    """Data-dependent sizes made inside are not ones that the graph has to bind."""
    fake_mode = _torch.detect_fake_mode()
    shape_env = fake_mode and fake_mode.shape_env
    with shape_env.ignore_fresh_unbacked_symbols() if shape_env else ExitStack():
        yield


@contextmanager
def _unobserved(symbolic: bool) -> Iterator[None]:
    """Planning must not show in traces, or a cold cache would look different from a warm one."""
    with ExitStack() as stack:
        fake_mode = symbolic and _torch.detect_fake_mode()
        if fake_mode:
            stack.enter_context(without_new_symbols())
        stack.enter_context(_torch.no_modes())
        stack.enter_context(_torch.no_torch_function())
        stack.enter_context(below_autograd())
        if fake_mode:
            stack.enter_context(fake_mode)
        yield


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
