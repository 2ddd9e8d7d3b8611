"""What the kit says of faults that it once misnamed, of their conditions, and when it may advise a declaration."""

import json
from collections import Counter
from itertools import islice
from pathlib import Path

import gguf
import jsonschema
import ml_dtypes
import numpy as np
import pytest

from contract_fixtures.suite.accuracy import Stages
from layout_conformance.diagnosis.examiner import diagnosed
from layout_conformance.reports.records import case_record, run_report
from layout_conformance.reports.summary import summary_lines
from layout_conformance.reports.text import failure_text
from layout_conformance.running.trial.case import run_check
from subjects import decode, dequantize, failures, grid, multiply, suite

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # faulty kernels overflow

SCHEMA = json.loads((Path(__file__).parents[1] / "schemas/report.schema.json").read_bytes())


def through(dtype, values):
    return values.astype(dtype).astype(np.float32)


def in_int8(x, peak=np.abs):
    """The codes [batch, blocks, 32], and a scale for each block."""
    runs = x.reshape(len(x), -1, 32)
    scales = peak(runs).max(axis=2, keepdims=True) / np.float32(127)
    return np.rint(runs / np.where(scales, scales, 1)).clip(-127, 127), scales


def q4_0(weight):
    """The codes [out, blocks, 32] from 0 to 15, and the scales."""
    blocks = grid(weight)
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=2)
    return codes.astype(np.float32), blocks[..., :2].copy().view("<f2").astype(np.float32)


def with_sums(change):
    """A Q4_0 kernel that takes the bias off through each block's sum of x."""

    def kernel(weight, x):
        codes, scales = q4_0(weight)
        sums = change(x.reshape(len(x), -1, 32).sum(axis=2, dtype=np.float64))
        return x.astype(np.float64) @ (codes * scales).reshape(weight.shape).T - 8 * sums @ scales[..., 0].T

    return kernel


