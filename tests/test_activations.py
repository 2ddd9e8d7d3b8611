"""Faults that only some activations, sizes or neighbours show. Each fails by default, beside a twin that passes."""

import ctypes
import json
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from bundle_tools import built
from child_projects import run_pytest
from kernel_parts import failing_kinds, int8, product, through, verdicts
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from subjects import decode, grid


def honest(weight, x, **habits):
    return product(weight, *int8(x, **habits))


def largest_scale(weight, x, run=32):
    codes, scales = int8(x, run)
    return product(weight, codes, scales.max(axis=1, keepdims=True))


def when(condition, faulty):
    return lambda weight, x: (faulty if condition(weight, x) else honest)(weight, x)


def divides_by_the_peak(weight, x):
    peaks = np.abs(x).max(axis=1, keepdims=True)
    return honest(weight, x) * peaks / peaks


def int16_lanes(widened_every, weight, x):
    """TQ2_0's codes, 0 to 2, times int8 activations in 16 lanes. The bias is taken off afterwards."""
    codes, scales = int8(x, None)
    values = decode(weight)
    d = np.repeat(grid(weight)[..., 64:].copy().view(np.float16)[..., 0].astype(np.float32), 256, axis=1)
    stored = np.rint(values / np.where(d, d, 1)) + 1
    y = product(weight, codes, scales)
    if x.shape[1] >= 4096:
        terms = (codes[:, :, :4096] * stored[None, :, :4096]).reshape(len(x), len(stored), -1, widened_every // 16, 16)
        lanes = terms.sum(axis=3).astype(np.int64)
        y += (lanes.astype(np.int16) - lanes).sum(axis=(2, 3)) * scales[:, 0] * d[:, 0]
    return y


def launches_up_to(axis, limit, weight, x):
    size = {"out": weight.shape[0], "in": weight.shape[1], "batch": len(x)}[axis]
    return honest(weight, x) if size <= limit else np.zeros((len(x), weight.shape[0]), np.float32)


def walks_on(masks, weight, x):
    """The last row goes on to a multiple of 256, over activations of zero."""
    extra = -weight.shape[1] % 256 // 32
    after = ctypes.string_at(weight.data.ctypes.data + weight.data.size, 34 * extra)
    y = honest(weight, x)
    if not masks:
        y[:, -1] += (0 * np.frombuffer(after, np.float16)[::17]).sum()
    return y


def caches_x(key):
    cache = {}

    def kernel(weight, x):
        if key(x) not in cache:
            cache.clear()
            cache[key(x)] = int8(x)
        return product(weight, *cache[key(x)])

    return kernel


def floored(codes):
    return np.floor(codes + 1e-3)


def towards_zero(codes):
    return np.trunc(codes * 1.00001)


FAULTS = {
    "the row's largest scale": ("Q4_0", largest_scale, "uneven"),
    "the same by 256": ("Q4_K", partial(largest_scale, run=256), "uneven"),
    "the same in long batched rows": (
        "Q4_0",
        when(lambda w, x: len(x) > 8 and w.shape[1] > 2048, largest_scale),
        "uneven",
    ),
    "the same in long single rows": (
        "Q4_0",
        when(lambda w, x: len(x) == 1 and w.shape[1] > 2048, largest_scale),
        "uneven",
    ),
    "floored": ("Q8_0", partial(honest, round=floored), "between"),
    "truncated": ("Q5_1", partial(honest, round=towards_zero), "between"),
    "zero rows": ("Q4_0", divides_by_the_peak, "zeros"),
    "zero rows in a large batch": ("Q4_0", when(lambda w, x: len(x) >= 32, divides_by_the_peak), "zeros"),
    "int16 lanes": ("TQ2_0", partial(int16_lanes, 4096), "one-signed"),
    "rows past 65,535": ("Q4_0", partial(launches_up_to, "out", 65535), "thin"),
    "columns past 65,535": ("Q4_0", partial(launches_up_to, "in", 65535), "thin"),
    "a batch past 65,535": ("Q4_0", partial(launches_up_to, "batch", 65535), "thin"),
    "a batch past 4,096": ("Q4_K", partial(launches_up_to, "batch", 4096), "thin"),
    "a read past the weight": ("Q8_0", partial(walks_on, False), "narrow"),
    "x cached by address": ("Q8_0", caches_x(lambda x: (x.ctypes.data, x.shape)), "narrow"),
}
TWINS = {
    "by 32": ("Q4_0", honest),
    "by 16, bf16 scales": ("Q5_1", partial(honest, run=16, scale_type="bf16")),
    "by 256": ("Q4_K", partial(honest, run=256, scale_type="f32")),
    "by row": ("Q8_0", partial(honest, run=None)),
    "halves away from zero": ("Q8_0", partial(honest, round=lambda codes: np.trunc(codes + np.copysign(0.5, codes)))),
    "x in bf16": ("BF16", lambda weight, x: through("bf16", x) @ decode(weight).T),
    "int16 lanes widened in time": ("TQ2_0", partial(int16_lanes, 256)),
    "a masked read past the weight": ("Q8_0", partial(walks_on, True)),
    "x cached by value": ("Q8_0", caches_x(lambda x: (x.tobytes(), x.shape))),
}


@pytest.mark.parametrize(("format", "kernel", "kind"), FAULTS.values(), ids=FAULTS)
def test_a_fault_fails_at_the_default_level(tmp_path, format, kernel, kind):
    assert failing_kinds(tmp_path, kernel, format, only=f"/{kind}/") == {kind}


@pytest.mark.slow
@pytest.mark.parametrize(("format", "kernel"), TWINS.values(), ids=TWINS)
def test_an_honest_twin_passes(tmp_path, format, kernel):
    assert failing_kinds(tmp_path, kernel, format) == set()


@pytest.mark.slow
def test_a_scale_of_the_peak_over_minus_128_is_approximate(tmp_path):
    def signed_peak(blocks):
        return np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], 2)[..., 0] * np.float32(-127 / 128)

    kernel = partial(honest, peak=signed_peak)
    assert failing_kinds(tmp_path, kernel, "Q4_0", level="quick")
    assert failing_kinds(tmp_path, kernel, "Q4_0", 'activations = "approximate"') == set()


