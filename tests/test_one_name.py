"""One bug of values gets one verdict and one name, in blocks and in several tensors, and by every route."""

from itertools import islice

import gguf
import ml_dtypes
import numpy as np
import pytest

from contract_fixtures import PackedWeight
from layout_conformance.testing import cases
from own_suites import failing, is_failed, suite_of

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

FORMATS = ["Q4_1", "MLX_B4_G32"]  # the same numbers: four bits, and a scale and a min for each 32


def read(weight):
    """By `gguf`, or from MLX's own description."""
    if not weight.tensors:
        return gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]).reshape(weight.shape)
    nibbles = weight.tensors["weight"].view(np.uint8)
    codes = np.stack([nibbles & 15, nibbles >> 4], axis=-1).reshape(weight.shape[0], -1, 32)
    scales, mins = (weight.tensors[name].astype(np.float32)[..., None] for name in ("scales", "biases"))
    return (codes * scales + mins).reshape(weight.shape)


def stored(format, codes, scales, mins):
    """From `[out, groups, 32]` and two of `[out, groups, 1]`."""
    codes, scales, mins = codes.astype(np.uint8), scales.astype(np.float16), mins.astype(np.float16)
    if format == "Q4_1":
        return np.concatenate([scales.view(np.uint8), mins.view(np.uint8), codes[..., :16] | codes[..., 16:] << 4], 2)
    words = (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(len(codes), -1).view(np.uint32)
    return {"weight": words, "scales": scales[..., 0], "biases": mins[..., 0]}


def quantized(values, format, *, widen=1, rounding=np.rint, top=15, after=lambda *parts: parts):
    groups = np.ascontiguousarray(values, np.float32).reshape(len(values), -1, 32)
    mins = groups.min(axis=2, keepdims=True).astype(np.float16).astype(np.float32)
    scales = (np.ptp(groups, axis=2, keepdims=True) / 15 * widen).astype(np.float16).astype(np.float32)
    codes = np.clip(rounding((groups - mins) / np.where(scales, scales, np.inf)), 0, top)
    return stored(format, *after(codes, scales, mins))


def changed(place, change):
    def bug(values):
        values = values.copy()
        values[place] = change(values[place])
        return values

    return bug


def in_pairs(values, axis):
    count = values.shape[axis]
    return values.take(np.minimum(np.arange(count) ^ 1, count - 1), axis)


def by_block(bug):
    return lambda values: bug(values.reshape(len(values), -1, 32)).reshape(values.shape)


BUGS_OF_VALUES = {
    "neighbouring blocks swapped": ("misplaced-blocks", by_block(lambda blocks: in_pairs(blocks, 1))),
    "neighbouring rows swapped": ("misplaced-rows", lambda values: in_pairs(values, 0)),
    "rows and columns exchanged": ("swapped-grid", lambda values: values.reshape(values.shape[::-1]).T),
    "read column by column": ("swapped-grid", lambda values: values.T.reshape(values.shape)),
    "one element of each block negated": ("miswired-bits", by_block(changed(np.s_[..., 5], np.negative))),
    "the last row left out": ("unwritten-rows", changed(np.s_[-1], np.zeros_like)),
    "the last block left out": ("dropped-blocks", changed(np.s_[:, -32:], np.zeros_like)),
    "every value halved": ("constant-factor", lambda values: values / 2),
    "neighbouring elements swapped": ("code-order", lambda values: in_pairs(values, 1)),
}
BUGS_OF_ROUNDING = {
    "a scale 1.4 times too large": ("quantizer-scale", {"widen": 1.4}),
    "rounding down": ("quantizer-rounding", {"rounding": np.floor}),
    "a clamp two codes too soon": ("clipping", {"top": 13}),
    "mins of the wrong sign": ("wrong-offset", {"after": lambda codes, scales, mins: (codes, scales, -mins)}),
    "scales of the wrong sign": ("scale-sign", {"after": lambda codes, scales, mins: (codes, -scales, mins)}),
}
READERS = ["decode", "matmul", "lookup"]
WRITERS = ["quantize", "convert"]


def suite_for(route, format, bug=lambda values: values, **rounding):
    subjects = {
        "decode": lambda weight: bug(read(weight)),
        "matmul": lambda weight, x: x @ bug(read(weight)).T,
        "lookup": lambda weight, rows: bug(read(weight))[rows],
        "quantize": lambda values, _: quantized(bug(values), format, **rounding),
        "convert": lambda weight: quantized(bug(read(weight)), format, **rounding),
    }
    if route == "convert":
        return suite_of(route, subjects[route], "F32", to=format, level="quick")
    return suite_of(route, subjects[route], format, level="quick")


def names(suite, *kinds):
    return {verdict.diagnosis.fault for verdict in islice(failing(suite, *kinds), 4)}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("route", READERS + WRITERS)
def test_the_honest_twin_passes(route, format):
    assert [verdict.message for verdict in failing(suite_for(route, format))] == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("route", READERS + WRITERS)
@pytest.mark.parametrize("bug", BUGS_OF_VALUES)
def test_a_bug_of_values_has_one_name(bug, route, format):
    fault, change = BUGS_OF_VALUES[bug]
    kinds = ("wide", "narrow") if route == "lookup" else ()  # asked for a few rows, it can only say whose it got
    assert names(suite_for(route, format, change), *kinds) == {fault}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("route", WRITERS)
@pytest.mark.parametrize("bug", BUGS_OF_ROUNDING)
def test_a_bug_of_rounding_has_one_name(bug, route, format):
    fault, habits = BUGS_OF_ROUNDING[bug]
    assert names(suite_for(route, format, **habits)) == {fault}


def blocks_of(values, format):
    return gguf.quantize(values, gguf.GGMLQuantizationType[format]).reshape(
        -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][1]
    )


