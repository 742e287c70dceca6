"""The package's errors."""


class StridedError(RuntimeError):
    """A view, or a write through one, that cannot be served."""
