import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from contract_fixtures import PackedWeight
from contract_fixtures.formats.blocks import codec
from contract_fixtures.spec.contract import parse_contract
from subjects import CONTRACT, IN_GGUF, dequantize


def random_blocks(format, count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, format.bytes), np.uint8)


@pytest.mark.parametrize("name", IN_GGUF)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 40))
def test_decoder_equals_gguf_on_random_blocks(name, seed, count):
    format = CONTRACT.format(name)
    blocks = random_blocks(format, count, seed)
    with np.errstate(all="ignore"):
        expected = dequantize(blocks, name)
    np.testing.assert_array_equal(PackedWeight(name, "ROW_MAJOR", expected.shape, blocks).decode(), expected)


@pytest.mark.parametrize("name", ["Q5_0", "Q4_K", "TQ1_0", "NVFP4", "F16"])
def test_decoder_equals_gguf_across_pieces(name):
    format = CONTRACT.format(name)
    blocks = random_blocks(format, 301 * 1280 // format.elements, 0).reshape(301, -1)
    with np.errstate(all="ignore"):
        expected = dequantize(blocks, name)
    weight = PackedWeight(name, "ROW_MAJOR", (301, 1280), blocks)
    np.testing.assert_array_equal(weight.decode(), expected)
    np.testing.assert_array_equal(weight.to_layout("INPUT_BLOCK_MAJOR").decode(), expected)


def test_q1_0_by_hand():
    block = np.float16(0.5).tobytes() + bytes([0b101]) + bytes(14) + bytes([0x80])
    values = PackedWeight("Q1_0", "ROW_MAJOR", (1, 128), block).decode()[0]
    assert np.flatnonzero(values == 0.5).tolist() == [0, 2, 127]
    assert (values == -0.5).sum() == 125


def test_q2_0_by_hand():
    block = (
        np.float16(-0.5).tobytes()
        + bytes([0b11_10_01_00, 0b01_01_01_11])
        + bytes([0b01_01_01_01] * 13)
        + bytes([0b10_01_01_01])
    )
    values = PackedWeight("Q2_0", "ROW_MAJOR", (1, 64), block).decode()[0]
    assert values.tolist() == [0.5, 0, -0.5, -1, -1, *[0] * 58, -0.5]
    assert CONTRACT.format("Q2_0").ggml_type == 42


@pytest.mark.parametrize("name", [name for name, format in CONTRACT.formats.items() if not format.is_float])
def test_what_is_written_is_read_back_and_other_fields_stay(name):
    format = CONTRACT.format(name)
    blocks, rng = random_blocks(format, 9, 1), np.random.default_rng(2)
    packings = [each.packing for each in (format.codes, format.sub_scales) if each]
    codes = [rng.integers(0, each.limit, (9, each.count), np.uint8) for each in packings]
    patterns = rng.integers(0, 256**format.scale.type.bytes, (9, format.scale.count))
    format.scale.write(blocks, patterns)
    for packing, values in zip(packings, codes, strict=True):
        packing.write(blocks, values)
    assert all(np.array_equal(packing.read(blocks), values) for packing, values in zip(packings, codes, strict=True))
    assert np.array_equal(format.scale.patterns(blocks), patterns)


def test_base3_is_written_as_gguf_writes_it():
    digits = np.random.default_rng(0).integers(0, 3, (20, 256), np.uint8)
    expected = gguf.quantize(digits.astype(np.float32) - 1, gguf.GGMLQuantizationType.TQ1_0)
    blocks = expected.copy()
    blocks[:, :52] = 0
    CONTRACT.format("TQ1_0").codes.packing.write(blocks, digits)
    assert np.array_equal(blocks, expected)


def test_envelope_by_hand():
    # d = 2, m = -3. The low nibbles, elements 0-15, reach 5; the high ones, elements 16-31, reach 9.
    block = np.frombuffer(np.float16([2, -3]).tobytes() + bytes([0x15, 0x92] + [0] * 14), np.uint8)
    assert codec.envelope(CONTRACT.format("Q4_1"), block[None]).tolist() == [[2 * 5 + 3, 2 * 9 + 3]]


def test_contract_has_every_weight_type_that_gguf_knows():
    not_weights = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
    known = {kind.name: (kind.value, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
    described = {name: (each.ggml_type, each.elements, each.bytes) for name, each in CONTRACT.formats.items()}
    assert described.items() >= {name: facts for name, facts in known.items() if name not in not_weights}.items()
    assert len({facts[0] for facts in described.values()}) == len(described)
    assert len(IN_GGUF) >= 26


def test_built_in_contract_meets_its_schema():
    assert parse_contract(CONTRACT.document, None, "contract.json").formats == CONTRACT.formats
