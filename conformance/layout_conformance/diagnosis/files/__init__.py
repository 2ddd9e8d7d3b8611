"""Checks of what only a loader does."""
