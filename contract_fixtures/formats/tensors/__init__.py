"""Formats that keep a weight in several named tensors."""
