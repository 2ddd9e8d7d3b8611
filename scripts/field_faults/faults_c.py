"""Faults of kernels and decoders in C, with model-labelled names."""

from fault import FieldFault

PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static float half(const uint8_t *at) {
    _Float16 value;
    memcpy(&value, at, 2);
    return value;
}

/* Rounds 32 activations to int8, and returns their scale. */
static float quantize(const float *x, int8_t *codes) {
    float peak = 0;
    for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(x[i]));
    for (int i = 0; i < 32; i++) codes[i] = peak ? lrintf(x[i] / peak * 127) : 0;
    return peak / 127;
}

static int nibble(const uint8_t *qs, int i) { return i < 16 ? qs[i] & 15 : qs[i - 16] >> 4; }
"""
MATVEC = 'layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in"]'

SATURATED_PAIRS = """
static const int8_t values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    int8_t *codes = malloc(in);
    float *scales = malloc(in / 32 * sizeof(float));
    for (long b = 0; b < in / 32; b++) scales[b] = quantize(x + 32 * b, codes + 32 * b);
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 18) {
            const int8_t *q = codes + 32 * b;
            int dot = 0;
            for (int i = 0; i < 32; i += 2) {
                int pair = (values[nibble(w + 2, i)] + 128) * q[i] + (values[nibble(w + 2, i + 1)] + 128) * q[i + 1];
#if FAULT
                pair = pair > INT16_MAX ? INT16_MAX : pair < INT16_MIN ? INT16_MIN : pair;
#endif
                dot += pair - 128 * (q[i] + q[i + 1]);
            }
            sum += (double)half(w) * scales[b] * dot;
        }
        y[o] = sum;
    }
    free(codes);
    free(scales);
}
"""

ODD_BLOCK_OVERRUN = """
static double block_dot(const uint8_t *block, const float *x) {
    float d = half(block), m = half(block + 2);
    double sum = 0;
    for (int i = 0; i < 32; i++) sum += (double)(d * nibble(block + 4, i) + m) * x[i];
    return sum;
}

void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    long blocks = in / 32;
    for (long o = 0; o < out; o++) {
        const uint8_t *row = w + o * blocks * 20;
        double sum = 0;
        for (long b = 0; b < blocks; b += 2) {
            sum += block_dot(row + b * 20, x + b * 32);
#if !FAULT
            if (b + 1 == blocks) break;
#endif
            sum += block_dot(row + (b + 1) * 20, x + (b + 1) * 32);
        }
        y[o] = sum;
    }
}
"""

UNSIGNED_ACTIVATIONS = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    int8_t *codes = malloc(in);
    float *scales = malloc(in / 32 * sizeof(float));
    for (long b = 0; b < in / 32; b++) scales[b] = quantize(x + 32 * b, codes + 32 * b);
#if FAULT
    const uint8_t *q = (const uint8_t *)codes;
#else
    const int8_t *q = codes;
#endif
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 34) {
            int dot = 0;
            for (int i = 0; i < 32; i++) dot += q[32 * b + i] * (int8_t)w[2 + i];
            sum += (double)half(w) * scales[b] * dot;
        }
        y[o] = sum;
    }
    free(codes);
    free(scales);
}
"""

UNCLEARED_OUTPUT = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
#if !FAULT
    memset(y, 0, out * sizeof(float));
#endif
    for (long b = 0; b < in / 128; b++)
        for (long o = 0; o < out; o++, w += 18) {
            double dot = 0;
            for (int i = 0; i < 128; i++) dot += (2 * (w[2 + i / 8] >> i % 8 & 1) - 1) * x[128 * b + i];
            y[o] += half(w) * dot;
        }
}
"""

SIGNED_IN_PLACE = """
void subject(uint8_t *w, const float *x, float *y, long out, long in) {
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 18) {
#if FAULT
            uint8_t *qs = w + 2;
#else
            uint8_t qs[16];
#endif
            for (int i = 0; i < 16; i++) qs[i] = w[2 + i] ^ 0x88;
            double dot = 0;
            for (int i = 0; i < 32; i++) dot += (double)((int8_t)(nibble(qs, i) << 4) >> 4) * x[32 * b + i];
            sum += half(w) * dot;
        }
        y[o] = sum;
    }
}
"""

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

FAULTS = [
    FieldFault(
        "biased codes times int8 saturate in pairs of int16",
        "matmul",
        "IQ4_NL",
        ("overflow",),
        c_source=PRELUDE + SATURATED_PAIRS,
        keys=MATVEC,
        report="ikawrakow/ik_llama.cpp/pull/427",
    ),
    FieldFault(
        "a loop over pairs of blocks runs past an odd row",
        "matmul",
        "Q4_1",
        ("reads-past-end", "not-finite", "not-linear"),
        c_source=PRELUDE + ODD_BLOCK_OVERRUN,
        keys=MATVEC,
        report="ggml-org/llama.cpp/pull/8549",
    ),
    FieldFault(
        "signed activations are the unsigned operand of the dot instruction",
        "matmul",
        "Q8_0",
        ("activation-values", "not-linear"),
        c_source=PRELUDE + UNSIGNED_ACTIVATIONS,
        keys=MATVEC,
        report="ashvardanian/NumKong/issues/91",
    ),
    FieldFault(
        "a kernel that goes by block columns does not clear its output",
        "matmul",
        "Q1_0",
        ("accumulates", "unwritten-memory", "not-linear", "not-finite"),
        c_source=PRELUDE + UNCLEARED_OUTPUT,
        keys=MATVEC.replace("ROW_MAJOR", "INPUT_BLOCK_MAJOR"),
    ),
    FieldFault(
        "nibbles are made signed in the caller's buffer",
        "matmul",
        "Q4_0",
        ("changed-by-use", "out-of-bounds"),
        c_source=PRELUDE + SIGNED_IN_PLACE,
        keys=MATVEC,
    ),
    FieldFault(
        "a decoder writes whole groups of 256 elements",
        "decode",
        "Q2_0",
        ("out-of-bounds",),
        c_source=PRELUDE + WHOLE_GROUPS,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]',
    ),
]
