"""A third set of faults of quantizers and GGUF loaders, with model-labelled names."""

import gguf
import numpy as np
from faults_more_files import Header
from parts import block_sizes, half_bytes, listed, packed_plane, reciprocal, signed_peak, spread

FAULTS = []
quantizer = listed(FAULTS, "quantize")
loader = listed(FAULTS, "load")


def as_stored(column):
    return column.astype(np.float16).astype(np.float32)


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
    "the scale is kept from zero by fp16's epsilon, not by its least number",
    "Q8_0",
    "quantizer-scale wrong-scale subnormal-scale undeclared-rounding",
    report="pytorch/ao/pull/4534",
)
def epsilon_floor(faulty, values, format):
    blocks, limits = values.reshape(-1, 32), np.finfo(np.float16)
    floor = np.float32(limits.eps if faulty else limits.smallest_subnormal)
    scale = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, floor)
    return np.hstack([half_bytes(scale), np.rint(blocks / scale).astype(np.int8).view(np.uint8)]).tobytes()


@quantizer(
    "the top two bits of the last four sub-scales and sub-mins are never packed",
    "Q5_K",
    "quantizer-scale sub-scales wrong-scale wrong-offset",
)
def unpacked_top_bits(faulty, values, format):
    runs = values.reshape(-1, 8, 32)
    depths = -runs.min(axis=2, initial=0)
    steps = (runs.max(axis=2) + depths) / 31
    scale, least = (part.max(axis=1, keepdims=True) / 63 for part in (steps, depths))
    subs, mins = np.rint(steps * reciprocal(scale)), np.rint(depths * reciprocal(least))
    steps, depths = as_stored(scale) * subs, as_stored(least) * mins
    lifted = runs.reshape(-1, 256) + spread(depths, 32)
    codes = np.clip(np.rint(lifted * spread(reciprocal(steps), 32)), 0, 31).astype(np.uint8)
    subs, mins = subs.astype(np.uint8), mins.astype(np.uint8)
    firsts = [part[:, :4] | (0 if faulty else part[:, 4:] >> 4 << 6) for part in (subs, mins)]
    pairs = [*firsts, subs[:, 4:] & 15 | mins[:, 4:] << 4]
    planes = [packed_plane(codes >> 4, 1, 32), packed_plane(codes, 4, 32)]
    return np.hstack([half_bytes(scale), half_bytes(least), *pairs, *planes]).tobytes()


@quantizer("the scale spans the greatest magnitude, not the range", "Q4_1", "quantizer-scale wrong-scale clipping")
def peak_for_range(faulty, values, format):
    blocks = values.reshape(-1, 32)
    least = blocks.min(axis=1, keepdims=True)
    scale = (np.abs(blocks) if faulty else blocks - least).max(axis=1, keepdims=True) / 15
    codes = np.clip(np.rint((blocks - least) * reciprocal(scale)), 0, 15)
    return np.hstack([half_bytes(scale), half_bytes(least), packed_plane(codes, 4, 16)]).tobytes()


class FlatHeader(Header):
    """A header whose reader takes an array inside an array to be of no size."""

    def skip(self, kind, sizes):
        if kind != gguf.GGUFValueType.ARRAY:
            super().skip(kind, sizes)
            return
        item, count = self.number("I"), self.number("Q")
        if item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                self.string()
        else:
            self.end += count * sizes.get(item, 0)


@loader(
    "an array of arrays is skipped as if it were empty",
    "Q4_0",
    "metadata",
    report="gittensor-ai-lab/sparkinfer/issues/5",
)
def unskipped_nesting(faulty, path, name):
    return (FlatHeader if faulty else Header)(path).tensor(name)


@loader(
    "tensors are read one after another, with no regard to their offsets",
    "IQ4_NL",
    "file-offset not-finite",  # code bytes are read as scales
)
def back_to_back(faulty, path, name):
    header, end = Header(path), 0
    if faulty:
        for each, (shape, format, _) in header.tensors.items():
            header.tensors[each] = shape, format, end
            elements, size = block_sizes(format)
            end += int(np.prod(shape)) // elements * size
    return header.tensor(name)
