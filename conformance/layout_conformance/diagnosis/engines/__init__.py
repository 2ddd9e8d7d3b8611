"""Checks of a whole engine: which tensor or setting it gets wrong, and how."""
