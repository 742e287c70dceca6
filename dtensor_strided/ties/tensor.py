"""The DTensor subclass for views of a tie's buffer. Other DTensors never pay for its checks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _torch
from ..errors import StridedError
from ..layouts import layout_of
from ..patching import Handler, Op, untraced
from ..roots import Root, as_root, root_of, set_root, stored_local, wrap, wrap_view
from ..specs import Spec
from . import rules
from .tie import Tie, Write, commit, deferral, deferred, prepare, refresh, refresh_soon

# The ops whose handlers take a tied view as it is. `views` fills this in.
view_handlers: dict[Op, Handler] = {}

_RUNS_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_READS_ON_ONE_RANK = ("aten::_local_scalar_dense", "aten::item", "aten::is_nonzero")


class TiedDTensor(DTensor):
    """A view that may hold copies of its base's elements, and follows the base both ways."""

    # None for a view that is back in its root's own memory. It keeps this class, because
    # autograd replays the whole chain of views that made it.
    _tie: Tie | None

    @property
    @untraced
    def _local_tensor(self) -> torch.Tensor:
        # Whatever reads the values comes through here, inside torch's dispatch or not.
        local = stored_local(self)
        return local if _only_inspected(local) else current_local(self)

    @_local_tensor.setter
    def _local_tensor(self, local: torch.Tensor) -> None:
        _torch.local_slot.__set__(self, local)

    @classmethod
    @untraced
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with _torch.no_subclass_torch_function():
            if func in _RUNS_BACKWARD:  # which runs the user's hooks, so nothing may be deferred
                settle_autograd((args, kwargs))
                return func(*args, **(kwargs or {}))
            with deferred() as due:
                result = func(*args, **(kwargs or {}))
            if due:
                refresh_soon([t._tie for t in tied_in(result) if t._tie in due])
            return result

    @classmethod
    @untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Op,
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.no_subclass_torch_function():
            if handler := view_handlers.get(func):
                return handler(func, args, kwargs)
            if func.name() in _READS_ON_ONE_RANK:
                args[0]._require_current("item()")
            return _run(func, args, kwargs)

    def to_local(self, *, grad_placements: Any = None) -> torch.Tensor:
        self._require_current("to_local()")
        current_local(self)
        with deferred():
            return super().to_local(grad_placements=grad_placements)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        settle_autograd(self)
        current_local(self)
        return super().redistribute(*args, **kwargs)

    def full_tensor(self, *, grad_placements: Any = None) -> torch.Tensor:
        whole = super().full_tensor(grad_placements=grad_placements)
        # Otherwise it would be the buffer itself, which the next refresh overwrites.
        return whole.clone() if all(p.is_replicate() for p in self.placements) else whole

    def tolist(self) -> Any:
        self._require_current("tolist()")
        return as_root(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        if self._tie is not None and self._tie.needs_collective:
            return (
                f"DTensor(<out of date: its base was written>, size={tuple(self._spec.shape)}, "
                f"device_mesh={self.device_mesh}, placements={self.placements})"
            )
        return super().__repr__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        current_local(self)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        current_local(self)
        return super().__deepcopy__(memo)

    def _require_current(self, action: str) -> None:
        """For what users call on one rank alone, where a collective would hang."""
        tie = self._tie
        if tie is None or tie in (deferral.due or ()) or _torch.is_tracing():
            return
        if tie.needs_collective:
            raise StridedError(
                f"{action} never communicates, and this view is out of date: it holds elements "
                "from other ranks, and its base was written since. Take the view again, or use "
                "view.clone(), on every rank."
            )


def tie_of(tensor: DTensor) -> Tie | None:
    return tensor._tie if isinstance(tensor, TiedDTensor) else None


def current_local(tensor: DTensor) -> torch.Tensor:
    """The local tensor with its present values: a collective if it is out of date."""
    if isinstance(tensor, TiedDTensor):
        refresh([tensor._tie] if tensor._tie else [])
    return stored_local(tensor)


def tied_in(tree: Any) -> list[Any]:
    return [leaf for leaf in _torch.pytree.tree_leaves(tree) if isinstance(leaf, TiedDTensor)]


def make_view(
    source: DTensor, local: torch.Tensor, spec: Spec, offset: int, root: Root, tie: Tie | None
) -> DTensor:
    if tie is None and not isinstance(source, TiedDTensor):
        view = wrap_view(source, local, spec, offset)
    else:
        view = wrap_view(source, local, spec, offset, TiedDTensor)
        vars(view)["_tie"] = tie
    set_root(view, root)
    return view


def alias_of(source: DTensor) -> DTensor:
    local, offset = stored_local(source), layout_of(source).offset
    return make_view(source, local, source._spec, offset, root_of(source), tie_of(source))


def settle_autograd(tree: Any) -> None:
    """Lets autograd replay the views in `tree` now, while that is known to need no values."""
    for tensor in tied_in(tree):
        with deferred(), suppress(RuntimeError):  # if autograd refuses the view, using it says so
            _ = tensor.grad_fn


def write_to(tensor: DTensor, **traits: bool) -> Write:
    offset = layout_of(tensor).offset
    return Write(stored_local(tensor), tensor._spec, offset, root_of(tensor), **traits)


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an op on ordinary DTensors over the same buffers, and passes its writes on."""
    written = rules.written_tensors(op, args, kwargs)
    if written and (calls := rules.one_by_one(op, args, kwargs, written)):
        for call in calls:
            op(*call[0], **call[1])
        return None
    # Other ranks may hold an ordinary DTensor where this one holds a tie that sends nothing.
    tied = tied_in((args, kwargs))
    crossing = {id(t) for t in tied if t._tie is not None and t._tie.needs_other_ranks}
    if crossing:
        rules.check_overlap(op, args, kwargs, written)
    traits = rules.write_traits(op) if written else {}
    writes = [(t._tie, write_to(t, **traits)) for t in tied_in(written) if t._tie is not None]
    read = [t._tie for t in tied if t._tie is not None and not any(t is w for w in written)]
    refresh(read + [needed for tie, write in writes for needed in prepare(tie, write)])

    twins = {id(t): wrap(stored_local(t), t._spec) for t in tied}
    plain_args, plain_kwargs = _torch.pytree.tree_map(lambda t: twins.get(id(t), t), (args, kwargs))
    if len(written) == 1 and id(written[0]) in crossing and rules.is_elementwise(op):
        target = twins[id(written[0])]
        with torch.no_grad():
            plain_args = _torch.pytree.tree_map_only(
                DTensor, lambda t: t if t is target else rules.placed_like(t, target), plain_args
            )
    try:
        result = op(*plain_args, **plain_kwargs)
        for view in tied_in(written):
            rules.check_unchanged(op, view._spec, twins[id(view)]._spec)
    except BaseException:
        for tie, _ in writes:
            tie.invalidate()
        raise
    for tie, write in writes:
        commit(tie, write)
    rules.count_writes(t for t in tied_in(written) if t._tie is None)
    if stale := [tie for tie, _ in writes if not tie.is_current]:
        refresh_soon(stale)
    originals = {id(twins[id(t)]): t for t in tied}
    return _torch.pytree.tree_map(lambda t: originals.get(id(t), t), result)


def _only_inspected(local: torch.Tensor) -> bool:
    """Whether compile is only reading metadata, which it does in a different order on each rank."""
    if isinstance(local, _torch.FakeTensor | _torch.FunctionalTensor):
        return not _torch.is_tracing()
    return _torch.torch_function_is_off() or torch.compiler.is_compiling()  # guards run like that
