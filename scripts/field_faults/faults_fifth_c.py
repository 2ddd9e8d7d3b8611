"""A fifth set of faults of functions in C, with model-labelled names, the most specific first."""

from fault import FieldFault
from faults_c import PRELUDE
from faults_fourth_c import MATVEC, Q8_0_ROW

IGNORED_STRIDE = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in, long batch, long x_stride) {
#if FAULT
    x_stride = in;
#endif
    for (long n = 0; n < batch; n++)
        for (long o = 0; o < out; o++) y[n * out + o] = row_sum(w + o * (in / 32 * 34), x + n * x_stride, in);
}
"""

LOOSE_ROW_GUARD = """
static float row_sum(const uint8_t *w, const float *x, long in) {
    double sum = 0;
    for (long b = 0; b < in / 256; b++, w += 84, x += 256)
        for (int i = 0; i < 256; i++) {
            int code = w[16 + i / 128 * 32 + i % 32] >> i % 128 / 32 * 2 & 3, pair = w[i / 16];
            sum += ((double)half(w + 80) * (pair & 15) * code - (double)half(w + 82) * (pair >> 4)) * x[i];
        }
    return sum;
}

void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    for (long o = 0; o < (out + 1) / 2 * 2; o++) {
#if FAULT
        if (o > out) continue;
#else
        if (o >= out) continue;
#endif
        y[o] = row_sum(w + o * (in / 256 * 84), x, in);
    }
}
"""

SHORT_CLEAR = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
#if FAULT
    memset(y, 0, out);
#else
    memset(y, 0, out * sizeof *y);
#endif
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long i = 0; i < in; i++) {
            const uint8_t *block = w + (o * in + i) / 32 * 20;
            int code = block[4 + i % 16] >> i % 32 / 16 * 4 & 15;
            sum += ((double)half(block) * code + half(block + 2)) * x[i];
        }
        y[o] += sum;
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

FAULTS = [
    FieldFault(
        "x is taken to be packed, whatever its stride",
        "matmul",
        "Q8_0",
        ("out-of-bounds", "batch-rows", "reads-past-end", "not-finite", "activation-values", "misplaced-blocks"),
        c_source=PRELUDE + Q8_0_ROW + IGNORED_STRIDE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch", "x_stride"]',
        report="https://github.com/jundot/omlx/pull/3275",
    ),
    FieldFault(
        "the guard on a row's index lets one row too many through",
        "matmul",
        "Q2_K",
        ("out-of-bounds", "ragged-edge"),
        c_source=PRELUDE + LOOSE_ROW_GUARD,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/25690",
    ),
    FieldFault(
        "the output is cleared by a count of floats, which memset takes for bytes",
        "matmul",
        "Q4_1",
        ("accumulates", "unwritten-memory", "not-finite"),
        c_source=PRELUDE + SHORT_CLEAR,
        keys=MATVEC,
    ),
    FieldFault(
        "the low nibble's mask lacks its brackets, so the bias is taken off the mask",
        "decode",
        "Q4_0",
        ("ignored-bits", "miswired-bits", "high-bits", "wrong-offset"),
        c_source=PRELUDE + LOOSE_MASK,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]',
    ),
    FieldFault(
        "the index of a source block is kept in 16 bits",
        "convert",
        "Q5_0",
        ("misplaced-blocks", "misplaced-rows"),
        c_source=PRELUDE + NARROW_PLACE,
        keys='layout = "INPUT_BLOCK_MAJOR"\narguments = ["w", "y", "out", "blocks"]',
    ),
    FieldFault(
        "the byte that two codes are packed into is not cleared between pairs",
        "quantize",
        "IQ4_NL",
        ("accumulates", "miswired-bits"),
        c_source=PRELUDE + CARRIED_BYTE,
        keys='arguments = ["x", "y", "elements"]',
        report="https://github.com/bitsandbytes-foundation/bitsandbytes/pull/1721",
    ),
]
