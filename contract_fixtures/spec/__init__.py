"""The contract: reading it, checking it and describing it."""
