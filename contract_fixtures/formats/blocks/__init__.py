"""Formats that keep a weight in one buffer of equal blocks, as GGUF's do."""
