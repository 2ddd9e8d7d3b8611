"""The recipes of CONTRIBUTING.md, followed on a copy of the kit."""

import json

import pytest

from kit_copy import KitCopy

SUMS_ENTRY = """
from contract_fixtures.roles import SIGNATURES, Signature

SIGNATURES["sums"] = Signature("sums", ("weight",), "sums", ("out",), pointers={"w": "weight"})
"""
SUMS_FILE = """
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.suite.calls import Call

from ..running.trial.case import Cases, Verdict
from ..running.trial.role import Role


class Sums(Call):
    @property
    def expected(self):
        return self.weight.decode().sum(axis=1)

    def bounds(self, accuracy):
        return super().bounds(accuracy).sum(axis=1)


def _check(bench):
    answer = bench.trial(Sums((bench.standard_weight(),))).answer
    return Verdict("passed" if answer.holds else "failed", "" if answer.holds else answer.summary())


def _cases(bench):
    return Cases([bench.case("sums/standard", "each row's sum is right", lambda: _check(bench))])


ROLE = Role(SIGNATURES["sums"], _cases)
"""
UPSIDE_DOWN = """
from layout_conformance.diagnosis import checks
from layout_conformance.diagnosis.faults import FAULTS, Fault
from layout_conformance.diagnosis.observe.failure import wrong_matrix
from layout_conformance.running.trial.case import Diagnosis
from layout_conformance.selftest import block_faults
from layout_conformance.selftest.engine import canonical, matrix
from layout_conformance.selftest.specimen import readers

def upside_down(seen):
    if (abs(seen.found - seen.expected[::-1]) <= seen.allowed[::-1]).all():
        return Diagnosis("upside-down", "gives the rows last to first")

FAULTS["upside-down"] = Fault("The rows are reversed.", "Count up.", 2)
checks.WEIGHT_CHECKS = (checks.Check(upside_down, wrong_matrix, "upside-down"), *checks.WEIGHT_CHECKS)
checks.CHECKS = (*checks.ENGINE_CHECKS, *checks.WEIGHT_CHECKS)
block_faults.specimens = lambda: readers("upside-down", "reversed", lambda w: matrix(w, canonical(w))[::-1])
"""
ADAPTER = """
import gguf
import numpy as np

def decode(weight):
    return gguf.dequantize(weight.data, gguf.GGMLQuantizationType.Q8_0).reshape(weight.shape)

def sums(weight):
    return decode(weight).sum(axis=1)

def reversed_sums(weight):
    return sums(weight)[::-1]

def q2_1(weight):
    blocks = weight.data.reshape(-1, 12)
    d, m = blocks[:, :4].copy().view(np.float16).astype(np.float32).T[..., None]
    return (d * (blocks[:, 4:, None] >> np.array([0, 2, 4, 6]) & 3).reshape(-1, 32) + m).reshape(weight.shape)
"""


@pytest.fixture
def kit(tmp_path):
    (tmp_path / "adapter.py").write_text(ADAPTER)
    return KitCopy(tmp_path / "kit")


def outcomes(kit, format, role, **functions):
    folder = kit.root.parent
    table = f'role = "{role}", formats = ["{format}"], layout = "ROW_MAJOR"'
    lines = [f'{name} = {{{table}, python = "adapter:{each}"}}' for name, each in functions.items()]
    lines += [f"isolated-{line[:-1]}, isolate = true}}" for line in lines]
    (folder / "layout-conformance.toml").write_text("\n".join(["[subjects]", *lines]))
    return {(case["subject"], case["outcome"]) for case in kit.pytest(folder)[2]["cases"]}


@pytest.mark.slow
def test_a_built_in_format_is_one_entry(kit):
    with kit.editing_contract() as contract:
        contract["formats"]["Q2_1"] = {
            "elements": 32,
            "bytes": 12,
            "fields": {"d": {"offset": 0, "bytes": 2}, "m": {"offset": 2, "bytes": 2}, "qs": {"offset": 4, "bytes": 8}},
            "scale": {"field": "d", "type": "f16"},
            "min": {"field": "m", "sign": 1},
            "codes": {"planes": [{"field": "qs", "width": 2, "run": 1}]},
        }
    assert outcomes(kit, "Q2_1", "decode", right="q2_1") == {("right", "passed"), ("isolated-right", "passed")}


def test_a_role_is_one_entry_and_one_file(kit):
    kit.at_startup(SUMS_ENTRY)
    (kit.root / "layout_conformance/roles/sums.py").write_text(SUMS_FILE)
    assert outcomes(kit, "Q8_0", "sums", right="sums", wrong="reversed_sums") == {
        (prefix + name, outcome)
        for prefix in ("", "isolated-")
        for name, outcome in (("right", "passed"), ("wrong", "failed"))
    }


def test_a_fault_is_one_entry_one_check_and_its_subject(kit):
    kit.at_startup(UPSIDE_DOWN)
    status, output = kit.cli("selftest", "--formats", "Q4_0", "--faults", "upside-down", "--every-role", "--json")
    assert status == 0 and json.loads(output)["faults"]["upside-down"]["rightly_named"] == 2
