"""The private names that counting exchanges in CommDebugMode needs."""

from torch.distributed.tensor.debug._comm_mode import NATIVE_TO_PY_MAPPING

from .hooks import Hook

DISPATCH = Hook(
    "torch.distributed.tensor.debug:CommDebugMode.__torch_dispatch__", "self, func, types, ..."
)
