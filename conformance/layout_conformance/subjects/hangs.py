"""When to stop waiting for a subject that keeps hanging."""

from collections import Counter

from .base import Unavailable

# Cases in a row. A kernel that hangs on one kind of shape meets up to eight of them together, and keeps the rest.
_IF_NEVER_ANSWERED, _IF_ANSWERED = 3, 10


class HangCounter:
    def __init__(self) -> None:
        self._in_a_row: Counter[str] = Counter()  # by format
        self._answered: set[str] = set()

    def hung(self, format: str) -> None:
        self._in_a_row[format] += 1

    def answered(self, format: str) -> None:
        self._answered.add(format)
        self._in_a_row[format] = 0

    def check(self, format: str) -> None:
        """Raises Unavailable if this format is not worth another timeout."""
        if not self._answered and self._in_a_row.total() > _IF_NEVER_ANSWERED:
            raise Unavailable("was not run, because it has timed out in every case so far")
        if self._in_a_row[format] >= (_IF_ANSWERED if format in self._answered else _IF_NEVER_ANSWERED):
            raise Unavailable(f"was not run, because it timed out in {self._in_a_row[format]} such cases in a row")
