"""Imports single modules of a package that was installed without its dependencies."""

import importlib
import sys
from importlib.metadata import distribution
from types import ModuleType
from unittest.mock import MagicMock


def take_modules(top):
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == top}


def import_alone(package, module, absent=()):
    """Skips each `__init__.py` above `module`. The modules in `absent`, which packing never calls, are stand-ins."""
    parts = module.split(".")
    before = take_modules(parts[0])  # other libraries look for these packages, and must not find the stand-ins
    for depth in range(1, len(parts)):
        parent = ModuleType(".".join(parts[:depth]))
        parent.__path__ = [str(distribution(package).locate_file("/".join(parts[:depth])))]
        sys.modules[parent.__name__] = parent
    sys.modules.update({name: MagicMock() for name in absent})
    try:
        return importlib.import_module(module)
    finally:
        take_modules(parts[0])
        sys.modules.update(before)
