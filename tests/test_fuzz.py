"""--layout-fuzz, the replay of what it finds, and the published strategies."""

import re
import shlex
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import find, given
from hypothesis import strategies as st

from contract_fixtures import ContractError, PackedWeight, load_contract, matmul_weight_transposed
from contract_fixtures.strategies import activations, packed_weights, shapes
from contract_fixtures.suite.plan import fuzzed_kinds
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import Limits
from layout_conformance.cli import main
from layout_conformance.config.load import load_config
from layout_conformance.config.model import Config, Options
from layout_conformance.errors import ConfigError
from layout_conformance.roles import ROLES
from layout_conformance.running.runner import Suite
from layout_conformance.selftest import engine, honest
from layout_conformance.selftest.specimen import calling
from layout_conformance.subjects.base import Unavailable
from layout_conformance.subjects.python import PythonSubject
from layout_conformance.subjects.spec import KnownFailure, SubjectSpec
from own_suites import suite_of

CONFIG = """
[subjects.kernel]
role = "matmul"
python = "fuzzed_kernel:matmul"
formats = ["Q4_0"]
layout = "ROW_MAJOR"
max_batch = 70
"""
# No fixed case has a batch from 34 to 64.
KERNEL = """
from layout_conformance.selftest import engine

def matmul(weight, x):
    y = engine.matmul(weight, x)
    if 36 <= len(x) <= 60 and weight.shape[0] >= 3:
        y[-1] = 0
    return y
"""


def fuzz(open, role="matmul", format="Q4_0", examples=30, seed=0, **declares):
    spec = SubjectSpec("it", role, (format,), **declares)
    suite = Suite(
        Config(Path(), load_contract(), {"it": spec}), Options("quick", None, examples, seed), {"it": open(spec)}
    )
    return suite.run(suite.cases[-1])


def shapes_seen(**keys):
    seen = []

    def kernel(weight, x):
        seen.append((*weight.shape, len(x)))
        return engine.matmul(weight, x)

    assert fuzz(calling(kernel), examples=15, **keys).outcome == "passed"
    return seen


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "layout-conformance.toml").write_text(CONFIG)
    (tmp_path / "fuzzed_kernel.py").write_text(KERNEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "layout-conformance.toml"


@pytest.mark.slow
def test_a_fault_between_the_fixed_cases_is_found_shrunk_and_replayed(project):
    suite = Suite(load_config(project), Options(fuzz=100))
    *fixed, found = (suite.run(case) for case in suite.cases)
    assert {verdict.outcome for verdict in fixed} == {"passed"}
    assert (found.outcome, found.diagnosis.fault) == ("failed", "batch-rows")
    seen, *_, command = found.message.splitlines()
    assert command == "layout-conformance replay kernel/Q4_0/dense/3x32/b36"
    replayed = CliRunner().invoke(main, shlex.split(command)[1:])
    assert replayed.exit_code == 1
    assert seen in replayed.output
    assert CliRunner().invoke(main, ["replay", "kernel/Q4_0/dense/3x32/b35/seed7"]).exit_code == 0
    assert CliRunner().invoke(main, ["replay", "kernel/Q4_0/stale/10x96/b1"]).exit_code == 0


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("nonsense", "not of the form"),
        ("kernal/Q4_0/dense/3x32/b1", "did you mean 'kernel'"),
        ("kernel/Q8_0/dense/3x32/b1", "unknown format of kernel"),
        ("kernel/Q4_0/dnse/3x32/b1", "did you mean 'dense'"),
        ("kernel/Q4_0/dense/3x32", "/bBATCH"),
        ("kernel/Q4_0/dense/3x33/b1", "whole blocks"),
        ("kernel/Q4_0/dense/3x32/b71", "limits"),
        ("kernel/Q4_0/dense/99999999x32/b1", "too large"),
    ],
)
def test_replay_refuses_an_id_that_cannot_be_run(project, case, cause):
    result = CliRunner().invoke(main, ["replay", case])
    assert result.exit_code == 2
    assert cause in result.output


def test_the_seed_decides_the_search():
    assert shapes_seen(seed=1) == shapes_seen(seed=1) != shapes_seen(seed=2)


def test_the_search_keeps_to_the_limits():
    seen = set(shapes_seen(limits=Limits(rows_multiple=12, in_multiple=80, max_batch=5)))
    assert len(seen) > 5
    assert all(out % 12 == 0 and in_ % 160 == 0 and batch <= 5 for out, in_, batch in seen)


def test_an_exception_is_shrunk_too_and_stays_an_error():
    def decoder(weight):
        if weight.shape[0] > 20:
            raise RuntimeError("too tall")
        return engine.read(weight)

    verdict = fuzz(calling(decoder), "decode")
    assert verdict.outcome == "error"
    assert "too tall" in verdict.message
    assert verdict.message.endswith("replay it/Q4_0/shape/21x32")


def test_a_failure_that_does_not_come_back_still_fails():
    factors = iter([1, 1, 2])
    assert fuzz(calling(lambda weight: engine.read(weight) * next(factors, 1)), "decode").outcome == "failed"


def test_a_subject_that_cannot_start_is_asked_once():
    asked = []

    class Absent(PythonSubject):
        def hold(self, weight, **_):
            asked.append(weight)
            raise Unavailable("no device")

    verdict = fuzz(lambda spec: Absent(spec, ROLES["matmul"].signature, engine.matmul))
    assert (verdict.outcome, verdict.message, len(asked)) == ("error", "no device", 1)


@pytest.mark.parametrize(("pattern", "outcome"), [("*/b??", "passed"), ("*/b1?", "failed"), ("Q4_0/*", "xfailed")])
def test_known_failures_are_searched_past(pattern, outcome):
    kernel = calling(lambda values, x: engine.multiply(values, x) * (len(x) < 10), engine.read)
    assert fuzz(kernel, xfail=(KnownFailure(pattern, "known"),)).outcome == outcome


