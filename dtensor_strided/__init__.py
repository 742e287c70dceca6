"""Views of a DTensor that behave as they would on one device. Importing this changes nothing."""

from .errors import StridedError
from .sharding.chain import ALL
from .switch import disable, enable, is_enabled
from .via_views import as_strided_via_views

__all__ = ["ALL", "StridedError", "as_strided_via_views", "disable", "enable", "is_enabled"]
