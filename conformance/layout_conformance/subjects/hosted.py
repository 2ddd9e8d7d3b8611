"""Isolated Python subjects and library subjects, as the kit sees them: commands whose adapter is host.py.

The host speaks the line protocol with three additions, so that isolation hides no fault. It holds many weights, each
under a `handle`, until a `release`. It can answer `violation`. And its messages are JSON, to keep their line breaks.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import NoReturn

from contract_fixtures.contract import Contract

from ..config.model import SubjectSpec
from .base import Violation
from .building import Builder
from .child import Child
from .command import ERRORS, CommandSubject
from .signature import block_facts
from .wire import Reply, Request

# -P keeps the working folder from shadowing the kit's imports. -u keeps a crash from losing what C or Python printed.
_HOST = (sys.executable, "-P", "-u", "-m", f"{__package__}.host")


class HostedSubject(CommandSubject):
    statuses = (*CommandSubject.statuses, "violation")

    def __init__(self, spec: SubjectSpec, contract: Contract, builder: Builder) -> None:
        super().__init__(spec, _HOST, builder)
        self._blocks = block_facts(spec, contract)

    def _greet(self, child: Child, payload: bytes = b"") -> None:
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        super()._greet(child, pickle.dumps((self.spec, self._blocks, import_path)))

    def _naming(self, handle: int, recycle: bool) -> dict[str, object]:
        return {"handle": handle, "recycle": int(recycle)}

    def _release(self, handle: int) -> None:
        self._ask(Request("release", extras={"handle": handle}))

    def _raise(self, reply: Reply, request: Request) -> NoReturn:
        problem = json.loads(reply.body)
        if reply.status != "violation":
            raise ERRORS[reply.status](problem["message"])
        if problem["corrupting"]:
            self._end()
        raise Violation(problem["fault"], problem["message"])
