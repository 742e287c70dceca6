"""What surrounds each compiled graph that has DTensors: its guards, and its links to ties.

A graph runs on local tensors, so DTensor never sees what it reads or writes.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from .. import _torch, settings, specs
from ..errors import StridedError
from ..patching import Patches, untraced
from ..roots import root_of
from ..ties.rules import count_writes
from ..ties.tensor import TiedDTensor, settle_autograd, tie_of, write_to
from ..ties.tie import commit, live, prepare, refresh, write_count
from . import faults
from .hoisting import Epilogue, hoist_views, storage_of, value_of

Compiled = Callable[..., Any]


def install(patches: Patches) -> None:
    patches.wrap("call_user_compiler", _compile)
    # A graph compiled without the package has its faults built in, and must not be reused.
    patches.wrap("extract_spec_guard", _stamped)
    patches.set(*_torch.owner("check_spec_guard"), _matches_if_stamped)


def _stamped(stock: Any, *args: Any) -> Any:
    spec = stock(*args)
    vars(spec)["_strided"] = True
    return spec


def _matches_if_stamped(spec: Any, expected: Any) -> bool:
    return "_strided" in expected.__dict__ and spec._check_equals(expected, skip_shapes=True)


def _compile(stock: Any, output_graph: Any, module: GraphModule, examples: list[Any]) -> Compiled:
    nodes = [node for m in module.modules() if isinstance(m, GraphModule) for node in m.graph.nodes]
    has_dtensors = any(storage_of(node) for node in nodes)
    if output_graph.export or not (has_dtensors or settings.settings().plain_tensors):
        return stock(output_graph, module, examples)
    inputs = module.graph.find_nodes(op="placeholder")
    dtensors = {at: node for at, node in enumerate(inputs) if storage_of(node)}
    written = [at for at, node in dtensors.items() if write_count(value_of(node).untyped_storage())]
    tied = [at for at in dtensors if isinstance(examples[at], TiedDTensor)]

    sources = _torch.sources
    holder = sources.AttrSource(output_graph.root_tx.import_source(settings.__name__), "state")
    _guard_equal(sources.AttrSource(holder, "token"))
    offsets = _guard_offsets(list(dtensors.values()), nodes)
    epilogue = hoist_views(module)
    _check_remaining_aliases(module)

    with Patches() as patches:
        tag = _cache_tag(offsets, has_dtensors)
        patches.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        faults.mend_scatters(patches)
        if settings.settings().plain_tensors:
            faults.mend_plain_as_strided(patches)
        compiled = stock(output_graph, module, examples)
    return _linked(compiled, tied, written, epilogue) if tied or written or epilogue else compiled


def _cache_tag(offsets: list[int], has_dtensors: bool) -> str:
    """What shapes a graph and is missing from torch's cache key. Ranks may share one cache."""
    by_rank = has_dtensors and not _torch.distributed_config.compile_on_one_rank
    rank = dist.get_rank() if by_rank and dist.is_initialized() else None
    own = _source_digest(), settings.state.token, offsets, rank
    return f"{torch.compiler.config.cache_key_tag} dtensor_strided {own}"


@cache
def _source_digest() -> str:
    package = Path(settings.__file__).parent
    files = sorted([*package.glob("*.py"), *package.glob("*/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _guard_equal(source: Any) -> None:
    _torch.install_guard(source.make_guard(_torch.GuardBuilder.EQUALS_MATCH))


def _guard_offsets(inputs: list[Node], nodes: list[Node]) -> list[int]:
    """One graph serves an input at any offset, unless it names addresses."""
    if not any(word in str(node.target) for node in nodes for word in _NAMES_ADDRESSES):
        return []
    offsets = []
    for node in inputs:
        if type(offset := value_of(node).storage_offset()) is int:  # symbols are guarded by use
            source, sources = node.meta["grapharg"].source, _torch.sources
            _guard_equal(
                sources.TensorPropertySource(source, sources.TensorProperty.STORAGE_OFFSET)
            )
            offsets.append(offset)
    return offsets


_NAMES_ADDRESSES = ("as_strided", "storage_offset")


def _check_remaining_aliases(module: GraphModule) -> None:
    """Views made inside a subgraph, or reshaped in place, stay outputs of the graph."""
    inputs = [storage_of(node) for node in module.graph.find_nodes(op="placeholder")]
    outputs = [node for node in module.graph.output_node().all_input_nodes if storage_of(node)]
    for node in outputs:
        view = value_of(node)
        siblings = [other for other in outputs if storage_of(other) == storage_of(node)]
        if storage_of(node) in inputs or len(siblings) > 1:
            specs.concrete(view.storage_offset() - root_of(view).offset)
        tie = tie_of(view)
        if tie and tie.needs_other_ranks and len(siblings) > 1 and storage_of(node) not in inputs:
            raise StridedError(
                "a compiled graph cannot return both a tensor and a view of it that crosses ranks, "
                "if the view is made inside a higher-order op or reshaped in place. Return a "
                "clone() of the view, or take the view outside."
            )


def _linked(
    compiled: Compiled, tied: list[int], written: list[int], epilogue: Epilogue | None
) -> Compiled:
    @untraced
    def run(*args: Any) -> Any:
        outputs = _run_with_ties(compiled, args, tied, written) if live else compiled(*args)
        return epilogue(args, outputs) if epilogue else outputs

    return run


def _run_with_ties(
    compiled: Compiled, args: Sequence[Any], tied: list[int], written: list[int]
) -> Any:
    views, targets = [args[at] for at in tied], [args[at] for at in written]
    for target in targets:
        for other in args:
            aliased = (
                other is not target
                and isinstance(other, DTensor)
                and _torch.is_alias_of(target, other)
            )
            if aliased and (tie_of(target) or tie_of(other)):
                raise StridedError(
                    "a compiled function cannot write to one of its inputs when another is a view "
                    "of the same base that crosses ranks. Take the view inside the function."
                )
    writes = [(tie, write_to(target)) for target in targets if (tie := tie_of(target))]
    for tie, write in writes:
        prepare(tie, write)
    refresh(tie for view in views if (tie := tie_of(view)))
    settle_autograd(views)
    try:
        outputs = compiled(*args)
        for tie, write in writes:
            commit(tie, write)
    finally:
        count_writes(target for target in targets if not tie_of(target))
    return outputs
