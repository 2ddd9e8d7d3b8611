"""A sixth set of faults of functions in C, with model-labelled names, the most specific first."""

from fault import FieldFault
from faults_c import PRELUDE
from faults_fourth_c import MATVEC, Q8_0_ROW

WHOLE_TILE_STORE = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in, long batch) {
    for (long first = 0; first < batch; first += 8)
        for (long o = 0; o < out; o++) {
            float tile[8] = {0};
            long valid = batch - first < 8 ? batch - first : 8;
            for (long n = 0; n < valid; n++) tile[n] = row_sum(w + o * (in / 32 * 34), x + (first + n) * in, in);
#if FAULT
            valid = 8;
#endif
            for (long n = 0; n < valid; n++) y[(first + n) * out + o] = tile[n];
        }
}
"""

FLOORED_STEPS = """
void subject(const float *w, const float *x, float *y, long out, long in) {
#if FAULT
    long steps = in / 16;
#else
    long steps = (in + 15) / 16;
#endif
    for (long o = 0; o < out; o++, w += in) {
        double sum = 0;
        for (long step = 0; step < steps; step++)
            for (long i = step * 16; i < step * 16 + 16 && i < in; i++) sum += (double)w[i] * x[i];
        y[o] = sum;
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

NARROW_SHIFT = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 128; b++, w += 18) {
            uint64_t words[2];
            memcpy(words, w + 2, 16);
            double part = 0;
            for (int i = 0; i < 128; i++) {
#if FAULT
                uint64_t mask = 1u << (i & 31); /* what x86 makes of 1u << i % 64 */
#else
                uint64_t mask = 1ull << i % 64;
#endif
                part += words[i / 64] & mask ? x[b * 128 + i] : -x[b * 128 + i];
            }
            sum += part * half(w);
        }
        y[o] = sum;
    }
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

DECODE = 'layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]'

FAULTS = [
    FieldFault(
        "the batch's last tile is stored whole, with the rows that it lacks",
        "matmul",
        "Q8_0",
        ("out-of-bounds", "ragged-edge"),
        c_source=PRELUDE + Q8_0_ROW + WHOLE_TILE_STORE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch"]',
        report="https://github.com/microsoft/onnxruntime/pull/32527",
    ),
    FieldFault(
        "a row's count of steps of 16 is rounded down",
        "matmul",
        "F32",
        ("dropped-blocks", "ragged-edge"),
        c_source=PRELUDE + FLOORED_STEPS,
        keys=MATVEC,
        report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/301",
    ),
    FieldFault(
        "the upper weight of a word is not masked, and keeps the lower one in its mantissa",
        "decode",
        "BF16",
        ("miswired-bits",),
        c_source=PRELUDE + UNMASKED_PAIR,
        keys=DECODE,
    ),
    FieldFault(
        "the mask for a 64-bit word of signs is shifted in 32 bits",
        "matmul",
        "Q1_0",
        ("ignored-bits", "miswired-bits", "misplaced-blocks"),
        c_source=PRELUDE + NARROW_SHIFT,
        keys=MATVEC,
    ),
    FieldFault(
        "a block's address is kept in 32-bit words, so every second block is read two bytes early",
        "decode",
        "Q4_0",
        ("field-offset", "misplaced-blocks", "miswired-bits", "ignored-bits", "not-finite"),
        c_source=PRELUDE + ROUNDED_ADDRESS,
        keys=DECODE,
    ),
    FieldFault(
        "the peak is not cleared between blocks, so a block gets the greatest scale so far",
        "quantize",
        "Q2_0",
        ("quantizer-scale", "wrong-scale"),
        c_source=PRELUDE + CARRIED_PEAK,
        keys='arguments = ["x", "y", "elements"]',
    ),
]
