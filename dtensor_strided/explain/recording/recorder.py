"""The dispatch mode behind `traffic`: it sees each op on DTensors, and the collectives beneath."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.tensor import DTensor, Placement

from ..._torch.core import (
    DisableTorchFunctionSubclass,
    OpOverload,
    _get_current_dispatch_mode_stack,
    _pytree,
)
from ...runtime.exchange import Transfer, TransferObserver
from ...runtime.specs import Spec
from ...runtime.tracing import replace_top_modes
from ...sharding.plan.loads import Way
from ...sharding.plan.ownership import Sharding
from ...tensor.tied import TiedDTensor
from .collectives import Collective, measure
from .limit import Limit
from .origins import Origin, origin
from .table import Kind, Row, Traffic


@dataclass
class _Call:
    """An op on DTensors that is under way. Its rows wait for the placements of its result."""

    name: str
    operand: DTensor
    rows: list[Row] = field(default_factory=list)


class Recorder(TransferObserver):
    """For the length of each op on DTensors, a second recorder that has a `call` takes over."""

    supports_higher_order_operators = True

    def __init__(self, table: Traffic, limit: Limit | None, call: _Call | None = None) -> None:
        super().__init__()
        self._table, self._limit, self._call = table, limit, call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch.compile would run eagerly under this mode.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if any(issubclass(cls, DTensor) for cls in types):
            if self._call:
                return NotImplemented  # DTensor runs the op, while this mode stays on.
            with DisableTorchFunctionSubclass() if TiedDTensor in types else nullcontext():
                return self._run_op(func, args, kwargs)
        if collective := measure(func, args):
            self._on_collective(collective)
        return func(*args, **kwargs)

    def before_transfer(self, transfer: Transfer, spec: Spec) -> None:
        if self._limit:
            row = self._row(origin()._replace(transfer=transfer), "halo")
            self._limit.check_transfer(row, transfer, spec)

    def _run_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        operands = _dtensors((args, kwargs))
        sharded = (x for x in operands if not all(p.is_replicate() for p in x.placements))
        call, after = _Call(op.overloadpacket.__name__, next(sharded, operands[0])), ""
        inner = Recorder(self._table, self._limit, call)
        try:
            # A limit goes first, so that no other mode counts a collective that it refuses.
            with inner if self._limit else _beneath_other_modes(inner):
                result = op(*args, **kwargs)
            if call.rows:
                after = _text((_dtensors(result) or operands)[0].placements)
            return result
        finally:
            for row in call.rows:
                self._table.add(row._replace(after=row.after or after))

    def _on_collective(self, collective: Collective) -> None:
        source = origin()
        if not (self._call or source.in_dtensor):
            return
        row = self._row(source, collective.kind)
        if self._limit and source.transfer is None:
            mesh = self._call.operand.device_mesh if self._call else None
            mesh = source.redistribution[0].mesh if source.redistribution else mesh
            self._limit.check_collective(row, collective, mesh)
        if collective.calls:
            add = self._call.rows.append if self._call else self._table.add
            add(row._replace(bytes=collective.received))

    def _row(self, source: Origin, kind: Kind) -> Row:
        name, before, after = source.entry or "(unknown)", "", ""
        if self._call:
            name, before = self._call.name, _text(self._call.operand.placements)
        elif source.transfer:
            before, after = _ends(source.transfer)
        if source.redistribution:
            before, after = (_text(spec.placements) for spec in source.redistribution)
        if source.is_refresh:
            kind = "refresh"
        elif source.transfer and _replicates(source.transfer):
            kind = "gather"
        return Row(source.file, source.line, name, source.backward, before, after, kind, 1, 0)


@contextmanager
def _beneath_other_modes(mode: Recorder) -> Iterator[None]:
    """So that they still see the op on DTensors, which `mode` passes straight to DTensor."""
    others = _get_current_dispatch_mode_stack()
    replace_top_modes(others, [mode, *others])
    try:
        yield
    finally:
        replace_top_modes([mode, *others], others)


def _replicates(transfer: Transfer) -> bool:
    """Whether all the ranks along a mesh dim that it crosses get the same elements."""
    cutting = transfer.plans[0].request.destination.sharding.cutting_mesh_dims
    return transfer.way is Way.FETCH and not set(transfer.mesh_dims) <= set(cutting)


def _ends(transfer: Transfer) -> list[str]:
    def text(sharding: Sharding) -> str:
        cuts = {cut.mesh_dim: f"S({cut.dim})" for cut in sharding.cuts}
        return ", ".join(cuts.get(m, "R") for m in range(len(sharding.mesh)))

    request = transfer.plans[0].request
    ends = [text(request.sources[0].sharding), text(request.destination.sharding)]
    return ends[::-1] if transfer.way.is_backward else ends


def _dtensors(tree: object) -> list[DTensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, DTensor)]


def _text(placements: Sequence[Placement]) -> str:
    return ", ".join(map(str, placements))
