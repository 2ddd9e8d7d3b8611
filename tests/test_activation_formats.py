"""The formats and layouts of activations: against indices written by hand, and against libggml's quantizers."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

from checkpoint_files import faults_of, run_subject
from contract_fixtures import ContractError, PackedWeight, fixture, load_contract
from contract_fixtures.spec.contract import parse_contract

CONTRACT = load_contract()
# As ggml-common.h declares them.
STRUCTS = {
    "Q8_1": np.dtype([("d", "<f2"), ("s", "<f2"), ("qs", "i1", 32)]),
    "Q8_K": np.dtype([("d", "<f4"), ("qs", "i1", 256), ("bsums", "<i2", 16)]),
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(("name", "group"), [("FP8_G128_F32", 128), ("INT8_G48_BF16", 48), ("FP8_G7_E8M0", 7)])
def test_groups_of_any_size_and_their_transposed_scales(name, group, rows):
    weight = fixture(name, (rows, 3 * group)).canonical
    codes = weight.tensors["weight"].astype(np.float32)
    scales = weight.tensors["weight_scale"].astype(np.float32)
    assert scales.shape == (rows, 3)
    assert np.array_equal(weight.decode(), codes * scales.repeat(group, axis=1))
    assert np.array_equal(weight.to_layout("SCALES_TRANSPOSED").tensors["weight_scale"].astype(np.float32), scales.T)


@pytest.mark.parametrize("name", ["FP8_G0", "FP8_G012", "FP8_G4097", "INT8", "INT8_G128_E8M0"])
def test_other_names_are_refused(name):
    assert not CONTRACT.knows(name)
    with pytest.raises(ContractError):
        CONTRACT.format(name)


def test_only_exponents_are_packed_for_deepgemm():
    with pytest.raises(ContractError, match="only the scale types float8_e8m0fnu"):
        fixture("FP8_G128_F32").canonical.to_layout("DEEPGEMM_PACKED")


@pytest.mark.parametrize("name", ["FP8_CHANNEL", "FP8_TENSOR", "INT8_CHANNEL", "FP8_BLOCK128"])
def test_later_layouts_leave_released_fixtures_alone(name):
    assert fixture(name).kernel_native.layout == "CHECKPOINT"


@pytest.mark.parametrize("rows", [1, 3, 129])
@pytest.mark.parametrize("name", ["CT_MXFP8", "CT_MXFP4", "MODELOPT_NVFP4", "CT_NVFP4"])
def test_the_swizzle_pads_any_number_of_tokens(name, rows):
    weight = fixture(name, (rows, 96)).canonical
    plain = weight.tensors["weight_scale"].view(np.uint8)
    swizzled = weight.to_layout("SWIZZLED_128X4").tensors["weight_scale"].view(np.uint8)
    row, column = np.indices(plain.shape)
    tiles = row // 128 * -(-plain.shape[1] // 4) + column // 4
    places = tiles * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4
    assert np.array_equal(swizzled[places], plain)
    assert np.delete(swizzled, places).all()


@pytest.mark.parametrize("content", ["wide", "narrow", "heavy"])
def test_fixtures_have_their_sums(content):
    ones, ks = (fixture(name, content=content).canonical.data.view(struct) for name, struct in STRUCTS.items())
    assert np.array_equal(ones["s"], (ones["d"] * ones["qs"].sum(axis=1)).astype(np.float16))
    assert np.array_equal(ks["bsums"], ks["qs"].reshape(-1, 16, 16).sum(axis=2))


@pytest.mark.parametrize(
    ("sums", "message"),
    [
        ({"type": "i16", "run": 32}, "take 16 bytes"),
        ({"type": "i16", "run": 15}, "do not divide"),
        ({"type": "i16", "run": 16, "times_scale": True}, "cannot hold"),
        ({"type": "f32", "run": 256, "field": "d"}, "two things"),
    ],
)
def test_sums_that_cannot_work_are_refused(sums, message):
    own = CONTRACT.document["formats"]["Q8_K"] | {"sums": [{"field": "bsums"} | sums]}
    document = {"schema_version": 1, "name": "e", "version": "1.0.0", "extends": ">=1.3", "formats": {"OWN": own}}
    with pytest.raises(ContractError, match=message):
        parse_contract(document, CONTRACT, "e.json")


@pytest.fixture(scope="module")
def libggml():
    if "GGML_PREFIX" not in os.environ:
        pytest.skip("set GGML_PREFIX to a folder that has lib/libggml-cpu.so")
    library = ctypes.CDLL(str(Path(os.environ["GGML_PREFIX"], "lib", "libggml-cpu.so")))
    library.ggml_cpu_init()
    return library


def quantized(library, values, name, variant=""):
    values = np.ascontiguousarray(values, np.float32)
    data = np.full(CONTRACT.format(name).size(values.shape), 0x4B, np.uint8)  # which shows what is left unwritten
    library[f"quantize_row_q{name[1:]}{variant}"](values.ctypes, data.ctypes, ctypes.c_int64(values.size))
    return data


@pytest.mark.slow
@pytest.mark.ggml
def test_q8_k_is_what_ggml_writes_and_reads(libggml):
    values = np.random.default_rng(0).normal(size=(64, 512)).astype(np.float32)
    data = quantized(libggml, values, "Q8_K")
    libggml.dequantize_row_q8_K(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
    assert np.array_equal(PackedWeight("Q8_K", "ROW_MAJOR", values.shape, data).decode(), values)
    blank = data.copy()
    blank.view(STRUCTS["Q8_K"])["bsums"] = 0
    assert np.array_equal(CONTRACT.format("Q8_K").with_sums(blank), data)


@pytest.mark.slow
@pytest.mark.ggml
def test_q8_1_is_what_ggml_writes_where_the_scale_is_exact(libggml):
    random = np.random.default_rng(0)
    codes = random.integers(-127, 128, (512, 32))
    codes[:, 5] = 127
    values = codes * random.integers(1, 2048, (512, 1)) / 4096
    data = quantized(libggml, values, "Q8_1")
    assert np.array_equal(PackedWeight("Q8_1", "ROW_MAJOR", values.shape, data).decode(), values)
    blank = data.copy()
    blank.view(STRUCTS["Q8_1"])["s"] = 0
    assert np.array_equal(CONTRACT.format("Q8_1").with_sums(blank), data)


@pytest.mark.slow
@pytest.mark.ggml
@pytest.mark.parametrize("variant", ["", "_ref"])
def test_ggmls_quantizers_pass(tmp_path, libggml, variant):
    verdicts = run_subject(tmp_path, "quantize", lambda x, name: quantized(libggml, x, name, variant), list(STRUCTS))
    assert faults_of(verdicts) == set()


@pytest.mark.slow
@pytest.mark.ggml
@pytest.mark.parametrize(("name", "field"), [("Q8_1", "s"), ("Q8_K", "bsums")])
@pytest.mark.parametrize("spoil", [np.zeros_like, np.negative, lambda sums: sums * 0.99, lambda sums: np.roll(sums, 1)])
def test_wrong_sums_are_named(tmp_path, libggml, name, field, spoil):
    def faulty(values, _format):
        blocks = quantized(libggml, values, name).view(STRUCTS[name])
        blocks[field] = spoil(blocks[field])
        return blocks.view(np.uint8)

    assert faults_of(run_subject(tmp_path, "quantize", faulty, [name], level="quick")) == {"block-sums"}
