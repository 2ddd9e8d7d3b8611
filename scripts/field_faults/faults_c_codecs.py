"""Faults of decoders, converters and quantizers in C."""

from c_parts import DECODE, PRELUDE, QUANTIZE
from listing import in_c

WHOLE_GROUPS = """
void subject(const uint8_t *w, float *y, long elements) {
    for (long group = 0; group < (elements + 255) / 256; group++)
        for (long b = 4 * group; b < 4 * group + 4; b++) {
#if !FAULT
            if (64 * b >= elements) return;
#endif
            const uint8_t *block = w + 18 * b;
            float d = half(block);
            for (int i = 0; i < 64; i++) y[64 * b + i] = d * ((block[2 + i / 4] >> 2 * (i % 4) & 3) - 1);
        }
}
"""

WIDE_COPIES = """
void subject(const uint8_t *w, uint8_t *y, long out, long blocks) {
#if FAULT
    const size_t copied = 8;
#else
    const size_t copied = 4;
#endif
    for (long o = 0; o < out; o += 4)
        for (long b = 0; b < blocks; b++, y += 4 * 34) {
            const uint8_t *first = w + (o * blocks + b) * 34;
            for (int r = 0; r < 4; r++) memcpy(y + 2 * r, first + r * blocks * 34, 2);
            for (int i = 0; i < 32; i++) memcpy(y + 8 + 4 * i, first + i % 4 * blocks * 34 + 2 + i / 4 * 4, copied);
        }
}
"""

INTEGER_ABS = """
void subject(const float *x, uint8_t *y, long elements) {
    for (long b = 0; b < elements / 32; b++, x += 32, y += 34) {
        float peak = 0;
#if FAULT
        for (int i = 0; i < 32; i++) peak = fmaxf(peak, abs(x[i]));
#else
        for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(x[i]));
#endif
        _Float16 scale = peak / 127;
        memcpy(y, &scale, 2);
        for (int i = 0; i < 32; i++) y[2 + i] = peak ? lrintf(fmaxf(-127, fminf(127, x[i] / peak * 127))) : 0;
    }
}
"""

PLAIN_CHAR = """
#if FAULT
typedef unsigned char code;
#else
typedef signed char code;
#endif
void subject(const uint8_t *w, float *y, long elements) {
    for (long b = 0; b < elements / 32; b++, w += 34)
        for (int i = 0; i < 32; i++) *y++ = half(w) * ((const code *)w)[2 + i];
}
"""

PADDED_STRUCT = """
typedef struct
#if !FAULT
__attribute__((packed))
#endif
{
    uint16_t d;
    uint32_t qh;
    uint8_t qs[16];
} block;

void subject(const uint8_t *w, float *y, long elements) {
    for (long b = 0; b < elements / 32; b++, w += 22) {
        block it = {0};
        memcpy(&it, w, 22);
        for (int i = 0; i < 32; i++) {
            int code = (it.qs[i % 16] >> i / 16 * 4 & 15) | (it.qh >> i & 1) << 4;
            *y++ = half(w) * (code - 16);
        }
    }
}
"""

CARRIED_HIGH_BITS = """
void subject(const float *x, uint8_t *y, long elements) {
    uint32_t high = 0;
    for (long b = 0; b < elements / 32; b++, x += 32, y += 22) {
#if !FAULT
        high = 0;
#endif
        float peak = 0;
        for (int i = 0; i < 32; i++) if (__builtin_fabsf(x[i]) > __builtin_fabsf(peak)) peak = x[i];
        float scale = peak / -16, inverse = scale ? 1 / scale : 0;
        _Float16 stored = scale;
        memcpy(y, &stored, 2);
        memset(y + 6, 0, 16);
        for (int i = 0; i < 32; i++) {
            uint32_t code = x[i] * inverse + 16.5f;
            if (code > 31) code = 31;
            y[6 + i % 16] |= (code & 15) << i / 16 * 4;
            high |= code >> 4 << i;
        }
        memcpy(y + 2, &high, 4);
    }
}
"""

LOOSE_MASK = """
void subject(const uint8_t *w, float *y, long elements) {
    for (long b = 0; b < elements / 32; b++, w += 18, y += 32)
        for (int i = 0; i < 16; i++) {
#if FAULT
            y[i] = half(w) * (w[2 + i] & 15 - 8);
#else
            y[i] = half(w) * ((w[2 + i] & 15) - 8);
#endif
            y[i + 16] = half(w) * ((w[2 + i] >> 4) - 8);
        }
}
"""

NARROW_PLACE = """
#if FAULT
typedef uint16_t place;
#else
typedef long place;
#endif
void subject(const uint8_t *w, uint8_t *y, long out, long blocks) {
    for (long b = 0; b < blocks; b++)
        for (long o = 0; o < out; o++, y += 22) {
            place source = o * blocks + b;
            memcpy(y, w + source * 22L, 22);
        }
}
"""

