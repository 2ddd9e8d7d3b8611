"""The conformance suite. Use `pytest --layout-conformance` and `layout-conformance`; the modules are internal."""
