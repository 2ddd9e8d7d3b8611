"""Subjects that are programs speaking the line protocol. One process serves every case, until it misbehaves."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.contract import builtin_contract

from ..config.model import DEFAULT_TIMEOUT, SubjectSpec
from .base import Call, Refused, Subject, SubjectError, Unavailable, Unsupported, Weight
from .building import Builder
from .child import Child, Died, Hung
from .patience import Patience
from .process import CannotRun
from .wire import TAG, VERSION, BadFrame, Reply, Request, excerpt

STARTUP_ALLOWANCE = 20.0  # seconds that the handshake gets on top of `timeout`
ERRORS = {"refused": Refused, "unsupported": Unsupported, "error": SubjectError}
_LOG_LINES, _LINE_WIDTH, _MESSAGE_WIDTH = 20, 300, 2000
_BYTES_PER_FILE_BYTE = 32  # of a loader's result: a weight can take as little as one bit of the file


class CommandSubject(Subject):
    statuses: tuple[str, ...] = ("ok", *ERRORS)

    def __init__(self, spec: SubjectSpec, command: Sequence[str], builder: Builder) -> None:
        super().__init__(spec)
        self._command, self._builder, self._timeout = command, builder, spec.timeout or DEFAULT_TIMEOUT
        self._child: Child | None = None
        self._cannot_start = ""
        self._patience = Patience()
        self._format: str | None = None  # of the case under way
        self._handles = itertools.count(1)
        self._sent: set[int] = set()  # the weights that the child has now

    @contextmanager
    def hold(self, weight: Weight, *, recycle: bool = False) -> Iterator[Call]:
        handle, role, (out, in_) = next(self._handles), self.spec.role, weight.shape

        def call(x: Array | None) -> Array:
            if handle not in self._sent:
                self._send(weight, handle, recycle)
            batch, payload = (0, b"") if x is None else (len(x), x.astype("<f4").tobytes())
            layout = self.spec.layout if role == "convert" else weight.layout
            request = Request(role, weight.format, layout, weight.shape, batch, payload, self._naming(handle, recycle))
            if role == "convert":
                return self._bytes(request, weight.data.size)
            shape, axes = ((out, in_), "[out, in]") if x is None else ((batch, out), "[batch, out]")
            return _numbers(*self._result(request, 4 * math.prod(shape)), shape, axes)

        self._send(weight, handle, recycle)
        try:
            yield call
        finally:
            if handle in self._sent:
                self._sent.remove(handle)
                self._release(handle)

    def quantize(self, values: Array, format: str) -> Bytes:
        payload = values.astype("<f4").tobytes()
        return self._bytes(Request("quantize", format, self.spec.layout, values.shape, payload=payload), len(payload))

    def load(self, path: str, tensor_name: str) -> Array:
        file = Path(path).absolute()  # the child has a working folder of its own
        request = Request("load", payload=b"%s\0%s" % (os.fsencode(file), tensor_name.encode()))
        words, data = self._result(request, _BYTES_PER_FILE_BYTE * file.stat().st_size)
        if not words or not re.fullmatch(r"[0-9]{1,12}(x[0-9]{1,12}){0,15}", words[0]):
            raise SubjectError("answered `load` without a shape, such as 4x96, before the values")
        return _numbers(words[1:], data, tuple(map(int, words[0].split("x"))), "its own shape")

    def start(self) -> Child:
        """Build, start and greet the adapter, unless it is running. Raises Unavailable, and never tries again."""
        if self._child:
            return self._child
        self._builder.build(self.spec)
        if not self._cannot_start:
            try:
                self._child = Child(self._command, self.spec, self.statuses)
                self._greet(self._child)
                return self._child
            except (CannotRun, SubjectError) as error:
                self._cannot_start = f"cannot start: {error}{self._end()}"
            except (Died, BadFrame) as error:
                self._cannot_start = f"cannot start: it {error} during the handshake{self._end()}"
            except Hung as error:
                hint = f"A reply begins with `{TAG.decode().strip()}`, ends with a line break and is flushed"
                self._cannot_start = f"cannot start: the handshake {error}. {hint}{self._end()}"
        raise Unavailable(self._cannot_start)

    def end_case(self) -> str:
        try:
            if self._child is None or self._format is None:
                return ""
            self._ask(Request("ping"))  # or a crash just after a reply would be blamed on the next case
            self._patience.answered(self._format)
            return self._child.take_log()
        finally:
            self._format = None

    def close(self) -> None:
        child, self._child = self._child, None
        self._sent.clear()
        if child:
            child.end(gently=True)

    def _greet(self, child: Child, payload: bytes = b"") -> None:
        contract = builtin_contract().version
        request = Request("hello", payload=payload, extras={"protocol": VERSION, "contract": contract})
        reply = child.exchange(request, self._timeout + STARTUP_ALLOWANCE)
        if reply.status != "ok":
            self._raise(reply, request)
        stated = re.fullmatch(r"([0-9]+) ([0-9]+)\.[0-9]+\.[0-9]+( .*)?", reply.text)
        if not stated:
            raise SubjectError(
                f"it answered `hello` with {excerpt(reply.body)}, not the versions '{VERSION} {contract}'"
            )
        if stated[1] != str(VERSION):
            raise SubjectError(f"it speaks protocol {stated[1]}, and this release speaks {VERSION}")
        if stated[2] != contract.split(".")[0]:
            raise SubjectError(f"it was written for contract {reply.text.split()[1]}, and this release has {contract}")

    def _naming(self, handle: int, recycle: bool) -> dict[str, object]:
        """The extra header words that say which weight is meant. An adapter keeps just one, so it needs none."""
        return {}

    def _send(self, weight: Weight, handle: int, recycle: bool) -> None:
        naming = self._naming(handle, recycle)
        if not naming:
            self._sent.clear()
        self._ask(Request("weight", weight.format, weight.layout, weight.shape, 0, weight.data.tobytes(), naming))
        self._sent.add(handle)

    def _release(self, handle: int) -> None:
        """An adapter lets go of a weight when the next one comes."""

    def _bytes(self, request: Request, size: int) -> Bytes:
        words, data = self._result(request, size)
        if words:
            raise SubjectError(f"answered {request} with spaces in its hex")
        return np.frombuffer(data, np.uint8).copy()

    def _result(self, request: Request, size: int) -> tuple[list[str], bytes]:
        try:
            return self._ask(request, size).result()
        except BadFrame as error:
            raise SubjectError(f"{error}, in {request}{self._end()}") from None

    def _ask(self, request: Request, result_bytes: int = 0) -> Reply:
        if request.format != "-" or self._format is None:
            self._format = request.format
        try:
            self._patience.check(self._format)
        except Unavailable:
            self._format = None  # nothing was asked, so this case must not count as answered
            raise
        try:
            reply = self.start().exchange(request, self._timeout, result_bytes)
        except (Died, Hung, BadFrame) as error:
            if isinstance(error, Hung):
                self._patience.hung(self._format)
            when = "after its last reply" if request.operation == "ping" else f"in {request}"
            raise SubjectError(f"{error}, {when}{self._end()}") from None
        except BaseException:  # such as Ctrl-C: a reply is still due, so this process is of no more use
            self._end()
            raise
        if reply.status != "ok":
            self._raise(reply, request)
        return reply

    def _raise(self, reply: Reply, request: Request) -> NoReturn:
        reason = reply.text[:_MESSAGE_WIDTH] or "no reason given"
        message = reason if reply.status == "unsupported" else f"answered `{reply.status}` to {request}: {reason}"
        raise ERRORS[reply.status](message)

    def _end(self) -> str:
        """End the child at once. Returns the end of its log, to follow a message."""
        child, self._child = self._child, None
        self._sent.clear()
        lines = child.end().splitlines()[-_LOG_LINES:] if child else []
        return "".join(f"\n  | {line[-_LINE_WIDTH:]}" for line in lines)


def _numbers(words: list[str], data: bytes, shape: tuple[int, ...], axes: str) -> Array:
    if words not in ([], ["f64"]):
        raise SubjectError(f"sent {excerpt(' '.join(words).encode())} before its hex, which must be one word")
    dtype = np.dtype("<f8" if words else "<f4")
    if len(data) != (size := dtype.itemsize * math.prod(shape)):
        raise SubjectError(f"returned {len(data)} bytes, not the {size} of {dtype.name} in {axes} = {list(shape)}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.type)
