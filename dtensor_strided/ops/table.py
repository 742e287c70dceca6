"""Every op that the package serves, and the function that turns the core on."""

from .._torch.patches import Handler, Op, Patches
from ..runtime import policy, transport
from ..tensor import aliases, living_views, roots, watching
from ..tensor.tied import takes_tied_views
from ..tensor.write_rules import written_arguments
from . import (
    as_strided,
    as_strided_autograd,
    derived,
    fills,
    in_place_views,
    reinterpret,
    scatter,
    shifts,
    statistics,
    views,
    windows,
)
from .statistics import batch_norm
from .writes import assignment, indexed_ops, out_forms, plain_operands, routing

# These are given tied views as they are, since a view needs no values.
_VIEW_FAMILIES = (derived, in_place_views, views, as_strided, reinterpret)
# So are these, which write to operands that their schemas do not declare.
_SILENT_WRITERS = (batch_norm,)
# These are given ordinary DTensors, and what their ops write is recorded for them.
_OTHER_FAMILIES = (
    fills,
    indexed_ops,
    scatter,
    shifts,
    statistics,
    windows,
)


def handlers() -> dict[Op, Handler]:
    table: dict[Op, Handler] = {}
    for family in _VIEW_FAMILIES + _SILENT_WRITERS:
        table |= {op: takes_tied_views(handler) for op, handler in family.handlers().items()}
    for family in _OTHER_FAMILIES:
        for op, handler in family.handlers().items():
            table[op] = watching.recording(handler) if written_arguments(op) else handler
    return table


def install(patches: Patches) -> None:
    for part in (transport, roots, aliases, living_views, watching, as_strided_autograd, windows):
        part.install(patches)
    for part in (in_place_views, routing, assignment, plain_operands, out_forms):
        part.install(patches)
    patches.handle(handlers())
    statistics.install(patches)
    patches.callback(policy.forget_warnings)
