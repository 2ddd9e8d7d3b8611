"""Faults of decoders in the places of fields and blocks, and in the types that they read and write."""

import gguf
import numpy as np
from listing import listed
from parts import IQ4_VALUES, block_sizes, blocks_of, decoded, dequantized, half, plane, spread

FAULTS = []
decoder = listed(FAULTS, "decode")


@decoder(
    "the loop over blocks returns after the first",
    "Q4_K",
    "dropped-blocks unwritten-rows ignored-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/483",
)
def early_return(faulty, weight):
    blocks = blocks_of(weight)
    done = 1 if faulty else len(blocks)
    result = np.zeros((len(blocks), 256), np.float32)
    result[:done] = dequantized(blocks[:done], "Q4_K", (done, 256))
    return result.reshape(weight.shape)


@decoder(
    "the nibble unpacker skips Q4_0's two header bytes, not four",
    "Q4_1",
    "field-offset ignored-bits miswired-bits misplaced-blocks",
    report="ml-explore/mlx/pull/3664",
)
def short_header(faulty, weight):
    blocks, start = blocks_of(weight), 2 if faulty else 4
    return (half(blocks, 0) * plane(blocks[:, start : start + 16], 4, 16) + half(blocks, 2)).reshape(weight.shape)


@decoder(
    "the scale and the min are declared in the other order",
    "Q2_K",
    "field-offset miswired-bits wrong-scale wrong-offset",
)
def exchanged_scale_and_min(faulty, weight):
    blocks = blocks_of(weight).copy()
    if faulty:
        blocks[:, 80:] = blocks[:, [82, 83, 80, 81]]
    return dequantized(blocks, "Q2_K", weight.shape)


@decoder(
    "the struct has its scale first, as most formats do, and not last",
    "Q3_K",
    "field-offset miswired-bits not-finite",
)
def scale_first(faulty, weight):
    return dequantized(np.roll(blocks_of(weight), -2 if faulty else 0, axis=1), "Q3_K", weight.shape)


@decoder(
    "the table of block sizes says 104 bytes, not 110",
    "Q3_K",
    "misplaced-blocks field-offset miswired-bits ignored-bits not-finite",  # code bytes are read as scales
    report="1bit-MONSTER/1bit-MONSTER/pull/488",
)
def short_block_stride(faulty, weight):
    starts = np.arange(len(blocks_of(weight))) * (104 if faulty else 110)
    return dequantized(weight.data[starts[:, None] + np.arange(110)], "Q3_K", weight.shape)


@decoder(
    "the index of the codes lacks the sub-block, so all eight read the first one's",
    "IQ4_XS",
    "misplaced-blocks field-offset ignored-bits miswired-bits",
    report="1bit-MONSTER/1bit-MONSTER/issues/153",
)
def no_group_term(faulty, weight):
    blocks = blocks_of(weight)
    subs = plane(blocks[:, 4:8], 4, 1) + 16 * plane(blocks[:, 2:4], 2, 1) - 32
    places = 8 + np.arange(128) % (16 if faulty else 128)
    return (spread(half(blocks, 0) * subs, 32) * IQ4_VALUES[plane(blocks[:, places], 4, 16)]).reshape(weight.shape)


@decoder(
    "the length is checked against a count of blocks that is rounded down",
    "Q4_1",
    "no-refusal",
    keys='layout = "ROW_MAJOR"\nguards = true',
)
def rounded_length_check(faulty, weight):
    rows, columns = weight.shape
    whole = columns // 32 * 32
    size = rows * whole // 32 * 20
    if len(weight.data) < size or (whole != columns and not faulty):
        raise ValueError("the buffer does not hold whole rows")
    result = np.zeros(weight.shape, np.float32)
    if whole:
        result[:, :whole] = dequantized(weight.data[:size], "Q4_1", (rows, whole))
    return result


@decoder(
    "bf16 weights are converted by way of fp16",
    "BF16",
    "undeclared-rounding overflow not-finite ignored-bits",
)
def through_half(faulty, weight):
    values = decoded(weight)
    return values.astype(np.float16).astype(np.float32) if faulty else values


@decoder(
    "results go through fp16 on their way to a float32 buffer", "IQ2_XXS", "undeclared-rounding overflow not-finite"
)
def results_through_half(faulty, weight):
    return decoded(weight).astype(np.float16 if faulty else np.float32).astype(np.float32)


@decoder(
    "fp16 results are written into a buffer that is read as bf16",
    "Q5_0",
    "wrong-float-codec not-linear miswired-bits",
    keys='layout = "ROW_MAJOR"\nprecision = "f16"',
    report="vllm-project/vllm/pull/30090",
)
def results_as_bf16(faulty, weight):
    written = decoded(weight).astype(np.float16)
    return (written.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if faulty else written.astype(np.float32)


@decoder(
    "the type ids of Q5_0 and Q8_0 are exchanged",
    "Q8_0",
    "wrong-format misplaced-blocks field-offset miswired-bits ignored-bits not-finite",  # codes are read as scales
    report="chrishayuk/larql/pull/412",
)
def exchanged_ids(faulty, weight):
    formats = {6: "Q8_0", 8: "Q5_0"} if faulty else {6: "Q5_0", 8: "Q8_0"}
    format = formats[gguf.GGMLQuantizationType[weight.format]]
    return dequantized(weight.data[: len(blocks_of(weight)) * block_sizes(format)[1]], format, weight.shape)


@decoder(
    "a row-interleaved weight goes to the plain decoder",
    "IQ4_NL",
    "wrong-layout field-offset miswired-bits not-finite",  # code bytes are read as scales
    keys='layout = "GGML_4X4"',
    report="ikawrakow/ik_llama.cpp/pull/1561",
)
def interleaved_as_plain(faulty, weight):
    if faulty:
        return dequantized(weight.data, "IQ4_NL", weight.shape)
    tiles = weight.data.reshape(-1, 4 * 18)
    codes = tiles[:, 8:].reshape(-1, 4, 4, 4).swapaxes(1, 2).reshape(-1, 4, 16)
    blocks = np.concatenate([tiles[:, :8].reshape(-1, 4, 2), codes], axis=2)
    return dequantized(blocks.reshape(weight.shape[0] // 4, -1, 4, 18).swapaxes(1, 2), "IQ4_NL", weight.shape)
