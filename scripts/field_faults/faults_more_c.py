"""More faults of kernels and converters in C, with model-labelled names."""

from fault import FieldFault
from faults_c import PRELUDE

MATVEC = 'layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in"]'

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

FLOORED_GRID = """
static float widened(uint16_t stored) {
    uint32_t bits = (uint32_t)stored << 16;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

void subject(const uint16_t *w, const float *x, float *y, long out, long in) {
#if FAULT
    long groups = out / 4;
#else
    long groups = (out + 3) / 4;
#endif
    for (long group = 0; group < groups; group++)
        for (long o = 4 * group; o < 4 * group + 4 && o < out; o++) {
            double sum = 0;
            for (long i = 0; i < in; i++) sum += (double)widened(w[o * in + i]) * x[i];
            y[o] = sum;
        }
}
"""

SHORT_OUTPUT_STRIDE = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in, long batch) {
    for (long pair = 0; 2 * pair < batch; pair++) {
#if FAULT
        float *results = y + pair * out;
#else
        float *results = y + pair * 2 * out;
#endif
        for (long n = 0; n < 2 && 2 * pair + n < batch; n++) {
            const float *row = x + (2 * pair + n) * in;
            const uint8_t *block = w;
            for (long o = 0; o < out; o++) {
                double sum = 0;
                for (long b = 0; b < in / 32; b++, block += 18) {
                    double dot = 0;
                    for (int i = 0; i < 32; i++) dot += (double)(nibble(block + 2, i) - 8) * row[32 * b + i];
                    sum += half(block) * dot;
                }
                results[n * out + o] = sum;
            }
        }
    }
}
"""

WRAPPED_PEAK = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
#if FAULT
    const float top = 128;
#else
    const float top = 127;
#endif
    int8_t *codes = malloc(in);
    float *scales = malloc(in / 32 * sizeof(float));
    for (long b = 0; b < in / 32; b++) {
        float peak = 0;
        for (int i = 0; i < 32; i++) peak = fmaxf(peak, fabsf(x[32 * b + i]));
        for (int i = 0; i < 32; i++) codes[32 * b + i] = peak ? lrintf(x[32 * b + i] / peak * top) : 0;
        scales[b] = peak / top;
    }
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 34) {
            int dot = 0;
            for (int i = 0; i < 32; i++) dot += codes[32 * b + i] * (int8_t)w[2 + i];
            sum += (double)half(w) * scales[b] * dot;
        }
        y[o] = sum;
    }
    free(codes);
    free(scales);
}
"""

SIGNED_SHIFT = """
void subject(const uint8_t *w, const float *x, float *y, long out, long in) {
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long b = 0; b < in / 32; b++, w += 20) {
#if FAULT
            const int8_t *qs = (const int8_t *)w + 4;
#else
            const uint8_t *qs = w + 4;
#endif
            float d = half(w), m = half(w + 2);
            for (int i = 0; i < 16; i++) {
                sum += (double)(d * (qs[i] & 15) + m) * x[32 * b + i];
                sum += (double)(d * (qs[i] >> 4) + m) * x[32 * b + 16 + i];
            }
        }
        y[o] = sum;
    }
}
"""

FAULTS = [
    FieldFault(
        "a repacker copies 8 bytes at a time for an interleave of 4",
        "convert",
        "Q8_0",
        ("out-of-bounds",),
        c_source=PRELUDE + WIDE_COPIES,
        keys='layout = "GGML_4X4"\narguments = ["w", "y", "out", "blocks"]',
        report="ggml-org/llama.cpp/pull/19575",
    ),
    FieldFault(
        "the count of row groups is rounded down",
        "matmul",
        "BF16",
        ("unwritten-rows", "unwritten-memory", "not-finite", "ignored-bits"),
        c_source=PRELUDE + FLOORED_GRID,
        keys=MATVEC,
        report="NVIDIA/cuda-samples/issues/411",
    ),
    FieldFault(
        "the output advances by one row for each pair of batch rows",
        "matmul",
        "Q4_0",
        ("batch-rows", "unwritten-rows", "unwritten-memory", "not-finite", "activation-values", "out-of-bounds"),
        c_source=PRELUDE + SHORT_OUTPUT_STRIDE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch"]',
        report="ml-explore/mlx/pull/1758",
    ),
    FieldFault(
        "activations are scaled to 128, so a positive peak wraps round",
        "matmul",
        "Q8_0",
        ("activation-scale", "activation-values", "overflow", "not-linear"),
        c_source=PRELUDE + WRAPPED_PEAK,
        keys=MATVEC,
    ),
    FieldFault(
        "the high nibble is shifted out of a signed byte",
        "matmul",
        "Q4_1",
        ("high-bits", "miswired-bits"),
        c_source=PRELUDE + SIGNED_SHIFT,
        keys=MATVEC,
    ),
]
