"""Make the right kind of subject for a config table."""

from contextlib import AbstractContextManager
from pathlib import Path

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.contract import Contract

from ..config.discovery import ConfigError
from ..config.model import SubjectSpec
from .base import Call, Subject, Unavailable, Weight
from .building import Builder, build_key
from .command import CommandSubject
from .connection import Connection
from .hosted import HostedSubject
from .process import working_folder
from .python import PythonSubject
from .signature import block_facts, parse_signature


class Opener:
    """Opens the subjects of one run, which share their builds and, where their commands are the same, a process."""

    def __init__(self, contract: Contract, shared: Path | None = None) -> None:
        self.contract, self.builder = contract, Builder(shared)
        self._connections: dict[object, Connection] = {}

    def open(self, spec: SubjectSpec) -> Subject:
        """Raises ConfigError for what the config got wrong. Nothing is built or started until it is needed."""
        if not spec.in_child:
            return _BuiltFirst(spec, self.builder) if spec.build else PythonSubject.from_spec(spec)
        if not working_folder(spec).is_dir():
            raise ConfigError(f"{spec.where}.cwd: {working_folder(spec)} is not a folder")
        if spec.command:
            key = (spec.command, build_key(spec), spec.timeout)
            return CommandSubject(spec, self._connections.setdefault(key, Connection(spec.command, spec, self.builder)))
        if spec.library:
            parse_signature(spec, block_facts(spec, self.contract))
        return HostedSubject(spec, self.contract, self.builder)


def open_subject(spec: SubjectSpec, contract: Contract) -> Subject:
    """A subject that shares nothing."""
    return Opener(contract).open(spec)


class _BuiltFirst(Subject):
    """A Python subject in this process, whose module cannot be imported until its `build` has run."""

    def __init__(self, spec: SubjectSpec, builder: Builder) -> None:
        super().__init__(spec)
        self._builder = builder
        self._subject: Subject | None = None

    def start(self) -> None:
        self._imported()

    def _imported(self) -> Subject:
        if self._subject is None:
            self._builder.build(self.spec)
            try:
                self._subject = PythonSubject.from_spec(self.spec)
            except ConfigError as error:
                raise Unavailable(f"cannot start: {error}") from None
        return self._subject

    def hold(self, weight: Weight, *, recycle: bool = False) -> AbstractContextManager[Call]:
        return self._imported().hold(weight, recycle=recycle)

    def quantize(self, values: Array, format: str) -> Bytes:
        return self._imported().quantize(values, format)

    def load(self, path: str, tensor_name: str) -> Array:
        return self._imported().load(path, tensor_name)
