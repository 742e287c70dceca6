"""Takes the views that a graph returns out of it, to be made eagerly after it has run.

AOTAutograd would rebuild them with `as_strided`, from outputs that have lost their offsets,
placements and ties. Running the user's own view ops on the real base keeps all of those.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Graph, GraphModule, Node

from .._torch.compiler import _set_grad_enabled
from ..ops.as_strided_autograd import is_replayed, replayable

Epilogue = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]

# The Python spellings of views that have no aten view op of the same name.
_OTHER_VIEWS = {"getitem", "getattr", "_get_data_attr", "flatten", "unflatten", "type", "type_as"}
_CONVERSIONS = {"float", "double", "half", "bfloat16", "long", "int", "bool", "cpu", "cuda"}


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def storage_of(node: Any) -> int | None:
    """Identifies the root of a node's DTensor, or of its list of views."""
    value = value_of(node)
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return value.untyped_storage()._cdata if isinstance(value, DTensor) else None


def hoist_views(module: GraphModule) -> Epilogue | None:
    """Edits `module` to return the bases. The epilogue maps (inputs, outputs) to its results."""
    graph = module.graph
    output = graph.output_node()
    results: Any = output.args[0]
    reshaped = {storage_of(node) for node in graph.nodes if _changes_geometry(node)}
    views = {node for node in graph.nodes if _is_view(node) and storage_of(node) not in reshaped}

    def original(node: Any) -> Any:
        while isinstance(node, Node) and _returns_its_input(node):
            node = node.args[0]
        return node

    returned = [original(result) for result in results if storage_of(result)]
    if not any(node in views or node.op == "placeholder" for node in returned):
        return None

    after, grad_modes = Graph(), _grad_modes(graph)
    inputs, outputs = after.placeholder("inputs"), after.placeholder("outputs")
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    kept: list[Node] = []
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        node = original(node)
        if node not in copies:
            if node in views:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy)
                replayed = _name(node) == "as_strided" and is_replayed(value_of(node))
                call = _in_grad_mode(grad_modes[node], _replay if replayed else node.target)
                copies[node] = after.call_function(call, args, kwargs)
            elif node in positions:
                copies[node] = after.call_function(operator.getitem, (inputs, positions[node]))
            else:
                copies[node] = after.call_function(operator.getitem, (outputs, len(kept)))
                kept.append(node)
        return copies[node]

    after.output(torch.fx.map_arg(tuple(results), copy))
    output.args = (tuple(kept),)
    for node in reversed(graph.nodes):
        if node in views and not node.users:
            graph.erase_node(node)
    module.recompile()
    return GraphModule(torch.nn.Module(), after).forward


def _replay(input: DTensor, size: Any, stride: Any, storage_offset: Any = None) -> torch.Tensor:
    """Only after a write does autograd give a gradient to the elements outside the source view."""
    return torch.as_strided(*replayable(input, size, stride, storage_offset))


def _in_grad_mode(enabled: bool, target: Any) -> Callable[..., Any]:
    def view(*args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(enabled):
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    return view


def _grad_modes(graph: Graph) -> dict[Node, bool]:
    enabled, modes = torch.is_grad_enabled(), {}
    for node in graph.nodes:
        if node.target is _set_grad_enabled:
            enabled = bool(node.args[0])
        modes[node] = enabled
    return modes


def _name(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    target = node.target
    return target if isinstance(target, str) else getattr(target, "__name__", "").partition(".")[0]


def _overloads(node: Node) -> list[Any]:
    packet = getattr(torch.ops.aten, _name(node), None) if _name(node) else None
    return [getattr(packet, name) for name in packet.overloads()] if callable(packet) else []


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.args else node.kwargs.get("input")
    if storage_of(node) is None or storage_of(node) != storage_of(source):
        return False
    if isinstance(value_of(source), list | tuple):
        return _is_view(source)  # type: ignore[arg-type]
    named = _name(node) in _OTHER_VIEWS or _name(node) in _CONVERSIONS
    return named or any(op.is_view for op in _overloads(node))


def _changes_geometry(node: Node) -> bool:
    in_place = _name(node) == "requires_grad_" or any(
        torch.Tag.inplace_view in op.tags for op in _overloads(node)
    )
    return in_place and storage_of(node) is not None


def _returns_its_input(node: Node) -> bool:
    """As an in-place op does."""
    same = bool(node.args) and value_of(node) is value_of(node.args[0])
    return same and isinstance(value_of(node), DTensor) and not _changes_geometry(node)
