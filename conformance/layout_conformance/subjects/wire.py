"""The line protocol's frames, as docs/reference/line-protocol.md defines them, in both directions."""

import binascii
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

VERSION = 1
TAG = b"@layout-reply "
ABSENT = "-"  # in place of a format or layout
PICKLED = "pickled"  # before the hex of a result, from the kit's own host alone
_SHOWN = 60
_TEXT_BYTES = 2000


class BadFrame(Exception):
    """A line that the protocol does not allow. The message continues "the subject ..."."""


@dataclass(frozen=True)
class Request:
    operation: str
    format: str = ABSENT
    layout: str = ABSENT
    shape: tuple[int, ...] = (0, 0)
    batch: int = 0
    payload: bytes = b""
    extras: Mapping[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.format == ABSENT:
            return f"`{self.operation}`"
        batch = f", batch {self.batch}" if self.batch else ""
        return f"`{self.operation}` ({self.format} {list(self.shape)}{batch})"


@dataclass(frozen=True)
class Reply:
    status: str
    body: bytes

    @property
    def text(self) -> str:
        return self.body[:_TEXT_BYTES].decode(errors="backslashreplace")

    def result(self) -> tuple[list[str], bytes]:
        """The words before the hex, and the bytes that the hex spells."""
        *words, digits = self.body.split(b" ", 2)
        try:
            return [word.decode(errors="backslashreplace") for word in words], binascii.a2b_hex(digits)
        except binascii.Error:
            raise BadFrame(f"sent a result that is not whole bytes in hex: {excerpt(self.body)}") from None


def excerpt(line: bytes) -> str:
    more = f" and {len(line) - _SHOWN:,} more characters" if len(line) > _SHOWN else ""
    return repr(line[:_SHOWN].decode(errors="backslashreplace")) + more


def request_lines(sequence: int, request: Request) -> bytes:
    words = [sequence, request.operation, request.format, request.layout, *request.shape, request.batch]
    words += [len(request.payload), *(f"{key}={value}" for key, value in request.extras.items())]
    return b"%s\n%s\n" % (" ".join(map(str, words)).encode(), binascii.b2a_hex(request.payload))


def read_request(stream: BinaryIO) -> tuple[int, Request] | None:
    """None at the end of the input."""
    header = stream.readline()
    digits = stream.readline()
    if not digits.endswith(b"\n"):
        return None
    sequence, operation, format, layout, out, in_, batch, _, *extras = header.decode().split()
    payload = binascii.a2b_hex(memoryview(digits)[:-1])
    named = dict(word.split("=") for word in extras)
    return int(sequence), Request(operation, format, layout, (int(out), int(in_)), int(batch), payload, named)


def reply_line(sequence: int, reply: Reply) -> bytes:
    return b"%s%d %s %s\n" % (TAG, sequence, reply.status.encode(), reply.body)


def parse_reply(line: bytes, sequence: int) -> Reply:
    """`line` is what follows the tag."""
    number, status, body, *_ = (*line.strip().split(b" ", 2), b"", b"")
    if number != b"%d" % sequence:
        raise BadFrame(f"sent the sequence number {excerpt(number)} where {sequence} was due")
    return Reply(status.decode(errors="backslashreplace"), body.lstrip())
