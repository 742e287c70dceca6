"""Names a function of torch, and the parameters that the package counts on it having."""

import inspect
from importlib import import_module, reload
from pkgutil import resolve_name
from typing import Any, NamedTuple


class Hook(NamedTuple):
    path: str  # "module:Class.attribute"
    # Its leading parameters. Any others must have defaults, unless "..." lets them pass through.
    parameters: str = "..."

    def owner(self) -> tuple[Any, str]:
        """The module or class that holds it, and its attribute there."""
        module, _, qualified = self.path.partition(":")
        holder, _, attribute = qualified.rpartition(".")
        return resolve_name(f"{module}:{holder}"), attribute

    def complaint(self) -> str | None:
        """How the installed torch differs, if it does."""
        name = self.path.replace(":", ".")
        try:
            function = resolve_name(self.path)
        except (ImportError, AttributeError):
            return f"it has no {name}"
        expected = self.parameters.replace(",", " ").split()
        if expected == ["..."]:
            return None
        found = list(inspect.signature(function).parameters.values())
        if expected[-1:] == ["..."]:
            expected.pop()
        elif any(_is_required(parameter) for parameter in found[len(expected) :]):
            expected.append("and no other")
        if [parameter.name for parameter in found[: len(expected)]] != expected:
            taken = ", ".join(parameter.name for parameter in found)
            return f"its {name} takes ({taken}), not ({self.parameters})"
        return None


def complaints(module_name: str) -> list[str]:
    """What the installed torch lacks of the names in one of this folder's modules."""
    try:
        module = reload(import_module(f"{__package__}.{module_name}"))  # so that it looks again
    except (ImportError, AttributeError) as error:
        return [str(error)]
    hooks = [value for value in vars(module).values() if isinstance(value, Hook)]
    return [complaint for hook in hooks if (complaint := hook.complaint())]


def _is_required(parameter: inspect.Parameter) -> bool:
    gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not gathers
