"""The child process that runs an isolated Python subject or a shared library. See hosted.py for its protocol.

It computes no reference: loading a library can turn on flush-to-zero for the whole process.
"""

import binascii
import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..errors import ConfigError
from .base import NOT_RUN, Ask, Crashed, Refused, Subject, SubjectError, Unavailable, Violation
from .fences import Fences
from .guarded import Overrun
from .library import LibrarySubject
from .python import PythonSubject
from .wire import PICKLED, VERSION, Reply, Request, read_request, reply_line


class _Host:
    """Each method returns the body of an `ok` reply. Payloads come from the kit, over a pipe that only it holds."""

    subject: Subject

    def __init__(self) -> None:
        self._held: dict[object, tuple[ExitStack, Ask]] = {}
        self._fences = Fences()

    def perform(self, request: Request) -> bytes:
        operations = {"hello": self._hello, "ping": self._ping, "weight": self._weight, "release": self._release}
        return operations.get(request.operation, self._call)(request)

    def _hello(self, request: Request) -> bytes:
        spec, signature, blocks, import_path = pickle.loads(request.payload)
        # What the subject's `env` added comes first, then what it could import without isolation.
        sys.path[:] = [*(entry for entry in sys.path if entry not in import_path), *import_path]
        if spec.library:
            self.subject = LibrarySubject(spec, signature, blocks, fences=self._fences)
        else:
            self.subject = PythonSubject.from_spec(spec, signature, self._fences)
        return f"{VERSION} {request.extras['contract']}".encode()

    def _ping(self, request: Request) -> bytes:
        return b""

    def _unpacked(self, request: Request) -> Any:
        """The request's weight or call. The fences that come with it are put up."""
        given, self._fences.names = pickle.loads(request.payload)
        return given

    def _weight(self, request: Request) -> bytes:
        weight = self._unpacked(request)
        stack = ExitStack()
        ask = stack.enter_context(self.subject.hold(weight, recycle=request.extras["recycle"] == "1"))
        self._held[request.extras["handle"]] = stack, ask
        return b""

    def _release(self, request: Request) -> bytes:
        self._held.pop(request.extras["handle"])[0].close()
        return b""

    def _call(self, request: Request) -> bytes:
        ask = self._held[request.extras["handle"]][1] if "handle" in request.extras else self.subject.ask
        signature = self.subject.signature
        results = ask(self._unpacked(request))
        if results.keys() != {signature.result}:
            return b"%s %s" % (PICKLED.encode(), binascii.b2a_hex(pickle.dumps(results)))
        result = results[signature.result]
        words = []
        if not signature.returns_bytes and not signature.axes:
            if not result.size:
                raise SubjectError(f"returned an empty array, of shape {list(result.shape)}")
            words.append("x".join(map(str, result.shape)).encode())
        if result.dtype == np.float64:
            words.append(b"f64")
        return b" ".join([*words, binascii.b2a_hex(result.tobytes())])


def _answer(operation: Callable[[Request], bytes], request: Request) -> Reply:
    try:
        return Reply("ok", operation(request))
    except Violation as error:
        problem = {"message": str(error), "fault": error.fault, "corrupting": isinstance(error, Overrun)}
        return Reply("violation", json.dumps(problem).encode())
    except ConfigError as error:  # only in `hello`. The log carries the frames of a failed import.
        headline, _, frames = str(error).partition("\n")
        print(frames, end="", file=sys.stderr)
        return Reply("error", headline.encode(errors="backslashreplace"))
    except Unavailable as error:
        status = next(status for status, kind in NOT_RUN.items() if isinstance(error, kind))
        return Reply(status, " ".join(str(error).splitlines()).encode(errors="backslashreplace"))
    except SubjectError as error:
        problem = {"message": str(error), "corrupting": isinstance(error, Crashed)}
        return Reply("refused" if isinstance(error, Refused) else "error", json.dumps(problem).encode())


def main() -> None:
    # The protocol moves to descriptors of its own, so nothing that the subject reads or prints can disturb it.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        host = _Host()
        while received := read_request(requests):
            sequence, request = received
            replies.write(reply_line(sequence, _answer(host.perform, request)))
            replies.flush()


if __name__ == "__main__":
    main()
