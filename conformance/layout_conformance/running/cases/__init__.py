"""The kinds of case that several roles share."""
