"""Programs for torchrun. Each compares itself with the same run on one process."""
