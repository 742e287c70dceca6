"""What `traffic` returns, and how it prints."""

import os
import threading
from typing import Literal, NamedTuple

Kind = Literal["halo", "gather", "reduction", "refresh"]

COMPILED = "(compiled graph)"
_COMPILED_NOTE = (
    "Inside a compiled graph, ops and placements are not seen, and the bytes are charged to one\n"
    "line of the compiled function. Run it uncompiled for the details."
)


class Row(NamedTuple):
    """The collectives of one kind that one op on one line caused."""

    file: str
    line: int
    op: str
    backward: bool  # if so, `file` and `line` are those of the forward pass
    before: str  # placements, as in "S(0), R"; empty if they are not known
    after: str
    kind: Kind
    calls: int
    bytes: int  # that this rank received

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Traffic:
    """What this rank received inside a `traffic` block."""

    def __init__(self) -> None:
        self._rows: dict[Row, Row] = {}
        self._lock = threading.Lock()  # A backward pass on a GPU runs in a thread of its own.

    @property
    def rows(self) -> list[Row]:
        """Those with the most bytes come first."""
        with self._lock:
            return sorted(self._rows.values(), key=lambda row: -row.bytes)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    @property
    def calls(self) -> int:
        return sum(row.calls for row in self.rows)

    def add(self, row: Row) -> None:
        key = row._replace(calls=0, bytes=0)
        with self._lock:
            old = self._rows.get(key, key)
            self._rows[key] = old._replace(calls=old.calls + row.calls, bytes=old.bytes + row.bytes)

    def __repr__(self) -> str:
        rows = self.rows
        if not rows:
            return "No DTensor op communicated."
        table = [
            ("place", "op", "placements", "kind", "calls", "bytes"),
            *map(_cells, rows),
            ("total", "", "", "", f"{self.calls:,}", f"{self.bytes:,}"),
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip("<<<<>>", widths, strict=True))
        lines = [layout.format(*cells) for cells in table]
        if any(row.op == COMPILED for row in rows):
            lines.append(_COMPILED_NOTE)
        return "\n".join(lines)


def _cells(row: Row) -> tuple[str, ...]:
    op = f"{row.op} (backward)" if row.backward else row.op
    placements = f"{row.before or '?'} -> {row.after or '?'}" if row.before or row.after else ""
    return row.place, op, placements, row.kind, f"{row.calls:,}", f"{row.bytes:,}"
