"""Checks that trace the stored bits of a block."""
