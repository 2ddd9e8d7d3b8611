"""What a subject is held to when its config says nothing, and what one pass or excuse may not hide."""

import json
import tomllib
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest

import subjects
from checkpoint_files import cli
from child_projects import run_pytest, write_config
from contract_fixtures import PackedWeight, fixture, matmul_weight_transposed
from layout_conformance.reports.known_failures import xfail_lines
from layout_conformance.reports.records import case_record, run_report
from layout_conformance.reports.summary import closing_lines
from layout_conformance.reports.text import failure_text
from layout_conformance.testing import assert_conforms
from own_suites import failing, is_failed, suite_of


def kernel(weight, x):
    return x @ subjects.decode(weight).T


def report_of(suite):
    return run_report(suite, [case_record(case, suite.run(case)) for case in suite.cases])


@pytest.mark.parametrize(
    "change", [lambda x: x.clip(-20, 20), lambda x: np.where(np.abs(x).max() < 0.005, 0, x)], ids=["clips", "floors"]
)
def test_a_kernel_promises_the_sizes_of_real_activations_unless_it_says_otherwise(change):
    def limited(weight, x):
        return kernel(weight, change(x))

    verdicts = list(failing(suite_of("matmul", limited, "Q8_0", level="quick")))
    assert {verdict.fault for verdict in verdicts} == {"activation-range"}
    assert "inside the default `activation_range`" in verdicts[0].diagnosis.message
    assert not is_failed(suite_of("matmul", limited, "Q8_0", level="quick", activation_range=[0.01, 16]))
    assert not is_failed(suite_of("matmul", limited, "Q8_0", level="quick", suite=2))


def test_the_promise_covers_the_path_of_a_prefill():
    def limited(weight, x):
        return kernel(weight, x.clip(-20, 20) if len(x) > 128 else x)

    assert is_failed(suite_of("matmul", limited, "Q8_0"), "promised-range")


def test_no_range_is_claimed_for_a_kernel_that_is_wrong_anyway():
    wrong = report_of(suite_of("matmul", lambda w, x: kernel(w, x) * (1 + (len(x) == 4)), "Q8_0", level="quick"))
    right = report_of(suite_of("matmul", kernel, "Q8_0", level="quick"))
    assert wrong["activation_ranges"] == {} and not any("right from" in line for line in closing_lines(wrong))
    assert any("right from" in line for line in closing_lines(right))


def bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def in_bf16(run):
    """A kernel that adds `run` products in float32, and those sums in bf16."""

    def multiply(weight, x):
        values, total = bf16(subjects.decode(weight)), 0
        for start in range(0, x.shape[1], run):
            total = bf16(total + x[:, start : start + run] @ values[:, start : start + run].T)
        return total

    return multiply


ADDS_IN_F32 = {"weights": "bf16", "activations": "bf16", "output": "bf16", "accumulator": "f32"}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["Q4_0", "Q4_K"])
def test_a_kernel_that_says_it_adds_in_float32_is_held_to_that(format):
    keys = {"max_work": 1 << 23, "without": ["stale"]}
    assert not is_failed(suite_of("matmul", in_bf16(1 << 20), format, precision=ADDS_IN_F32, **keys))
    assert is_failed(suite_of("matmul", in_bf16(256), format, precision=ADDS_IN_F32, **keys), "sums")
    assert not is_failed(suite_of("matmul", in_bf16(256), format, precision="bf16", **keys), "sums", "sweep")


def test_a_low_accumulator_can_go_with_a_float32_result():
    keys = {"level": "quick", "precision": {"weights": "bf16", "accumulator": "bf16"}}
    assert not is_failed(suite_of("matmul", in_bf16(32), "Q4_0", **keys))


RNG = np.random.default_rng(0)
NATURAL = gguf.quantize(RNG.standard_normal((16, 4096), np.float32), gguf.GGMLQuantizationType.Q4_0)
WEIGHT, X = PackedWeight("Q4_0", "ROW_MAJOR", (16, 4096), NATURAL), RNG.standard_normal((2, 4096))
WIDE_BOUNDS = [{"precision": "bf16"}, {"precision": ADDS_IN_F32}, {"activations": "approximate"}, {"int8": True}]


