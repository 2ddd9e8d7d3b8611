"""A fault of the kind that real projects have, with its honest twin and the names that would be true of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FieldFault:
    title: str
    role: str
    format: str
    names: tuple[str, ...]  # every fault id whose meaning is true of it, model-labelled before the kit saw it
    # From True, the faulty Python subject; from False, its twin. Each call starts with no state.
    make: Callable[[bool], Callable[..., Any]] | None = None
    # Or C source that exports `subject`, and has the fault under `#if FAULT`.
    c_source: str = ""
    keys: str = 'layout = "ROW_MAJOR"'  # the rest of its table in the config
    report: str = ""  # the public bug report that it is modelled on, if any
