"""Indexed writes, and the in-place ops that torch cannot run on their targets."""
