/* F32 kernels that load whole tiles, and use only the values that are in range. Without STRAY they stay in bounds. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { TILE = 128 };

static float dot(const volatile float *w, const volatile float *x, size_t in) {
    double sum = 0;
    for (size_t i = 0; i < (in + TILE - 1) / TILE * TILE; i++) {
        const float a = i < in || STRAY == 'w' ? w[i] : 0, b = i < in || STRAY == 'x' ? x[i] : 0;
        if (i < in) sum += (double)a * b;
    }
    return (float)sum;
}

void matmul(const float *w, const float *x, size_t out, size_t in, size_t batch, float *y) {
    for (size_t at = 0; at < batch * out; at++) y[at] = dot(w + at % out * in, x + at / out * in, in);
}

void experts(const float *w, const float *x, const int32_t *ids, size_t k, size_t out, size_t in, size_t batch, float *y) {
    for (size_t at = 0; at < batch * k; at++) matmul(w + ids[at] * out * in, x + at / k * in, out, in, 1, y + at * out);
}

/* Its rank's rows. With STRAY the count is rounded down, and otherwise the last rank takes the rest. */
void shard(const float *w, size_t out, size_t in, size_t axis, size_t rank, size_t world, float *y) {
    const size_t size = axis ? in : out, each = size / world, first = rank * each;
    const size_t count = rank == world - 1 && !STRAY ? size - first : each;
    if (!axis) memcpy(y, w + first * in, count * in * sizeof(float));
    for (size_t o = 0; axis && o < out; o++) memcpy(y + o * count, w + o * in + first, count * sizeof(float));
}
