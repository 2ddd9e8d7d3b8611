"""The kit's own gate: a recorded suite revision keeps its cases and is never made stricter."""