def misread_tail(sums):
    """After the last four blocks, an fp16 sum is read as a bf16."""
    tail = slice(sums.shape[1] // 4 * 4, None)
    sums[:, tail] = sums[:, tail].astype(np.float16).view(ml_dtypes.bfloat16)
    return sums


def x_by_address():
    cache = {}
    return lambda weight, x: cache.setdefault((x.ctypes.data, x.shape), x.copy()) @ decode(weight).T


def neighbours_scale(weight, x):
    codes, scales = in_int8(x)
    return (codes * np.roll(scales, 1, axis=1)).reshape(x.shape) @ decode(weight).T


def peak_without_abs(weight, x):
    codes, scales = in_int8(x, lambda runs: runs.clip(0))
    return (codes * scales).reshape(x.shape) @ decode(weight).T


def split_k(weight, x):
    """Only long rows of a batch are split."""
    values, half = decode(weight), weight.shape[1] // 64 * 32
    if weight.shape[1] <= 256 or len(x) == 1:
        return x @ values.T
    return x[:, : half + 32] @ values[:, : half + 32].T + x[:, half:] @ values[:, half:].T


def nan_row(weight, x):
    y = x @ decode(weight).T
    y[:, 3:4] = np.nan
    return y


def saturating(weight, x):
    (codes, scales), blocks = in_int8(x), grid(weight)
    products = (blocks[..., 2:].view(np.int8) + np.float32(128)) * codes[:, None]
    sums = (products[..., ::2] + products[..., 1::2]).clip(-32768, 32767).sum(axis=3) - 128 * codes.sum(axis=2)[:, None]
    return (sums * blocks[..., :2].copy().view("<f2")[..., 0] * scales[:, None, :, 0]).sum(axis=2)


def fp16_weights(weight, x):
    return x @ through(np.float16, decode(weight)).T


def repeated_tile(weight, x):
    rows = np.arange(weight.shape[0])
    return x @ decode(weight)[np.where(rows // 8 == 1, rows - 8, rows)].T


def fp16_read_as_bf16(weight, x):
    return x.astype(np.float16).view(ml_dtypes.bfloat16).astype(np.float32) @ decode(weight).T


def wrapped_index(weight, x):
    return x[:, np.arange(x.shape[1]) % 2048] @ decode(weight).T


def report_of(run, cases=None):
    report = run_report(run, [case_record(case, run.run(case)) for case in run.cases[:cases]])
    jsonschema.validate(json.loads(json.dumps(report)), SCHEMA)
    return report


def faults_in(report):
    return [record for record in report["cases"] if record["outcome"] != "passed"]


@pytest.mark.parametrize(
    ("kernel", "format", "fault", "texts"),
    [
        (x_by_address(), "Q4_0", "stale-activations", ["another x"]),
        (neighbours_scale, "Q4_0", "activation-scale", ["block of activations"]),
        (with_sums(misread_tail), "Q4_0", "wrong-offset", ["no multiple of 128", "right at in = 128"]),
        (split_k, "Q4_0", "double-counted", ["twice", "in is above 256", "batch is above 1"]),
        (nan_row, "Q4_0", "not-finite", ["row 3"]),
        (saturating, "Q8_0", "overflow", ["saturates"]),
        (peak_without_abs, "Q4_0", "activation-scale", ["does not fit its peak"]),
        (with_sums(lambda sums: through(ml_dtypes.bfloat16, sums)), "Q4_0", "wrong-offset", ["rounded to bf16"]),
        (repeated_tile, "Q4_0", "misplaced-rows", ["rows 8–15", "row r gets row r − 8"]),
        (fp16_read_as_bf16, "Q8_0", "activation-values", ["changes x"]),
        (wrapped_index, "Q4_0", "misplaced-blocks", ["meets x[", "in is above 2048"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_real_fault_gets_a_true_message_and_no_advice(kernel, format, fault, texts):
    level = "standard" if kernel in (split_k, wrapped_index) else "quick"
    report = report_of(suite("matmul", kernel, format, level=level))
    records = faults_in(report)
    assert {record["diagnosis"]["fault"] for record in records} == {fault}
    for text in texts:
        assert text in records[0]["diagnosis"]["message"]
    assert not report["advice"]
    assert not any(word in failure_text(record) for record in records for word in ("is small", "declare "))


def test_the_twin_of_the_kernels_with_sums_passes():
    assert not list(failures(suite("matmul", with_sums(np.asarray), "Q4_0")))


def test_the_smallest_failing_input_stands_beside_the_nearest_passing_one():
    conditions = next(failures(suite("matmul", split_k, "Q4_0", level="standard"))).diagnosis.details["conditions"]
    assert conditions["smallest_failing"] == "dense/1x288/b2"
    assert conditions["nearest_passing"] in ("dense/1x256/b2", "dense/1x288/b1")


def test_a_map_shows_the_rows_that_are_wrong():
    shown = next(failures(suite("matmul", repeated_tile, "Q4_0"))).diagnosis.details["block_map"]
    assert (shown["expected"][1], shown["found"][1]) == (["8.0", "8.1", "8.2"], ["0.0", "0.1", "0.2"])


def masked(weight):
    blocks = grid(weight).copy()
    blocks[..., 7] &= 0xFE
    return dequantize(blocks, weight.format)


def test_an_ignored_bit_is_named_and_marked_in_its_byte():
    (record, *_) = faults_in(report_of(suite("decode", masked, "Q4_0")))
    diagnosis = record["diagnosis"]
    assert diagnosis["fault"] == "ignored-bits"
    assert "bit 0 of byte 5 of `qs`" in diagnosis["message"]
    assert diagnosis["block_bits"]["moves"] == [{"bit": "bit 0 of qs[5]", "expected": "5", "found": ""}]
    assert "qs[5:]  .......i ........" in failure_text(record)


def test_no_line_of_a_failure_is_wider_than_a_terminal():
    record = faults_in(report_of(suite("matmul", peak_without_abs, "Q4_0")))[0]
    assert len(record["diagnosis"]["message"]) > 110 >= max(map(len, failure_text(record).splitlines()))


def bf16_results(weight, x):
    return through(ml_dtypes.bfloat16, x @ decode(weight).T)


def fp8_activations(weight, x):
    scale = np.abs(x).max(axis=1, keepdims=True) / 448
    return through(ml_dtypes.float8_e4m3fn, x / np.where(scale, scale, 1)) * scale @ decode(weight).T


@pytest.mark.parametrize(
    ("kernel", "text", "keys", "declared"),
    [
        (
            fp16_weights,
            "each decoded weight to f16",
            {"precision.weights": "f16"},
            {"precision": Stages(weights="f16")},
        ),
        (bf16_results, "its results to bf16", {"precision.output": "bf16"}, {"precision": Stages(output="bf16")}),
        (
            fp8_activations,
            "its activations to FP8_CHANNEL_F32",
            {"activations": "FP8_CHANNEL_F32"},
            {"x_format": "FP8_CHANNEL_F32"},
        ),
    ],
    ids=["weights", "results", "activations"],
)
def test_a_rounding_is_named_and_its_declaration_works(kernel, text, keys, declared):
    report = report_of(suite("matmul", kernel, "Q8_0"))
    assert {record["diagnosis"]["fault"] for record in faults_in(report)} == {"undeclared-rounding"}
    assert [each["keys"] for each in report["advice"]] == [keys]
    summary = " ".join(" ".join(summary_lines(report)).split())
    assert f"it rounds {text}" in summary
    assert "no longer rules out" in summary
    assert not list(failures(suite("matmul", kernel, "Q8_0", **declared)))


def test_nothing_is_advised_if_a_failure_would_remain():
    def also_drops_rows(weight, x):
        return fp16_weights(weight, x) * (np.arange(weight.shape[0]) < 32)

    report = report_of(suite("matmul", also_drops_rows, "Q8_0"))
    assert {record["diagnosis"]["fault"] for record in faults_in(report)} == {"undeclared-rounding", "unwritten-rows"}
    assert not report["advice"]


def test_nothing_is_advised_from_a_part_of_the_cases():
    report = report_of(suite("matmul", fp16_weights, "Q8_0"), cases=-1)
    assert faults_in(report)
    assert not report["advice"]


def test_bits_that_are_cut_off_are_no_rounding_to_declare():
    def cutting(weight):
        return (decode(weight).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)

    for verdict in islice(failures(suite("matmul", multiply, "Q8_0", prepare=cutting)), 5):
        assert "declaration" not in verdict.diagnosis.details


def case_of(run, name):
    return next(case for case in run.cases if case.name.startswith(name))


def diagnosis_of(run, name):
    return run.run(case_of(run, name)).diagnosis


@pytest.mark.parametrize(
    ("last_rows", "fault", "text", "most_calls"),
    [
        (lambda y: 0, "unwritten-rows", "rows 32768–32770 of 32771", 10),
        (lambda y: y[:, :3], "misplaced-rows", "row r gets row r − 32768", 10),
        (lambda y: y[:, -3:] + y[:, :3], "unknown", "rows 32768–32770", 30),
    ],
)
def test_a_fault_of_very_tall_weights_is_named_in_few_calls(last_rows, fault, text, most_calls):
    heights = []

    def kernel(weight, x):
        heights.append(weight.shape[0])
        y = x @ decode(weight).T
        if weight.shape[0] == 32771:
            y[:, -3:] = last_rows(y)
        return y

    verdict = run_check(case_of(suite("matmul", kernel, "Q8_0", level="standard"), "dense/32771x"))
    heights.clear()
    found = diagnosed(verdict).diagnosis
    assert found.fault == fault
    assert text in found.message and "right at out = 32768" in found.message
    assert sum(height > 30_000 for height in heights) <= most_calls


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "fault"), [([], "undeclared-rounding"), ([20_000], "unwritten-rows")])
def test_a_rounding_of_a_very_tall_weight_does_not_hide_one_lost_row(lost, fault):
    def kernel(weight, x):
        values = decode(weight)
        if len(values) > 32768:
            values = through(ml_dtypes.bfloat16, values)
            values[lost] = 0
        return x @ values.T

    assert diagnosis_of(suite("matmul", kernel, "Q8_0", level="standard"), "dense/32771x").fault == fault


def test_a_sign_lost_at_an_activations_peak_is_not_blamed_on_the_codes_of_a_long_row():
    def kernel(weight, x):
        """Each block's peak becomes -128, which takes no weight's sign. One-hot rows of x are all peaks."""
        values, runs = decode(weight), x.reshape(-1, 32)
        peaks = np.where(runs == np.take_along_axis(runs, np.abs(runs).argmax(axis=1)[:, None], axis=1), runs, 0)
        peaks = peaks.reshape(x.shape) * (weight.shape[1] > 8192)
        return (x - peaks) @ values.T + peaks @ np.abs(values).T

    found = diagnosis_of(suite("matmul", kernel, "Q8_0", level="standard", approximate=True), "dense/1x11008")
    assert found.fault in ("unknown", "overflow", "activation-values", "not-linear")


def test_an_overflow_among_equal_codes_is_no_wrong_sum_of_x():
    def kernel(weight, x):
        """On long rows, the products of each Q4_K sub-block are added in int16."""
        (codes, steps), blocks, out = in_int8(x), grid(weight).reshape(-1, 144), weight.shape[0]
        scales = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])[0] * blocks[:, :2].copy().view("<f2").astype(float)
        nibbles = blocks[:, 16:].reshape(-1, 4, 1, 32) >> np.array([[0], [4]]) & 15
        dots = np.einsum("bke,oke->bok", codes, nibbles.reshape(out, -1, 32)).astype(np.int32)
        lost = (dots - dots.astype(np.int16)) * scales.reshape(out, -1) * steps[:, None, :, 0]
        return x @ decode(weight).T - lost.sum(axis=2) * (weight.shape[1] > 8192)

    assert diagnosis_of(suite("matmul", kernel, "Q4_K", level="standard"), "saturated/4x8448").fault == "overflow"


@pytest.mark.parametrize(("follows_x", "fault"), [(False, "activation-values"), (True, "wrong-scale")])
def test_a_vanishing_scale_is_the_weights_only_if_results_follow_x(follows_x, fault):
    """The first block gets a factor such as unset memory holds, in place of x's scale or on top of both scales."""

    def kernel(weight, x):
        codes, scales = in_int8(x)
        scales[:, 0] = 1e-25 * (scales[:, 0] if follows_x else 1)
        return (codes * scales).reshape(x.shape) @ decode(weight).T

    assert next(failures(suite("matmul", kernel, "Q4_0"))).diagnosis.fault == fault


@pytest.mark.parametrize(("batch", "is_partial"), [(1, True), (32, False)])
def test_a_trace_says_if_it_left_bits_out(batch, is_partial):
    def kernel(weight, x):
        return (x * ((np.arange(x.shape[1]) % 256 < 128) | (len(x) != batch))) @ decode(weight).T

    found = diagnosis_of(suite("matmul", kernel, "Q4_K", level="standard"), f"narrow/4x768/b{batch}")
    assert found.fault == "ignored-bits" and "should move elements 128–255" in found.message
    assert ("of the block's 1152 bits were traced" in found.message) == is_partial


@pytest.mark.slow
def test_an_x_that_serves_several_causes_is_measured_once():
    asked = Counter()

    def kernel(weight, x):
        peak = np.abs(x).max()
        if peak and (x[:, 0::16] == peak).all() and (x[:, 1::16] == -peak).all():  # no case has such an x
            asked[weight.data.tobytes(), x.tobytes()] += 1
        codes, scales = in_int8(x, peak=lambda runs: np.maximum(runs, 0))
        return (codes * scales).reshape(x.shape) @ decode(weight).T

    run = suite("matmul", kernel, "Q8_0", level="standard", approximate=True)
    verdicts = [run_check(case) for case in run.cases]
    assert "activation-scale" in {diagnosed(each).diagnosis.fault for each in verdicts if each.outcome == "failed"}
    assert set(asked.values()) == {1}


def test_codes_that_are_all_off_by_one_factor_are_not_called_miswired():
    def decoder(weight):
        """Adds the scale to the exponent of an fp16. Some blocks come out as NaN, so no scale fits them all."""
        blocks = grid(weight).copy()
        exponents = blocks[..., :1].astype(np.int32) - 127
        blocks[..., 0] = 127
        values = dequantize(blocks, "MXFP4").reshape(*blocks.shape[:2], 32).astype(np.float16)
        patterns = np.where(values == 0, 0, values.view(np.uint16) + 1024 * exponents).astype(np.uint16)
        return patterns.view(np.float16).astype(np.float32).reshape(weight.shape)

    found = diagnosis_of(suite("decode", decoder, "MXFP4", level="standard"), "extreme/84x96")
    assert found.fault == "wrong-scale" and "one MXFP4 block" in found.message
