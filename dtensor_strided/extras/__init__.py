"""Optional features, each of which fits the package to one other part of torch."""
