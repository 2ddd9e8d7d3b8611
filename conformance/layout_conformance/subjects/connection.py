"""The way to one adapter: it is built, started and greeted when first needed, and again after it misbehaves."""

import itertools
import re
from collections.abc import Sequence

from contract_fixtures.spec.contract import builtin_contract

from .base import Crashed, Skipped, SubjectError, Unavailable
from .building import Builder
from .child import Child, Died, Hung
from .process import CannotRun
from .spec import DEFAULT_TIMEOUT, SubjectSpec
from .wire import TAG, VERSION, BadFrame, Reply, Request, excerpt

STARTUP_ALLOWANCE = 20.0  # seconds that the handshake gets on top of `timeout`
_LOG_LINES = 20
_LINE_WIDTH = 300


class TimedOut(SubjectError):
    """No reply came in time."""


class Connection:
    """`greeting` is the payload of `hello`."""

    def __init__(self, command: Sequence[str], spec: SubjectSpec, builder: Builder, greeting: bytes = b"") -> None:
        self._command = command
        self._spec = spec
        self._builder = builder
        self._greeting = greeting
        self._timeout = spec.timeout or DEFAULT_TIMEOUT
        self._child: Child | None = None
        self._cannot_start = ""
        self._is_skipped = False
        self.handles = itertools.count(1)
        self.weights: set[int] = set()  # the handles of those that the running process has

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def start(self) -> Child:
        """Raises Unavailable, and after that never tries again."""
        if self._child:
            return self._child
        if not self._cannot_start:
            with self._builder.built(self._spec):
                self._launch()
        if self._child:
            return self._child
        raise (Skipped if self._is_skipped else Unavailable)(self._cannot_start)

    def _launch(self) -> None:
        """Start the child, or note why it cannot start."""
        try:
            self._child = Child(self._command, self._spec)
            self._greet(self._child)
        except Skipped as error:
            self._cannot_start = str(error)
            self._is_skipped = True
            self.end()
        except (CannotRun, SubjectError) as error:
            self._cannot_start = f"cannot start: {error}{self.end()}"
        except (Died, BadFrame) as error:
            self._cannot_start = f"cannot start: it {error} during the handshake{self.end()}"
        except Hung as error:
            hint = f"A reply begins with `{TAG.decode().strip()}`, ends with a line break and is flushed"
            self._cannot_start = f"cannot start: the handshake timed out: it {error}. {hint}{self.end()}"

    def exchange(self, request: Request, result_bytes: int = 0) -> Reply:
        """A reply of any status. Without one, this ends the process and raises SubjectError."""
        when = "after its last reply" if request.operation == "ping" else f"in {request}"
        try:
            return self.start().exchange(request, self._timeout, result_bytes)
        except Hung as error:
            raise TimedOut(f"timed out {when}: it {error}{self.end()}") from None
        except (Died, BadFrame) as error:
            raise (Crashed if isinstance(error, Died) else SubjectError)(f"{error}, {when}{self.end()}") from None
        except BaseException:  # such as Ctrl-C: a reply is still due, so this process is of no more use
            self.end()
            raise

    def take_log(self) -> str:
        return self._child.take_log() if self._child else ""

    def end(self, *, gently: bool = False) -> str:
        """End the process, if there is one. Returns the last lines of its log, to follow a message."""
        child = self._child
        self._child = None
        self.weights.clear()
        lines = child.end(gently=gently).splitlines()[-_LOG_LINES:] if child else []
        return "".join(f"\n  | {line[-_LINE_WIDTH:]}" for line in lines)

    def _greet(self, child: Child) -> None:
        contract = builtin_contract().version
        request = Request("hello", payload=self._greeting, extras={"protocol": VERSION, "contract": contract})
        reply = child.exchange(request, self._timeout + STARTUP_ALLOWANCE)
        if reply.status == "skipped" and self._greeting:
            raise Skipped(reply.text)
        if reply.status != "ok":
            raise SubjectError(
                reply.text if self._greeting else f"it answered `{reply.status}` to `hello`: {reply.text}"
            )
        stated = re.fullmatch(r"([0-9]+) (([0-9]+)\.[0-9]+\.[0-9]+)( .*)?", reply.text)
        if not stated:
            raise SubjectError(f"it answered `hello` with {excerpt(reply.body)}, not versions: '{VERSION} {contract}'")
        if stated[1] != str(VERSION):
            raise SubjectError(f"it speaks protocol {stated[1]}, and this release speaks {VERSION}")
        if stated[3] != contract.split(".")[0]:
            raise SubjectError(f"it was written for contract {stated[2]}, and this release has {contract}")
