"""Every private torch name that the package uses. docs/architecture.md says why each is needed.

Names resolve on first use, so that `enable()` can report a missing one before it changes anything.
"""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from . import attention, compiler, debugging, eager, subclasses

PATHS = eager.PATHS | compiler.PATHS | attention.PATHS | debugging.PATHS | subclasses.PATHS


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    globals()[name] = value = resolve_name(PATHS[name])
    return value


def missing() -> list[str]:
    """The names that the installed torch lacks."""
    absent = []
    for path in PATHS.values():
        try:
            resolve_name(path)
        except (ImportError, AttributeError):
            absent.append(path.replace(":", "."))
    return absent


@cache
def owner(name: str) -> tuple[Any, str]:
    """The module or class that holds a name, and its attribute there."""
    module, _, qualified = PATHS[name].partition(":")
    holder, _, attribute = qualified.rpartition(".")
    return resolve_name(f"{module}:{holder}"), attribute