@pytest.mark.parametrize("source", ["values", "F16", "Q8_0"])
@pytest.mark.parametrize(
    ("format", "fault", "bug"),
    [
        ("Q4_0", "code-order", changed(np.s_[:, 2:], lambda codes: codes >> 4 | codes << 4)),
        ("Q4_1", "field-offset", changed(np.s_[:, :4], lambda scales: np.roll(scales, 2, axis=1))),
        ("Q5_0", "high-bits", changed(np.s_[:, 2:6], np.zeros_like)),
    ],
)
def test_a_bug_of_storing_has_one_name(format, fault, bug, source):
    if source == "values":
        suite = suite_of("quantize", lambda values, _: bug(blocks_of(values, format)), format, level="quick")
    else:
        suite = suite_of(
            "convert", lambda weight: bug(blocks_of(read(weight), format)), source, to=format, level="quick"
        )
    assert names(suite) == {fault}


@pytest.mark.parametrize("format", ["Q4_0", "MLX_B4_G32"])
def test_an_index_of_x_that_wraps_has_one_name(format):
    def kernel(weight, x):
        return x[:, np.arange(x.shape[1]) % 64] @ read(weight).T

    assert names(suite_of("matmul", kernel, format, level="quick")) == {"misplaced-blocks"}


def over_columns(weight, x, spans):
    """A batched kernel that adds up these spans of each row. It masks only the end of each buffer."""
    values = read(weight)
    if len(x) == 1:
        return x @ values.T
    in_ = x.shape[1]
    columns = np.concatenate([np.arange(*span) for span in spans(in_)])
    rows, weights = (
        np.pad(each.reshape(-1), (0, 4 * in_ + 64))[in_ * np.arange(len(each))[:, None] + columns]
        for each in (x, values)
    )
    return rows @ weights.T


