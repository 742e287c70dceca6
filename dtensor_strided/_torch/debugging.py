"""The private names that `debugging` needs."""

PATHS: dict[str, str] = {}
