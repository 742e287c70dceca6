"""The one plan cache, which is bounded and keyed by value, and the quick memo in front of it.

Hashing a spec by value costs as much as a whole view op. But torch hands out the same spec objects
step after step, so the memo is keyed by the spec's identity, and is dropped with the spec. The
cache holds no mesh, and so keeps no process group alive.
"""

import functools
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from ..settings import settings
from ..sharding.layout import Layout
from ..sharding.plan.request import Request
from . import specs
from .specs import Spec

_P = ParamSpec("_P")
_R = TypeVar("_R")

# An entry weighs 1, which is a few KiB, and more if it has a `weight`.
_MOST_WEIGHT = 16_384

_lock = threading.Lock()
_plans: OrderedDict[object, tuple[Any, int]] = OrderedDict()
_plans_weight = 0
# id(spec) -> (its placements, its tensor_meta, what is remembered, a reference that drops this)
memo: dict[int, tuple[Any, Any, dict[Any, Any], Any]] = {}
_memo_weight = 0


def cached(make: Callable[_P, _R]) -> Callable[_P, _R]:
    """Caches a function of hashable values, which are passed by position."""

    @functools.wraps(make)
    def look_up(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return _from_cache((make, args), lambda: make(*args, **kwargs))

    return look_up


def planned(make: Callable[Concatenate[Spec, _P], _R]) -> Callable[Concatenate[Spec, _P], _R]:
    """Caches a function of a spec, the settings, this rank's coordinate and further arguments.

    Those are passed by position, and are hashable values or specs, or tuples of them. The result
    may hold specs in tuples, which come back on the first spec's mesh. Symbolic sizes are first
    fixed at their values, which compile then guards.
    """

    @functools.wraps(make)
    def look_up(spec: Spec, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (plan := recall(spec, (make, args))) is None:
            plan = _plan(make, spec, args)
        return plan

    return look_up


def recall(spec: Spec, key: object) -> Any:
    """None for a key that is unknown or has symbolic parts, or a spec that was edited since."""
    try:
        placements, meta, table, _ = memo[id(spec)]
        return table[key] if placements is spec.placements and meta is spec.tensor_meta else None
    except (KeyError, TypeError):
        return None


def remember(spec: Spec, key: object, value: Any) -> None:
    """A `value` that refers to `spec` keeps it alive until the memo is full."""
    global _memo_weight  # noqa: PLW0603
    _memo_weight += _weight_of(value)
    if _memo_weight > _MOST_WEIGHT:
        clear_memo()
    name = id(spec)
    known = memo.get(name)
    if known is None or known[0] is not spec.placements or known[1] is not spec.tensor_meta:
        reference = weakref.ref(spec, lambda _, drop=memo.pop: drop(name, None))  # type: ignore[misc]
        known = memo[name] = spec.placements, spec.tensor_meta, {}, reference
    known[2][key] = value


def clear_memo() -> None:
    global _memo_weight  # noqa: PLW0603
    _memo_weight = 0
    dropped = memo.copy()  # freed after the memo is empty, since dropping one table drops others
    memo.clear()
    del dropped


def frozen(value: Any) -> Any:
    """An op's arguments with tuples for lists, so that they can be part of a key."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if type(value) is float and (math.isnan(value) or (not value and math.copysign(1, value) < 0)):
        return _Exact(value)
    return value


class _Exact(float):
    """As plain floats, -0.0 would find the plan for 0.0, and NaN would never find its own."""

    def __eq__(self, other: object) -> bool:
        return type(other) is _Exact and self.hex() == other.hex()

    def __hash__(self) -> int:
        return 1


def _plan(make: Callable[..., Any], spec: Spec, args: tuple[Any, ...]) -> Any:
    question = (spec, *args)
    if symbolic := specs.is_symbolic(question):
        question = specs.concrete(question)
    if specs.rank_is_symbolic():
        return make(*question)
    mesh, now = spec.mesh, settings()
    key = (
        make,
        _map_specs(lambda operand: (specs.value_of(operand), operand.mesh == mesh), question),
        (now.keep_sharded, now.domain_parallel),
        (mesh.device_type, specs.real_mesh(spec).shape, specs.coordinate(spec)),
    )
    plan = _on_mesh(_from_cache(key, lambda: _on_mesh(make(*question), None)), mesh)
    if not symbolic:
        remember(spec, (make, args), plan)
    return plan


def _from_cache(key: object, make: Callable[[], _R]) -> _R:
    global _plans_weight  # noqa: PLW0603
    with _lock:
        if (entry := _plans.get(key)) is not None:
            _plans.move_to_end(key)
            return entry[0]
    value = make()
    with _lock:
        if key not in _plans:
            _plans[key] = value, _weight_of(value)
            _plans_weight += _weight_of(value)
        while _plans_weight > _MOST_WEIGHT and len(_plans) > 1:
            _plans_weight -= _plans.popitem(last=False)[1][1]
    return value


def _weight_of(value: Any) -> int:
    return getattr(value, "weight", 1)


def _on_mesh(plan: Any, mesh: Any) -> Any:
    copies: dict[int, Spec] = {}  # the pieces of a split share specs, and go on doing so

    def moved(spec: Spec) -> Spec:
        if id(spec) not in copies:
            copies[id(spec)] = specs.replace_spec(spec, mesh=mesh)
        return copies[id(spec)]

    return _map_specs(moved, plan)


def _map_specs(change: Callable[[Spec], Any], value: Any) -> Any:
    if isinstance(value, Spec):
        return change(value)
    if not isinstance(value, tuple) or isinstance(value, Layout | Request | torch.Size):
        return value
    return tuple.__new__(type(value), [_map_specs(change, item) for item in value])
