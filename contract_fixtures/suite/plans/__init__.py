"""The cases that are particular to one role."""

from importlib import import_module

from ...formats.layout import Layout
from ...formats.protocol import Format
from ..operations import Operation
from ..scope import Scope


def operations_of(role: str, format: Format, layout: Layout, scope: Scope) -> list[Operation]:
    """The plan of a role whose signature `has_operations`."""
    operations: list[Operation] = import_module(f".{role}", __name__).plan(format, layout, scope)
    return operations
