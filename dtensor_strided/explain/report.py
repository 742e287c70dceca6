"""What `explain` returns, and how it prints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..sharding.layout import Layout
from ..sharding.plan.request import Request
from .grids import draw

if TYPE_CHECKING:
    from ..runtime.specs import Placements

_MOST_ROWS = 8
_MOST_RUNS = 4


class Placed(NamedTuple):
    layout: Layout
    placements: "Placements"

    def __str__(self) -> str:
        size, stride, offset = self.layout
        return f"size {size}, stride {stride}, offset {offset}, {_listed(self.placements)}"


class Crossing(NamedTuple):
    dim: int  # of the base
    mesh_dim: int


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan for one view. docs/explain.md describes the fields."""

    kind: Literal["alias", "local view", "exchange"]
    chain: str | None
    source: Placed
    base: Placed
    result: Placed
    mesh_shape: tuple[int, ...]
    ranks: tuple[int, ...]
    received_bytes: tuple[int, ...]
    gather_bytes: tuple[int, ...]
    forced_by: tuple[Crossing, ...]
    remedy: "Placements | None"
    out_of_date: bool
    _request: Request | None = field(compare=False)

    def grids(self) -> str | None:
        """The base and the result drawn element by element, or None unless both are small."""
        if self._request is None:
            return None
        return draw(self._request, self.ranks, "source" if self.base == self.source else "base")

    def __repr__(self) -> str:
        lines = [f"{label:<9}{text}" for label, text in self._facts()]
        if self.kind == "exchange":
            lines += ["", *self._traffic()]
        if grids := self.grids():
            lines += ["", grids]
        return "\n".join(lines)

    def _facts(self) -> Iterator[tuple[str, object]]:
        yield "plan", self.kind
        if self.chain is not None:
            yield "chain", self.chain
        yield "mesh", self.mesh_shape
        yield "source", self.source
        if self.base != self.source:
            yield "base", self.base
        yield "result", self.result
        moved, gathered = sum(self.received_bytes), sum(self.gather_bytes)
        yield "moves", f"{moved:,} bytes in all; a full gather would move {gathered:,}"
        name = "x" if self.base == self.source else "base"
        if self.forced_by:
            cuts = (
                f"dim {dim} of {name} is sharded over mesh dim {m}" for dim, m in self.forced_by
            )
            yield "because", " and ".join(cuts)
        if self.remedy is not None:
            yield "remedy", f"{name}.redistribute(placements={_listed(self.remedy)})"
        if self.out_of_date:
            yield "note", "its elements are out of date, and reading it will first refresh them"

    def _traffic(self) -> list[str]:
        """A row for the ranks that receive the same, the busiest first."""
        groups: dict[int, list[int]] = defaultdict(list)
        for at, received in enumerate(self.received_bytes):
            groups[received].append(at)
        rows = [groups[received] for received in sorted(groups, reverse=True)]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS - 1 :] = [[at for row in rows[_MOST_ROWS - 1 :] for at in row]]
        table = [("ranks", "bytes each receives", "in a full gather")] + [
            (
                _runs(sorted(self.ranks[at] for at in row)),
                _span([self.received_bytes[at] for at in row]),
                _span([self.gather_bytes[at] for at in row]),
            )
            for row in rows
        ]
        first, second, third = (max(map(len, column)) for column in zip(*table, strict=True))
        return [f"{a:<{first}}  {b:>{second}}  {c:>{third}}" for a, b, c in table]


def _listed(placements: "Placements") -> str:
    return f"[{', '.join(map(repr, placements))}]"


def _span(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def _runs(ranks: Sequence[int]) -> str:
    """
    >>> _runs([0, 1, 2, 5]), _runs(range(0, 64, 8))
    ('0-2, 5', '0, 8, 16, 24, ... (8 ranks)')
    """
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in runs[:_MOST_RUNS])
    return text if len(runs) <= _MOST_RUNS else f"{text}, ... ({len(ranks):,} ranks)"
