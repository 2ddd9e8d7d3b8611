"""`layout-conformance selftest`: its library, its scoring, and that it can fail."""

import json
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

from contract_fixtures import fixture, load_contract
from contract_fixtures.suite import tolerance
from layout_conformance.cli import main
from layout_conformance.diagnosis.checks import CHECKS
from layout_conformance.diagnosis.faults import FAULTS
from layout_conformance.roles import ROLES
from layout_conformance.running.cases import probes
from layout_conformance.running.trial.case import Diagnosis
from layout_conformance.running.trial.meter import CheckUse
from layout_conformance.selftest import anatomy, engine
from layout_conformance.selftest.library import library
from layout_conformance.selftest.quantizer_faults import WITH_SUMS
from layout_conformance.selftest.run import FAILURES_JUDGED, FailedCase, SpecimenResult, examine
from layout_conformance.selftest.score import PassMark, holds, score_json, score_lines, unlisted_names
from layout_conformance.selftest.tensor_engine import Engine
from layout_conformance.selftest.tensor_parts import TENSOR_FORMATS
from layout_conformance.subjects.base import Weight
from subjects import IN_GGUF


def selftest(*arguments):
    return CliRunner().invoke(main, ["selftest", *arguments])


def finding(fault, *names, **rest):
    failures = tuple(FailedCase("case", name, "seen") for name in names)
    return SpecimenResult(fault, "variant", "decode", "Q4_0", 5, failures, 0.0, **rest)


def test_the_library_covers_every_fault_and_every_format_that_gguf_decodes():
    specimens = library()
    assert {each.fault for each in specimens} == {*FAULTS, "honest"} - {"unknown"}
    assert set(IN_GGUF) <= set(engine.FORMATS) <= set(load_contract().formats)
    assert len({(each.fault, each.variant, each.role) for each in specimens}) == len(specimens)


@pytest.mark.parametrize("format", anatomy.SCALE)
def test_a_misread_scale_is_the_only_thing_misread(format):
    weight = fixture(format).canonical
    blocks = weight.data.reshape(-1, engine.sizes(format)[1])
    found = anatomy.rescaled(format, blocks, anatomy.fp16, anatomy.fp16)
    np.testing.assert_allclose(found.reshape(weight.shape), weight.decode(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("format", TENSOR_FORMATS)
def test_the_engine_for_tensors_reads_and_writes_what_the_codec_does(format):
    weight, honest = fixture(format).canonical, Engine()
    given = Weight.of(weight)
    np.testing.assert_array_equal(honest.read(given), weight.decode())
    np.testing.assert_array_equal(honest.read(given.holding(honest.move("CHECKPOINT", given))), weight.decode())


def test_the_command_reaches_every_format_of_every_specimen():
    assert {format for each in library() for format in each.formats} == {*engine.FORMATS, *WITH_SUMS, *TENSOR_FORMATS}


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "unknown"])
def test_a_subject_of_each_fault_is_caught_and_named(fault):
    specimen = next(each for each in library() if each.fault == fault)
    result = examine(specimen, next(iter(specimen.formats)))
    assert result.rightly_named
    assert unlisted_names([result]) == {}


@pytest.mark.parametrize("format", ["q5_1", "ct_b4_g32_zp"])
def test_honest_subjects_pass(format):
    result = selftest("--formats", format, "--faults", "HONEST", "--json")
    report = json.loads(result.output)
    assert (result.exit_code, report["holds"]) == (0, True)
    assert {each["role"] for each in report["subjects"]} >= {"convert", "decode", "matmul", "quantize", "load"}


def test_every_role_has_honest_and_faulty_subjects():
    for is_honest in (True, False):
        assert {each.role for each in library() if (each.fault == "honest") == is_honest} == set(ROLES)


def test_a_fault_of_several_tensors_is_tried_in_every_role():
    result = selftest("--formats", "GPTQ_V2_B4_G32", "--faults", "zero-point", "--json")
    report = json.loads(result.output)
    assert (result.exit_code, report["holds"]) == (0, True)
    assert {each["role"] for each in report["subjects"]} == {"convert", "decode", "matmul", "quantize", "load"}


