"""`as_strided` for other wrapper subclasses, lowered to the view ops that they have."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from . import _torch
from .arguments import checked_ops, checked_request
from .errors import StridedError
from .layouts import layout_of, run_chain
from .patching import Op, Patches, untraced
from .sharding.chain import ALL, Chain, Permute, Unfold
from .sharding.layout import Layout
from .sharding.solver import solve

_registered: dict[type, frozenset[str]] = {}
_installed: list[ExitStack] = []  # while enabled, holds what will undo the registrations


def register_subclass(cls: type[torch.Tensor], *, ops: Iterable[str] = ALL) -> None:
    """Gives `as_strided` to a `__torch_dispatch__` subclass, whenever the package is enabled.

    Args:
        cls: the class. Classes derived from it need a call of their own.
        ops: the view ops that it implements, from `ALL`. One without `permute` may name
            "transpose". A later call replaces them.
    """
    if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
        raise TypeError(f"register_subclass takes a subclass of torch.Tensor, not {cls!r}")
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{cls.__name__} has no __torch_dispatch__, so it has as_strided already")
    if _is_dtensor(cls):
        raise TypeError("DTensor needs no registering: enable() serves it")
    names = frozenset([ops] if isinstance(ops, str) else ops)
    checked_ops(names - {"transpose"})
    if _installed and cls not in _registered:
        _serve(cls)
    _registered[cls] = names


def install(patches: Patches) -> None:
    _installed.append(patches.enter_context(ExitStack()))
    patches.callback(_installed.clear)
    for cls in _registered:
        _serve(cls)
    patches.wrap("gen_alias_from_base", _alias_from_base)


def _serve(cls: type) -> None:
    library = torch.library.Library("aten", "IMPL")
    _installed[0].callback(library._destroy)
    torch.library.register_torch_dispatch("aten::as_strided", cls, _as_strided, lib=library)


@untraced
def _as_strided(cls: type, op: Op, types: Any, args: Any, kwargs: Any) -> torch.Tensor:
    _refuse_older_graph(cls)
    source, size, stride, *given = args
    own = layout_of(source)
    offset = given[0] if given and given[0] is not None else own.offset
    target = checked_request(size, stride, offset, source.element_size())
    base: Any = source._base if type(source._base) is cls else None
    if base is not None and _misreports(source, base):
        raise StridedError(
            f"this view of a {cls.__name__} reports {own}, which is not where it lies in its "
            "base, so an address is ambiguous. Call as_strided on the base."
        )
    # A request may leave a view, and stay inside its base.
    starts = [source] if base is None else [source, base]
    return _lowered([(start, layout_of(start)) for start in starts], target)


def _alias_from_base(
    stock: Any, base: Any, traced: Any, requires_grad: bool, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Rebuilds a compiled function's output as a view of `base`.

    Torch would go by the strides and offset of the wrapper, and many wrappers report those of a
    new tensor whatever they hold. Their inner tensors tell the truth.
    """
    if type(base) not in _registered or type(traced) is not type(base):
        return stock(base, traced, requires_grad, *args, **kwargs)
    alias = None
    # A DTensor inside a wrapper leaves the graph without its offset.
    if not any(_is_dtensor(type(inner)) for inner in _leaves(base).values()):
        start, end = _inner_layouts(base, traced) or (layout_of(base), layout_of(traced))
        alias = _lowered([(base, start)], end)
    if alias is None or alias.dtype != traced.dtype or not _hold_same_elements(alias, traced, base):
        raise StridedError(
            f"a compiled function cannot return this view of a {type(base).__name__}: its strides "
            "and offset do not say which elements it holds. Return a clone(), or take the view "
            "outside."
        )
    if alias.requires_grad and not requires_grad:
        return alias.detach()
    return alias.requires_grad_() if requires_grad and not alias.requires_grad else alias


