/* int8 with a scale for each row, or an absent zero point, in C. The scales are float32. */
#include <math.h>
#include <stdint.h>
#include <string.h>

void int8_matvec(const int8_t *weight, const float *scales, const float *x, float *y, long out, long in) {
    for (long o = 0; o < out; o++) {
        double sum = 0;
        for (long i = 0; i < in; i++) sum += (double)weight[o * in + i] * x[i];
        y[o] = sum * scales[o];
    }
}

void int8_joined(const int8_t *tensors, float *y, long out, long in) {
    for (long i = 0; i < out * in; i++) {
        float scale;
        memcpy(&scale, tensors + out * in + 4 * (i / in), 4);
        y[i] = tensors[i] * scale;
    }
}

void int8_quantize(const float *x, int8_t *weight, float *scales, long out, long in) {
    for (long o = 0; o < out; o++) {
        float peak = 0;
        for (long i = 0; i < in; i++) peak = fmaxf(peak, fabsf(x[o * in + i]));
        scales[o] = peak / 127;
        for (long i = 0; i < in; i++) weight[o * in + i] = peak ? lrintf(x[o * in + i] / scales[o]) : 0;
    }
}

void int8_quantize_too_many_scales(const float *x, int8_t *weight, float *scales, long out, long in) {
    int8_quantize(x, weight, scales, out, in);
    scales[out] = 1;
}

static void nbits(const uint8_t *b, const float *scales, const uint8_t *zeros, float *y, long out, long in, long group,
                  long groups, long zeros_in_row) {
    for (long o = 0; o < out; o++)
        for (long i = 0; i < in; i++) {
            long code = o * groups * group + i, zero = o * zeros_in_row + i / group;
            int z = zeros ? zeros[zero / 2] >> zero % 2 * 4 & 15 : 8;
            y[o * in + i] = ((b[code / 2] >> code % 2 * 4 & 15) - z) * scales[o * groups + i / group];
        }
}

void nbits_decode(const uint8_t *b, const float *s, const uint8_t *z, float *y, long out, long in, long g, long n) {
    nbits(b, s, z, y, out, in, g, n, (n + 1) / 2 * 2);
}

void nbits_unpadded_zeros(const uint8_t *b, const float *s, const uint8_t *z, float *y, long out, long in, long g, long n) {
    nbits(b, s, z, y, out, in, g, n, n);
}
