"""Faults of kernels in C."""

from c_parts import MATVEC, PRELUDE, Q8_0_ROW
from listing import in_c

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

FAULTS = [
    in_c(
        "biased codes times int8 saturate in pairs of int16",
        "matmul",
        "IQ4_NL",
        "overflow",
        PRELUDE + SATURATED_PAIRS,
        keys=MATVEC,
        report="ikawrakow/ik_llama.cpp/pull/427",
    ),
    in_c(
        "a loop over pairs of blocks runs past an odd row",
        "matmul",
        "Q4_1",
        "reads-past-end not-finite not-linear",
        PRELUDE + ODD_BLOCK_OVERRUN,
        keys=MATVEC,
        report="ggml-org/llama.cpp/pull/8549",
    ),
    in_c(
        "signed activations are the unsigned operand of the dot instruction",
        "matmul",
        "Q8_0",
        "activation-values not-linear",
        PRELUDE + UNSIGNED_ACTIVATIONS,
        keys=MATVEC,
        report="ashvardanian/NumKong/issues/91",
    ),
    in_c(
        "a kernel that goes by block columns does not clear its output",
        "matmul",
        "Q1_0",
        "accumulates unwritten-memory not-linear not-finite",
        PRELUDE + UNCLEARED_OUTPUT,
        keys=MATVEC.replace("ROW_MAJOR", "INPUT_BLOCK_MAJOR"),
    ),
    in_c(
        "nibbles are made signed in the caller's buffer",
        "matmul",
        "Q4_0",
        "changed-by-use out-of-bounds",
        PRELUDE + SIGNED_IN_PLACE,
        keys=MATVEC,
    ),
    in_c(
        "the count of row groups is rounded down",
        "matmul",
        "BF16",
        "unwritten-rows unwritten-memory not-finite ignored-bits",
        PRELUDE + FLOORED_GRID,
        keys=MATVEC,
        report="NVIDIA/cuda-samples/issues/411",
    ),
    in_c(
        "the output advances by one row for each pair of batch rows",
        "matmul",
        "Q4_0",
        "batch-rows unwritten-rows unwritten-memory not-finite activation-values out-of-bounds",
        PRELUDE + SHORT_OUTPUT_STRIDE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch"]',
        report="ml-explore/mlx/pull/1758",
    ),
    in_c(
        "activations are scaled to 128, so a positive peak wraps round",
        "matmul",
        "Q8_0",
        "activation-scale activation-values overflow not-linear",
        PRELUDE + WRAPPED_PEAK,
        keys=MATVEC,
    ),
    in_c(
        "the high nibble is shifted out of a signed byte",
        "matmul",
        "Q4_1",
        "high-bits miswired-bits",
        PRELUDE + SIGNED_SHIFT,
        keys=MATVEC,
    ),
    in_c(
        "the activations' offset in bytes is added to a pointer to floats",
        "matmul",
        "F16",
        "out-of-bounds reads-past-end not-finite activation-values misplaced-blocks",
        PRELUDE + OFFSET_IN_BYTES,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "x_byte_offset", "y", "out", "in"]',
    ),
    in_c(
        "four accumulators are cleared once, not for each group of rows",
        "matmul",
        "Q2_0",
        "accumulates miswired-bits not-linear",
        PRELUDE + CARRIED_SUMS,
        keys=MATVEC,
    ),
    in_c(
        "the bias is taken off four codes in one subtraction, which borrows between them",
        "matmul",
        "Q4_0",
        "miswired-bits wrong-offset",
        PRELUDE + BORROWING_BIAS,
        keys=MATVEC,
    ),
    in_c(
        "rows go in pairs if their total is even, though a thread's share is odd",
        "matmul",
        "Q8_0",
        "out-of-bounds",
        PRELUDE + Q8_0_ROW + ODD_SHARE,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/10561",
    ),
    in_c(
        "a beta of zero still multiplies what the output held",
        "matmul",
        "Q8_0",
        "unwritten-memory accumulates not-finite",
        PRELUDE + Q8_0_ROW + ZERO_BETA,
        keys=MATVEC,
    ),
    in_c(
        "x is padded with zeros to 256, and the weight's last row is not padded",
        "matmul",
        "Q4_0",
        "reads-past-end ragged-edge not-finite",
        PRELUDE + UNPADDED_WEIGHT,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/2144",
    ),
    in_c(
        "x is taken to be packed, whatever its stride",
        "matmul",
        "Q8_0",
        "out-of-bounds batch-rows reads-past-end not-finite activation-values misplaced-blocks",
        PRELUDE + Q8_0_ROW + IGNORED_STRIDE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch", "x_stride"]',
        report="https://github.com/jundot/omlx/pull/3275",
    ),
    in_c(
        "the guard on a row's index lets one row too many through",
        "matmul",
        "Q2_K",
        "out-of-bounds ragged-edge",
        PRELUDE + LOOSE_ROW_GUARD,
        keys=MATVEC,
        report="https://github.com/ggml-org/llama.cpp/pull/25690",
    ),
    in_c(
        "the output is cleared by a count of floats, which memset takes for bytes",
        "matmul",
        "Q4_1",
        "accumulates unwritten-memory not-finite",
        PRELUDE + SHORT_CLEAR,
        keys=MATVEC,
    ),
    in_c(
        "the batch's last tile is stored whole, with the rows that it lacks",
        "matmul",
        "Q8_0",
        "out-of-bounds ragged-edge",
        PRELUDE + Q8_0_ROW + WHOLE_TILE_STORE,
        keys='layout = "ROW_MAJOR"\narguments = ["w", "x", "y", "out", "in", "batch"]',
        report="https://github.com/microsoft/onnxruntime/pull/32527",
    ),
    in_c(
        "a row's count of steps of 16 is rounded down",
        "matmul",
        "F32",
        "dropped-blocks ragged-edge",
        PRELUDE + FLOORED_STEPS,
        keys=MATVEC,
        report="https://github.com/1bit-MONSTER/1bit-MONSTER/issues/301",
    ),
    in_c(
        "the mask for a 64-bit word of signs is shifted in 32 bits",
        "matmul",
        "Q1_0",
        "ignored-bits miswired-bits misplaced-blocks",
        PRELUDE + NARROW_SHIFT,
        keys=MATVEC,
    ),
]
