"""Subjects: the code under test, behind one interface whatever its language."""
