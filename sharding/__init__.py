"""The mathematics of sharded views: integers in, frozen plans out, and no torch."""
