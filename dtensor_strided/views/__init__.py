"""The handlers of view ops, of their scatters, and of their gradients."""

from ..patching import Patches
from ..ties.tensor import view_handlers
from . import derived, gradients, memo, ordinary, scatter, strided, unused


def install(patches: Patches) -> None:
    view_handlers.update(derived.handlers() | ordinary.handlers() | strided.handlers())
    patches.handle(view_handlers | scatter.handlers())
    unused.install(patches)
    gradients.install(patches)
    patches.callback(memo.clear)
