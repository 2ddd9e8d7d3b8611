"""One running adapter: send it a request and wait for the reply, whatever it does instead.

Each pipe has a thread, so that no pipe can block the kit or the adapter, on any platform.
"""

import os
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO

from .process import CannotRun, Process, ending
from .spec import SubjectSpec
from .wire import TAG, BadFrame, Reply, Request, parse_reply, request_lines

_CHUNK = 1 << 20
_LOG_BYTES = 1 << 14
_POLL = 0.1  # seconds between looks at whether the process is alive
_GRACE = 2.0  # seconds for something that should be immediate
# The kit writes this into the adapter's stderr. Once it comes out, so has everything that was logged before it.
_MARK = b"\0layout-conformance: end of log\0"


class Died(Exception):
    """The message continues "the subject ..."."""


class Hung(Exception):
    """The message continues "the subject ..."."""


class _Log:
    """The end of what was written, however much that is."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tail = b""
        self._dropped = 0

    def add(self, data: bytes | bytearray) -> None:
        with self._lock:
            self._dropped += max(0, len(self._tail) + len(data) - _LOG_BYTES)
            self._tail = (self._tail + data)[-_LOG_BYTES:]

    def take(self) -> str:
        with self._lock:
            tail = self._tail
            dropped = self._dropped
            self._tail = b""
            self._dropped = 0
        text = tail.decode(errors="backslashreplace").replace("\r\n", "\n")
        return f"[{dropped:,} earlier bytes are not shown]\n{text}" if dropped else text


class Child:
    def __init__(self, command: Sequence[str], spec: SubjectSpec) -> None:
        """Raises CannotRun."""
        stderr, self._marks = os.pipe()
        try:
            self._process = Process(command, spec, subprocess.PIPE, subprocess.PIPE, self._marks)
        except CannotRun:
            os.close(stderr)
            os.close(self._marks)
            raise
        self._sequence = 0
        self._limit = _CHUNK
        self._replying = False
        self._log = _Log()
        self._marked = threading.Event()
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[bytes | BadFrame | None] = SimpleQueue()  # None is the end of stdout
        popen = self._process.popen
        pumps = ((self._write, popen.stdin), (self._read_replies, popen.stdout), (self._read_log, stderr))
        self._threads = [threading.Thread(target=pump, args=(pipe,), daemon=True) for pump, pipe in pumps]
        for thread in self._threads:
            thread.start()

    def exchange(self, request: Request, timeout: float, result_bytes: int = 0) -> Reply:
        """After Died, Hung or BadFrame the child must be ended. A reply far beyond `result_bytes` is cut off."""
        self._sequence += 1
        self._limit = _CHUNK + 8 * result_bytes
        self._requests.put(request_lines(self._sequence, request))
        deadline = time.monotonic() + timeout
        while True:
            try:
                line = self._replies.get(timeout=_POLL)
                break
            except Empty:
                if self._process.popen.poll() is not None:
                    self._process.end()  # something that it started may be keeping its stdout open
                    line = None
                    with suppress(Empty):
                        line = self._replies.get(timeout=_GRACE)
                    break
                if time.monotonic() > deadline:
                    what = "began a reply but did not end its line" if self._replying else "gave no reply"
                    raise Hung(f"{what} within {timeout:g} s") from None
        if isinstance(line, BadFrame):
            raise line
        if line is None:
            status = self._process.wait(_GRACE)
            how = "closed its stdout" if status is None else ending(status)
            raise Died(f"{how} mid-reply" if self._replying else how)
        return parse_reply(line, self._sequence)

    def take_log(self) -> str:
        """What it has logged since the last time."""
        self._marked.clear()
        with suppress(BlockingIOError):  # some runtimes make their stderr, and so this end too, non-blocking
            os.write(self._marks, _MARK)
            self._marked.wait(_GRACE)
        return self._log.take()

    def end(self, *, gently: bool = False) -> str:
        """Returns the rest of the log. `gently` lets it exit by itself, to save coverage data for example."""
        try:
            if gently:
                self._requests.put(None)
                self._process.wait(_GRACE)
        finally:
            self._process.end()
            self._requests.put(None)
            os.close(self._marks)
        for thread in self._threads:
            thread.join(_GRACE)
        return self._log.take()

    def _write(self, stdin: IO[bytes]) -> None:
        with suppress(OSError), stdin:  # a broken pipe shows as an exit or a timeout, which says more
            for lines in iter(self._requests.get, None):
                stdin.write(lines)
                stdin.flush()

    def _read_log(self, stderr: int) -> None:
        while chunk := os.read(stderr, _CHUNK):
            self._log.add(chunk.replace(_MARK, b""))
            if _MARK in chunk:
                self._marked.set()
        os.close(stderr)

    def _read_replies(self, stdout: IO[bytes]) -> None:
        pending = bytearray()
        with stdout:
            try:
                while chunk := os.read(stdout.fileno(), 1 << 16):
                    pending += chunk
                    self._split(pending, len(pending) - len(chunk))
            except BadFrame as error:
                self._replies.put(error)
                return
        if not self._replying:
            self._log.add(pending)
        self._replies.put(None)

    def _split(self, pending: bytearray, searched: int) -> None:
        """Take log and whole replies off the front. The tag counts anywhere: a log line may lack its line break."""
        while True:
            if not self._replying:
                start = pending.find(TAG)
                logged = start if start >= 0 else max(pending.rfind(b"\n") + 1, len(pending) - len(TAG))
                self._log.add(pending[:logged])
                del pending[:logged]
                if start < 0:
                    return
                self._replying = True
                searched = 0
            end = pending.find(b"\n", searched)
            if end < 0:
                if len(pending) > self._limit:
                    raise BadFrame(f"sent a reply that had not ended after {self._limit:,} characters")
                return
            if self._replies.qsize() > 1:
                raise BadFrame("sent replies that no request asked for")
            line = bytes(memoryview(pending)[len(TAG) : end])
            self._replying = False
            del pending[: end + 1]
            self._replies.put(line)
