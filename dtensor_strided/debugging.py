from .patching import Patches


def install(patches: Patches) -> None:
    pass
