"""Right subjects pass, the smallest wrong ones fail, and a broken adapter is told from both."""

import array
import ctypes
import weakref
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

from contract_fixtures.suite.accuracy import Accuracy
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.tolerance import outside
from layout_conformance.selftest import engine
from subjects import CONTRACT, IN_GGUF, decode, dequantize, failures, grid, multiply, suite


def int8(matrix, x):
    runs = x.reshape(len(x), -1, 32)
    step = np.abs(runs).max(axis=2, keepdims=True) / 127
    rounded = np.round(runs / np.where(step, step, 1)) * step.astype(np.float16)
    return rounded.reshape(x.shape) @ matrix.T


def rounding_to(dtype):
    def kernel(matrix, x):
        return (x.astype(dtype).astype(np.float32) @ matrix.astype(dtype).astype(np.float32).T).astype(dtype)

    return kernel


HONEST = {
    "f32": (multiply, "f32"),
    "int8": (int8, "f32"),
    "f16": (rounding_to(np.float16), "f16"),
    "bf16": (rounding_to(ml_dtypes.bfloat16), "bf16"),
}


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q5_K", "TQ1_0", "F16", "MXFP4"])
@pytest.mark.parametrize("kind", HONEST)
def test_honest_kernels_pass(name, kind):
    kernel, precision = HONEST[kind]
    assert not list(failures(suite("matmul", kernel, name, prepare=decode, precision=precision)))


@pytest.mark.parametrize("name", IN_GGUF)
def test_gguf_passes_as_a_decoder(name):
    assert not list(failures(suite("decode", decode, name, layout="INPUT_BLOCK_MAJOR")))


@pytest.mark.parametrize("name", engine.QUANTIZED)
def test_misreading_any_one_bit_fails_the_first_case_even_in_bf16(name):
    """Each bit of a block in turn, but for the scales', is read inverted in a single block."""
    format = CONTRACT.format(name)
    inputs = make_call(Probe("narrow", name, (4, 3 * format.elements), 32), CONTRACT)
    expected, allowed = (each.T.reshape(12, -1)[7] for each in (inputs.expected, inputs.bounds(Accuracy("bf16"))))
    block = inputs.weight.data.reshape(12, -1)[7]
    misread = block ^ np.packbits(np.eye(8 * format.bytes, dtype=np.uint8), axis=1, bitorder="little")
    misread = misread[
        np.all([(each.patterns(misread) == each.patterns(block[None])).all(axis=1) for each in format.scales], axis=0)
    ]
    values = engine.decode(name, misread)
    changes = (values != expected).any(axis=1)
    assert changes.sum() >= format.elements
    assert outside(values, expected, allowed).any(axis=1)[changes].all()


@pytest.mark.parametrize(
    ("name", "byte", "bit"),
    [
        *((name, 9, 0) for name in ("Q4_0", "Q8_0", "Q6_K", "TQ2_0", "IQ3_S")),
        # An error of one step is within bf16's bounds on any offset.
        ("Q6_K", 69, 0),
        ("Q6_K", 35, 4),
        ("Q5_K", 65, 0),
        # In a third of the blocks, flipping that bit makes the disputed code 3.
        ("TQ2_0", 2, 0),
        ("TQ2_0", 16, 4),
        ("TQ2_0", 16, 7),
    ],
)
def test_one_misread_bit_fails_a_run_and_is_located(name, byte, bit):
    def misread(weight):
        blocks = grid(weight).copy()
        blocks[:, :, byte] ^= 1 << bit
        return dequantize(blocks, name)

    verdict = next(failures(suite("matmul", HONEST["bf16"][0], name, prepare=misread, precision="bf16")))
    field = CONTRACT.format(name).field_at("data", byte)
    assert verdict.diagnosis.fault in ("miswired-bits", "high-bits")
    assert f"bit {bit} of {field.name}[{byte - field.offset}]" in verdict.diagnosis.message


