"""Fill in an HTML template, keeping every text as text."""

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from .escaping import without_controls

_LONGEST_TEXT = 4000


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("layout_conformance"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    return environment.get_template(name)


def _as_text(value: object) -> object:
    """Escaping stops markup, but not control characters, or a log line of a megabyte."""
    if type(value) is not str:  # a macro's result is a subclass, and already safe
        return value
    return without_controls(value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}…")
