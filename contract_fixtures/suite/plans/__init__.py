"""The cases that are particular to one role."""
