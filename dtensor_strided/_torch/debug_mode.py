"""The private names that showing views in DebugMode needs."""

from torch.fx.experimental.symbolic_shapes import uninteresting_files
from torch.utils._debug_mode._calls import _OutputPlacementCall

from .hooks import Hook

DISPATCH = Hook(
    "torch.utils._debug_mode:DebugMode.__torch_dispatch__", "self, func, types, args, kwargs"
)
RECORD_OUTPUT = Hook("torch.utils._debug_mode:DebugMode.record_output_placements", "self, ...")
