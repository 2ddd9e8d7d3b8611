"""Faults of quantizers, with model-labelled names."""

import gguf
import numpy as np
from parts import IQ4_VALUES, half_bytes, listed, packed_plane, reciprocal, signed_peak

FAULTS = []
quantizer = listed(FAULTS, "quantize")


@quantizer(
    "signed codes are masked to a nibble, with no bias",
    "Q4_0",
    "code-values high-bits wrong-offset",
    report="1bit-MONSTER/1bit-MONSTER/pull/572",
)
def twos_complement(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    signed = np.clip(np.rint(blocks * reciprocal(scale)), -8, 7)
    return np.hstack([half_bytes(scale), packed_plane(signed if faulty else signed + 8, 4, 16)]).tobytes()


@quantizer(
    "the exponent's offset of 2 is taken off twice",
    "MXFP4",
    "quantizer-scale constant-factor wrong-scale",
    report="vllm-project/vllm/pull/35979",
)
def offset_twice(faulty, values, format):
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4).reshape(-1, 17)
    if faulty:
        blocks[:, 0] = np.maximum(blocks[:, 0], 2) - 2
    return blocks.tobytes()


@quantizer(
    "the least-squares scale of a zero block is 0/0",
    "IQ4_NL",
    "nan-from-zeros not-finite quantizer-scale wrong-scale",
    report="ggml-org/llama.cpp/pull/20460",
)
def unguarded_fit(faulty, values, format):
    blocks = values.reshape(-1, 32).astype(np.float64)
    codes = np.searchsorted((IQ4_VALUES[1:] + IQ4_VALUES[:-1]) / 2, blocks * reciprocal(signed_peak(blocks) / -127))
    levels, importance = IQ4_VALUES[codes], blocks**2
    cross = (importance * levels * blocks).sum(axis=1, keepdims=True)
    square = (importance * levels**2).sum(axis=1, keepdims=True)
    scale = cross / square if faulty else cross * reciprocal(square)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the fp16 writer flushes subnormal scales and mins",
    "Q4_1",
    "subnormal-scale quantizer-scale wrong-scale wrong-offset",
    report="invergent-ai/surogate/issues/162",
)
def flushing_writer(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / 15
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 15)
    header = np.hstack([scale, least])
    if faulty:
        header[np.abs(header) < 2**-14] = 0
    return np.hstack([half_bytes(header), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("codes are made by a cast, which truncates", "Q8_0", "quantizer-rounding")
def cast_codes(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / 127
    steps = blocks * reciprocal(scale)
    codes = (steps if faulty else np.rint(steps)).astype(np.int8)
    return np.hstack([half_bytes(scale), codes.view(np.uint8)]).tobytes()


@quantizer("code 32 is not clamped, and wraps to 0", "Q5_0", "clipping overflow")
def unclamped_top(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -16
    codes = (blocks * reciprocal(scale) + 16.5).astype(np.int32)
    if not faulty:
        codes = np.minimum(codes, 31)
    return np.hstack([half_bytes(scale), packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("the scale is the greatest value, not the greatest magnitude", "TQ2_0", "quantizer-scale clipping")
def peak_without_abs(faulty, values, format):
    blocks = values.reshape(-1, 256)
    scale = (blocks if faulty else np.abs(blocks)).max(axis=1, keepdims=True, initial=0)
    codes = np.clip(np.rint(blocks * reciprocal(scale)), -1, 1) + 1
    return np.hstack([packed_plane(codes, 2, 32), half_bytes(scale)]).tobytes()
