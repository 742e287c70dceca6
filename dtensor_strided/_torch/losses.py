"""The private names that mending mean losses needs."""

from .hooks import Hook

LEAVE_LOSS_PARALLEL = Hook("torch.distributed.tensor.parallel.loss:_disable_custom_loss_ops", "")
