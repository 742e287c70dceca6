"""Draws which rank holds each element of a small base and of its view, and which elements move."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

from ..sharding.layout import Layout
from ..sharding.plan.ownership import Indices, count, index_at
from ..sharding.plan.request import Request, Sharded

_MOST_ELEMENTS = 256
_MOST_COLUMNS = 16

Index = tuple[int, ...]


def draw(request: Request, ranks: Sequence[int], base_name: str) -> str | None:
    """`ranks` are those of the mesh, in its order. None if a tensor is empty or too large."""
    (root, held), view = request.sources[0], request.view.layout
    if not (0 < root.numel <= _MOST_ELEMENTS and 0 < view.numel <= _MOST_ELEMENTS):
        return None
    # The other mesh dims only repeat the picture.
    extents = [n if m in held.cutting_mesh_dims else 1 for m, n in enumerate(request.mesh)]
    owners = _holders(request.sources[0], extents, ranks)
    viewers = _holders(request.view, extents, ranks)
    index_of = {_address(root, index): index for index in owners}
    marks: dict[Index, str] = {}
    result = {}
    for index, holders in viewers.items():
        origin = index_of[_address(view, index)]
        (owner,) = owners[origin]
        moves = holders != [owner]
        name = str(holders[0]) if len(holders) == 1 else "all"
        result[index] = f"{name}<{owner}" if moves else name
        marks[origin] = "*" if moves else marks.get(origin, "+")
    base = {index: f"{owner}{marks.get(index, '')}" for index, (owner,) in owners.items()}
    lines = [
        f"{base_name}: the rank that holds each element (+ in the view, * also sent to a rank)",
        *_rows(base, root.size),
        "result: the rank that holds each element (a<b: rank a receives it from rank b)",
        *_rows(result, view.size),
    ]
    if repeats := [m for m, n in enumerate(request.mesh) if n > extents[m]]:
        lines.append(f"The ranks along mesh dims {repeats} hold the same positions as those shown.")
    return "\n".join(lines)


def _holders(tensor: Sharded, extents: list[int], ranks: Sequence[int]) -> dict[Index, list[int]]:
    layout, sharding = tensor
    mesh, found = Layout.contiguous(sharding.mesh), defaultdict(list)
    for coordinate in product(*map(range, extents)):
        for index in product(*map(_listed, sharding.piece(layout.size, coordinate))):
            found[index].append(ranks[_address(mesh, coordinate)])
    return found


def _listed(indices: Indices) -> list[int]:
    return [index_at(indices, at) for at in range(count(indices))]


def _address(layout: Layout, index: Index) -> int:
    return layout.offset + sum(i * s for i, s in zip(index, layout.stride, strict=True))


def _rows(cells: dict[Index, str], size: tuple[int, ...]) -> Iterator[str]:
    """The last two dims as a grid, under each index of the others. A long row wraps."""
    width = max(map(len, cells.values()))
    ordered = [cells[index].ljust(width) for index in product(*map(range, size))]
    columns, rows = prod(size[-1:]), prod(size[-2:-1])
    for number, index in enumerate(product(*map(range, size[:-1]))):
        if len(size) > 2 and number % rows == 0:
            yield f" {list(index[:-1])}"
        row = ordered[number * columns : (number + 1) * columns]
        for start in range(0, columns, _MOST_COLUMNS):
            more = " ..." if start + _MOST_COLUMNS < columns else ""
            yield f"  {' '.join(row[start : start + _MOST_COLUMNS])}{more}".rstrip()
