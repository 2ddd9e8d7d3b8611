"""The quantize role: honest quantizers pass however they choose scales, and faulty ones fail under the right name."""

import ctypes
import os
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest

from checkpoint_files import faults_of, run_subject
from contract_fixtures import PackedWeight, load_contract
from layout_conformance.errors import ConfigError

CONTRACT = load_contract()
# The pinned build of ggml ends before type 42, and a codebook's quantizer cannot be checked.
CHECKABLE = [
    each.name for each in map(CONTRACT.format, CONTRACT.weight_formats) if each.ggml_type < 42 and not each.codebook
]
IN_GGUF = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4"]


def with_gguf(values, format):
    return gguf.quantize(values, gguf.GGMLQuantizationType[format]).view(np.uint8)


@pytest.fixture(scope="module")
def with_ggml():
    if "GGML_PREFIX" not in os.environ:
        pytest.skip("set GGML_PREFIX to a folder that has lib/libggml-base.so")
    chunk = ctypes.CDLL(str(Path(os.environ["GGML_PREFIX"], "lib", "libggml-base.so"))).ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def quantize(values, name, importance=None):
        format, values = CONTRACT.format(name), np.ascontiguousarray(values, np.float32)
        data = np.zeros(format.size(values.shape), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        chunk(format.ggml_type, values.ctypes.data, data.ctypes.data, 0, *values.shape, weights)
        return data

    return quantize


def edit(change):
    """A fault that changes the blocks of an honest quantizer in place."""

    def quantize(honest, values, name):
        format = CONTRACT.format(name)
        blocks = honest(values, name).reshape(-1, format.bytes).copy()
        change(format, blocks)
        return blocks

    return quantize


def edit_part(part, change):
    def in_place(format, blocks):
        packing = part(format)
        packing.write(blocks, np.ascontiguousarray(change(packing.read(blocks)), np.uint8))

    return edit(in_place)


def pair_neighbours(codes):
    return codes.reshape(-1, 16, 2).swapaxes(1, 2).reshape(codes.shape)


def in_kernel_order(honest, values, name):
    return PackedWeight(name, "ROW_MAJOR", values.shape, honest(values, name)).to_layout("INPUT_BLOCK_MAJOR").data


def bf16_scales(format, blocks):
    for scale in format.scales:
        scale.write(blocks, scale.read(blocks).view(np.uint32) >> 16)


def flush_subnormals(format, blocks):
    patterns = format.scale.patterns(blocks)
    format.scale.write(blocks, np.where(patterns & (0x7C00 if has_fp16_scale(format) else 0x78), patterns, 0))


def flip_scale_sign(format, blocks):
    format.scale.write(blocks, format.scale.patterns(blocks) ^ 0x8000)


def scale_last(format, blocks):
    blocks[...] = np.roll(blocks, -format.fields[0].bytes, axis=1)


def one_code_lower(format, blocks):
    format.codes.packing.write(blocks, np.maximum(format.codes.packing.read(blocks), 1) - 1)


def skips_rows_past_32(honest, values, name):
    rows = honest(values, name).reshape(len(values), -1).copy()
    rows[32:] = 0
    return rows


def planes(format):
    return getattr(format.codes and format.codes.packing, "planes", ())


def has_fp16_scale(format):
    return format.scale.type.name == "f16"


# The name that it must get, the formats that can have it, and the fault.
FAULTY = {
    "neighbours": ("code-order", lambda f: f.codes, edit_part(lambda f: f.codes.packing, pair_neighbours)),
    "low-neighbours": ("code-order", lambda f: len(planes(f)) > 1, edit_part(lambda f: planes(f)[0], pair_neighbours)),
    "high-neighbours": ("high-bits", lambda f: len(planes(f)) > 1, edit_part(lambda f: planes(f)[1], pair_neighbours)),
    "no-high-bits": ("high-bits", lambda f: len(planes(f)) > 1, edit_part(lambda f: planes(f)[1], np.zeros_like)),
    "rolled": (
        "sub-scales",
        lambda f: f.sub_scales,
        edit_part(lambda f: f.sub_scales.packing, lambda s: np.roll(s, 1, 1)),
    ),
    "kernel-order": ("wrong-layout", lambda f: True, in_kernel_order),
    "halved": ("constant-factor", lambda f: True, lambda honest, values, name: honest(values / 2, name)),
    "bf16-scales": ("wrong-float-codec", has_fp16_scale, edit(bf16_scales)),
    "flushed": ("subnormal-scale", lambda f: f.scale.type.has_subnormals, edit(flush_subnormals)),
    "sign": ("scale-sign", lambda f: f.min, edit(flip_scale_sign)),
    "scale-last": ("field-offset", lambda f: f.codes, edit(scale_last)),
    "tail-rows": ("unwritten-rows", lambda f: True, skips_rows_past_32),
    "off-by-one": ("quantizer-rounding", lambda f: f.codes, edit(one_code_lower)),
    "short": ("unknown", lambda f: True, lambda honest, values, name: honest(values, name).reshape(-1)[:-1]),
    "zeros": ("unwritten-rows", lambda f: True, lambda honest, values, name: honest(values, name) * 0),
}


def faults_by_format(folder, honest, name, formats):
    _, applies, faulty = FAULTY[name]
    return {
        format: faults_of(run_subject(folder, "quantize", lambda v, f: faulty(honest, v, f), [format], level="quick"))
        for format in formats
        if applies(CONTRACT.format(format))
    }


def test_ggufs_quantizers_pass(tmp_path):
    assert faults_of(run_subject(tmp_path, "quantize", with_gguf, IN_GGUF)) == set()


def symmetric_q4_0(values, _format):
    blocks = values.reshape(-1, 32)
    d = np.abs(blocks).max(axis=1, keepdims=True) / 7
    codes = (np.round(blocks / np.where(d, d, 1)) + 8).astype(np.uint8)
    return np.hstack([d.astype("<f2").view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])


def truncating_bf16(values, _format):
    return (values.view(np.uint32) >> 16).astype("<u2")


@pytest.mark.parametrize(("format", "quantize"), [("Q4_0", symmetric_q4_0), ("BF16", truncating_bf16)])
def test_other_honest_choices_pass(tmp_path, format, quantize):
    assert faults_of(run_subject(tmp_path, "quantize", quantize, [format])) == set()


def test_a_missing_clamp_fails(tmp_path):
    def wraps(values, _format):
        blocks = values.reshape(-1, 32)
        d = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], 1) / -8
        codes = (blocks / np.where(d, d, 1) + 8.5).astype(np.uint8) & 15
        return np.hstack([d.astype("<f2").view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])

    verdicts = run_subject(tmp_path, "quantize", wraps, ["Q4_0"])
    assert [name for name, verdict in verdicts.items() if verdict.outcome != "passed"] == [
        "s/Q4_0/mirrored/4x96",
        "s/Q4_0/natural/24x2048",
    ]


