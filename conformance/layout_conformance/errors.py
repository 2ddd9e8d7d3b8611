"""The refusal that stops a run before it starts."""


class ConfigError(Exception):
    """The run cannot start. The message names the file and the key."""
