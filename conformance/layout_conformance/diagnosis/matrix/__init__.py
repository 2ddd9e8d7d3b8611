"""Checks of values, which serve every format and every route."""
