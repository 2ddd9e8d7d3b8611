"""The families' descriptions, their codec and their fixtures, against indices written by hand."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from contract_fixtures import ContractError, PackedWeight, fixture, load_contract, matmul_weight_transposed
from contract_fixtures.formats.tensors import streams
from contract_fixtures.spec.contract import parse_contract
from contract_fixtures.strategies import packed_weights
from contract_fixtures.suite.calls import make_call
from contract_fixtures.suite.probes import Probe
from tensor_subjects import awq_nibbles, decode_awq, decode_gptq, decode_gptq_v1, decode_mlx

CONTRACT = load_contract()
EXAMPLES = CONTRACT.tensor_examples


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_stream_is_one_long_little_endian_number(bits):
    values = np.random.default_rng(bits).integers(0, 1 << bits, (2, 40), np.uint8)
    numbers = [sum(int(value) << bits * at for at, value in enumerate(line)) for line in values]
    packed = streams.pack(values, bits, 5 * bits)
    assert [int.from_bytes(line.tobytes(), "little") for line in packed] == numbers
    assert np.array_equal(streams.unpack(packed, bits), values)


@pytest.mark.parametrize(
    ("name", "shape", "decode"),
    [
        ("AWQ_B4_G32", (24, 96), decode_awq),
        ("GPTQ_V2_B4_G32_ACT", (11, 77), decode_gptq),
        ("GPTQ_B4_G128_BF16", (5, 300), decode_gptq_v1),
        ("GPTQ_B4_CHANNEL_SYM", (9, 41), decode_gptq_v1),
        ("MLX_B4_G64_F32", (3, 128), decode_mlx),
    ],
)
def test_the_codec_equals_a_decoder_written_by_hand(name, shape, decode):
    weight = fixture(name, shape).canonical
    assert np.array_equal(weight.decode(), decode(weight).astype(np.float32))


def test_bitsandbytes_groups_cross_rows_and_begin_with_the_high_nibble():
    weight = fixture("BNB_NF4_G64_NESTED", (301, 67)).canonical
    tensors, at = weight.tensors, np.arange(301 * 67)
    codes = tensors["weight"][at // 2, 0] >> np.where(at % 2, 0, 4) & 15
    absmax = tensors["nested_quant_map"][tensors["absmax"][at // 64]] * tensors["nested_absmax"][at // (64 * 256)]
    assert np.array_equal(weight.decode().ravel(), tensors["quant_map"][codes] * (absmax + tensors["nested_offset"]))


def test_the_swizzle_puts_a_scale_where_its_index_says():
    weight = fixture("CT_NVFP4", (130, 80)).canonical
    plain, swizzled = (
        each.tensors["weight_scale"].view(np.uint8) for each in (weight, weight.to_layout("SWIZZLED_128X4"))
    )
    row, column = np.indices(plain.shape)
    places = (row // 128 * 2 + column // 4) * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4
    assert swizzled.shape == (2048,)
    assert np.array_equal(swizzled[places], plain)


@pytest.mark.slow
def test_every_name_of_every_family_has_a_sound_description():
    checked = parse_contract(CONTRACT.document, None, "contract.json")
    names = [family.name_of(choice) for family in checked.families.values() for choice in family.choices()]
    assert [checked.format(name.lower()).name for name in names] == names
    assert len(names) > 400


@given(packed_weights(st.sampled_from(EXAMPLES)))
def test_every_layout_holds_the_same_matrix(weight):
    canonical = weight.to_layout("CHECKPOINT")
    assert np.array_equal(weight.decode(), canonical.decode())
    assert canonical.to_layout(weight.layout) == weight
    assert np.allclose(matmul_weight_transposed(np.ones(weight.shape[1]), weight), weight.decode().sum(1, float))


@given(packed_weights())
def test_what_is_not_asked_for_by_name_is_blocks(weight):
    assert weight.format in CONTRACT.weight_formats
    assert weight.layout in CONTRACT.layouts
    assert not weight.tensors


def test_iterating_the_contract_gives_blocks_alone():
    assert not set(EXAMPLES) & set(CONTRACT.formats)
    assert not {"CHECKPOINT", "MARLIN"} & set(CONTRACT.layouts)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_weight_is_its_tensors_or_their_bytes(name):
    weight = fixture(name).canonical
    assert PackedWeight(name, "CHECKPOINT", weight.shape, weight.tensors) == weight
    assert PackedWeight(name, "CHECKPOINT", weight.shape, weight.data.tobytes()) == weight
    assert weight != fixture(name, seed=1).canonical
    assert not any(array.flags.writeable for array in weight.tensors.values())


def test_a_weight_survives_pickling():
    weight = fixture("GPTQ_B4_G128").kernel_native
    assert pickle.loads(pickle.dumps(weight)) == copy.deepcopy(weight) == weight


@pytest.mark.parametrize("name", EXAMPLES)
def test_sums_are_exact_so_that_no_blas_can_change_a_bundle(name):
    for kind in ("natural", "uneven", "dense"):
        inputs = make_call(Probe(kind, name, fixture(name).canonical.shape, 1), CONTRACT)
        terms = inputs.x[:, None].astype(np.float64) * inputs.weight.decode()
        assert np.array_equal(terms[..., ::-1].cumsum(axis=2)[..., -1], inputs.expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_thin_weight_repeats_its_rows_and_its_reference(name):
    format = CONTRACT.format(name)
    inputs = make_call(Probe("thin", name, (1024, format.unit), 2), CONTRACT)
    assert np.allclose(inputs.expected, inputs.x @ inputs.weight.decode().T.astype(np.float64), rtol=1e-12, atol=0)
    assert len(np.unique(inputs.weight.decode(), axis=0)) < 1024


def test_no_two_conventions_agree_on_a_fixture():
    awq, act = (fixture(name).canonical.tensors for name in ("AWQ_B4_G128", "GPTQ_B4_G128_ACT"))
    assert set(awq_nibbles(awq["qzeros"]).ravel()) == set(range(16))
    assert len(np.unique(awq["scales"])) == awq["scales"].size
    assert set(awq_nibbles(act["qzeros"]).ravel()) == set(range(15)), "all ones is unspecified in v1"
    assert (np.diff(act["g_idx"]) < 0).any()
    assert np.log2(fixture("CT_NVFP4").canonical.tensors["weight_global_scale"][0]) % 1
    ragged = fixture("NBITS_B4_G32_ZP", (3, 70)).canonical.tensors
    assert ragged["B"][:, -1, 3:].all()
    assert (ragged["zero_points"][:, -1] >> 4).all()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("MLX_B7_G64", "did you mean 'MLX_B6_G64'. In MLX affine, its B is one of B1,"),
        ("GPTQ_B4_G100_ACT", "did you mean 'GPTQ_B4_G128_ACT'"),
        ("AWQ", "did you mean 'AWQ_B4_G128'"),
        ("CT_B4_G128_PZ", "did you mean 'CT_B4_G128_ZP'.*its suffixes are ZP, ACT, F16, BF16, F32"),
        ("FP8_BLOCK128_F32", "did you mean 'FP8_BLOCK128'.*it takes no suffix"),
        ("GTPQ_B4_G128", "did you mean 'GPTQ_B4_G128'"),
        ("FP8_TENSOR_FNUZ_E5M2", "FNUZ and E5M2 do not go together"),
        ("MLX_MXFP5", "did you mean 'MLX_MXFP[48]'"),
        ("FP8_BLOCK64", "did you mean 'FP8_BLOCK128'"),
    ],
)
def test_a_bad_name_gets_the_nearest_good_one(name, said):
    with pytest.raises(ContractError, match=said):
        fixture(name)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"qzeros": None}, r"`qzeros` int32 \[3, 2\] is missing"),
        ({"scales": None, "scale": np.ones((3, 16), "f2")}, "unknown tensor 'scale'; did you mean 'scales'"),
        ({"scales": np.ones((16, 3), "f2")}, "looks transposed"),
        ({"scales": np.ones((3, 16), "u2")}, "is uint16, not float16"),
        ({"g_idx": np.zeros(384, "i4")}, r"`g_idx\[128\]` is 0, and must be 1"),
    ],
)
def test_wrong_tensors_are_refused(change, said):
    tensors = {**fixture("GPTQ_B4_G128").canonical.tensors, **change}
    with pytest.raises(ContractError, match=said):
        PackedWeight("GPTQ_B4_G128", "CHECKPOINT", (16, 384), {k: v for k, v in tensors.items() if v is not None})


def test_what_a_format_cannot_hold_is_refused():
    with pytest.raises(ContractError, match="out = 12 is not a multiple of 8"):
        fixture("AWQ_B4_G32", (12, 64))
    marlin = fixture("AWQ_B4_G128", (64, 256)).canonical.to_layout("MARLIN")
    with pytest.raises(ContractError, match="cannot hold a zero of 0"):
        PackedWeight("GPTQ_B4_G128", "MARLIN", marlin.shape, marlin.tensors).to_layout("CHECKPOINT")
