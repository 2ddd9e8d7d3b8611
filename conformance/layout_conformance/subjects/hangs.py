"""When to stop waiting for a subject that keeps hanging.

Each timeout is put down to something that the subject has never answered: the request's batch, or else its format, its
row count or its row length. Once two are put down to the same thing, requests like them are not sent.
"""

from collections import defaultdict

from .base import Unavailable
from .wire import Request

MOST_TIMEOUTS = 8
_MOST_WITH_NO_ANSWER = 4

Traits = dict[str, int | str]


def _traits(request: Request) -> Traits:
    return {"batch": request.batch, "format": request.format, "out": request.shape[0], "in": request.shape[1]}


class HangCounter:
    def __init__(self) -> None:
        self._hung: list[Request] = []
        self._answered: defaultdict[tuple[str, str], set[int | str]] = defaultdict(set)  # by operation and trait

    def hung(self, request: Request) -> None:
        self._hung.append(Request(request.operation, request.format, request.layout, request.shape, request.batch))

    def answered(self, request: Request) -> None:
        for trait, value in _traits(request).items():
            self._answered[request.operation, trait].add(value)

    def check(self, request: Request) -> None:
        """Raises Unavailable if this request is not worth another timeout."""
        if len(self._hung) >= MOST_TIMEOUTS:
            raise Unavailable(f"was not run, because it has timed out {MOST_TIMEOUTS} times")
        operation = request.operation
        hung = [_traits(each) for each in self._hung if each.operation == operation]
        if not self._answered[operation, "format"]:
            if len(hung) >= _MOST_WITH_NO_ANSWER:
                raise Unavailable("was not run, because it has timed out in every case so far")
            if all(each["format"] != request.format for each in hung):
                return
        for trait, value in _traits(request).items():
            blamed = [each[trait] for each in hung if self._first_unanswered(operation, each) == trait]
            if len(blamed) >= 2 and self._is_like(value, blamed, self._answered[operation, trait]):
                values = ", ".join(map(str, dict.fromkeys(blamed)))
                where = f" where the {trait} was {values}" if any(blamed) else ""
                raise Unavailable(f"was not run, because it timed out {len(blamed)} times{where}")

    def _first_unanswered(self, operation: str, traits: Traits) -> str | None:
        return next((trait for trait, value in traits.items() if value not in self._answered[operation, trait]), None)

    @staticmethod
    def _is_like(value: int | str, blamed: list[int | str], answered: set[int | str]) -> bool:
        """The same or, where it seems to hang above some size, larger."""
        if value in blamed or isinstance(value, str):
            return value in blamed
        largest_answered = max(map(int, answered), default=0)
        return any(largest_answered < int(size) < value for size in blamed)
