"""Checks of what only a kernel does: its sums, its activations, its batches and its memory of earlier calls."""
