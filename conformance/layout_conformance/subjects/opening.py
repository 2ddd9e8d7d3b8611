"""Make the right kind of subject for a config table."""

from contract_fixtures.contract import Contract

from ..config.model import SubjectSpec
from .base import Subject
from .python import PythonSubject


def open_subject(spec: SubjectSpec, contract: Contract) -> Subject:
    """Raises ConfigError for what the config got wrong. A child process starts only when first needed."""
    return PythonSubject.from_spec(spec)
