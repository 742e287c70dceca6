"""Views of a DTensor that behave as they would on one device."""

from .errors import StridedError
from .sharding.chain import ALL
from .via_views import as_strided_via_views

__all__ = ["ALL", "StridedError", "as_strided_via_views"]
