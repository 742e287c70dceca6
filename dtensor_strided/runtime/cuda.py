"""What running on a GPU adds: work is queued on streams, and may be captured in a graph."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch

from .tracing import has_values


@dataclass(eq=False)
class Capture:
    """What one CUDA graph holds of the package's work. It lives as long as the graph."""

    kept: set[object] = field(default_factory=set)  # owners of memory that the graph will use
    filled: list[ref[Any]] = field(default_factory=list)  # the ties that it fills, in order


class _Captures:
    open: Capture | None = None  # torch allows one at a time in a process


captures = _Captures()


def current_capture() -> Capture | None:
    """The capture that work queued now would be part of."""
    capture = captures.open
    return capture if capture and torch.cuda.is_current_stream_capturing() else None


def current_stream(tensor: torch.Tensor) -> torch.Stream | None:
    """None for a tensor whose ops are done when they return, or that is only being traced."""
    if tensor.is_cuda and has_values(tensor):
        return torch.accelerator.current_stream(tensor.device)
    return None


class StreamOrder:
    """Makes each use of a buffer wait for the use before it, if that was on another stream.

    The user orders the reads and writes of a view, but cannot know that a read refreshed it.
    """

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream
        self._capture = self._made_in = current_capture()

    def join(self, buffer: torch.Tensor) -> None:
        stream, capture = current_stream(buffer), current_capture()
        if capture is not None and capture is not self._made_in:
            capture.kept.add(buffer)  # The user may drop the view, and keep its base and the graph.
        if stream is None:
            return
        if stream != self._stream:
            # A capture may not wait for work outside it. That work has ended before it begins.
            if capture is None or capture is self._capture:
                stream.wait_stream(self._stream)
            buffer.record_stream(stream)
        self._stream, self._capture = stream, capture
