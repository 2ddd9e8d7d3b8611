"""Checks that try the dialects and the operands of a format of several tensors."""
