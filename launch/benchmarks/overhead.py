"""Times a program that should not notice the package."""

from collections.abc import Callable
from typing import Any

import dtensor_strided as ds

from .report import duration, ratio
from .timing import Contender, typical_times

HEADER = ["Program", "Stock", "Enabled", "Ratio", "Stock against itself"]


def compare(name: str, build: Callable[[], Callable[[], Any]], *timing: int) -> list[str]:
    """One row. Stock runs twice, which shows how small a difference the run can resolve."""
    with ds.enable():
        ours = Contender(build(), ds.enable)
    contenders = {"stock": Contender(build()), "enabled": ours, "again": Contender(build())}
    stock, enabled, again = typical_times(contenders, *timing).values()
    noise = f"{again / stock:.2f}"
    return [name, duration(stock), duration(enabled), ratio(enabled, stock), noise]
