"""A third set of faults of kernels and quantizers in C, with model-labelled names."""

from fault import FieldFault
from faults_c import PRELUDE

MATVEC = 'layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in"]'

OFFSET_IN_BYTES = """
void subject(const uint8_t *w, const float *x, long x_byte_offset, float *y, long out, long in) {
#if FAULT
    x += x_byte_offset;
#else
    x += x_byte_offset / sizeof(float);
#endif
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long i = 0; i < in; i++, w += 2) sum += (double)half(w) * x[i];
        y[o] = sum;
    }
}
"""

CARRIED_SUMS = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    double sums[4] = {0};
    for (long first = 0; first < out; first += 4) {
#if !FAULT
        memset(sums, 0, sizeof(sums));
#endif
        for (int r = 0; r < 4 && first + r < out; r++) {
            for (long b = 0; b < in / 64; b++, w += 18) {
                double dot = 0;
                for (int i = 0; i < 64; i++) dot += (double)((w[2 + i / 4] >> 2 * (i % 4) & 3) - 1) * x[64 * b + i];
                sums[r] += half(w) * dot;
            }
            y[first + r] = sums[r];
        }
    }
}
"""

BORROWING_BIAS = """
/* Takes 8 from each of a word's four bytes. */
static uint32_t unbiased(uint32_t codes) {
#if FAULT
    return codes - 0x08080808;
#else
    return ((codes | 0x80808080) - 0x08080808) ^ 0x80808080;
#endif
}

void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 18) {
            double dot = 0;
            for (int i = 0; i < 32; i += 4) {
                uint32_t word;
                memcpy(&word, w + 2 + i % 16, 4);
                word = unbiased(word >> i / 16 * 4 & 0x0F0F0F0F);
                for (int k = 0; k < 4; k++) dot += (double)(int8_t)(word >> 8 * k) * x[32 * b + i + k];
            }
            sum += half(w) * dot;
        }
        y[o] = sum;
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

FAULTS = [
    FieldFault(
        "the activations' offset in bytes is added to a pointer to floats",
        "matmul",
        "F16",
        ("out-of-bounds", "reads-past-end", "not-finite", "activation-values", "misplaced-blocks"),
        c_source=PRELUDE + OFFSET_IN_BYTES,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "x_byte_offset", "y", "out", "in"]',
    ),
    FieldFault(
        "four accumulators are cleared once, not for each group of rows",
        "matmul",
        "Q2_0",
        ("accumulates", "miswired-bits", "not-linear"),
        c_source=PRELUDE + CARRIED_SUMS,
        keys=MATVEC,
    ),
    FieldFault(
        "the bias is taken off four codes in one subtraction, which borrows between them",
        "matmul",
        "Q4_0",
        ("miswired-bits", "wrong-offset"),
        c_source=PRELUDE + BORROWING_BIAS,
        keys=MATVEC,
    ),
    FieldFault(
        "a quantizer finds its peak with the abs of integers",
        "quantize",
        "Q8_0",
        ("quantizer-scale", "wrong-scale", "clipping"),
        c_source=PRELUDE + INTEGER_ABS,
        keys='arguments = ["x", "y", "elements"]',
    ),
]
