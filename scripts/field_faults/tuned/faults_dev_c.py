"""Faulty C subjects."""

from fault import FieldFault

FAULTS = []
HEAD = r"""
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
typedef uint8_t u8;
static float h(const u8 *p) {
    int v = p[0] | p[1] << 8, e = v >> 10 & 31, m = v & 1023;
    float r = e == 31 ? (m ? NAN : INFINITY) : e ? (1024 + m) * (float)(1 << e) * 0x1p-25f : m * 0x1p-24f;
    return v >> 15 ? -r : r;
}
static int nib(const u8 *q, int j) { return j < 16 ? q[j] & 15 : q[j - 16] >> 4; }
static double dot40(const u8 *w, const float *x, long n) {
    double s = 0;
    for (long b = 0; b < n; b++, w += 18, x += 32) {
        double d = h(w);
        for (int j = 0; j < 32; j++) s += d * (nib(w + 2, j) - 8) * x[j];
    }
    return s;
}
static double dot80(const u8 *w, const float *x, long n) {
    double s = 0;
    for (long b = 0; b < n; b++, w += 34, x += 32) {
        double d = h(w);
        for (int j = 0; j < 32; j++) s += d * (int8_t)w[2 + j] * x[j];
    }
    return s;
}
static float q8(const float *x, int *q) {
    float peak = 0;
    for (int j = 0; j < 32; j++) peak = fmaxf(peak, fabsf(x[j]));
    for (int j = 0; j < 32; j++) q[j] = peak ? lrint(x[j] * 127.0 / peak) : 0;
    return peak / 127;
}
"""
TYPES = {"w": "u8 *", "x": "float *", "y": "float *"}


def add(title, fmt, names, body, args="w x y out in", role="matmul", keys="", report=""):
    args = args.split()
    signature = ", ".join(TYPES.get(each, "long ") + each for each in args)
    source = f"{HEAD}\nint subject({signature}) {{\n    long n = in / 32;\n{body}\n    return 0;\n}}\n"
    table = f'layout = "ROW_MAJOR"\narguments = {args}\n{keys}'
    FAULTS.append(FieldFault(title, role, fmt, tuple(names.split()), c_source=source, keys=table, report=report))


add(
    "Four results are stored at a time, also in the last group",
    "Q4_0",
    "out-of-bounds",
    r"""
    for (long o = 0; o < (out + 3) / 4 * 4; o++) {
#if !FAULT
        if (o >= out) break;
#endif
        y[o] = o < out ? dot40(w + o * n * 18, x, n) : 0;
    }""",
)

add(
    "Blocks are taken two at a time with no tail",
    "Q8_0",
    "reads-past-end not-finite",
    r"""
    long count = n;
#if FAULT
    count = (n + 1) & ~1L;
#endif
    for (long o = 0; o < out; o++) y[o] = dot80(w + o * n * 34, x, count);""",
    report="https://github.com/ml-explore/mlx/pull/3912",
)

add(
    "Three threads get out / 3 rows each",
    "Q8_0",
    "unwritten-rows unwritten-memory not-finite",
    r"""
    long share = (out + 2) / 3;
#if FAULT
    if (out >= 3) share = out / 3;
#endif
    for (long t = 0; t < 3; t++)
        for (long o = t * share; o < (t + 1) * share && o < out; o++) y[o] = dot80(w + o * n * 34, x, n);""",
)

add(
    "The output is scaled by a beta of zero instead of being overwritten",
    "Q4_0",
    "unwritten-memory accumulates not-finite",
    r"""
    volatile float beta = 0;
    for (long o = 0; o < out; o++) {
        float r = dot40(w + o * n * 18, x, n);
#if FAULT
        r += beta * y[o];
#endif
        y[o] = r;
    }""",
)

add(
    "Weights are shifted to unsigned, and pairs of products saturate 16 bits",
    "Q8_0",
    "overflow",
    r"""
    int *q = malloc(in * sizeof(int)); float *d = malloc(n * 4);
    for (long b = 0; b < n; b++) d[b] = q8(x + b * 32, q + b * 32);
    for (long o = 0; o < out; o++) {
        double s = 0;
        for (long b = 0; b < n; b++) {
            u8 *p = w + (o * n + b) * 34; int *a = q + b * 32, t = 0;
            for (int j = 0; j < 32; j += 2) {
                int pair = (p[2 + j] ^ 128) * a[j] + (p[3 + j] ^ 128) * a[j + 1];
#if FAULT
                pair = pair > 32767 ? 32767 : pair < -32768 ? -32768 : pair;
#endif
                t += pair - 128 * (a[j] + a[j + 1]);
            }
            s += (double)h(p) * d[b] * t;
        }
        y[o] = s;
    }
    free(q); free(d);""",
    report="https://github.com/pytorch/pytorch/issues/17458",
)