def test_an_f32_decoder_of_floats_must_be_exact():
    assert next(failures(suite("decode", lambda weight: np.nextafter(decode(weight), np.float32(9)), "F32")))


def test_the_f16_floor_does_not_excuse_flushed_scales():
    def flushing(weight):
        blocks = grid(weight).copy()
        blocks[blocks[:, :, 1] & 0x7C == 0] = 0
        return dequantize(blocks, "Q4_0")

    found = failures(suite("matmul", HONEST["f16"][0], "Q4_0", prepare=flushing, precision="f16"))
    assert {verdict.diagnosis.fault for verdict in found} == {"subnormal-scale"}


@pytest.mark.slow
def test_a_float_kernel_may_refuse_a_ragged_row_but_not_cut_it():
    def cutting(matrix, x):
        whole = x.shape[1] // 8 * 8
        return x[:, :whole] @ matrix[:, :whole].T

    assert not list(failures(suite("matmul", int8, "BF16", prepare=decode, level="standard")))
    found = failures(suite("matmul", cutting, "BF16", prepare=decode, level="standard"))
    assert {verdict.diagnosis.fault for verdict in found} == {"dropped-blocks"}


def test_inputs_are_private_aligned_and_writable():
    seen = []

    def kernel(weight, x):
        seen.extend(
            each.ctypes.data % 64 == 0 and each.flags.writeable and each.flags.c_contiguous for each in (weight.data, x)
        )
        return x @ decode(weight).T

    assert not list(failures(suite("matmul", kernel, "Q4_0")))
    assert seen
    assert all(seen)


@pytest.mark.parametrize(("target", "fault"), [("weight", "changed-by-use"), ("x", "altered-input")])
def test_altering_an_input_fails(target, fault):
    def kernel(weight, x):
        y = x @ decode(weight).T
        (weight.data if target == "weight" else x.reshape(-1))[-1] += 1
        return y

    diagnosis = next(failures(suite("matmul", kernel, "Q4_0"))).diagnosis
    assert diagnosis.fault == fault
    assert f"altered its input `{target}`" in diagnosis.message


@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        np.ndarray.tobytes,
        memoryview,
        np.asfortranarray,
        lambda y: array.array("f", y.ravel()),
        lambda y: (ctypes.c_float * y.size)(*y.ravel()),
    ],
)
def test_results_may_be_anything_array_like(wrap):
    run = suite("decode", lambda weight: wrap(decode(weight)), "Q4_0")
    assert run.run(run.cases[0]).outcome == "passed"


@pytest.mark.parametrize(
    ("function", "outcome", "text"),
    [
        (lambda weight: None, "error", "returned None"),
        (lambda weight: "text", "error", "returned a str"),
        (lambda weight: decode(weight).T, "error", "looks transposed"),
        (lambda weight: decode(weight) * 1j, "error", "complex"),
        (lambda weight: [[1], [1, 2]], "error", "returned a list"),
        (lambda weight: 1 / 0, "error", "ZeroDivisionError"),
        (lambda weight: exit(3), "error", "SystemExit"),
        (lambda weight: decode(weight) * np.nan, "failed", "nan"),
    ],
)
def test_a_bad_result_costs_its_case_and_says_why(function, outcome, text):
    verdict = next(failures(suite("decode", function, "Q4_0")))
    assert verdict.outcome == outcome
    assert text in verdict.message
    assert "layout_conformance" not in verdict.message


@pytest.mark.parametrize(
    ("change", "fault", "text"),
    [
        (lambda weight: weight.data.tobytes() + bytes(8), "unknown", "padding follows"),
        (lambda weight: grid(weight)[:, :-1], "dropped-blocks", "first 2 of the 3"),
        (lambda weight: grid(weight)[:-1], "unwritten-rows", "first 3 of the 4"),
    ],
)
def test_a_converter_is_held_to_its_length(change, fault, text):
    diagnosis = next(failures(suite("convert", change, "Q4_0"))).diagnosis
    assert diagnosis.fault == fault
    assert text in diagnosis.message


