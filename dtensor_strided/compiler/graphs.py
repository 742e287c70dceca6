"""What surrounds each compiled graph that has DTensors: its checks, and its epilogue."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule

from .. import _torch, settings, specs
from ..errors import StridedError
from ..patching import Patches, untraced
from ..roots import root_of
from ..ties.tensor import TiedDTensor, tie_of
from ..ties.tie import live, write_count
from . import faults, guards
from .hoisting import Epilogue, hoist_views, storage_of, value_of
from .tied_inputs import run_with_ties

Compiled = Callable[..., Any]


def install(patches: Patches) -> None:
    patches.wrap("call_user_compiler", _compile)


def _compile(stock: Any, output_graph: Any, module: GraphModule, examples: list[Any]) -> Compiled:
    nodes = [node for m in module.modules() if isinstance(m, GraphModule) for node in m.graph.nodes]
    has_dtensors = any(storage_of(node) for node in nodes)
    if output_graph.export or not (has_dtensors or settings.settings().plain_tensors):
        return stock(output_graph, module, examples)
    inputs = module.graph.find_nodes(op="placeholder")
    dtensors = {at: node for at, node in enumerate(inputs) if storage_of(node)}
    written = [at for at, node in dtensors.items() if write_count(value_of(node).untyped_storage())]
    tied = [at for at in dtensors if isinstance(examples[at], TiedDTensor)]

    guards.guard_settings(output_graph)
    epilogue = hoist_views(module)
    _check_remaining_aliases(module, [storage_of(inputs[at]) for at in tied])

    with Patches() as patches:
        tag = guards.cache_tag(output_graph, has_dtensors)
        patches.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        if any(examples[at].requires_grad and examples[at]._is_view() for at in written):
            # Torch guesses that a written input gets no gradient, but a view is written for its
            # base to be used.
            guess = {"disable_guess_zero_tangent_for_mutated_input_subclass": True}
            patches.enter_context(_torch.aot_config.patch(guess))
        faults.mend_scatters(patches)
        if settings.settings().plain_tensors:
            faults.mend_plain_as_strided(patches)
        compiled = stock(output_graph, module, examples)
    if not (tied or written or epilogue):
        return compiled
    return _linked(compiled, list(dtensors), tied, written, epilogue)


def _check_remaining_aliases(module: GraphModule, tied: list[int | None]) -> None:
    """Views made inside a subgraph, or reshaped in place, stay outputs of the graph."""
    inputs = [storage_of(node) for node in module.graph.find_nodes(op="placeholder")]
    outputs = [node for node in module.graph.output_node().all_input_nodes if storage_of(node)]
    for node in outputs:
        view = value_of(node)
        siblings = [other for other in outputs if storage_of(other) == storage_of(node)]
        if storage_of(node) in inputs or len(siblings) > 1:
            specs.concrete(view.storage_offset() - root_of(view).offset)
        tie = tie_of(view)
        crosses = tie and tie.needs_other_ranks and storage_of(node) not in inputs
        if (crosses and len(siblings) > 1) or storage_of(node) in tied:
            raise StridedError(
                "a compiled graph cannot keep a returned view that crosses ranks tied to its base, "
                "if the view is made inside a higher-order op or reshaped in place. Return a "
                "clone() of the view, or take the view outside."
            )


def _linked(
    compiled: Compiled,
    dtensors: list[int],
    tied: list[int],
    written: list[int],
    epilogue: Epilogue | None,
) -> Compiled:
    @untraced
    def run(*args: Any) -> Any:
        if written:
            _check_written_aliases(args, dtensors, written)
        outputs = run_with_ties(compiled, args, tied, written) if live or tied else compiled(*args)
        return epilogue(args, outputs) if epilogue else outputs

    return run


def _check_written_aliases(args: Sequence[Any], dtensors: list[int], written: list[int]) -> None:
    """A graph takes its inputs for separate tensors, and no guard says that they still are."""
    aliases: dict[int, list[int]] = {}
    for at in dtensors:
        aliases.setdefault(args[at].untyped_storage()._cdata, []).append(at)
    for group in aliases.values():
        for first, second in combinations(group, 2):
            pair = [args[first], args[second]]
            if (first in written or second in written) and _may_share_elements(pair):
                raise StridedError(
                    "a compiled function cannot write to one of its inputs when another is a view "
                    "of the same base. Take the view inside the function."
                )


def _may_share_elements(pair: list[DTensor]) -> bool:
    if pair[0].dtype != pair[1].dtype:
        return True
    return bool(_torch.overlapping_tensors(pair, symbolic=False))
