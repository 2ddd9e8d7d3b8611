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

import numpy as np

from contract_fixtures.arrays import Array

from ..config.discovery import ConfigError
from .base import Call, Refused, Subject, SubjectError, Violation, Weight
from .guarded import Overrun
from .library import LibrarySubject
from .python import PythonSubject
from .wire import VERSION, Reply, Request, read_request, reply_line


class _Host:
    """A method for each operation. It returns the body of an `ok` reply."""

    subject: Subject

    def __init__(self) -> None:
        self._held: dict[object, tuple[ExitStack, Call]] = {}

    def hello(self, request: Request) -> bytes:
        spec, blocks, import_path = pickle.loads(request.payload)  # from the kit, over a pipe that only it holds
        # What the subject's `env` added comes first, then what it could import without isolation.
        sys.path[:] = [*(entry for entry in sys.path if entry not in import_path), *import_path]
        self.subject = LibrarySubject(spec, blocks) if spec.library else PythonSubject.from_spec(spec)
        return f"{VERSION} {request.extras['contract']}".encode()

    def ping(self, request: Request) -> bytes:
        return b""

    def weight(self, request: Request) -> bytes:
        (out, in_), stack = request.shape, ExitStack()
        weight = Weight(request.format, request.layout, (out, in_), np.frombuffer(request.payload, np.uint8))
        call = stack.enter_context(self.subject.hold(weight, recycle=request.extras["recycle"] == "1"))
        self._held[request.extras["handle"]] = stack, call
        return b""

    def release(self, request: Request) -> bytes:
        self._held.pop(request.extras["handle"])[0].close()
        return b""

    def convert(self, request: Request) -> bytes:
        return _body(self._held[request.extras["handle"]][1](None))

    decode = convert

    def matmul(self, request: Request) -> bytes:
        return _body(self._held[request.extras["handle"]][1](_floats(request, (request.batch, request.shape[1]))))

    def quantize(self, request: Request) -> bytes:
        return _body(self.subject.quantize(_floats(request, request.shape), request.format))

    def load(self, request: Request) -> bytes:
        path, _, name = request.payload.partition(b"\0")
        values = self.subject.load(os.fsdecode(path), name.decode())
        if not values.size:
            raise SubjectError(f"returned an empty array, of shape {list(values.shape)}")
        return b"%s %s" % ("x".join(map(str, values.shape)).encode(), _body(values))


def _floats(request: Request, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(request.payload, "<f4").reshape(shape)


def _body(result: Array) -> bytes:
    return b"f64 " * (result.dtype == np.float64) + binascii.b2a_hex(result.tobytes())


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
    except SubjectError as error:
        return Reply("refused" if isinstance(error, Refused) else "error", json.dumps({"message": str(error)}).encode())


def main() -> None:
    # The protocol moves to descriptors of its own, so nothing that the subject reads or prints can disturb it.
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        host = _Host()
        while received := read_request(requests):
            sequence, request = received
            replies.write(reply_line(sequence, _answer(getattr(host, request.operation), request)))
            replies.flush()


if __name__ == "__main__":
    main()