@pytest.mark.parametrize(("fault", "outcome"), [("batch-rows", "passed"), ("high-bits", "failed")])
def test_a_named_known_failure_hides_only_that_fault(fault, outcome):
    kernel = calling(lambda values, x: engine.multiply(values, x) * (len(x) < 10), engine.read)
    assert fuzz(kernel, xfail=(KnownFailure("*/b??", "known", fault),)).outcome == outcome


@pytest.mark.slow
@pytest.mark.parametrize("format", engine.FORMATS)
def test_honest_subjects_survive_the_search(format):
    for specimen in honest.specimens():
        if format in specimen.formats:
            layout = load_contract().layout(specimen.declares.get("layout", "ROW_MAJOR"))
            declares = {"limits": Limits().within(layout), **specimen.declares}
            verdict = fuzz(specimen.open, specimen.role, format, **declares)
            assert verdict.outcome == "passed", (specimen.variant, verdict.message)


def test_without_hypothesis_the_error_names_the_extra(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "layout_conformance.running.cases.fuzz", raising=False)
    with (
        monkeypatch.context() as patch,
        pytest.raises(ConfigError, match=r"needs Hypothesis.*contract-fixtures\[fuzz\]"),
    ):
        patch.setitem(sys.modules, "hypothesis", None)
        Suite(load_config(project), Options(fuzz=5))


@given(packed_weights())
def test_any_weight_decodes_as_gguf_decodes_its_canonical_bytes(weight):
    canonical = weight.to_layout("ROW_MAJOR")
    np.testing.assert_allclose(weight.decode(), engine.matrix(canonical, canonical.data), rtol=1e-6, atol=1e-6)


@given(
    packed_weights(layout="ggml_8x4"), packed_weights(shape=(4, 96)), packed_weights(st.sampled_from(["F16", "Q2_K"]))
)
def test_what_is_left_out_fits_what_is_given(tiled, small, either):
    assert (tiled.layout, tiled.shape[0] % 8) == ("GGML_8X4", 0)
    assert small.shape == (4, 96)
    assert either.format in ("F16", "Q2_K")


@given(shapes("Q4_K", rows_multiple=3, in_multiple=384, max_out=10, max_elements=9000), activations(96, max_batch=4))
def test_shapes_and_activations_keep_their_bounds(shape, x):
    assert shape[0] in (3, 6, 9)
    assert shape[1] % 768 == 0
    assert shape[0] * shape[1] <= 9000
    assert (x.dtype, x.shape[1], len(x) <= 4) == (np.float32, 96, True)
    assert np.array_equal(x.astype(np.float16), x)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: shapes("Q4_K", max_in=100), "smallest Q4_K shape"),
        (lambda: shapes("Q4_K", rows_multiple=0), "positive"),
        (lambda: activations(0), "positive"),
        (lambda: packed_weights("Q4K"), "did you mean 'Q4_K'"),
        (lambda: packed_weights(layout="GGML_8X4", shape=(8, 32)), "no format fits"),
    ],
)
def test_strategies_refuse_what_cannot_be_drawn(make, cause):
    with pytest.raises(ContractError, match=cause):
        find(make(), lambda _: True)


def test_the_example_in_the_docs_runs():
    page, names = (Path(__file__).parents[1] / "docs/how-to/fuzzing.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    names["test_the_layout_does_not_change_the_product"]()


def reference(weight):
    return PackedWeight(weight.format, weight.layout, weight.shape, weight.tensors or weight.data)


REFERENCES = {
    "convert": reference,
    "decode": lambda weight: reference(weight).decode(),
    "matmul": lambda weight, x: matmul_weight_transposed(x, reference(weight)),
    "experts": lambda weights, x, ids: matmul_weight_transposed(x, reference(weights[0]))[:, None],
    "lookup": lambda weight, rows: reference(weight).decode()[rows],
}
EVERY_FAMILY = ["F16", "Q4_0", "Q5_K", "IQ2_XS", "MXFP4", *load_contract().tensor_examples]


@pytest.mark.parametrize("examples", [8, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", EVERY_FAMILY)
def test_the_kits_own_reference_passes_in_every_family_and_role(format, examples):
    for role, function in REFERENCES.items():
        options = Options(fuzz=examples if role == "matmul" else examples // 4)
        suite = suite_of(role, function, format, level="quick", max_work=1 << 22, options=options)
        assert suite.run(suite.cases[-1]).outcome == "passed" and suite.cases[-1].name == "fuzz/any"


@pytest.mark.parametrize("format", ["INT8_CHANNEL", "FP8_TENSOR", "FP8_BLOCK128", "NBITS_B4_G32"])
def test_every_kind_of_probe_can_be_made_for_the_shortest_rows(format):
    bench = suite_of("matmul", REFERENCES["matmul"], format, level="quick").benches["it", format]
    for kind, in_ in product(fuzzed_kinds(bench.format, bench.scope, multiplies=True), (1, 2, 3, 17)):
        assert bench.trial(bench.call_for(Probe(kind, format, (1, in_), 3))).holds


@pytest.mark.slow
def test_fuzzing_reaches_weights_that_are_large_on_both_axes():
    def kernel(weight, x):
        return REFERENCES["matmul"](weight, x) * (2 if min(weight.shape) >= 1024 and len(x) > 1 else 1)

    suite = suite_of("matmul", kernel, "Q8_0", level="quick", diagnosis_calls=0, options=Options(fuzz=200))
    assert "replay it/Q8_0/" in suite.run(suite.cases[-1]).message