@pytest.mark.parametrize("keys", WIDE_BOUNDS, ids=str)
def test_assert_conforms_tells_under_any_bound(keys):
    assert_conforms(in_bf16(4096) if "precision" in keys else kernel, WEIGHT, X, **keys)
    without_a_block = np.arange(4096) // 32 != 70
    for change in (lambda x: 0 * x, lambda x: -x, lambda x: x * without_a_block):
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_conforms(lambda weight, x, change=change: kernel(weight, change(x)), WEIGHT, X, **keys)


def test_assert_conforms_does_not_pass_on_an_x_of_zeros_alone():
    with pytest.raises(AssertionError, match="Its own x passed"):
        assert_conforms(lambda weight, x: np.zeros((len(x), 16)), WEIGHT, 0 * X)


def test_assert_conforms_says_when_nothing_could_fail():
    weight = PackedWeight("F32", "ROW_MAJOR", (4, 32), np.full((4, 32), 1e-12, np.float32))
    with pytest.raises(AssertionError, match="zeros would pass"):
        assert_conforms(kernel, weight, np.ones((1, 32)), precision="f16")


def test_assert_conforms_judges_int8_activations_under_the_first_revision():
    assert_conforms(kernel, WEIGHT, X, suite=1, int8=True)


@pytest.mark.parametrize(("unit", "loses"), [(32, False), (128, True)])
def test_a_cut_that_the_layouts_kernel_would_refuse_is_judged_by_what_it_loses(unit, loses):
    def shard(weight, axis, rank, world):
        in_ = weight.shape[1]
        length = in_ // unit // world * unit
        cuts = {name: len(tensor) * length // in_ for name, tensor in weight.tensors.items()}
        return {name: weight.tensors[name][rank * rows : (rank + 1) * rows] for name, rows in cuts.items()}

    suite = suite_of("shard", shard, "AWQ_B4_G32", level="quick", layout="MARLIN")
    messages = [verdict.diagnosis.message for verdict in failing(suite, "rest-in")]
    assert messages == (["takes a cut of in = 384 into 2, and loses the last 128 columns"] if loses else [])


def nvfp4(tensor_scale):
    """A quantizer to MODELOPT_NVFP4, from its description."""

    def quantize(values, format):
        groups, e4m3 = values.reshape(len(values), -1, 16), ml_dtypes.float8_e4m3fn
        outer = np.float32(tensor_scale(np.abs(values).max()) or 1)
        scales = np.minimum(np.abs(groups).max(axis=2) / 6 / outer, 448).astype(e4m3)
        steps = scales.astype(np.float32)[..., None] * outer
        codes = np.clip(groups / np.where(steps > 0, steps, np.inf), -6, 6).astype(ml_dtypes.float4_e2m1fn)
        nibbles = codes.view(np.uint8).reshape(len(values), -1)
        return {"weight": nibbles[:, 0::2] | nibbles[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": outer}

    return quantize


def test_a_quantizer_that_leaves_its_tensor_scale_at_one_loses_small_weights():
    assert not is_failed(suite_of("quantize", nvfp4(lambda peak: peak / 6 / 448), "MODELOPT_NVFP4", level="quick"))
    assert is_failed(suite_of("quantize", nvfp4(lambda peak: 1), "MODELOPT_NVFP4", level="quick"), "faint")


def test_a_quantizer_with_a_floor_on_its_exponent_loses_small_weights():
    def mxfp4(values, format, least=0.0):
        blocks = values.reshape(-1, 32)
        kept = np.where(np.abs(blocks).max(axis=1, keepdims=True) < least, 0, blocks)
        return gguf.quantize(kept, gguf.GGMLQuantizationType.MXFP4)

    assert not is_failed(suite_of("quantize", mxfp4, "MXFP4", level="quick"))
    assert is_failed(suite_of("quantize", lambda *given: mxfp4(*given, 2.0**-9), "MXFP4", level="quick"), "faint")


def to_q8_0(values, factor):
    blocks = values.reshape(-1, 32)
    scales = (np.abs(blocks).max(axis=1, keepdims=True) * factor / 127).astype("<f2")
    codes = np.rint(blocks / np.where(scales > 0, scales, np.inf)).clip(-127, 127).astype(np.int8)
    return np.hstack([scales.view(np.uint8), codes.view(np.uint8)])


@pytest.mark.parametrize("source", ["F16", "BF16", "Q6_K"])
@pytest.mark.parametrize("factor", [1, 1.4])
def test_a_converter_that_requantizes_gets_the_verdict_of_its_quantizer(source, factor):
    quantizer = suite_of("quantize", lambda values, _: to_q8_0(values, factor), "Q8_0", level="quick")
    converter = suite_of("convert", lambda w: to_q8_0(subjects.decode(w), factor), source, to="Q8_0", level="quick")
    assert is_failed(quantizer) == is_failed(converter) == (factor != 1)


def test_a_failure_of_an_average_gets_no_condition_on_the_shape():
    suite = suite_of("quantize", lambda values, _: to_q8_0(values, 1.13), "Q8_0", level="quick")
    diagnoses = [verdict.diagnosis for verdict in failing(suite)]
    assert {diagnosis.fault for diagnosis in diagnoses} == {"quantizer-scale"}
    assert not any("only when" in diagnosis.message for diagnosis in diagnoses)


def swapped_nibbles(weight):
    blocks = subjects.grid(weight).copy()
    blocks[..., 2:] = blocks[..., 2:] << 4 | blocks[..., 2:] >> 4
    return subjects.dequantize(blocks, "Q4_0")


KNOWN = {
    "constant-factor": lambda weight, x: kernel(weight, x) * (2 if len(x) == 1 else 1),
    "code-order": lambda weight, x: x @ swapped_nibbles(weight).T,
    "wrong-layout": lambda weight, x: kernel(replace(weight, layout="INPUT_BLOCK_MAJOR"), x),
}
SECOND = {
    "NaN": lambda y: y * np.nan,
    "zeros": np.zeros_like,
    "noise": lambda y: y + y.std() * np.sin(np.arange(y.size)).reshape(y.shape),
    "rows moved": lambda y: np.roll(y, 1, axis=1),
}


@pytest.fixture(scope="module", params=KNOWN)
def listed(request):
    """A kernel with one fault, and the `xfail` that the kit prints for it."""
    keys = {"level": "quick", "shapes": [[64, 1024]], "batches": [1]}
    report = report_of(suite_of("matmul", KNOWN[request.param], "Q4_0", **keys))
    return KNOWN[request.param], keys | tomllib.loads("\n".join(xfail_lines(report)))


def test_the_printed_list_excuses_the_fault_that_it_was_made_from(listed):
    known, keys = listed
    report = report_of(suite_of("matmul", known, "Q4_0", **keys))
    assert (report["outcome"], len({entry["fault"] for entry in keys["xfail"]})) == ("holds", 1)


@pytest.mark.parametrize("spoil", SECOND.values(), ids=SECOND)
def test_it_does_not_excuse_a_second_fault_in_the_same_cases(listed, spoil):
    known, keys = listed

    def worse(weight, x):
        return spoil(known(weight, x)) if weight.shape == (64, 1024) else known(weight, x)

    report = report_of(suite_of("matmul", worse, "Q4_0", **keys))
    (failed,) = (case for case in report["cases"] if case["outcome"] == "failed")
    assert "64x1024" in failed["id"] and "may be a second fault" in " ".join(failure_text(failed).split())
    again = keys | tomllib.loads("\n".join(xfail_lines(report)))
    assert report_of(suite_of("matmul", worse, "Q4_0", **again))["outcome"] == "holds"


@pytest.mark.parametrize("reason", ["bug\u00a0123", 'a "quote" and a \\', "größe \U0001f41b \x7f\t", "###[error] ::x"])
def test_xfail_prints_toml_that_keeps_any_reason(tmp_path, reason):
    entries = [{"cases": "*", "fault": "constant-factor", "reason": reason}]
    suite = suite_of("decode", lambda weight: 2 * subjects.decode(weight), "Q8_0", level="quick", xfail=entries)
    report = run_report(suite, [case_record(suite.cases[0], suite.run(suite.cases[0]))])
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert tomllib.loads(cli("xfail", tmp_path / "report.json").output)["xfail"][0]["reason"] == reason


ADAPTER = """
import os, pytest
from contract_fixtures import PackedWeight

def decode(weight):
    return PackedWeight(weight.format, weight.layout, weight.shape, weight.data).decode()

def as_built(weight):
    import built
    return decode(weight) * built.FACTOR

def by_worker(weight):
    return decode(weight) * (-1 if os.environ["PYTEST_XDIST_WORKER"] == os.environ["WRONG"] else 1)

def not_yet(weight):
    raise NotImplementedError

def no_device(weight):
    pytest.skip("no GPU")
"""


def project(folder, **tables):
    (folder / "adapter.py").write_text(ADAPTER)
    common = {"role": "decode", "formats": ["Q8_0", "F32"], "layout": "ROW_MAJOR"}
    write_config(folder, **{name: common | table for name, table in tables.items()})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
@pytest.mark.parametrize("by", ["build", "env"])
def test_one_variants_build_never_stands_in_for_anothers(tmp_path, by, options):
    def variant(factor):
        script = f"echo FACTOR = {factor if by == 'build' else '$F'} > built.py"
        return {
            "build": ["sh", "-c", script],
            "isolate": by == "env",
            **({"env": {"F": str(factor)}} if by == "env" else {}),
        }

    project(tmp_path, it={"python": "adapter:as_built", "variants": {"plain": variant(1), "simd": variant(2)}})
    if options:  # where only what is loaded at the start is sure to be a variant's own
        (tmp_path / "adapter.py").write_text("import built\n" + ADAPTER)
    _, cases = run_pytest(tmp_path, "-k", "narrow or wide", *options)
    assert {(case["subject"], case["outcome"]) for case in cases} == {("it.plain", "passed"), ("it.simd", "failed")}


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["gw0", "gw1"])
def test_one_workers_pass_never_hides_anothers_failure(tmp_path, wrong):
    project(tmp_path, it={"python": "adapter:by_worker"})
    _, cases = run_pytest(tmp_path, "-k", "narrow", "-n", "2", "--dist", "each", WRONG=wrong)
    assert {case["outcome"] for case in cases} == {"failed"}


@pytest.mark.parametrize(
    ("table", "options", "status"),
    [
        ({"python": "adapter:not_yet", "unsupported": "skip"}, (), 1),
        ({"python": "adapter:not_yet", "unsupported": "skip", "isolate": True}, (), 1),
        ({"python": "adapter:not_yet", "xfail": [{"cases": "*", "fault": "error", "reason": "to do"}]}, (), 1),
        ({"python": "adapter:not_yet", "unsupported": "skip"}, ("-k", "Q8_0"), 0),
        ({"python": "adapter:no_device"}, (), 0),
    ],
    ids=["unsupported", "in a child", "excused errors", "deselected", "skipped by pytest"],
)
def test_a_subject_that_answered_nothing_fails_the_run_unless_pytest_left_it_out(tmp_path, table, options, status):
    done, _ = run_pytest(project(tmp_path, right={"python": "adapter:decode"}, idle=table), *options)
    assert done.returncode == status
    assert ("no answer of the subject 'idle' was judged" in done.stdout) == bool(status)


def test_an_array_that_lives_on_a_gpu_is_asked_for_on_the_cpu():
    class OnMetal:
        dtype, shape = "bfloat16", (1, 96)

        def __array__(self, dtype=None, copy=None):
            raise TypeError("NumPy has no such type")

        def __dlpack_device__(self):
            return 8, 0

        def __dlpack__(self, *, dl_device=None):
            assert dl_device == (1, 0)
            return np.ones(self.shape, np.float32).__dlpack__()

    weight = fixture("Q8_0").canonical
    assert np.array_equal(
        matmul_weight_transposed(OnMetal(), weight), matmul_weight_transposed(np.ones((1, 96)), weight)
    )
