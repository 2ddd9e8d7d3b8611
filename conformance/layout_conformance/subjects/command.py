"""Subjects that are programs speaking the line protocol."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np

from contract_fixtures.arrays import Array, Bytes

from ..config.model import SubjectSpec
from .base import Call, Refused, Subject, SubjectError, Unsupported, Weight
from .connection import Connection, TimedOut
from .patience import Patience
from .wire import BadFrame, Reply, Request, excerpt

ERRORS = {"refused": Refused, "unsupported": Unsupported, "error": SubjectError}
_BYTES_PER_FILE_BYTE = 32  # of a loader's result: a weight can take as little as one bit of the file


class CommandSubject(Subject):
    def __init__(self, spec: SubjectSpec, connection: Connection) -> None:
        super().__init__(spec)
        self._connection, self._patience = connection, Patience()
        self._format: str | None = None  # of the case under way, once it has asked for something

    @contextmanager
    def hold(self, weight: Weight, *, recycle: bool = False) -> Iterator[Call]:
        role, (out, in_), sent = self.spec.role, weight.shape, self._connection.weights
        handle = next(self._connection.handles)
        naming = self._naming(handle, recycle)

        def send() -> None:
            if not naming:  # the new weight takes the place of the only one
                sent.clear()
            self._ask(Request("weight", weight.format, weight.layout, weight.shape, 0, weight.data.tobytes(), naming))
            sent.add(handle)

        def call(x: Array | None) -> Array:
            if handle not in sent:
                send()
            batch, payload = (0, b"") if x is None else (len(x), _float_bytes(x))
            layout = self.spec.layout if role == "convert" else weight.layout
            request = Request(role, weight.format, layout, weight.shape, batch, payload, naming)
            if role == "convert":
                return self._bytes(request, weight.data.size)
            shape, axes = ((out, in_), "[out, in]") if x is None else ((batch, out), "[batch, out]")
            return _numbers(*self._result(request, 4 * math.prod(shape)), shape, axes)

        send()
        try:
            yield call
        finally:
            if naming and handle in sent:
                sent.remove(handle)
                self._ask(Request("release", extras=naming))

    def quantize(self, values: Array, format: str) -> Bytes:
        payload = _float_bytes(values)
        return self._bytes(Request("quantize", format, self.spec.layout, values.shape, payload=payload), len(payload))

    def load(self, path: str, tensor_name: str) -> Array:
        file = Path(path).absolute()  # the child has a working folder of its own
        request = Request("load", payload=b"%s\0%s" % (os.fsencode(file), tensor_name.encode()))
        words, data = self._result(request, _BYTES_PER_FILE_BYTE * file.stat().st_size)
        if not words or not re.fullmatch(r"[1-9][0-9]{0,11}(x[1-9][0-9]{0,11}){0,15}", words[0]):
            raise SubjectError("answered `load` without a shape, such as 4x96, before the values")
        return _numbers(words[1:], data, tuple(map(int, words[0].split("x"))), "its own shape")

    def start(self) -> None:
        self._connection.start()

    def end_case(self) -> str:
        try:
            if self._format is None or not self._connection.is_running:
                return ""
            self._ask(Request("ping"))  # or a crash just after a reply would be blamed on the next case
            self._patience.answered(self._format)
            return self._connection.take_log()
        finally:
            self._format = None

    def close(self) -> None:
        self._connection.end(gently=True)

    def _naming(self, handle: int, recycle: bool) -> dict[str, object]:
        """The extra header words that say which weight is meant. An adapter keeps just one, so it needs none."""
        return {}

    def _bytes(self, request: Request, size: int) -> Bytes:
        words, data = self._result(request, size)
        if words:
            raise SubjectError(f"answered {request} with spaces in its hex")
        return np.frombuffer(data, np.uint8).copy()

    def _result(self, request: Request, size: int) -> tuple[list[str], bytes]:
        try:
            return self._ask(request, size).result()
        except BadFrame as error:
            raise SubjectError(f"{error}, in {request}{self._connection.end()}") from None

    def _ask(self, request: Request, result_bytes: int = 0) -> Reply:
        format = self._format or request.format
        self._patience.check(format)
        self._format = format
        try:
            reply = self._connection.exchange(request, result_bytes)
        except TimedOut:
            self._patience.hung(format)
            raise
        if reply.status != "ok":
            self._raise(reply, request)
        return reply

    def _raise(self, reply: Reply, request: Request) -> NoReturn:
        reason = reply.text or "no reason given"
        if reply.status not in ERRORS:
            status = excerpt(reply.status.encode())
            valid = ", ".join(("ok", *ERRORS))
            raise SubjectError(f"answered {request} with the status {status}, not {valid}{self._connection.end()}")
        message = reason if reply.status == "unsupported" else f"answered `{reply.status}` to {request}: {reason}"
        raise ERRORS[reply.status](message)


def _float_bytes(array: Array) -> bytes:
    return np.asarray(array, "<f4").tobytes()


def _numbers(words: list[str], data: bytes, shape: tuple[int, ...], axes: str) -> Array:
    if words not in ([], ["f64"]):
        raise SubjectError(f"sent {excerpt(' '.join(words).encode())} before its hex, which must be one word")
    dtype = np.dtype("<f8" if words else "<f4")
    if len(data) != (size := dtype.itemsize * math.prod(shape)):
        raise SubjectError(f"returned {len(data)} bytes, not the {size} of {dtype.name} in {axes} = {list(shape)}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.type)
