/* Float32 weights times int8 activations with one scale, plus a bias. */
#include <stdint.h>

static void product(const float *w, const int8_t *x, float scale, const float *bias, int times, float *y, long out,
                    long in, long batch) {
    for (long b = 0; b < batch; b++)
        for (long o = 0; o < out; o++) {
            double sum = 0;
            for (long i = 0; i < in; i++) sum += (double)w[o * in + i] * x[b * in + i];
            y[b * out + o] = (float)(sum * scale + times * bias[o]);
        }
}

void by_value(const float *w, const int8_t *x, float scale, const float *bias, float *y, long out, long in, long batch) {
    product(w, x, scale, bias, 1, y, out, in, batch);
}

void by_pointer(const float *w, const int8_t *x, const float *scale, const float *bias, float *y, long out, long in,
                long batch) {
    product(w, x, *scale, bias, 1, y, out, in, batch);
}

void bias_twice(const float *w, const int8_t *x, float scale, const float *bias, float *y, long out, long in, long batch) {
    product(w, x, scale, bias, 2, y, out, in, batch);
}
