"""Real models on disk: reading them, `audit`, `relayout`, `compare` and `inspect`."""