CARRIED_BYTE = """
static const float VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

static int nearest(float value) {
    int code = 0;
    while (code < 15 && 2 * value > VALUES[code] + VALUES[code + 1]) code++;
    return code;
}

void subject(const float *x, uint8_t *y, long elements) {
    for (long b = 0; b < elements / 32; b++, x += 32, y += 18) {
        float peak = 0;
        for (int i = 0; i < 32; i++) if (__builtin_fabsf(x[i]) > __builtin_fabsf(peak)) peak = x[i];
        _Float16 stored = peak / -127;
        memcpy(y, &stored, 2);
        float inverse = half(y) ? 1 / half(y) : 0;
        uint8_t pair = 0;
        for (int i = 0; i < 16; i++) {
#if !FAULT
            pair = 0;
#endif
            pair |= nearest(x[i] * inverse);
            pair |= nearest(x[i + 16] * inverse) << 4;
            y[2 + i] = pair;
        }
    }
}
"""

UNMASKED_PAIR = """
static float widened(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

void subject(const uint16_t *w, float *y, long elements) {
    long i = 0;
    for (; i + 1 < elements; i += 2) {
        uint32_t pair;
        memcpy(&pair, w + i, 4);
        y[i] = widened(pair << 16);
#if FAULT
        y[i + 1] = widened(pair);
#else
        y[i + 1] = widened(pair & 0xFFFF0000);
#endif
    }
    if (i < elements) y[i] = widened((uint32_t)w[i] << 16);
}
"""

ROUNDED_ADDRESS = """
void subject(const uint8_t *w, float *y, long elements) {
    for (long b = 0; b < elements / 32; b++, y += 32) {
#if FAULT
        const uint8_t *block = w + b * 18 / 4 * 4;
#else
        const uint8_t *block = w + b * 18;
#endif
        for (int i = 0; i < 32; i++) y[i] = half(block) * (nibble(block + 2, i) - 8);
    }
}
"""

CARRIED_PEAK = """
void subject(const float *x, uint8_t *y, long elements) {
    float peak = 0;
    for (long b = 0; b < elements / 64; b++, x += 64, y += 18) {
#if !FAULT
        peak = 0;
#endif
        for (int i = 0; i < 64; i++) peak = fmaxf(peak, fabsf(x[i]));
        _Float16 stored = peak;
        memcpy(y, &stored, 2);
        memset(y + 2, 0, 16);
        for (int i = 0; i < 64; i++) y[2 + i / 4] |= ((peak ? lrintf(x[i] / peak) : 0) + 1) << i % 4 * 2;
    }
}
"""

FAULTS = [
    in_c(
        "a decoder writes whole groups of 256 elements",
        "decode",
        "Q2_0",
        "out-of-bounds",
        PRELUDE + WHOLE_GROUPS,
        keys=DECODE,
    ),
    in_c(
        "a repacker copies 8 bytes at a time for an interleave of 4",
        "convert",
        "Q8_0",
        "out-of-bounds",
        PRELUDE + WIDE_COPIES,
        keys='layout = "GGML_4X4"\narguments = ["w", "y", "out", "blocks"]',
        report="ggml-org/llama.cpp/pull/19575",
    ),
    in_c(
        "a quantizer finds its peak with the abs of integers",
        "quantize",
        "Q8_0",
        "quantizer-scale wrong-scale clipping",
        PRELUDE + INTEGER_ABS,
        keys=QUANTIZE,
    ),
    in_c(
        "codes are plain char, on a target where that is unsigned",
        "decode",
        "Q8_0",
        "code-values miswired-bits",
        PRELUDE + PLAIN_CHAR,
        keys=DECODE,
    ),
    in_c(
        "the fifth bits are a uint32 in a struct, which pads it to byte 4",
        "decode",
        "Q5_0",
        "field-offset miswired-bits ignored-bits",
        PRELUDE + PADDED_STRUCT,
        keys=DECODE,
    ),
    in_c(
        "the word of fifth bits is cleared once, not for each block",
        "quantize",
        "Q5_0",
        "high-bits accumulates",
        PRELUDE + CARRIED_HIGH_BITS,
        keys=QUANTIZE,
    ),
    in_c(
        "the low nibble's mask lacks its brackets, so the bias is taken off the mask",
        "decode",
        "Q4_0",
        "ignored-bits miswired-bits high-bits wrong-offset",
        PRELUDE + LOOSE_MASK,
        keys=DECODE,
    ),
    in_c(
        "the index of a source block is kept in 16 bits",
        "convert",
        "Q5_0",
        "misplaced-blocks misplaced-rows",
        PRELUDE + NARROW_PLACE,
        keys='layout = "INPUT_BLOCK_MAJOR"\narguments = ["w", "y", "out", "blocks"]',
    ),
    in_c(
        "the byte that two codes are packed into is not cleared between pairs",
        "quantize",
        "IQ4_NL",
        "accumulates miswired-bits",
        PRELUDE + CARRIED_BYTE,
        keys=QUANTIZE,
        report="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1721",
    ),
    in_c(
        "the upper weight of a word is not masked, and keeps the lower one in its mantissa",
        "decode",
        "BF16",
        "miswired-bits",
        PRELUDE + UNMASKED_PAIR,
        keys=DECODE,
    ),
    in_c(
        "a block's address is kept in 32-bit words, so every second block is read two bytes early",
        "decode",
        "Q4_0",
        "field-offset misplaced-blocks miswired-bits ignored-bits not-finite",
        PRELUDE + ROUNDED_ADDRESS,
        keys=DECODE,
    ),
    in_c(
        "the peak is not cleared between blocks, so a block gets the greatest scale so far",
        "quantize",
        "Q2_0",
        "quantizer-scale wrong-scale",
        PRELUDE + CARRIED_PEAK,
        keys=QUANTIZE,
    ),
]
