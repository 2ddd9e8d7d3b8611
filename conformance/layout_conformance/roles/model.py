"""`model(path, tokens)` loads a whole tiny model, and returns the logits of every token."""

from functools import partial

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.scope import Scope
from contract_fixtures.tiny_models.architectures import ARCHITECTURES, UNIT
from contract_fixtures.tiny_models.bounds import Declared, Golden
from contract_fixtures.tiny_models.methods import has_container
from contract_fixtures.tiny_models.model import TinyModel, fitted
from contract_fixtures.tiny_models.plan import ModelCase, files_of, fingerprint, model_cases, too_wide

from ..diagnosis.examiner import examine_engine
from ..errors import ConfigError
from ..running.trial.bench import Bench
from ..running.trial.case import Case, Cases, Evidence, Verdict
from ..running.trial.engine import EngineAnswer, ask_engine
from ..running.trial.role import Role
from ..subjects.spec import SubjectSpec

_ROWS = 64  # divides those of every packed tensor
_APPROXIMATE = "FP8_CHANNEL"  # the coarsest rounding that `activations = "approximate"` stands for


def planned(spec: SubjectSpec, format: AnyFormat, contract: Contract, scope: Scope) -> list[tuple[ModelCase, Golden]]:
    """Returns a subject's cases in one format. Raises ConfigError if no tiny model can serve it."""
    if spec.shapes or spec.limits.max_batch or UNIT % spec.limits.in_multiple or _ROWS % spec.limits.rows_multiple:
        raise ConfigError(
            f"{spec.where}: a tiny model has its own sizes, with rows in multiples of {_ROWS} and columns of {UNIT}, "
            "and takes no `shapes` or `max_batch`. An adapter may feed a prompt to its engine in pieces"
        )
    is_source = spec.container is not None
    if not is_source and not has_container(format):
        raise ConfigError(
            f"{spec.where}.formats: no GGUF file or folder can hold a tiny model in {format.name}. If the subject "
            'converts a float model to it, add `container = "safetensors"`'
        )
    if is_source:
        _rounded_to(format.name, contract, f"{spec.where}.formats")
    x_format = _rounded_to(spec.accuracy.x_format, contract, f"{spec.where}.activations")
    rounds_x_to = x_format or (contract.format(_APPROXIMATE) if spec.accuracy.approximate else None)
    declared = Declared(
        spec.accuracy.stages, rounds_x_to, _rounded_to(spec.kv_cache, contract, f"{spec.where}.kv_cache")
    )
    architectures = (fitted(ARCHITECTURES[name], format) for name in spec.architectures or ARCHITECTURES)
    plain = [TinyModel(contract, format, architecture, is_source, x_format) for architecture in architectures]
    formats = [other for other in map(contract.format, spec.formats) if other is format or has_container(other)]
    try:
        cases = model_cases(plain, formats, declared, scope)
    except ContractError as error:
        raise ConfigError(f"{spec.where}.batches: {error}") from None
    return [(case, Golden(case.model, case.length, declared)) for case in cases]


def _rounded_to(name: str | None, contract: Contract, where: str) -> AnyFormat | None:
    if name is None:
        return None
    try:
        format = contract.format(name)
    except ContractError as error:
        raise ConfigError(f"{where}: {error}") from None
    if isinstance(format, BlockFormat) and format.has_codebook:
        raise ConfigError(f"{where}: {format.name} has a codebook, so no bound follows for what is rounded to it")
    return format


def _cases(bench: Bench) -> Cases:
    return Cases([_case(bench, *each) for each in planned(bench.spec, bench.format, bench.contract, bench.scope)])


def _case(bench: Bench, case: ModelCase, golden: Golden) -> Case:
    architecture = case.model.architecture
    return bench.case(
        case.name,
        case.purpose,
        partial(_check, bench, golden),
        partial(fingerprint, golden),
        partial(_evidence, golden),
        work=case.length * architecture.inner * architecture.hidden,
    )


def _check(bench: Bench, golden: Golden) -> Verdict:
    first = ask_engine(bench, golden)
    if not first.holds:
        return _failed(bench, first)
    closer, hidden = golden.closer_looks()
    shares = [first.share]
    for answer in (ask_engine(bench, look) for look in closer):
        if not answer.holds:
            return _failed(bench, answer)
        shares.append(answer.share)
    return Verdict("skipped", too_wide(golden, hidden)) if hidden else Verdict("passed", share=max(shares))


def _failed(bench: Bench, answer: EngineAnswer) -> Verdict:
    examine = partial(examine_engine, bench, answer)
    return Verdict("failed", answer.summary(), examine=examine, evidence=partial(_evidence, answer.golden, answer))


def _evidence(golden: Golden, answer: EngineAnswer | None = None) -> Evidence:
    files = {name: np.frombuffer(data, np.uint8) for name, data in files_of(golden.model).items()}
    arrays = {
        "tokens.bin": golden.tokens,
        "expected.bin": golden.expected,
        "actual.bin": answer.found if answer else None,
    }
    return Evidence(files | arrays, layout=golden.model.format.canonical_layout)


def _call_once(bench: Bench) -> object:
    return ask_engine(bench, planned(bench.spec, bench.format, bench.contract, bench.scope)[0][1])


ROLE = Role(
    SIGNATURES["model"],
    _cases,
    own_keys=("architectures", "container", "kv_cache"),
    call_once=_call_once,
    can_check=has_container,
)
