"""Settings for the whole suite. pyproject.toml loads the harness, as a plugin."""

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
