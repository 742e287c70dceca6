"""The private names that `debugging` needs."""

_MODES = "torch.utils._python_dispatch"

PATHS = {
    "debug_dispatch": "torch.utils._debug_mode:DebugMode.__torch_dispatch__",
    "comm_debug_dispatch": "torch.distributed.tensor.debug:CommDebugMode.__torch_dispatch__",
    "OutputRecord": "torch.utils._debug_mode._calls:_OutputPlacementCall",
    "SavingMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "ReplayingMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    "mode_stack": f"{_MODES}:_get_current_dispatch_mode_stack",
    "push_mode": f"{_MODES}:_push_mode",
    "pop_mode": f"{_MODES}:_pop_mode",
}
