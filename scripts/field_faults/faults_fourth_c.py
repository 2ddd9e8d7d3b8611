"""A fourth set of faults of functions in C, with model-labelled names, the most specific first."""

from fault import FieldFault
from faults_c import PRELUDE

MATVEC = 'layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in"]'

Q8_0_ROW = """
static float row_sum(const uint8_t *w, const float *x, long in) {
    double sum = 0;
    for (long b = 0; b < in / 32; b++, w += 34, x += 32) {
        double part = 0;
        for (int i = 0; i < 32; i++) part += (double)(int8_t)w[2 + i] * x[i];
        sum += part * half(w);
    }
    return sum;
}
"""

ODD_SHARE = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    long share = (out + 1) / 2, row_bytes = in / 32 * 34;
    for (long first = 0; first < out; first += share) {
        long end = first + share < out ? first + share : out;
#if FAULT
        int step = out % 2 ? 1 : 2;
#else
        int step = (end - first) % 2 ? 1 : 2;
#endif
        for (long o = first; o < end; o += step)
            for (int r = 0; r < step; r++) y[o + r] = row_sum(w + (o + r) * row_bytes, x, in);
    }
}
"""

ZERO_BETA = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    volatile float beta = 0;
    for (long o = 0; o < out; o++) {
        float sum = row_sum(w + o * (in / 32 * 34), x, in);
#if FAULT
        y[o] = sum + beta * y[o];
#else
        y[o] = beta ? sum + beta * y[o] : sum;
#endif
    }
}
"""

UNPADDED_WEIGHT = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    long blocks = in / 32, padded = (blocks + 7) / 8 * 8;
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < padded; b++) {
#if !FAULT
            if (o * blocks + b >= out * blocks) break;
#endif
            const uint8_t *block = w + (o * blocks + b) * 18;
            double part = 0;
            for (int i = 0; i < 32; i++)
                part += ((block[2 + i % 16] >> i / 16 * 4 & 15) - 8.0) * (b < blocks ? x[b * 32 + i] : 0);
            sum += part * half(block);
        }
        y[o] = sum;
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

FAULTS = [
    FieldFault(
        "rows go in pairs if their total is even, though a thread's share is odd",
        "matmul",
        "Q8_0",
        ("out-of-bounds",),
        c_source=PRELUDE + Q8_0_ROW + ODD_SHARE,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/10561",
    ),
    FieldFault(
        "a beta of zero still multiplies what the output held",
        "matmul",
        "Q8_0",
        ("unwritten-memory", "accumulates", "not-finite"),
        c_source=PRELUDE + Q8_0_ROW + ZERO_BETA,
        keys=MATVEC,
    ),
    FieldFault(
        "x is padded with zeros to 256, and the weight's last row is not padded",
        "matmul",
        "Q4_0",
        ("reads-past-end", "ragged-edge", "not-finite"),
        c_source=PRELUDE + UNPADDED_WEIGHT,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/2144",
    ),
    FieldFault(
        "codes are plain char, on a target where that is unsigned",
        "decode",
        "Q8_0",
        ("code-values", "miswired-bits"),
        c_source=PRELUDE + PLAIN_CHAR,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]',
    ),
    FieldFault(
        "the fifth bits are a uint32 in a struct, which pads it to byte 4",
        "decode",
        "Q5_0",
        ("field-offset", "miswired-bits", "ignored-bits"),
        c_source=PRELUDE + PADDED_STRUCT,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]',
    ),
    FieldFault(
        "the word of fifth bits is cleared once, not for each block",
        "quantize",
        "Q5_0",
        ("high-bits", "accumulates"),
        c_source=PRELUDE + CARRIED_HIGH_BITS,
        keys='arguments = ["x", "y", "elements"]',
    ),
]
