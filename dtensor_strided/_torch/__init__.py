"""Every private torch name that the package uses, one module a feature, in torch's own spelling.

A module imports the names that its feature calls, and has a `Hook` for each function that it
replaces or whose parameters it depends on. docs/torch-hooks.md says why each is needed.
"""
