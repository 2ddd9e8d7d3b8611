/* A plain int8 kernel and a plain quantizer for Q4_0 and Q4_K. run.py mutates everything below the marked line. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { uint16_t d; uint8_t qs[16]; } block_q4_0;
typedef struct { uint16_t d, dmin; uint8_t scales[12], qs[128]; } block_q4_k;

static float from_half(uint16_t bits) { _Float16 half; memcpy(&half, &bits, 2); return half; }
static uint16_t to_half(float value) { _Float16 half = value; uint16_t bits; memcpy(&bits, &half, 2); return bits; }

/* MUTATE FROM HERE */

static float round_to_int8(const float *x, int count, int8_t *codes) {
    float peak = 0.0f;
    for (int i = 0; i < count; i++) {
        if (fabsf(x[i]) > peak) peak = fabsf(x[i]);
    }
    float scale = peak / 127.0f;
    float inverse = scale != 0.0f ? 1.0f / scale : 0.0f;
    for (int i = 0; i < count; i++) codes[i] = (int8_t)roundf(x[i] * inverse);
    return scale;
}

void matmul_q4_0(const block_q4_0 *w, const float *x, float *y, int out, int in, int batch) {
    int blocks = in / 32;
    int8_t *codes = malloc(in);
    float *scales = malloc(blocks * sizeof *scales);
    for (int n = 0; n < batch; n++) {
        for (int b = 0; b < blocks; b++) scales[b] = round_to_int8(x + n * in + b * 32, 32, codes + b * 32);
        for (int o = 0; o < out; o++) {
            float total = 0.0f;
            for (int b = 0; b < blocks; b++) {
                const block_q4_0 *block = w + o * blocks + b;
                int32_t sum = 0;
                for (int j = 0; j < 16; j++) {
                    int low = (block->qs[j] & 15) - 8;
                    int high = (block->qs[j] >> 4) - 8;
                    sum += low * codes[b * 32 + j] + high * codes[b * 32 + j + 16];
                }
                total += (float)sum * from_half(block->d) * scales[b];
            }
            y[n * out + o] = total;
        }
    }
    free(codes);
    free(scales);
}

static void unpack_pairs(const uint8_t *packed, uint8_t *subs, uint8_t *mins) {
    for (int j = 0; j < 4; j++) {
        subs[j] = packed[j] & 63;
        mins[j] = packed[j + 4] & 63;
        subs[j + 4] = (packed[j + 8] & 15) | ((packed[j] >> 6) << 4);
        mins[j + 4] = (packed[j + 8] >> 4) | ((packed[j + 4] >> 6) << 4);
    }
}

void matmul_q4_k(const block_q4_k *w, const float *x, float *y, int out, int in, int batch) {
    int blocks = in / 256;
    int8_t *codes = malloc(in);
    float *scales = malloc(blocks * sizeof *scales);
    for (int n = 0; n < batch; n++) {
        for (int b = 0; b < blocks; b++) scales[b] = round_to_int8(x + n * in + b * 256, 256, codes + b * 256);
        for (int o = 0; o < out; o++) {
            float total = 0.0f;
            for (int b = 0; b < blocks; b++) {
                const block_q4_k *block = w + o * blocks + b;
                uint8_t subs[8], mins[8];
                unpack_pairs(block->scales, subs, mins);
                int32_t scaled = 0;
                int32_t offset = 0;
                for (int s = 0; s < 8; s++) {
                    int32_t dot = 0;
                    int32_t sum = 0;
                    for (int j = 0; j < 32; j++) {
                        int code = (block->qs[s / 2 * 32 + j] >> (s % 2 * 4)) & 15;
                        dot += code * codes[b * 256 + s * 32 + j];
                        sum += codes[b * 256 + s * 32 + j];
                    }
                    scaled += subs[s] * dot;
                    offset += mins[s] * sum;
                }
                total += scales[b] * (from_half(block->d) * (float)scaled - from_half(block->dmin) * (float)offset);
            }
            y[n * out + o] = total;
        }
    }
    free(codes);
    free(scales);
}

static int nearest(float value, int largest) {
    int code = (int)roundf(value);
    if (code < 0) code = 0;
    if (code > largest) code = largest;
    return code;
}

void quantize_q4_0(const float *x, block_q4_0 *y, int elements) {
    for (int b = 0; b < elements / 32; b++) {
        const float *values = x + b * 32;
        float extreme = 0.0f;
        for (int j = 0; j < 32; j++) {
            if (fabsf(values[j]) > fabsf(extreme)) extreme = values[j];
        }
        float scale = extreme / -8.0f;
        float inverse = scale != 0.0f ? 1.0f / scale : 0.0f;
        y[b].d = to_half(scale);
        for (int j = 0; j < 16; j++) {
            int low = nearest(values[j] * inverse + 8.0f, 15);
            int high = nearest(values[j + 16] * inverse + 8.0f, 15);
            y[b].qs[j] = (uint8_t)(low | (high << 4));
        }
    }
}

void quantize_q4_k(const float *x, block_q4_k *y, int elements) {
    for (int b = 0; b < elements / 256; b++) {
        const float *values = x + b * 256;
        float steps[8], depths[8];
        float largest_step = 0.0f;
        float largest_depth = 0.0f;
        for (int s = 0; s < 8; s++) {
            float lowest = 0.0f;
            float highest = values[s * 32];
            for (int j = 0; j < 32; j++) {
                lowest = fminf(lowest, values[s * 32 + j]);
                highest = fmaxf(highest, values[s * 32 + j]);
            }
            steps[s] = (highest - lowest) / 15.0f;
            depths[s] = -lowest;
            largest_step = fmaxf(largest_step, steps[s]);
            largest_depth = fmaxf(largest_depth, depths[s]);
        }
        y[b].d = to_half(largest_step / 63.0f);
        y[b].dmin = to_half(largest_depth / 63.0f);
        float d = from_half(y[b].d);
        float dmin = from_half(y[b].dmin);
        uint8_t subs[8], mins[8];
        memset(y[b].qs, 0, 128);
        for (int s = 0; s < 8; s++) {
            subs[s] = d > 0.0f ? (uint8_t)nearest(steps[s] / d, 63) : 0;
            mins[s] = dmin > 0.0f ? (uint8_t)nearest(depths[s] / dmin, 63) : 0;
            float step = d * subs[s];
            for (int j = 0; j < 32; j++) {
                int code = step > 0.0f ? nearest((values[s * 32 + j] + dmin * mins[s]) / step, 15) : 0;
                y[b].qs[s / 2 * 32 + j] |= (uint8_t)(code << (s % 2 * 4));
            }
        }
        for (int j = 0; j < 4; j++) {
            y[b].scales[j] = subs[j] | ((subs[j + 4] >> 4) << 6);
            y[b].scales[j + 4] = mins[j] | ((mins[j + 4] >> 4) << 6);
            y[b].scales[j + 8] = (subs[j + 4] & 15) | ((mins[j + 4] & 15) << 4);
        }
    }
}
