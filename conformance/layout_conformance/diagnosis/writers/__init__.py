"""Checks of the codes and scales that a quantizer or a converter chose."""
