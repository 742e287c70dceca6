"""What `TORCH_LOGS=+dtensor_strided` shows."""

import logging

from ..sharding.plan.planner import Plan
from ..sharding.plan.request import Sharded

logger = logging.getLogger("dtensor_strided")


def log_plan(plan: Plan) -> None:
    """Call from behind the plan's cache. It counts no bytes, since that walks the whole mesh."""
    if logger.isEnabledFor(logging.DEBUG):
        request = plan.request
        kind = "exchange" if plan.crosses_ranks else "local view"
        if request.shares_repeats:
            result = _described(request.view)
        else:
            result = f"{len(request.copies)} copies into size {request.destination.size}"
        bases = " and ".join(map(_described, request.sources))
        logger.debug("%s on mesh %s: %s from %s", kind, request.mesh, result, bases, stacklevel=2)


def _described(tensor: Sharded) -> str:
    (size, stride, offset), sharding = tensor
    cuts = [f"dim {cut.dim} over mesh dim {cut.mesh_dim}" for cut in sharding.cuts]
    return f"size {size}, stride {stride}, offset {offset} [{', '.join(cuts) or 'not sharded'}]"
