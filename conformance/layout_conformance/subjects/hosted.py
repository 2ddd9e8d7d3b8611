"""Isolated Python subjects and library subjects, as the kit sees them: commands whose adapter is host.py.

The host speaks the line protocol with some additions, so that isolation hides no fault. It holds many weights, each
under a `handle`, until a `release`. It can answer `violation`, or why it did not run. Its payloads are pickled, with
the names of the arrays to fence, and so are tensors that come back apart. And after `hello`, whose payload says what
to host, its errors are JSON, to keep their line breaks.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import NoReturn

from contract_fixtures.arrays import Arrays
from contract_fixtures.roles import Signature
from contract_fixtures.spec.contract import Contract

from .base import NOT_RUN, Crashed, Question, Violation, Weight
from .building import Builder
from .c_signature import block_facts
from .command import ERRORS, CommandSubject
from .connection import Connection
from .spec import SubjectSpec
from .wire import PICKLED, Reply, Request

# -P keeps the working folder from shadowing the kit's imports. -u keeps a crash from losing what C or Python printed.
_HOST = (sys.executable, "-P", "-u", "-m", f"{__package__}.host")


class HostedSubject(CommandSubject):
    def __init__(self, spec: SubjectSpec, signature: Signature, contract: Contract, builder: Builder) -> None:
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        greeting = pickle.dumps((spec, signature, block_facts(spec, contract), import_path))
        super().__init__(spec, signature, Connection(_HOST, spec, builder, greeting))

    def _naming(self, handle: int, recycle: bool) -> dict[str, object]:
        return {"handle": handle, "recycle": int(recycle)}

    def _payload(self, given: Weight | Question) -> bytes:
        return pickle.dumps((given, self._fences.names))

    def _facts(self, given: Weight | Question) -> dict[str, object]:
        return {}

    def _packed(self, request: Request, words: list[str], data: bytes) -> Arrays:
        return dict(pickle.loads(data)) if words == [PICKLED] else super()._packed(request, words, data)

    def _raise(self, reply: Reply, request: Request) -> NoReturn:
        if reply.status in NOT_RUN:
            raise NOT_RUN[reply.status](reply.text)
        problem = json.loads(reply.body)
        if problem["corrupting"]:
            self._connection.end()
        if reply.status == "violation":
            raise Violation(problem["fault"], problem["message"])
        raise (Crashed if problem["corrupting"] else ERRORS[reply.status])(problem["message"])
