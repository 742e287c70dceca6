"""What `TORCH_LOGS=+dtensor_strided` shows."""

import logging

from .sharding.request import Request, Sharded

logger = logging.getLogger("dtensor_strided")


def log_plan(request: Request, crosses_ranks: bool) -> None:
    """Call from behind the plan's cache. It counts no bytes, since that walks the whole mesh."""
    if logger.isEnabledFor(logging.DEBUG):
        kind = "exchange" if crosses_ranks else "local view"
        view, base = _described(request.view), _described(request.root)
        logger.debug("%s on mesh %s: %s from %s", kind, request.mesh, view, base, stacklevel=2)


def _described(tensor: Sharded) -> str:
    (size, stride, offset), sharding = tensor
    cuts = [f"dim {cut.dim} over mesh dim {cut.mesh_dim}" for cut in sharding.cuts]
    return f"size {size}, stride {stride}, offset {offset} [{', '.join(cuts) or 'not sharded'}]"
