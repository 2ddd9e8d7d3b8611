"""Subjects that are programs speaking the line protocol."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays, joined
from contract_fixtures.formats.tensors.tensor import Tensor
from contract_fixtures.roles import Signature

from .base import Ask, NotInThisBuild, Question, Refused, Stack, Subject, SubjectError, Unsupported, Weight
from .connection import Connection, TimedOut
from .fences import Fences
from .hangs import HangCounter
from .spec import SubjectSpec
from .wire import ABSENT, BadFrame, Reply, Request, excerpt

ERRORS = {"refused": Refused, "unsupported": Unsupported, "error": SubjectError}
_BYTES_PER_FILE_BYTE = 32  # of numbers from a file: a weight can take as little as one bit of the file


class CommandSubject(Subject):
    def __init__(self, spec: SubjectSpec, signature: Signature, connection: Connection) -> None:
        super().__init__(spec, signature)
        self._connection = connection
        self._hangs = HangCounter()
        self._was_asked = False  # in the case under way
        self._fences = Fences()

    @contextmanager
    def hold(self, weight: Weight | None, *, recycle: bool = False) -> Iterator[Ask]:
        if weight is None:
            yield self._call
            return
        sent = self._connection.weights
        handle = next(self._connection.handles)
        naming = self._naming(handle, recycle)

        def send() -> None:
            if not naming:  # the new weight takes the place of the only one
                sent.clear()
            extras = {**naming, **self._facts(weight)}
            count = len(weight) if isinstance(weight, Stack) else 0
            self._ask(
                Request("weight", weight.format, weight.layout, weight.shape, count, self._payload(weight), extras)
            )
            sent.add(handle)

        def ask(question: Question) -> Arrays:
            if handle not in sent:
                send()
            return self._call(question, naming, sum(array.nbytes for array in weight.arrays.values()))

        send()
        try:
            yield ask
        finally:
            if naming and handle in sent:
                sent.remove(handle)
                self._ask(Request("release", extras=naming))

    def fence(self, names: Collection[str]) -> None:
        self._fences.names = names

    def start(self) -> None:
        self._connection.start()

    def end_case(self) -> str:
        try:
            if not self._was_asked or not self._connection.is_running:
                return ""
            self._ask(Request("ping"))  # or a crash just after a reply would be blamed on the next case
            return self._connection.take_log()
        finally:
            self._was_asked = False

    def close(self) -> None:
        self._connection.end(gently=True)

    def _naming(self, handle: int, recycle: bool) -> dict[str, object]:
        """The extra header words that say which weight is meant. An adapter keeps just one, so it needs none."""
        return {}

    def _payload(self, given: Weight | Question) -> bytes:
        if isinstance(given, Weight):
            return joined(given.arrays).tobytes()
        settings = np.array([given.settings[name] for name in self.signature.settings], "<i4")
        between_texts = b"" if given.arrays else b"\0"
        return settings.tobytes() + between_texts.join(map(_as_bytes, given.arguments.values()))

    def _facts(self, given: Weight | Question) -> dict[str, object]:
        """The extra header words that tell an adapter a format's tensors, and whether to fence the payload."""
        facts: dict[str, object] = dict(given.params)
        if isinstance(given, Weight) and given.tensors:
            facts["tensors"] = _listed(_tensors_of(given))
            if isinstance(given, Stack) and any(each.shape != given.shape for each in given):
                facts["parts"] = ";".join(_listed(_tensors_of(each)) for each in given)
        if isinstance(given, Question) and given.packed:
            facts |= {"to": given.packed.format, "result": _listed(given.packed.tensors)}
        if isinstance(given, Question):
            facts |= {name: 1 for name in self.signature.keywords if name in given.arguments}
            if isinstance(x := given.arguments.get("x"), Weight):
                facts |= {"x": x.format, "x_layout": x.layout, "x_tensors": _listed(_tensors_of(x))}
        facts["fenced"] = int(any(name in self._fences for name in given.arrays))
        return {key: value for key, value in facts.items() if value}

    def _packed(self, request: Request, words: list[str], data: bytes) -> Arrays:
        if words:
            raise SubjectError(f"answered {request} with spaces in its hex")
        return {DATA: np.frombuffer(data, np.uint8).copy()}

    def _call(self, question: Question, naming: Mapping[str, object] | None = None, weight_bytes: int = 0) -> Arrays:
        signature = self.signature
        format, layout = (question.format, self.spec.layout) if question.format else (ABSENT, ABSENT)
        layout = (question.packed and question.packed.layout) or layout
        extras = {**(naming or {}), **self._facts(question)}
        request = Request(
            signature.operation, format, layout, question.shape, question.batch, self._payload(question), extras
        )
        if signature.returns_bytes:
            most = weight_bytes + len(request.payload) + (4 * math.prod(question.shape) if question.packed else 0)
            return self._packed(request, *self._result(request, most))
        if shape := self.result_shape(question):
            return {
                signature.result: _numbers(*self._result(request, 4 * math.prod(shape)), shape, signature.axes_text)
            }
        file_bytes = sum(value.stat().st_size for value in question.arguments.values() if isinstance(value, Path))
        words, data = self._result(request, _BYTES_PER_FILE_BYTE * file_bytes)
        if not words or not re.fullmatch(r"[1-9][0-9]{0,11}(x[1-9][0-9]{0,11}){0,15}", words[0]):
            raise SubjectError(f"answered `{signature.operation}` without a shape, such as 4x96, before the values")
        return {signature.result: _numbers(words[1:], data, tuple(map(int, words[0].split("x"))), "its own shape")}

    def _result(self, request: Request, size: int) -> tuple[list[str], bytes]:
        try:
            return self._ask(request, size).result()
        except BadFrame as error:
            raise SubjectError(f"{error}, in {request}{self._connection.end()}") from None

    def _ask(self, request: Request, result_bytes: int = 0) -> Reply:
        self._hangs.check(request)
        self._was_asked = True
        try:
            reply = self._connection.exchange(request, result_bytes)
        except TimedOut:
            self._hangs.hung(request)
            raise
        self._hangs.answered(request)
        if reply.status != "ok":
            self._raise(reply, request)
        return reply

    def _raise(self, reply: Reply, request: Request) -> NoReturn:
        reason = reply.text or "no reason given"
        if reply.status not in ERRORS:
            status = excerpt(reply.status.encode())
            valid = ", ".join(("ok", *ERRORS))
            raise SubjectError(f"answered {request} with the status {status}, not {valid}{self._connection.end()}")
        if reply.status == "unsupported" and self.spec.skips_unsupported:
            raise NotInThisBuild(f"does not support it: {reason}")
        message = reason if reply.status == "unsupported" else f"answered `{reply.status}` to {request}: {reason}"
        raise ERRORS[reply.status](message)


def _tensors_of(weight: Weight) -> list[Tensor]:
    return [Tensor(name, each.dtype.name, each.shape) for name, each in weight.tensors.items()]


def _listed(tensors: Iterable[Tensor]) -> str:
    return ",".join(f"{each.name}:{each.dtype}:{'x'.join(map(str, each.shape or [1]))}" for each in tensors)


def _as_bytes(value: Array | Weight | str | Path) -> bytes:
    if isinstance(value, Weight):
        return joined(value.arrays).tobytes()
    if isinstance(value, Path):
        return os.fsencode(value)
    return value.encode() if isinstance(value, str) else np.asarray(value, value.dtype.newbyteorder("<")).tobytes()


def _numbers(words: list[str], data: bytes, shape: tuple[int, ...], axes: str) -> Array:
    if words not in ([], ["f64"]):
        raise SubjectError(f"sent {excerpt(' '.join(words).encode())} before its hex, which must be one word")
    dtype = np.dtype("<f8" if words else "<f4")
    if len(data) != (size := dtype.itemsize * math.prod(shape)):
        raise SubjectError(f"returned {len(data)} bytes, not the {size} of {dtype.name} in {axes} = {list(shape)}")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.type)