@pytest.mark.parametrize("name", [name for name in FAULTY if name != "rolled"])
def test_faults_are_named(tmp_path, name):
    found = faults_by_format(tmp_path, with_gguf, name, ["F16", "Q4_0", "Q5_1", "TQ2_0"])
    assert found
    assert found == {format: {FAULTY[name][0]} for format in found}


def test_another_format_is_named(tmp_path):
    verdicts = run_subject(tmp_path, "quantize", lambda values, _: with_gguf(values, "Q8_0"), ["Q5_0"], level="quick")
    assert {verdict.diagnosis.message for verdict in verdicts.values()} == {"writes Q8_0, not Q5_0"}


def test_guards(tmp_path):
    def refuses(values, format):
        if values.shape[1] % 32:
            raise ValueError("ragged")
        return with_gguf(values, format)

    def checks_only_the_total(values, format):
        return with_gguf(values.reshape(-1, 32), format)

    for quantize, faults in ((refuses, set()), (checks_only_the_total, {"no-refusal"})):
        assert faults_of(run_subject(tmp_path, "quantize", quantize, ["Q4_0"], keys="guards = true")) == faults


def test_a_codebook_format_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="IQ2_XS quantizer cannot be checked"):
        run_subject(tmp_path, "quantize", with_gguf, ["Q4_0", "IQ2_XS"])