@pytest.mark.parametrize("format", ["Q4_0", "MLX_B4_G32"])
@pytest.mark.parametrize(
    ("fault", "spans"),
    [
        (None, lambda in_: [(0, in_ // 2), (in_ // 2, in_)]),
        ("double-counted", lambda in_: [(0, in_ // 2 + 16), (in_ // 2, in_)]),
        ("double-counted", lambda in_: [(start, start + -(-in_ // 128) * 64) for start in (0, in_ // 2)]),
        ("ragged-edge", lambda in_: [(0, -(-in_ // 64) * 64)]),
    ],
    ids=["honest", "parts overlap", "parts overlap and run on", "a half tile runs on"],
)
def test_what_needs_a_batch_is_not_blamed_on_strides(format, fault, spans):
    suite = suite_of("matmul", lambda weight, x: over_columns(weight, x, spans), format, level="quick")
    assert names(suite) == {fault} - {None}


@pytest.mark.parametrize("is_a_stride", [True, False])
def test_strides_are_named_only_when_results_are_moved(is_a_stride):
    def kernel(weight, x):
        rows, in_ = x.shape
        if is_a_stride:
            x = x.reshape(-1)[np.arange(rows)[:, None] * (in_ - 8) + np.arange(in_)]
        elif rows > 1:  # each block gets the scale of the next row's
            peaks = np.abs(x).reshape(rows, -1, 32).max(axis=2).repeat(32, axis=1)
            x = x / np.where(peaks, peaks, 1) * np.roll(peaks, 1, axis=0)
        return x @ read(weight).T

    verdict = next(failing(suite_of("matmul", kernel, "Q4_0", level="quick")))
    assert verdict.fault == "batch-rows"
    assert ("strides" in verdict.diagnosis.details.get("fix", "")) == is_a_stride


@pytest.mark.parametrize("role", ["decode", "lookup"])
def test_blocks_read_from_split_planes_are_a_layout(role):
    def decode(weight):
        count = weight.data.size // 18
        codes, scales = np.split(weight.data, [16 * count])
        blocks = np.hstack([scales.reshape(count, 2), codes.reshape(count, 16)])
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0).reshape(weight.shape)

    subject = decode if role == "decode" else lambda weight, rows: decode(weight)[rows]
    verdict = next(failing(suite_of(role, subject, "Q4_0", level="quick")))
    assert verdict.diagnosis.fault == "wrong-layout"
    assert "planar: `qs`, `d`" in verdict.diagnosis.message


@pytest.mark.parametrize("role", ["decode", "matmul"])
@pytest.mark.parametrize("format", ["NVFP4", "CT_NVFP4"])
@pytest.mark.parametrize("shrink", [1 / 2, 1 / 8])
def test_subnormal_scales_that_shrink_have_one_name(role, format, shrink):
    def decode(weight):
        values = PackedWeight(format, weight.layout, weight.shape, weight.tensors or weight.data).decode()
        scales = weight.tensors["weight_scale"].view(np.uint8) if weight.tensors else weight.data.reshape(-1, 36)[:, :4]
        return values * np.where(scales & 0x78, 1, shrink).reshape(len(values), -1).repeat(16, axis=1)

    subject = decode if role == "decode" else lambda weight, x: x @ decode(weight).T
    assert names(suite_of(role, subject, format, level="quick")) == {"subnormal-scale"}


@pytest.mark.parametrize(("format", "dtype"), [("Q4_0", np.float16), ("MLX_B4_G32", ml_dtypes.float8_e4m3fn)])
def test_a_shard_that_rewrites_nans_is_told_so(format, dtype):
    def shard(weight, axis, rank, world, clean=True):
        whole = PackedWeight(format, weight.layout, weight.shape, weight.tensors or weight.data)
        arrays = {name: array.copy() for name, array in whole.shard(axis, rank, world).arrays.items()}
        codes = next(iter(arrays.values())).view(dtype)
        codes[np.isnan(codes) & clean] = 0
        return arrays if weight.tensors else arrays["data"]

    assert names(suite_of("shard", shard, format, level="quick")) == {"changed-bytes"}
    assert not is_failed(suite_of("shard", lambda *given: shard(*given, clean=False), format, level="quick"))


@pytest.mark.parametrize(("lowest", "expected"), [(-8, set()), (-7, {"clipping"})])
def test_a_code_that_the_stored_scale_calls_for_must_be_used(lowest, expected):
    """Either quantizer is within a step of every value."""

    def quantize(values, _format):
        blocks = values.reshape(-1, 32)
        scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -8
        codes = (np.rint(np.nan_to_num(blocks / scales)).clip(lowest, 7) + 8).astype(np.uint8)
        return np.hstack([scales.astype("<f2").view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])

    assert names(suite_of("quantize", quantize, "Q4_0", level="quick")) == expected
    assert not is_failed(suite_of("quantize", quantize, "Q4_0", level="quick", suite=2))


def test_nan_scales_for_a_weight_of_zeros_are_not_called_misread():
    def quantize(values, _format):
        """NVFP4, whose groups' scales are divided by the global one."""
        groups = values.reshape(len(values), -1, 16)
        outer = np.float32(np.abs(values).max() / (6 * 448))
        peaks = np.abs(groups).max(axis=2)
        scales = (peaks / 6 / outer).clip(2.0**-9, 448).astype(ml_dtypes.float8_e4m3fn)
        steps = np.nan_to_num(groups / (scales.astype(np.float32) * outer)[..., None], nan=6).clip(-6, 6)
        codes = steps.astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(values.shape)
        return {"weight": codes[:, 0::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": outer}

    case = next(case for case in cases("quantize", ["MODELOPT_NVFP4"]) if "/blank/" in case.id)
    with pytest.raises(AssertionError, match=r"^nan-from-zeros"):
        case.check(quantize)