add(
    "A block's integer dot product wraps in 16 bits",
    "IQ4_NL",
    "overflow",
    r"""
    static const int table[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    int *q = malloc(in * sizeof(int)); float *d = malloc(n * 4);
    for (long b = 0; b < n; b++) d[b] = q8(x + b * 32, q + b * 32);
    for (long o = 0; o < out; o++) {
        double s = 0;
        for (long b = 0; b < n; b++) {
            u8 *p = w + (o * n + b) * 18; int t = 0;
            for (int j = 0; j < 32; j++) t += table[nib(p + 2, j)] * q[b * 32 + j];
#if FAULT
            t = (int16_t)t;
#endif
            s += (double)h(p) * d[b] * t;
        }
        y[o] = s;
    }
    free(q); free(d);""",
)

add(
    "A row's byte offset is held in 16 bits",
    "Q8_0",
    "misplaced-blocks misplaced-rows field-offset not-finite",
    r"""
    for (long o = 0; o < out; o++) {
        long at = o * n * 34;
#if FAULT
        at = (uint16_t)at;
#endif
        y[o] = dot80(w + at, x, n);
    }""",
)

add(
    "The offset of x is applied to the first row of a batch only",
    "Q4_0",
    "out-of-bounds batch-rows activation-values reads-past-end not-finite",
    r"""
    for (long r = 0; r < batch; r++) {
        float *row = x + x_offset + r * in;
#if FAULT
        if (r) row = x + r * in;
#endif
        for (long o = 0; o < out; o++) y[r * out + o] = dot40(w + o * n * 18, row, n);
    }""",
    args="w x x_offset y out in batch",
)

add(
    "The scalar tail after the 8-wide loop is missing",
    "F16",
    "dropped-blocks",
    r"""
    long end = in;
#if FAULT
    end &= ~7L;
#endif
    for (long o = 0; o < out; o++) {
        double s = 0;
        for (long i = 0; i < end; i++) s += (double)h(w + 2 * (o * in + i)) * x[i];
        y[o] = s;
    }""",
)

add(
    "The upper half of x is divided by 16 in place, to save a shift",
    "Q4_0",
    "altered-input",
    r"""
    float *a = x;
#if !FAULT
    a = memcpy(malloc(in * 4), x, in * 4);
#endif
    for (long i = 0; i < in; i++) if (i & 16) a[i] /= 16;
    for (long o = 0; o < out; o++) {
        double s = 0;
        for (long b = 0; b < n; b++) {
            u8 *p = w + (o * n + b) * 18; double d = h(p);
            for (int j = 0; j < 16; j++)
                s += d * ((p[2 + j] & 15) - 8) * a[b * 32 + j] + d * ((p[2 + j] & 240) - 128) * a[b * 32 + 16 + j];
        }
        y[o] = s;
    }
    if (a != x) free(a);""",
)

add(
    "The guard checks the buffer's size but not that rows are whole blocks",
    "Q8_0",
    "no-refusal",
    r"""
#if !FAULT
    if (in % 32) return 1;
#endif
    if (w_bytes < out * n * 34) return 1;
    for (long o = 0; o < out; o++) y[o] = dot80(w + o * n * 34, x, n);""",
    args="w x y out in w_bytes",
    keys="guards = true",
)

add(
    "A hand-written fp16 conversion halves subnormals",
    "Q4_1",
    "subnormal-scale wrong-scale wrong-offset",
    r"""
    for (long b = 0; b < out * n; b++, w += 20) {
        float d = h(w), m = h(w + 2);
#if FAULT
        if (!(w[1] & 124)) d /= 2;
        if (!(w[3] & 124)) m /= 2;
#endif
        for (int j = 0; j < 32; j++) *y++ = d * nib(w + 4, j) + m;
    }""",
    args="w y out in",
    role="decode",
)

add(
    "The word of fifth bits is read where a padded struct would have it",
    "Q5_0",
    "field-offset high-bits miswired-bits ignored-bits",
    r"""
    for (long o = 0; o < out; o++) {
        double s = 0;
        for (long b = 0; b < n; b++) {
            u8 *p = w + (o * n + b) * 22; uint32_t high; double d = h(p);
#if FAULT
            memcpy(&high, p + 4, 4);
#else
            memcpy(&high, p + 2, 4);
#endif
            for (int j = 0; j < 32; j++) s += d * ((nib(p + 6, j) | (int)(high >> j & 1) << 4) - 16) * x[b * 32 + j];
        }
        y[o] = s;
    }""",
)