@pytest.mark.slow
def test_ggmls_quantizers_pass(tmp_path, with_ggml):
    def weighted(values, format):
        return with_ggml(values, format, np.ones(values.shape[1], np.float32))

    assert faults_of(run_subject(tmp_path, "quantize", with_ggml, CHECKABLE, level="thorough")) == set()
    assert faults_of(run_subject(tmp_path, "quantize", weighted, CHECKABLE)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_faults_are_named_in_every_format(tmp_path, with_ggml, name):
    found = faults_by_format(tmp_path, with_ggml, name, CHECKABLE)
    assert found == {format: {FAULTY[name][0]} for format in found}


@pytest.mark.parametrize(("shifts", "faults"), [([0, 2, 4, 6], set()), ([6, 4, 2, 0], {"code-order"})])
def test_a_q2_0_quantizer_need_not_write_its_top_code(tmp_path, shifts, faults):
    def quantize(values, _format):
        """As ggml's does, it takes the block's peak for the scale."""
        blocks = values.reshape(-1, 64)
        peaks = np.abs(blocks).max(axis=1, keepdims=True)
        codes = (np.rint(blocks / np.where(peaks, peaks, 1)) + 1).astype(np.uint8).reshape(-1, 16, 4)
        return np.hstack([peaks.astype("<f2").view(np.uint8), (codes << shifts).sum(axis=2).astype(np.uint8)])

    assert faults_of(run_subject(tmp_path, "quantize", quantize, ["Q2_0"])) == faults


def test_a_skip_during_diagnosis_does_not_lose_the_failure(tmp_path):
    def quantize(values, format):
        if values.shape != (4, 96):
            pytest.skip("no device")
        return gguf.quantize(-values, gguf.GGMLQuantizationType[format])

    (verdict,) = run_subject(tmp_path, "quantize", quantize, ["Q8_0"], only="steps/4x96").values()
    assert (verdict.outcome, verdict.diagnosis.fault) == ("failed", "constant-factor")


def mxfp4(exponent_of_peak, values, _format):
    blocks = values.reshape(-1, 32).astype(np.float64)
    exponents = exponent_of_peak(np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 2.0**-120))
    table = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = np.abs((blocks / 2**exponents)[..., None] - table).argmin(axis=2)
    return np.hstack([exponents + 127, codes[:, :16] | codes[:, 16:] << 4]).astype(np.uint8)


def q8_0(values, _format, *, largest=127, round=np.rint, refit=None):
    """`refit` gives the least-squares scale, where the sum of squares is above it."""
    blocks = values.reshape(-1, 32)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], 1)
    d = peaks / np.float32(-largest)
    codes = round(blocks / np.where(d, d, 1)).clip(-128, 127)
    if refit is not None:
        weights = blocks**2
        above, below = (
            (weights * blocks * codes).sum(axis=1, keepdims=True),
            (weights * codes**2).sum(axis=1, keepdims=True),
        )
        with np.errstate(all="ignore"):
            d = np.where(np.abs(peaks) > refit, above / below, 0)
    return np.hstack([d.astype("<f2").view(np.uint8), codes.astype(np.int8).view(np.uint8)])


@pytest.mark.parametrize(
    ("format", "quantize", "kind"),
    [
        ("MXFP4", partial(mxfp4, lambda peak: np.floor(np.log2(peak / 6))), "peaks"),
        ("MXFP4", partial(mxfp4, lambda peak: np.floor(np.log2(peak)) - 2), None),
        ("MXFP4", partial(mxfp4, lambda peak: np.ceil(np.log2(peak / 6))), None),
        ("Q8_0", partial(q8_0, refit=0), "tiny"),
        ("Q8_0", partial(q8_0, refit=1e-10), None),
        ("Q8_0", partial(q8_0, largest=128), "steps"),
        ("Q8_0", partial(q8_0, round=np.floor), "natural"),
        ("Q8_0", partial(q8_0, largest=90), "natural"),
        ("Q8_0", q8_0, None),
    ],
    ids=["low exponent", "OCP", "ceiling", "squares underflow", "guarded", "-128", "floor", "coarse", "plain"],
)
def test_faults_of_scale_guard_code_and_rounding_fail_beside_their_twins(tmp_path, format, quantize, kind):
    verdicts = run_subject(tmp_path, "quantize", quantize, [format])
    failing = {name.split("/")[2] for name, verdict in verdicts.items() if verdict.outcome != "passed"}
    assert kind in failing if kind else not failing
