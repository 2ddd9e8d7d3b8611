"""Checks of shards and fusions."""
