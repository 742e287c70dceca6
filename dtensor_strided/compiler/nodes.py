"""What the nodes of a dynamo graph do to the memory of their operands."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Node

from .._torch.core import _is_alias_of

# The Python spellings of views that have no aten view op of the same name.
_OTHER_VIEWS = {"getitem", "getattr", "_get_data_attr", "flatten", "unflatten", "type", "type_as"}
_CONVERSIONS = {"float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"}


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def storage_of(node: Any) -> int | None:
    """Identifies the root of a node's DTensor, or of its list of views."""
    value = _first(value_of(node))
    return value.untyped_storage()._cdata if isinstance(value, DTensor) else None


def name_of(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    target = node.target
    return target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]


def is_dtensor_view(node: Node) -> bool:
    source = node.args[0] if node.args else node.kwargs.get("input")
    if storage_of(node) is None or storage_of(node) != storage_of(source):
        return False
    if isinstance(value_of(source), list | tuple):
        return is_dtensor_view(source)  # type: ignore[arg-type]
    return _has_view_name(node)


def is_plain_view(node: Node, source: Node) -> bool:
    result = _first(value_of(node))
    if storage_of(source) or not (isinstance(result, torch.Tensor) and _has_view_name(node)):
        return False
    return _is_alias_of(result, _first(value_of(source)))


def is_to_local(node: Node) -> bool:
    return name_of(node) == "to_local" and isinstance(value_of(node.args[0]), DTensor)


def changes_geometry(node: Node) -> bool:
    tags = [op.tags for op in _overloads(node)]
    return name_of(node) == "requires_grad_" or any(torch.Tag.inplace_view in each for each in tags)


def returns_its_input(node: Node) -> bool:
    """As an in-place op does."""
    same = bool(node.args) and value_of(node) is value_of(node.args[0])
    return same and isinstance(value_of(node), torch.Tensor) and not changes_geometry(node)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else value


def _overloads(node: Node) -> list[Any]:
    packet = getattr(torch.ops.aten, name_of(node), None) if name_of(node) else None
    return [getattr(packet, name) for name in packet.overloads()] if callable(packet) else []


def _has_view_name(node: Node) -> bool:
    named = name_of(node) in _OTHER_VIEWS or name_of(node) in _CONVERSIONS
    return named or any(op.is_view for op in _overloads(node))
