"""Cases: what is asked of a subject. They know nothing of pytest."""
