"""Whole tiny models with known logits: their tensors, their files, the reference and its bounds."""