def _refuse_older_graph(cls: type) -> None:
    """A graph keeps the function that rebuilds its outputs, and torch's may name wrong elements."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _torch.stock_alias_from_base.__code__:
            raise StridedError(
                f"this function returns a view of a {cls.__name__}, and was compiled before "
                "enable(). Call torch.compiler.reset()."
            )
        frame = frame.f_back


def _lowered(starts: list[tuple[torch.Tensor, Layout]], target: Layout) -> torch.Tensor:
    """`target` as a view of the first tensor that reaches it from the layout beside it."""
    name, ops = type(starts[0][0]).__name__, _registered[type(starts[0][0])]
    for tensor, layout in starts:
        if (chain := _chain(layout, target, ops)) is None:
            continue
        try:
            return _run(chain, tensor, ops)
        except (AssertionError, RuntimeError, TypeError, ValueError) as refusal:
            steps = "".join(map(str, chain))
            raise StridedError(
                f"as_strided: {target} is x{steps}, which {name} refuses: {refusal}"
            ) from refusal
    raise StridedError(
        f"as_strided: no chain of the ops that {name} has, {sorted(ops)}, reaches {target} from "
        f"{starts[-1][1]}"
    )


def _chain(source: Layout, target: Layout, ops: frozenset[str]) -> Chain | None:
    reach = partial(solve, source, target)
    allowed = (ops | {"permute"} if "transpose" in ops else ops) & ALL
    chain = reach(allowed)
    # Functionalization zeroes the elements that an `unfold` skips when it is written through.
    skips = any(isinstance(step, Unfold) and step.size <= step.step for step in chain or ())
    return reach(allowed - {"unfold"}) if skips and _torch.is_tracing() else chain


def _run(chain: Chain, tensor: torch.Tensor, ops: frozenset[str]) -> torch.Tensor:
    if not chain:
        return torch.ops.aten.alias.default(tensor)
    for step in chain:
        if isinstance(step, Permute) and "permute" not in ops:
            tensor = _transposed(tensor, step.dims)
        else:
            tensor = run_chain((step,), tensor)
    return tensor


def _transposed(tensor: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    order = list(range(len(dims)))
    for place, dim in enumerate(dims):
        if (other := order.index(dim)) != place:
            tensor = tensor.transpose(place, other)
            order[place], order[other] = dim, order[place]
    return tensor


def _is_dtensor(cls: type) -> bool:
    from torch.distributed.tensor import DTensor  # importing the package must not import it

    return issubclass(cls, DTensor)


def _leaves(wrapper: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The innermost tensors, by path. A DTensor is one, since its local tensor differs by rank."""
    found: dict[str, torch.Tensor] = {}
    for name in wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ():
        if isinstance(inner := getattr(wrapper, name), torch.Tensor):
            deeper = {} if _is_dtensor(type(inner)) else _leaves(inner, f"{prefix}{name}.")
            found |= deeper or {prefix + name: inner}
    return found


def _inner_layouts(base: torch.Tensor, view: torch.Tensor) -> tuple[Layout, Layout] | None:
    """Those of an inner tensor that has the wrapper's shape, in the base and in the view."""
    viewed = _leaves(view)
    for path, inner in _leaves(base).items():
        if inner.shape == base.shape and path in viewed and viewed[path].shape == view.shape:
            return layout_of(inner), layout_of(viewed[path])
    return None


def _misreports(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether the inner tensors belie the strides and offset of the wrapper."""
    if layouts := _inner_layouts(base, view):
        return not layout_of(view).same_as(layouts[1])
    if not _leaves(view):
        return False
    rebuilt = _lowered([(base, layout_of(base))], layout_of(view))
    return not _hold_same_elements(rebuilt, view, base)


def _hold_same_elements(rebuilt: torch.Tensor, other: torch.Tensor, base: torch.Tensor) -> bool:
    """Only the inner tensors that are views of the base's can tell, so there must be one."""
    others, bases = _leaves(other), _leaves(base)
    verdicts = [
        path in others and layout_of(inner).same_as(layout_of(others[path]))
        for path, inner in _leaves(rebuilt).items()
        if path in bases and _torch.is_alias_of(inner, bases[path])
    ]
    return rebuilt.numel() == 0 or (any(verdicts) and all(verdicts))
