/* F32 functions for tests of library subjects: right ones, and ones with one fault each. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

static float dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return (float)sum;
}

int batched_f32(const float *w, size_t w_bytes, const float *x, float *y, int out, int in, int batch, int threads) {
    if (w_bytes != sizeof(float) * out * in || threads != 2) return 1;
    for (int i = 0; i < batch * out; i++) y[i] = dot(x + i / out * in, w + i % out * in, in);
    return 0;
}

void transpose(const float *w, float *y, int out, int in) {
    for (int i = 0; i < out * in; i++) y[i % in * out + i / in] = w[i];
}

void copy(int type, const float *from, float *to, size_t elements) {
    if (type == 0) memcpy(to, from, elements * sizeof *to);
}

#define ONE_VECTOR(name) \
    void name(float *x, int x_offset, char *w, int w_byte_offset, int in, int out, float *y, int y_offset)
#define ARGUMENTS x, x_offset, w, w_byte_offset, in, out, y, y_offset
#define ROW(o) dot(x + x_offset, (float *)(w + w_byte_offset) + (o) * in, in)

ONE_VECTOR(right) {
    for (int o = 0; o < out; o++) y[y_offset + o] = ROW(o);
}
ONE_VECTOR(past_the_end) {
    right(ARGUMENTS);
    y[y_offset + out] += 1;
}
ONE_VECTOR(far_past_the_end) {
    static int damaged; /* stands for whatever lay beyond the guard */
    if (!damaged) right(ARGUMENTS);
    if (out == 3) damaged = 1, memset(y + y_offset + out, 0, 1 << 15);
}
ONE_VECTOR(ignores_y_offset) { right(x, x_offset, w, w_byte_offset, in, out, y, 0); }
ONE_VECTOR(ignores_x_offset) { right(x, 0, w, w_byte_offset, in, out, y, y_offset); }
ONE_VECTOR(w_offset_in_floats) { right(x, x_offset, w, 4 * w_byte_offset, in, out, y, y_offset); }
ONE_VECTOR(accumulates) {
    for (int o = 0; o < out; o++) y[y_offset + o] += ROW(o);
}
ONE_VECTOR(last_row_accumulates) {
    right(x, x_offset, w, w_byte_offset, in, out - 1, y, y_offset);
    y[y_offset + out - 1] += ROW(out - 1);
}
ONE_VECTOR(writes_nothing) {}
ONE_VECTOR(whole_tiles_only) { right(x, x_offset, w, w_byte_offset, in, out - out % 4, y, y_offset); }
ONE_VECTOR(alters_x) {
    right(ARGUMENTS);
    x[x_offset] += 1;
}
ONE_VECTOR(alters_w) {
    right(ARGUMENTS);
    w[w_byte_offset]++;
}
ONE_VECTOR(caches_by_address) {
    static char *key, cached[1 << 16];
    if (key != w) memcpy(cached, w + w_byte_offset, sizeof(float) * out * in);
    key = w;
    right(x, x_offset, cached, 0, in, out, y, y_offset);
}
ONE_VECTOR(crashes) {
    if (out == 3) {
        printf("three rows");
        *(volatile int *)NULL = 0;
    }
    right(ARGUMENTS);
}
ONE_VECTOR(reads_on_over_zeros) {
    right(ARGUMENTS);
    y[y_offset + out - 1] += 0 * ((float *)(w + w_byte_offset))[out * in];
}