def test_approximate_activations_do_not_hide_a_wrong_scale(tmp_path):
    assert failing_kinds(tmp_path, largest_scale, "Q4_0", 'activations = "approximate"', only="/uneven/") == {"uneven"}


def test_fuzzing_draws_activations(tmp_path):
    (verdict,) = verdicts(tmp_path, divides_by_the_peak, "Q4_0", fuzz=60, only="fuzz").values()
    assert "replay s/Q4_0/zeros/" in verdict.message


@pytest.mark.parametrize(
    ("kernel", "passes"), [(honest, True), (largest_scale, False), (partial(honest, round=floored), False)]
)
def test_a_bundles_files_carry_such_rows(tmp_path, kernel, passes):
    root, results = built(tmp_path / "b"), []
    for case in json.loads((root / "manifest.json").read_bytes())["cases"]:
        if "activations" in case:
            data = np.fromfile(root / case["layouts"]["ROW_MAJOR"], np.uint8)
            weight = SimpleNamespace(format="Q8_0", layout="ROW_MAJOR", shape=case["shape"], data=data)
            y = kernel(weight, np.fromfile(root / case["activations"], "<f4").reshape(-1, case["shape"][1])).ravel()
            expected, bounds = (np.fromfile(root / path, "<f8") for path in (case["expected"], case["bounds"]["f32"]))
            results.append((abs(y - expected) <= bounds).all())
    assert all(results) == passes


def fp16_block_sums(weight, x):
    codes, scales = int8(x)
    return product(weight, codes, scales) + 0 * through("f16", (codes * scales).sum(axis=(2,))).sum(axis=1)[:, None]


def fp16_accumulator(weight, x):
    """Only its range: each block's sum is as exact as an f32's."""
    sums = np.einsum("bki,oki->bok", x.reshape(len(x), -1, 32), decode(weight).reshape(weight.shape[0], -1, 32))
    return x @ decode(weight).T + 0 * through("f16", sums).sum(axis=2)


