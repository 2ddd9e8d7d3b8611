#include "engine.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_ELEMENTS = 256 };

/* Mistakes to switch on with EXAMPLE_FAULT, to see what the kit says about each. */
static struct {
    int wrong_layout, swapped_grid, wrong_float_codec, code_order, sub_scales, out_of_bounds;
} fault;

static void read_fault(void) {
    const char *name = getenv("EXAMPLE_FAULT");
    if (!name) return;
    fault.wrong_layout = !strcmp(name, "wrong-layout");
    fault.swapped_grid = !strcmp(name, "swapped-grid");
    fault.wrong_float_codec = !strcmp(name, "wrong-float-codec");
    fault.code_order = !strcmp(name, "code-order");
    fault.sub_scales = !strcmp(name, "sub-scales");
    fault.out_of_bounds = !strcmp(name, "out-of-bounds");
}

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Scales are finite, so the top exponent needs no case of its own. */
static float f16(const uint8_t *field) {
    uint32_t half = field[0] | (uint32_t)field[1] << 8, rest = half & 0x7FFF;
    if (fault.wrong_float_codec) return from_bits(half << 16);
    float size = rest < 0x400 ? (float)rest * 0x1p-24f : from_bits((rest << 13) + ((127u - 15) << 23));
    return half >> 15 ? -size : size;
}

static void decode_q4_0(const uint8_t *block, float *values) {
    const float scale = f16(block);
    for (int j = 0; j < 16; j++) {
        values[fault.code_order ? 2 * j : j] = scale * (float)((block[2 + j] & 15) - 8);
        values[fault.code_order ? 2 * j + 1 : j + 16] = scale * (float)((block[2 + j] >> 4) - 8);
    }
}

static void decode_q8_0(const uint8_t *block, float *values) {
    const float scale = f16(block);
    for (int i = 0; i < 32; i++) values[i] = scale * (float)(int8_t)block[2 + i];
}

static void decode_q4_k(const uint8_t *block, float *values) {
    const float scale = f16(block), min = f16(block + 2);
    const uint8_t *s = block + 4, *qs = block + 16;
    int sub[16];
    for (int j = 0; j < 4; j++) {
        sub[j] = s[j] & 63;
        sub[4 + j] = (s[j + 8] & 15) | (fault.sub_scales ? 0 : (s[j] >> 6) << 4);
        sub[8 + j] = s[j + 4] & 63;
        sub[12 + j] = (s[j + 8] >> 4) | (s[j + 4] >> 6) << 4;
    }
    for (int k = 0; k < 8; k++) {
        const float step = scale * (float)sub[k], floor = min * (float)sub[8 + k];
        for (int j = 0; j < 32; j++) values[32 * k + j] = step * (float)(qs[k / 2 * 32 + j] >> k % 2 * 4 & 15) - floor;
    }
}

const Format *find_format(const char *name) {
    static const Format formats[] = {
        {"Q4_0", 32, 18, decode_q4_0}, {"Q8_0", 32, 34, decode_q8_0}, {"Q4_K", 256, 144, decode_q4_k}};
    read_fault();
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (!strcmp(formats[i].name, name)) return &formats[i];
    return NULL;
}

void pack(const Format *format, const uint8_t *source, uint8_t *target, size_t out, size_t in) {
    const size_t size = format->bytes, blocks = in / format->elements;
    const size_t rows = fault.swapped_grid ? blocks : out, columns = fault.swapped_grid ? out : blocks;
    for (size_t o = 0; o < rows; o++)
        for (size_t b = 0; b < columns; b++)
            memcpy(target + (b * rows + o) * size, source + (o * columns + b) * size, size);
}

static float dot(const float *a, const float *b, size_t count) {
    float lanes[8] = {0}, sum = 0;
    for (size_t i = 0; i < count; i += 8)
        for (size_t lane = 0; lane < 8; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (size_t lane = 0; lane < 8; lane++) sum += lanes[lane];
    return sum;
}

void matmul(const Format *format, const uint8_t *w, const float *x, float *y, size_t out, size_t in, size_t batch) {
    const size_t width = format->elements, blocks = in / width;
    float values[MAX_ELEMENTS];
    memset(y, 0, batch * out * sizeof *y);
    for (size_t b = 0; b < blocks; b++)
        for (size_t o = 0; o < out; o++) {
            format->decode(w + (fault.wrong_layout ? o * blocks + b : b * out + o) * format->bytes, values);
            for (size_t row = 0; row < batch; row++) y[row * out + o] += dot(values, x + row * in + b * width, width);
        }
}

void matvec(const char *format, const float *x, size_t x_offset, const uint8_t *w, size_t w_byte_offset, size_t in,
            size_t out, float *y, size_t y_offset) {
    matmul(find_format(format), w + w_byte_offset, x + x_offset, y + y_offset, out, in, 1);
    if (fault.out_of_bounds) memset(y + y_offset + out, 0, -out % 8 * sizeof *y); /* up to a whole tile of rows */
}
