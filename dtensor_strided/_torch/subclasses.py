"""The private names that `subclasses` needs."""

PATHS: dict[str, str] = {}
