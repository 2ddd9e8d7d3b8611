"""Make the right kind of subject for a config table."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from contract_fixtures.roles import Signature
from contract_fixtures.spec.contract import Contract

from ..errors import ConfigError
from .base import Ask, Skipped, Subject, Unavailable, Weight
from .building import Builder, build_key
from .c_signature import block_facts, parse_c_signature
from .command import CommandSubject
from .connection import Connection
from .hosted import HostedSubject
from .process import working_folder
from .python import PythonSubject
from .spec import SubjectSpec


class Opener:
    """Opens the subjects of one run, which share their builds and, where their commands are the same, a process."""

    def __init__(self, contract: Contract, shared: Path | None = None) -> None:
        self.contract = contract
        self.builder = Builder(shared)
        self._connections: dict[object, Connection] = {}

    def open(self, spec: SubjectSpec, signature: Signature) -> Subject:
        """Raises ConfigError for what the config got wrong. Nothing is built or started until it is needed."""
        if not spec.in_child:
            return self._open_in_process(spec, signature)
        if not working_folder(spec).is_dir():
            raise ConfigError(f"{spec.where}.cwd: {working_folder(spec)} is not a folder")
        if spec.command:
            key = (spec.command, build_key(spec), spec.timeout)
            return CommandSubject(
                spec, signature, self._connections.setdefault(key, Connection(spec.command, spec, self.builder))
            )
        if spec.library:
            parse_c_signature(spec, signature, block_facts(spec, self.contract))
        return HostedSubject(spec, signature, self.contract, self.builder)

    def _open_in_process(self, spec: SubjectSpec, signature: Signature) -> Subject:
        if not spec.build:
            with suppress(Skipped):
                return PythonSubject.from_spec(spec, signature)
        return _ImportedLate(spec, signature, self.builder)


class _ImportedLate(Subject):
    """A Python subject in this process, whose module must be built first, or asks to be skipped."""

    def __init__(self, spec: SubjectSpec, signature: Signature, builder: Builder) -> None:
        super().__init__(spec, signature)
        self._builder = builder
        self._subject: Subject | None = None

    def start(self) -> None:
        self._imported()

    def _imported(self) -> Subject:
        if self._subject is None:
            try:
                with self._builder.built(self.spec):
                    self._subject = PythonSubject.from_spec(self.spec, self.signature)
            except ConfigError as error:
                raise Unavailable(f"cannot start: {error}") from None
        return self._subject

    def hold(self, weight: Weight | None, *, recycle: bool = False) -> AbstractContextManager[Ask]:
        return self._imported().hold(weight, recycle=recycle)
