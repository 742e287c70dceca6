"""Chains of ordinary view ops, and the search for one that gives a wanted layout."""
