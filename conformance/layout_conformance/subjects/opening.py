"""Make the right kind of subject for a config table."""

from contextlib import AbstractContextManager

from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.contract import Contract

from ..config.discovery import ConfigError
from ..config.model import SubjectSpec
from .base import Call, Subject, Unavailable, Weight
from .building import Builder
from .command import CommandSubject
from .hosted import HostedSubject
from .process import working_folder
from .python import PythonSubject
from .signature import block_facts, parse_signature


def open_subject(spec: SubjectSpec, contract: Contract, builder: Builder | None = None) -> Subject:
    """Raises ConfigError for what the config got wrong. A build runs, and a child starts, only when first needed.

    Subjects that are given the same `builder` share their builds.
    """
    builder = builder or Builder()
    if not spec.in_child:
        return _BuiltFirst(spec, builder) if spec.build else PythonSubject.from_spec(spec)
    if not working_folder(spec).is_dir():
        raise ConfigError(f"{spec.where}.cwd: {working_folder(spec)} is not a folder")
    if spec.command:
        return CommandSubject(spec, spec.command, builder)
    if spec.library:
        parse_signature(spec, block_facts(spec, contract))
    return HostedSubject(spec, contract, builder)


class _BuiltFirst(Subject):
    """A Python subject in this process, whose module cannot be imported until its `build` has run."""

    def __init__(self, spec: SubjectSpec, builder: Builder) -> None:
        super().__init__(spec)
        self._builder = builder
        self._subject: Subject | None = None

    def start(self) -> Subject:
        if self._subject is None:
            self._builder.build(self.spec)
            try:
                self._subject = PythonSubject.from_spec(self.spec)
            except ConfigError as error:
                raise Unavailable(f"cannot start: {error}") from None
        return self._subject

    def hold(self, weight: Weight, *, recycle: bool = False) -> AbstractContextManager[Call]:
        return self.start().hold(weight, recycle=recycle)

    def quantize(self, values: Array, format: str) -> Bytes:
        return self.start().quantize(values, format)

    def load(self, path: str, tensor_name: str) -> Array:
        return self.start().load(path, tensor_name)
