"""Honest pieces that the faults in C are built from, and their usual arguments."""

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

MATVEC = 'layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in"]'
DECODE = 'layout = "ROW_MAJOR"\narguments = ["w", "y", "elements"]'
QUANTIZE = 'arguments = ["x", "y", "elements"]'