@pytest.mark.parametrize(
    ("format", "kernel", "promise", "seen"),
    [
        ("Q4_1", fp16_block_sums, "[0.01, 4064]", "NaN or infinity for rows whose peak is 4064"),
        ("Q4_0", fp16_accumulator, "[0.01, 508]", "NaN or infinity for rows whose peak is 508"),
        ("Q4_0", honest, "[1e-7, 1]", "is wrong for rows whose peak is 1"),
        (
            "Q4_1",
            when(lambda w, x: len(x) > 8 and w.shape[1] > 2048, fp16_block_sums),
            "[1, 4064]",
            "right from 1 to 1024",
        ),
    ],
)
def test_a_range_is_measured_and_fails_only_where_it_is_promised(tmp_path, format, kernel, promise, seen):
    by_default = [each.diagnosis for each in verdicts(tmp_path, kernel, format, "", only="range").values()]
    overflows = ["NaN or infinity for rows whose peak is 256" in each.message for each in by_default if each]
    assert all(overflows) and bool(overflows) == (kernel is fp16_accumulator)
    assert failing_kinds(tmp_path, kernel, format, "activation_range = [0.01, 100]", only="range") == set()
    found = verdicts(tmp_path, kernel, format, f"activation_range = {promise}", only="promised").values()
    (diagnosis, *_) = [verdict.diagnosis for verdict in found if verdict.diagnosis]
    assert diagnosis.fault == "activation-range" and seen in diagnosis.message


def test_a_result_past_fp16_is_not_asked_of_an_fp16_output(tmp_path):
    def kernel(weight, x):
        return through("f16", through("f16", x) @ decode(weight).T)

    keys = 'precision = "f16"\nactivation_range = '
    assert failing_kinds(tmp_path, kernel, "Q4_0", keys + "[0.001, 60000]", only="range") == set()
    assert failing_kinds(tmp_path, kernel, "Q4_0", keys + "[1, 100000]", only="range") == {"promised-range-light"}


RANGED = """
import gguf

def kernel(weight, x):
    if abs(x).max() > 3000:
        raise OverflowError
    x = x * (abs(x) >= 2.0**-14)
    return x @ gguf.dequantize(weight.data, gguf.GGMLQuantizationType.Q8_0).reshape(weight.shape).T
"""


def test_the_summary_and_the_reports_show_the_range(tmp_path):
    (tmp_path / "adapter.py").write_text(RANGED)
    subject = 'role = "matmul"\npython = "adapter:kernel"\nformats = ["Q8_0"]\nlayout = "ROW_MAJOR"'
    (tmp_path / "layout-conformance.toml").write_text(f"[subjects.k]\n{subject}")
    done, _ = run_pytest(tmp_path, "-k", "range", "--layout-report", "page.html", PYTHONUTF8="1")
    line = "k: activations right from 2⁻¹⁴ to 2¹¹"
    assert done.returncode == 0 and line in done.stdout and line in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "report.json").read_text())["activation_ranges"] == {"k": {"Q8_0": [2**-14, 2048]}}


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ("activation_range = [10, 1]", {}, "the least and then the greatest"),
        ("activation_range = [0, 1]", {}, "Rows of zeros are always checked"),
        ("activation_range = [nan, inf]", {}, "the least and then the greatest"),
        ("activation_range = 2000", {}, r"like \[0.01, 2000\]"),
        ("activation_range = [1, 2]", {"role": "decode"}, "only for the roles matmul"),
        ("activation_range = [1, 2]", {"top": "suite = 1"}, "revision 1 has no case for it"),
        ('precision = {weight = "f16"}', {}, "did you mean 'weights'"),
        ('precision = {output = "fp16"}', {}, "did you mean 'f16'"),
        ('precision = "fp16"', {}, "did you mean 'f16'"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(tmp_path, keys, options, words):
    with pytest.raises(ConfigError, match=words):
        verdicts(tmp_path, honest, "Q8_0", keys, **options)


def test_activations_do_not_loosen_a_decoder(tmp_path):
    def drops_scale_bits(weight):
        blocks = grid(weight).copy()
        blocks[..., 0] &= 0xF0
        return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf.GGMLQuantizationType.Q8_0)

    key = 'activations = "approximate"'
    assert "wide" in failing_kinds(tmp_path, drops_scale_bits, "Q8_0", key, "decode", level="quick")
    assert failing_kinds(tmp_path, decode, "Q8_0", key, "decode", level="quick") == set()
    (warning,) = load_config(tmp_path / "layout-conformance.toml").warnings
    assert "subjects.s.activations is ignored" in warning
