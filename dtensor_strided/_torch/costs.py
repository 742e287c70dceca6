"""The private names with which `domain_parallel` puts a price on gathering a strided shard."""

from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from .hooks import Hook

REDISTRIBUTE_COST = Hook(
    "torch.distributed.tensor._ops.utils:redistribute_cost", "current_spec, target_spec"
)
