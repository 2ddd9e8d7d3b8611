"""`take_rows`, `shard` and `concatenate`, against slices of the decoded matrix and tensors that are cut by hand."""

import numpy as np
import pytest

from contract_fixtures import ContractError, PackedWeight, concatenate, fixture, load_contract
from subjects import dequantize

CONTRACT = load_contract()
FORMATS = ["F16", "Q4_0", "Q4_K", "IQ4_NL", *CONTRACT.tensor_examples, "GPTQ_B8_CHANNEL", "NBITS_B2_G16_ZP"]
HELD = [
    (name, layout) for name in FORMATS for layout, it in CONTRACT.all_layouts.items() if it.holds(CONTRACT.format(name))
]


def weight_of(format, shape, layout=None, seed=0):
    weight = fixture(format, shape, seed=seed).canonical
    return weight.to_layout(layout or weight.layout)


@pytest.mark.parametrize(("format", "layout"), HELD)
def test_parts_decode_to_slices_and_join_again(format, layout):
    weight = weight_of(format, (384, 768), layout)
    values, parts = weight.decode(), [weight.shard("out", rank, 3) for rank in range(3)]
    for rank, part in enumerate(parts):
        assert (part.format, part.layout) == (format, layout)
        np.testing.assert_array_equal(part.decode(), values[128 * rank :][:128])
        if not format.endswith(("_ACT", "_NESTED")):
            np.testing.assert_array_equal(weight.shard("in", rank, 3).decode(), values[:, 256 * rank :][:, :256])
    assert concatenate(parts) == weight
    rows = np.r_[256:384, 0:128, 256:384]
    np.testing.assert_array_equal(weight.take_rows(rows).decode(), values[rows])


@pytest.mark.parametrize(
    ("format", "in_"),
    [
        ("Q5_1", 96),
        ("GPTQ_B4_G32_ACT", 77),
        ("CT_B3_G32_ZP", 96),
        ("NBITS_B4_G32_ZP", 70),
        ("CT_NVFP4", 48),
        ("BNB_FP4_G64", 192),
    ],
)
def test_single_rows_come_out_of_shared_words(format, in_):
    weight, rows = weight_of(format, (21, in_)), [20, 3, 3, 0, 9]
    np.testing.assert_array_equal(weight.take_rows(rows).decode(), weight.decode()[rows])
    joined = concatenate([weight.take_rows(rows), weight])
    np.testing.assert_array_equal(joined.decode(), weight.decode()[[*rows, *range(21)]])


def test_a_narrow_integer_is_a_rank_like_any_other():
    weight = weight_of("Q4_0", (300, 64))
    assert weight.shard("out", np.int8(2), np.uint8(3)) == weight.take_rows(range(200, 300))


def test_a_shard_of_blocks_is_what_gguf_decodes():
    weight = weight_of("Q6_K", (4, 1024))
    part = weight.to_layout("INPUT_BLOCK_MAJOR").shard("in", 1, 2)
    blocks = part.data.reshape(2, 4, 210).transpose(1, 0, 2)
    np.testing.assert_array_equal(dequantize(blocks, "Q6_K"), dequantize(weight.data.reshape(4, -1), "Q6_K")[:, 512:])


def test_gptq_is_cut_as_serving_stacks_slice_it():
    weight = weight_of("GPTQ_B4_G32", (32, 128))
    whole, by_out, by_in = weight.tensors, weight.shard("out", 1, 2).tensors, weight.shard("in", 1, 2).tensors
    for name, columns, rows in (("qweight", 16, 8), ("qzeros", 2, 2), ("scales", 16, 2)):
        np.testing.assert_array_equal(by_out[name], whole[name][:, columns:])
        np.testing.assert_array_equal(by_in[name], whole[name][rows:])
    np.testing.assert_array_equal(by_in["g_idx"], np.arange(64) // 32)


@pytest.mark.parametrize(
    ("format", "shape", "layout", "operate", "reason"),
    [
        (
            "Q4_K",
            (4, 768),
            None,
            lambda it: it.shard("in", 0, 2),
            "parts of 384 would cut through a block or group of 256",
        ),
        ("GPTQ_B4_G128", (8, 384), None, lambda it: it.shard("in", 0, 2), "through a block or group of 128"),
        ("FP8_BLOCK128", (384, 128), None, lambda it: it.shard("out", 0, 2), "through a block or group of 128"),
        ("Q4_0", (5, 64), None, lambda it: it.shard("out", 0, 2), "out = 5 is not a multiple of 2"),
        ("Q4_0", (8, 64), "GGML_8X8", lambda it: it.shard("out", 0, 2), "GGML_8X8 takes rows in groups of 8"),
        ("Q4_0", (4, 64), None, lambda it: it.shard("rows", 0, 2), 'must be "out" or "in"'),
        ("Q4_0", (4, 64), None, lambda it: it.shard("in", 2, 2), "the rank must be"),
        ("Q4_0", (4, 64), None, lambda it: it.shard("in", 0, 0), "the rank must be"),
        ("GPTQ_B4_G32_ACT", (8, 128), None, lambda it: it.shard("in", 0, 2), "`g_idx` spreads each group"),
        ("BNB_NF4_G64_NESTED", (512, 128), None, lambda it: it.shard("in", 0, 2), "one entry of `nested_absmax`"),
        ("BNB_NF4_G64", (8, 96), None, lambda it: it.take_rows([1, 2]), "for every 64 values, across the ends of rows"),
        ("FP8_BLOCK128", (256, 128), None, lambda it: it.take_rows([0, 200]), "for every 128 rows"),
        ("AWQ_B4_G32", (16, 32), None, lambda it: it.take_rows([0, 1]), "out = 2 is not a multiple of 8"),
        ("Q4_0", (4, 64), None, lambda it: it.take_rows([4]), "there is no row 4"),
        ("Q4_0", (4, 64), None, lambda it: it.take_rows([-1]), "there is no row -1"),
        ("Q4_0", (4, 64), None, lambda it: it.take_rows([]), "one or more integers"),
        ("Q4_0", (4, 64), None, lambda it: it.take_rows([True, False]), "one or more integers"),
        ("Q4_0", (4, 64), None, lambda it: concatenate([]), "one or more"),
        ("Q4_0", (4, 64), None, lambda it: concatenate([it, weight_of("Q4_0", (4, 32))]), "another Q4_0 .* in = 32"),
        ("Q4_0", (4, 64), None, lambda it: concatenate([it, it.to_layout("GGML_4X4")]), "another Q4_0 in GGML_4X4"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_reason(format, shape, layout, operate, reason):
    with pytest.raises(ContractError, match=reason):
        operate(weight_of(format, shape, layout))


@pytest.mark.parametrize(
    ("format", "tensor"),
    [("FP8_TENSOR", "weight_scale"), ("CT_NVFP4", "weight_global_scale"), ("GPTQ_B4_G32_ACT", "g_idx")],
)
def test_parts_join_only_if_they_agree_on_what_is_tensor_wide(format, tensor):
    first, second = (weight_of(format, (8, 64), seed=seed) for seed in (0, 1))
    with pytest.raises(ContractError, match=f"`{tensor}` for all its rows"):
        concatenate([first, second])
    agreeing = PackedWeight(format, "CHECKPOINT", (8, 64), {**second.tensors, tensor: first.tensors[tensor]})
    np.testing.assert_array_equal(
        concatenate([first, agreeing]).decode(), np.vstack([first.decode(), agreeing.decode()])
    )
