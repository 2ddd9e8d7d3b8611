"""The conformance suite. Use `pytest --layout-conformance`, `layout-conformance` or `testing`; the rest is internal."""
