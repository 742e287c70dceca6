"""Runs an op that is not a view on tied views: on ordinary DTensors over the same buffers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._torch.patches import Op
from ..runtime.pointwise import PointwiseCall, local_call
from . import write_rules as rules
from .ledger import record_writes, region_of
from .lists import run_in_parts
from .roots import stored_local
from .tie import Need, Tie, refresh, require_enabled
from .wrapper import wrap
from .write_through import WriteThrough

Twins = dict[int, tuple[Any, DTensor]]  # id(view) -> (view, its ordinary twin)


def tie_of(tensor: torch.Tensor) -> Tie | None:
    return None if type(tensor) is DTensor else getattr(tensor, "_tie", None)


def refresh_views(views: Iterable[Any]) -> None:
    if needs := needs_of(views):
        refresh(needs)


def run_on_buffers(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs and (found := local_call(op, args, lambda: _untied(args, {}))):
        call, local_args, spec = found
        if not call.is_mutable:
            refresh_views(args)
            return wrap(call.run(*local_args), spec)
        if tie_of(args[0]) and rules.stands_alone(args):
            return _write_pointwise(call, args, local_args)
    twins: Twins = {}
    plain_args = _untied(args, twins)
    plain_kwargs = kwargs and dict(zip(kwargs, _untied(kwargs.values(), twins), strict=True))
    if not rules.written_arguments(op):
        refresh_views([view for view, _ in twins.values()])
        result = op(*plain_args, **plain_kwargs)
    elif rules.entries_alias(op, args, kwargs):
        refresh_views(view for view, _ in twins.values())  # together, and not entry by entry
        run_in_parts(op, args, kwargs, length=1)
        return None
    else:
        result = _write(op, (args, kwargs), (plain_args, plain_kwargs), twins)
    if isinstance(result, list | tuple):
        return type(result)(_tied_again(item, twins) for item in result)
    return _tied_again(result, twins)


def _write_pointwise(call: PointwiseCall, args: tuple[Any, ...], local_args: list[Any]) -> Any:
    write = WriteThrough(args[0])
    may_fail_midway = not local_args[0].is_floating_point()  # as on a division by zero
    needs = needs_of(args[1:]) + write.needs
    _carry([write], needs, lambda: call.run(*local_args), may_fail_midway)
    refresh_views(args[:1])
    return args[0]


def _write(op: Op, call: rules.Call, plain_call: rules.Call, twins: Twins) -> Any:
    require_enabled()
    written = rules.written_tensors(op, *call)
    targets: list[Any] = [view for view in written if id(view) in twins]
    # Other ranks may hold an ordinary DTensor where this one holds a tie that sends nothing.
    crossing = {at for at, (v, _) in twins.items() if v._tie and v._tie.needs_other_ranks}
    if crossing:
        rules.check_overlap(op, *call, written)
    writes = [WriteThrough(view, **rules.write_traits(op)) for view in targets if view._tie]
    overwritten = {id(view) for view in targets}
    needs = needs_of(view for at, (view, _) in twins.items() if at not in overwritten)
    needs += [need for write in writes for need in write.needs]
    if needs or any(write.sends for write in writes):
        rules.rehearse(op, *plain_call)  # a rank that fails alone must not wait for the others

    def run() -> Any:
        result = op(*plain_call[0], **plain_call[1])
        for view in targets:
            rules.check_unchanged(op, view._spec, twins[id(view)][1]._spec)
        return result

    result = _carry(writes, needs, run)
    record_writes(view for view in targets if view._tie is None)
    refresh_views(view for view in targets if view._tie and _was_ever_filled(view._tie))
    return result


def _carry(
    writes: list[WriteThrough],
    needs: list[Need],
    run: Callable[[], Any],
    may_fail_midway: bool = True,
) -> Any:
    """Runs an op that writes into buffers, and passes that on, or else leaves all as it was."""
    refreshed = refresh(needs) if needs else ()
    for write in writes:
        write.begin(refreshed, may_fail_midway)
    try:
        result = run()
    except BaseException:
        for write in writes:
            write.abandon()
        raise
    for write in writes:
        write.commit()
    return result


def _was_ever_filled(tie: Tie) -> bool:
    """A view that was taken only to be overwritten is not fetched afterwards either."""
    return all(link.was_filled for link in tie.lineage() if link.crosses_ranks)


def needs_of(values: Iterable[Any]) -> list[Need]:
    needs = []
    for value in values:
        tie = None if type(value) is DTensor else getattr(value, "_tie", None)
        if tie is not None and not (tie.is_untouched() and tie.base.tie is None):
            needs.append((tie, region_of(value)))
    return needs


def _untied(values: Iterable[Any], twins: Twins) -> tuple[Any, ...]:
    plain = []
    for value in values:
        if isinstance(value, DTensor):
            if type(value) is not DTensor and "_tie" in value.__dict__:
                if id(value) not in twins:
                    twin = wrap(stored_local(value), value._spec)
                    vars(twin)["_is_twin"] = True  # Its writes are recorded as the view's.
                    twins[id(value)] = value, twin
                value = twins[id(value)][1]  # noqa: PLW2901
        elif type(value) is list:
            value = list(_untied(value, twins))  # noqa: PLW2901
        plain.append(value)
    return tuple(plain)


def _tied_again(result: Any, twins: Twins) -> Any:
    for view, twin in twins.values():
        if result is twin:
            return view
    return result
