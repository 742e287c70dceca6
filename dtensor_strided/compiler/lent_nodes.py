"""Finds the nodes of a graph that lie in the `to_local()` of a tied view.

If the graph returns one, a later write to it must reach the view's base, or else raise.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..tensor.local_piece import LocalPiece
from ..tensor.tied_ops import tie_of
from .nodes import (
    changes_geometry,
    is_plain_view,
    is_to_local,
    name_of,
    returns_its_input,
    storage_of,
    value_of,
)


class Lent(NamedTuple):
    nodes: set[Node]
    # The `to_local()` calls on views that the graph itself exchanges. Code on local tensors may
    # differ by rank, so whether one is returned must not decide where that exchange is made.
    exchanged: set[Node]


def lent_nodes(graph: Graph, examples: Sequence[Any], reshaped: Collection[int | None]) -> Lent:
    """`reshaped` are the roots whose views cannot be taken again after the graph."""
    inputs = dict(zip(graph.find_nodes(op="placeholder"), examples, strict=True))
    observable = set(map(storage_of, [*inputs, *graph.output_node().all_input_nodes]))
    tied = {storage_of(node) for node, real in inputs.items() if storage_of(node) and tie_of(real)}
    nodes, exchanged = {node for node, real in inputs.items() if type(real) is LocalPiece}, set()
    for node in graph.nodes:
        if not node.all_input_nodes:
            continue
        source = node.all_input_nodes[0]
        if source in nodes:
            if changes_geometry(node):
                return Lent(set(), set())
            if name_of(node).endswith("from_local"):
                tied.add(storage_of(node))
                nodes.add(node)
            elif returns_its_input(node) or is_plain_view(node, source):
                nodes.add(node)
        if is_to_local(node) and (root := storage_of(source)) not in reshaped:
            tie = tie_of(value_of(source))
            if tie and tie.needs_other_ranks:
                if root in observable or root in tied:
                    nodes.add(node)
                    exchanged.add(node)
            # A tie that is on some ranks only must not make their backward passes differ.
            elif root in tied or (tie and root in observable and not value_of(node).requires_grad):
                nodes.add(node)
    return Lent(nodes, exchanged)
