"""A subject and a format on the bench: calling it, and setting its answers beside what is expected."""
