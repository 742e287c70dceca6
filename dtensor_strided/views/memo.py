"""Remembers results for as long as a spec object lives.

Hashing a spec by value costs as much as a whole view op, and a cache keyed that way would keep
its mesh, and so its process groups, alive. Torch hands out the same spec objects step after step.
"""

import weakref
from typing import Any

from ..specs import Spec

_MOST_ENTRIES = 8192

# id(spec) -> (its placements, its tensor_meta, what is remembered, a reference that drops this)
tables: dict[int, tuple[Any, Any, dict[Any, Any], Any]] = {}
_entries = 0


def recall(spec: Spec, key: Any) -> Any:
    """None for a key that is unknown or has symbolic parts, or a spec that was edited since."""
    try:
        placements, meta, table, _ = tables[id(spec)]
        return table[key] if placements is spec.placements and meta is spec.tensor_meta else None
    except (KeyError, TypeError):
        return None


def remember(spec: Spec, key: Any, value: Any, weight: int = 1) -> None:
    """`value` must not refer to `spec`."""
    global _entries  # noqa: PLW0603
    _entries += weight
    if _entries > _MOST_ENTRIES:
        clear()
    name = id(spec)
    known = tables.get(name)
    if known is None or known[0] is not spec.placements or known[1] is not spec.tensor_meta:
        reference = weakref.ref(spec, lambda _, drop=tables.pop: drop(name, None))  # type: ignore[misc]
        known = tables[name] = spec.placements, spec.tensor_meta, {}, reference
    known[2][key] = value


def clear() -> None:
    global _entries  # noqa: PLW0603
    _entries = 0
    while tables:  # dropping one table may drop others
        tables.popitem()
