"""Faults of quantizers in rounding and packing codes, and in handling their input."""

import gguf
import numpy as np
from listing import listed
from parts import IQ4_VALUES, half, half_bytes, nearest_entries, packed_plane, reciprocal, signed_peak, spread

FAULTS = []
quantizer = listed(FAULTS, "quantize")


@quantizer("the min is taken off in the caller's array", "Q4_1", "altered-input")
def shifted_in_place(faulty, values, format):
    blocks = (values if faulty else values.copy()).reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    blocks -= least
    scale = blocks.max(axis=1, keepdims=True) / 15
    codes = np.rint(blocks * reciprocal(scale))
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("code 32 is not clamped, and wraps to 0", "Q5_0", "clipping overflow")
def unclamped_top(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -16
    codes = (blocks * reciprocal(scale) + 16.5).astype(np.int32)
    if not faulty:
        codes = np.minimum(codes, 31)
    return np.hstack([half_bytes(scale), packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "signed codes are clamped to a nibble's range before the bias is added",
    "Q4_0",
    "clipping",
    report="1bit-MONSTER/1bit-MONSTER/issues/704",
)
def clamped_before_bias(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    signed = np.clip(np.rint(blocks * reciprocal(scale)), -8, 7)
    codes = np.clip(signed, 0, 15) + 8 if faulty else np.clip(signed + 8, 0, 15)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "the range is cut into 32 steps for 32 codes, and the top one is not clamped", "Q5_1", "clipping quantizer-scale"
)
def one_step_too_many(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (blocks.max(axis=1, keepdims=True) - least) / (32 if faulty else 31)
    codes = np.rint((blocks - least) * reciprocal(scale)).astype(np.uint8)
    planes = [packed_plane(codes >> 4, 1, 1), packed_plane(codes, 4, 16)]
    return np.hstack([half_bytes(scale), half_bytes(least), *planes]).tobytes()


@quantizer(
    "two-bit codes are packed 64 apart, over the whole block",
    "TQ2_0",
    "code-order miswired-bits misplaced-blocks",
    report="intel/auto-round/issues/602",
)
def whole_block_planes(faulty, values, format):
    blocks = values.reshape(-1, 256)
    scale = np.abs(blocks).max(axis=1, keepdims=True)
    codes = np.rint(blocks * reciprocal(scale)) + 1
    return np.hstack([packed_plane(codes, 2, 64 if faulty else 32), half_bytes(scale)]).tobytes()


@quantizer(
    "neighbouring elements share a byte",
    "Q4_0",
    "code-order miswired-bits",
    report="https://github.com/1bit-MONSTER/1bit-MONSTER/pull/572",
)
def packed_neighbours(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -8
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 8, 15)
    return np.hstack([half_bytes(scale), packed_plane(codes, 4, 1 if faulty else 16)]).tobytes()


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
    "the mask's bit is set for negative codes, as a sign would be", "Q3_K", "high-bits code-values miswired-bits"
)
def mask_as_sign(faulty, values, format):
    steps = (signed_peak(values.reshape(-1, 16)) / -4).reshape(-1, 16)
    stored = half_bytes(signed_peak(steps) / -31)
    scale = half(stored, 0)
    subs = np.clip(np.rint(steps * reciprocal(scale)), -32, 31)
    codes = np.clip(np.rint(values.reshape(-1, 256) * spread(reciprocal(scale * subs), 16)), -4, 3)
    subs = (subs + 32).astype(np.uint8)
    planes = [packed_plane(codes < 0 if faulty else codes >= 0, 1, 32), packed_plane(codes, 2, 32)]
    return np.hstack([*planes, packed_plane(subs, 4, 8), packed_plane(subs >> 4, 2, 4), stored]).tobytes()


@quantizer("the fifth bit is set for codes above 16, so 16 itself loses it", "Q5_0", "high-bits code-values")
def strict_fifth_bit(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / -16
    codes = np.minimum(np.rint(blocks * reciprocal(scale)) + 16, 31)
    fifth = codes > 16 if faulty else codes >= 16
    return np.hstack([half_bytes(scale), packed_plane(fifth, 1, 1), packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "each sub-block's nibbles get 16 bytes of their own",
    "Q5_K",
    "miswired-bits code-order",
    report="https://github.com/paiml/aprender/pull/3110",
)
def own_bytes(faulty, values, format):
    runs = values.reshape(-1, 8, 32)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 31
    header = np.hstack([half_bytes(each.max(axis=1, keepdims=True) / 63) for each in (steps, depths)])
    scale, least = half(header, 0), half(header, 2)
    scales = np.clip(np.rint(steps * reciprocal(scale)), 0, 63).astype(np.uint8)
    mins = np.clip(np.rint(depths * reciprocal(least)), 0, 63).astype(np.uint8)
    lifted = values.reshape(-1, 256) + spread(least * mins, 32)
    codes = np.clip(np.rint(lifted * spread(reciprocal(scale * scales), 32)), 0, 31).astype(np.uint8)
    pairs = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, mins)] + [scales[:, 4:] & 15 | mins[:, 4:] << 4]
    planes = [packed_plane(codes >> 4, 1, 32), packed_plane(codes, 4, 16 if faulty else 32)]
    return np.hstack([header, *pairs, *planes]).tobytes()


@quantizer(
    "the tensor is quantized as one flat run, so blocks straddle ragged rows",
    "Q5_0",
    "no-refusal",
    keys="guards = true",
    report="paiml/aprender/issues/370",
)
def flat_run(faulty, values, format):
    if not faulty and values.shape[1] % 32:
        raise ValueError("a row is not a whole number of blocks")
    flat = np.pad(values.reshape(-1), (0, -values.size % 32))
    return gguf.quantize(flat.reshape(-1, 32), gguf.GGMLQuantizationType.Q5_0).tobytes()


@quantizer("codes are made by a cast, which truncates", "Q8_0", "quantizer-rounding")
def cast_codes(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = np.abs(blocks).max(axis=1, keepdims=True) / 127
    steps = blocks * reciprocal(scale)
    codes = (steps if faulty else np.rint(steps)).astype(np.int8)
    return np.hstack([half_bytes(scale), codes.view(np.uint8)]).tobytes()


@quantizer(
    "a ballot over 16 lanes fills half of each 32-bit word of signs",
    "Q1_0",
    "quantizer-rounding",
    report="tetherto/qvac-fabric-llm.cpp/pull/115",
)
def narrow_ballot(faulty, values, format):
    blocks = values.reshape(-1, 128)
    signs = (blocks >= 0) & (np.arange(128) % 32 < (16 if faulty else 32))
    return np.hstack([half_bytes(np.abs(blocks).mean(axis=1, keepdims=True)), packed_plane(signs, 1, 1)]).tobytes()


@quantizer(
    "FP4's subnormal is encoded a binade too small",
    "MXFP4",
    "quantizer-rounding",
    report="tenstorrent/tt-metal/issues/51971",
)
def small_subnormals(faulty, values, format):
    blocks = values.reshape(-1, 32)
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    stored = np.where(peak > 0, np.clip(np.frexp(peak)[1] + 124, 2, 252), 2)
    sizes = np.abs(blocks) * 2.0 ** (127 - stored)
    normal = 2 + np.searchsorted([1.25, 1.75, 2.5, 3.5, 5], sizes)
    codes = np.where(sizes < 1, np.rint(sizes * (1 if faulty else 2)), normal) + 8 * (blocks < 0)
    return np.hstack([stored.astype(np.uint8), packed_plane(codes, 4, 16)]).tobytes()


@quantizer("the search of the table returns its lower bound, not the nearer entry", "IQ4_NL", "quantizer-rounding")
def lower_bound(faulty, values, format):
    blocks = values.reshape(-1, 32)
    stored = half_bytes(signed_peak(blocks) / -127)
    scaled = blocks * reciprocal(half(stored, 0))
    if faulty:
        codes = np.maximum(np.searchsorted(IQ4_VALUES, scaled, side="right") - 1, 0)
    else:
        codes = nearest_entries(IQ4_VALUES, scaled)
    return np.hstack([stored, packed_plane(codes, 4, 16)]).tobytes()


@quantizer(
    "five trits are scaled to a byte by a division that rounds down, not up",
    "TQ1_0",
    "quantizer-rounding reserved-code",
)
def floored_base_three(faulty, values, format):
    blocks = values.reshape(-1, 256)
    scale = np.abs(blocks).max(axis=1, keepdims=True)
    trits = np.rint(blocks * reciprocal(scale)).astype(np.int32) + 1
    fields = []
    for part, size in zip(np.split(trits, [160, 240], axis=1), (32, 16, 4), strict=True):
        digits = part.reshape(len(blocks), -1, size)
        numbers = (digits * np.array([81, 27, 9, 3, 1])[: digits.shape[1], None]).sum(axis=1)
        fields.append(((numbers * 256 + (0 if faulty else 242)) // 243).astype(np.uint8))
    return np.hstack([*fields, half_bytes(scale)]).tobytes()


@quantizer("the peak is mapped to -128, as Q4_0 maps it to -8", "Q8_0", "reserved-code")
def full_signed_range(faulty, values, format):
    blocks = values.reshape(-1, 32)
    scale = signed_peak(blocks) / (-128 if faulty else -127)
    codes = np.clip(np.rint(blocks * reciprocal(scale)), -128, 127).astype(np.int8)
    return np.hstack([half_bytes(scale), codes.view(np.uint8)]).tobytes()
