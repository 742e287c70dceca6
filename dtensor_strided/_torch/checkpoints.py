"""The private names that saving and loading views in distributed checkpoints needs."""

from .hooks import Hook

_DCP = "torch.distributed.checkpoint"

LOAD = Hook(f"{_DCP}.state_dict_loader:_load_state_dict", "state_dict, ...")
STAGE_TENSOR = Hook(
    f"{_DCP}._state_dict_stager:StateDictStager._offload_tensor", "self, x, memo, ..."
)
