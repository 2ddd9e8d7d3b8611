"""Diagnosis: from a wrong result to the fault behind it."""
