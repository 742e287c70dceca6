"""Views of a DTensor that behave as they would on one device."""

from .errors import StridedError

__all__ = ["StridedError"]
