"""Runs transfer plans: packs local elements, sends them with collectives, and unpacks them."""
