"""Why an answer is wrong. It probes a subject through the bench, and knows no role by name."""
