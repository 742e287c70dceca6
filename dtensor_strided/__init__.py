"""Views of a DTensor that behave as they would on one device. Importing this changes nothing."""

from .errors import StridedError
from .explanation import Explanation, explain
from .sharding.chain import ALL
from .subclasses import register_subclass
from .switch import disable, enable, is_enabled
from .via_views import as_strided_via_views

__all__ = [
    "ALL",
    "Explanation",
    "StridedError",
    "as_strided_via_views",
    "disable",
    "enable",
    "explain",
    "is_enabled",
    "register_subclass",
]
