"""The parts of torch that read, write or alias a DTensor's local tensor outside its dispatch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _torch
from ..layouts import layout_of
from ..patching import Patches, untraced
from ..roots import as_root, is_view, make_root, set_geometry, stored_local
from .rules import count_writes
from .tensor import TiedDTensor, alias_of, current_local, settle_autograd, tie_of, write_to
from .tie import commit, live, prepare, refresh


def install(patches: Patches) -> None:
    patches.wrap("redistribute_forward", _redistribute)
    patches.wrap("load_checkpoint", _load_checkpoint)
    patches.wrap("stage_tensor", _stage_tensor)
    patches.wrap("reset_fsdp_param", _reset_fsdp_param)
    patches.wrap("finish_fsdp_backward", _finish_fsdp_backward)
    patches.set(DTensor, "data", property(torch.Tensor.data.__get__, _set_data))  # type: ignore[attr-defined]
    # Dynamo knows `alias = MyFunction.apply` by comparing the two, so a Python `apply` must stay.
    function = torch.autograd.Function
    in_python = isinstance(vars(function).get("apply"), classmethod)
    holder = function.__mro__[1] if in_python else function
    patches.set(holder, "apply", _settling_apply(holder))
    _torch.optimizer_foreach_types.append(TiedDTensor)
    patches.callback(_torch.optimizer_foreach_types.remove, TiedDTensor)


def _redistribute(stock: Any, ctx: Any, source: DTensor, *args: Any) -> DTensor:
    """With nothing to do, it shares the source's memory, and so must share its writes."""
    result = stock(ctx, source, *args)
    unchanged = result._spec is source._spec and stored_local(result) is stored_local(source)
    # Compile would take a true alias for a view, and drop the redistribution of its gradient.
    if unchanged and (tie_of(source) or not _torch.is_tracing()):
        return alias_of(source)
    return result


def _load_checkpoint(stock: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    """A load writes into local tensors, and skips the ranks whose shard is empty."""
    targets = list(_dtensors_in(state_dict))
    writes = [(tie, write_to(t)) for t in targets if (tie := tie_of(t))]
    refresh([needed for tie, write in writes for needed in prepare(tie, write)])
    try:
        stock(state_dict, *args, **kwargs)
        for tie, write in writes:
            commit(tie, write)
    finally:
        count_writes(targets)
    refresh(tie for tie, _ in writes)


def _dtensors_in(value: Any) -> Iterator[DTensor]:
    if isinstance(value, DTensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _dtensors_in(item)


def _stage_tensor(stock: Any, stager: Any, tensor: Any, memo: Any, *args: Any, **named: Any) -> Any:
    """An asynchronous save copies a tensor attribute by attribute."""
    if isinstance(tensor, DTensor) and is_view(tensor):
        current_local(tensor)
        tensor = as_root(tensor)
        memo.setdefault(id(memo), []).append(tensor)  # the memo knows it by id, so keep it alive
    return stock(stager, tensor, memo, *args, **named)


def _set_data(tensor: DTensor, value: torch.Tensor) -> None:
    """Torch keeps the local tensor, so the storage that counts its writes must stay as well."""
    before = alias_of(tensor)
    torch.Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]
    if tensor.shape == before.shape and tensor.device == before.device:
        _torch.share_storage(tensor, before)
        set_geometry(tensor, layout_of(before))


def _finish_fsdp_backward(stock: Any, group: Any, *args: Any, **kwargs: Any) -> None:
    """FSDP2 accumulates gradients straight into local tensors."""
    stock(group, *args, **kwargs)
    if live:
        gradients = (param.sharded_param.grad for param in group.fsdp_params)
        count_writes(gradient for gradient in gradients if gradient is not None)


def _reset_fsdp_param(stock: Any, fsdp_param: Any) -> None:
    """FSDP2 gives a parameter a new local tensor, on the ranks that need padding."""
    module, name = fsdp_param._module_info.module, fsdp_param._module_info.param_name
    param = getattr(module, name)
    if not isinstance(param, DTensor):
        return stock(fsdp_param)
    before = param._local_tensor
    stock(fsdp_param)
    if type(param) is TiedDTensor:
        param.__class__ = DTensor  # type: ignore[assignment]
        del param._tie
    make_root(param)
    if live and before is not param._local_tensor:
        before.data = param._local_tensor  # the roots of earlier views hold this very object
    return None


def _settling_apply(holder: Any) -> Any:
    """`Function.apply` is the one way to use a view in autograd with no `__torch_function__`."""

    @untraced
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if live:
            settle_autograd([arg for arg in args if type(arg) is TiedDTensor])
        return super(holder, cls).apply(*args, **kwargs)

    return classmethod(apply)
