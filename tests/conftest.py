"""Settings for the whole suite. pyproject.toml loads the harness, as a plugin."""

import pytest
from hypothesis import HealthCheck, settings

# Every run, and every rank, must draw the same examples however loaded the machine is.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "inductor" in item.name:
            item.add_marker("slow")
