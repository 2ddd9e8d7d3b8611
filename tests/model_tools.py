"""What the tests of tiny models share."""

import pytest

from contract_fixtures import load_contract
from contract_fixtures.tiny_models.architectures import ARCHITECTURES
from contract_fixtures.tiny_models.model import TinyModel, fitted
from layout_conformance.roles.model import planned
from own_suites import suite_of

CONTRACT = load_contract()
LLAMA = {"architectures": ["llama"]}
SLOW = [pytest.mark.slow, pytest.mark.whole_models]


def goldens(format, **keys):
    bench = next(iter(suite_of("model", print, format, **keys).benches.values()))
    return {case.name: golden for case, golden in planned(bench.spec, bench.format, bench.contract, bench.scope)}


def tiny(format, architecture="llama", **fields):
    described = CONTRACT.format(format)
    return TinyModel(CONTRACT, described, fitted(ARCHITECTURES[architecture], described), **fields)