@pytest.mark.parametrize(
    ("width", "xor", "text"),
    [(2, 0x88, "(`d`, `qs` by 2 xor 0x88)"), (4, 0, "(`d`, `qs` by 4),")],
    ids=["width", "xor"],
)
def test_a_tile_with_one_thing_changed_is_described(width, xor, text):
    def repack(weight):
        tiles = grid(weight).reshape(weight.shape[0] // 4, 4, -1, 18).swapaxes(1, 2).reshape(-1, 4, 18)
        codes = tiles[:, :, 2:].reshape(len(tiles), 4, -1, width).swapaxes(1, 2) ^ xor
        return np.hstack([tiles[:, :, :2].reshape(len(tiles), -1), codes.reshape(len(tiles), -1)])

    diagnosis = next(failures(suite("convert", repack, "Q4_0", layout="GGML_4X4"))).diagnosis
    assert diagnosis.fault == "wrong-layout"
    assert text in diagnosis.message


def test_a_padded_block_struct_is_described():
    def padded(weight):
        return dequantize(np.resize(weight.data, (*grid(weight).shape[:2], 212))[..., :210], "Q6_K")

    with np.errstate(all="ignore"):
        assert "steps 212 bytes" in next(failures(suite("decode", padded, "Q6_K"))).diagnosis.message


def flushed(weight):
    blocks = grid(weight).copy()
    blocks[blocks[:, :, 1] & 0x7C == 0] = 0
    return dequantize(blocks, weight.format)


def cached_by(key):
    cache = {}
    return lambda weight, x: x @ cache.setdefault(key(weight, x), decode(weight)).T


def repacking():
    repacked = weakref.WeakSet()

    def kernel(weight, x):
        if len(x) == 1 and weight.shape[0] % 8 == 0:
            repacked.add(weight)
        return x @ np.roll(decode(weight), 32 * (len(x) > 1 and weight in repacked)).T

    return kernel


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (lambda w, x: x @ (flushed(w) if w.shape[0] % 8 == 0 else decode(w)).T, "subnormal-scale"),
        (lambda w, x: x @ (flushed(w) if len(x) > 32 else decode(w)).T, "subnormal-scale"),
        (repacking(), "changed-by-use"),
        (cached_by(lambda w, x: (w.shape, w.data[:64].tobytes(), w.data[-16:].tobytes())), "stale-weight"),
        (cached_by(lambda w, x: w.data.ctypes.data if w.shape[0] >= 64 and len(x) == 8 else object()), "stale-weight"),
        (
            lambda w, x: x @ decode(w).T * (np.arange(w.shape[0]) < w.shape[0] // 8 * 8 + 8 * (len(x) == 1)),
            "unwritten-rows",
        ),
        (lambda w, x: x @ decode(w).T * (np.arange(len(x)) < len(x) // 2 * 2)[:, None], "batch-rows"),
    ],
)
def test_a_fault_on_one_path_is_caught_and_named(kernel, fault):
    found = islice(failures(suite("matmul", kernel, "Q4_0", level="standard")), 4)
    assert {verdict.diagnosis.fault for verdict in found} == {fault}


@pytest.mark.slow
def test_dequantizing_in_bf16_arithmetic_is_honest():
    def kernel(weight, x):
        blocks, half = grid(weight).reshape(-1, 20), ml_dtypes.bfloat16
        d, m = blocks[:, :4].copy().view("<f2").astype(half).T[:, :, None]
        values = d * np.hstack([blocks[:, 4:] & 15, blocks[:, 4:] >> 4]).astype(half) + m
        return (x @ values.astype(np.float32).reshape(weight.shape).T).astype(half)

    assert not list(failures(suite("matmul", kernel, "Q4_1", level="standard", precision="bf16")))


def test_a_skip_during_diagnosis_does_not_lose_the_failure():
    def decoder(weight):
        return -decode(weight) if weight.shape[0] == 4 else pytest.skip("no memory")

    assert next(failures(suite("decode", decoder, "Q4_0"))).outcome == "failed"
