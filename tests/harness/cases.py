"""Reads the `on_ranks` mark of a collected test."""


def world_size_of(item):
    """None for a test that needs no ranks."""
    return item.callspec.params["world"] if item.get_closest_marker("on_ranks") else None


def timeout_of(item):
    usual = item.config.option.rank_timeout * (5 if item.get_closest_marker("slow") else 1)
    return item.get_closest_marker("on_ranks").kwargs["timeout"] or usual
