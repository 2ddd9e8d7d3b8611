/* Functions on F32 weights, called as native code is: four roles, strides, and activations of other types. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

static float dot(const float *w, const float *x, size_t in) {
    double sum = 0;
    for (size_t i = 0; i < in; i++) sum += (double)w[i] * x[i];
    return (float)sum;
}

/* With `wrong`, each of these four takes the first expert, row, rank or part for all. */
void experts(const float *w, const float *x, const int32_t *ids, float *y, size_t out, size_t in, size_t batch, size_t k, int wrong) {
    for (size_t choice = 0; choice < batch * k; choice++)
        for (size_t o = 0; o < out; o++) *y++ = dot(w + (ids[wrong ? 0 : choice] * out + o) * in, x + choice / k * in, in);
}

void lookup(const float *w, const int32_t *rows, float *y, size_t in, size_t batch, int wrong) {
    for (size_t n = 0; n < batch; n++) memcpy(y + n * in, w + rows[wrong ? 0 : n] * in, 4 * in);
}

void shard(const float *w, float *y, size_t out, size_t in, size_t axis, size_t rank, size_t world, int wrong) {
    size_t rows = axis ? out : out / world, columns = axis ? in / world : in;
    w += (wrong ? 0 : rank) * (axis ? columns : rows * in);
    if (rank == world - 1) *(axis ? &columns : &rows) += (axis ? in : out) % world; /* the last rank takes the rest */
    for (size_t o = 0; o < rows; o++) memcpy(y + o * columns, w + o * in, 4 * columns);
}

void fuse(const float *w, float *y, const int32_t *heights, size_t count, size_t in, int wrong) {
    for (size_t part = 0, row = 0; part < count; row += heights[part++])
        memcpy(y + row * in, w + (wrong ? 0 : row) * in, 4 * in * heights[part]);
}

/* `ignored` is 1, 2 or 3 for a function that takes the rows of w, x or y to have no gap. */
void strided(const float *w, size_t w_bytes, const float *x, size_t x_stride, float *y, size_t y_stride, size_t out, size_t in, size_t batch, int ignored) {
    size_t w_stride = ignored == 1 ? in : w_bytes / 4;
    for (size_t b = 0; b < batch; b++)
        for (size_t o = 0; o < out; o++)
            y[b * (ignored == 3 ? out : y_stride) + o] = dot(w + o * w_stride, x + b * (ignored == 2 ? in : x_stride), in);
}

void dot_bf16(const float *w, const uint16_t *x, float *y, size_t in) {
    double sum = 0;
    for (size_t i = 0; i < in; i++) {
        uint32_t bits = (uint32_t)x[i] << 16;
        float value;
        memcpy(&value, &bits, 4);
        sum += (double)w[i] * value;
    }
    *y = (float)sum;
}

static int is_set_up;
void set_up(void) { is_set_up = 1; }
void row_f32(const float *w, float *y, size_t in) { memcpy(y, w, is_set_up ? 4 * in : 0); }