def test_every_case_goes_on_after_the_first_failures():
    def failures(*options):
        report = json.loads(selftest("--formats", "Q4_0", "--faults", "scale-sign", "--json", *options).output)
        return max(len(each["failures"]) for each in report["subjects"])

    assert failures() == FAILURES_JUDGED < 50 < failures("--every-case")


@pytest.mark.slow
def test_a_kit_that_passes_everything_fails_it(monkeypatch):
    monkeypatch.setattr(tolerance, "outside", lambda found, *_: np.zeros(found.shape, bool))
    result = selftest("--formats", "IQ4_NL", "--faults", "codebook", "--every-role")
    assert result.exit_code == 1
    for role in ("decode", "matmul"):
        assert f"codebook ({role}, one entry 3% off): not caught on IQ4_NL" in result.output


def test_a_kit_that_gives_a_wrong_name_fails_it(monkeypatch):
    monkeypatch.setattr(probes, "examine_trial", lambda *_: Diagnosis("high-bits", "guessed"))
    result = selftest("--formats", "IQ4_NL", "--faults", "codebook")
    assert result.exit_code == 1
    assert "wrongly named high-bits on IQ4_NL" in result.output


@pytest.mark.parametrize(
    ("odd_one", "passes", "line"),
    [
        (finding("codebook", "unknown", "codebook"), True, "total 1 20 20 20 0"),
        (finding("codebook", "unknown"), True, "total 1 20 20 19 0"),
        (finding("codebook", "codebook", "high-bits"), False, "total 1 20 20 19 1"),
        (finding("codebook", "error"), False, "total 1 20 19 19 0"),
        (finding("clipping", "unknown"), False, "clipping 1 1 1 0 0"),
        (finding("honest", "error"), False, "0 of 1 honest subjects passed"),
    ],
)
def test_scoring(odd_one, passes, line):
    findings = [*[finding("codebook", "codebook")] * 19, odd_one]
    assert holds(findings) == passes
    assert line in " ".join(" ".join(score_lines(findings)).split())


def test_any_name_that_is_true_of_a_specimen_is_right():
    assert holds([finding("codebook", "code-values", also_true=("code-values",))])
    assert not holds([finding("codebook", "code-values", "high-bits", also_true=("code-values",))])


def test_a_mark_may_be_for_all_faults_together():
    findings = [*[finding("codebook", "codebook")] * 4, finding("clipping")]
    assert holds(findings, PassMark(0.8, 0.8, is_for_each_fault=False))
    assert not holds(findings, PassMark(0.8, 0.8, is_for_each_fault=True))


def test_a_check_that_gives_a_name_which_its_row_lacks_fails_it():
    def named_by(check):
        return [finding("codebook", "codebook", checks={check.name: CheckUse(1, 0, Counter(["codebook"]))})]

    listing = next(check for check in CHECKS if "codebook" in check.faults)
    referring = next(check for check in CHECKS if not check.faults)
    lacking = next(check for check in CHECKS if check.faults and "codebook" not in check.faults)
    assert holds(named_by(listing)) and holds(named_by(referring)) and not holds(named_by(lacking))
    assert f"FAILED: {lacking.name} gave a name" in list(score_lines(named_by(lacking)))[-1]
    assert score_json(named_by(lacking))["unlisted_names"] == {lacking.name: ["codebook"]}


def test_too_few_names_fail_it():
    assert not holds([finding("codebook", "codebook")] * 18 + [finding("codebook", "unknown")] * 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--formats", "Q4K"], "did you mean 'Q4_K'"),
        (["--formats", "AWQ_B4_G23"], "did you mean 'AWQ_B4_G32'"),
        (["--faults", "hi-bits"], "did you mean 'high-bits'"),
        (["--formats", "F32", "--faults", "codebook"], "none of these faults applies to F32"),
    ],
)
def test_a_choice_that_runs_nothing_is_refused(arguments, cause):
    result = selftest(*arguments)
    assert result.exit_code == 2
    assert cause in result.output


@pytest.mark.slow
def test_honest_subjects_pass_every_case():
    result = selftest("--faults", "honest", "--every-case", "--jobs", "2")
    assert result.exit_code == 0, result.output
