"""The private names that `attention` needs."""

PATHS: dict[str, str] = {}
