/* Stand-ins for your converter and kernel, for Q8_0. Replace pack() and matmul() with calls to your own code. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "protocol.h"

enum { ELEMENTS = 32, BYTES = 34 }; /* of a block: an fp16 scale, then 32 signed codes */

/* ROW_MAJOR to INPUT_BLOCK_MAJOR: block (o, b) moves to index b * out + o. */
static void pack(const Request *w, uint8_t *packed) {
    const size_t blocks = w->in / ELEMENTS;
    for (size_t i = 0; i < w->out * blocks; i++)
        memcpy(packed + (i % blocks * w->out + i / blocks) * BYTES, w->payload + i * BYTES, BYTES);
}

/* y[batch, out] from x[batch, in] and a weight in INPUT_BLOCK_MAJOR. */
static void matmul(const Request *w, const float *x, size_t batch, float *y) {
    for (size_t at = 0; at < batch * w->out; at++) {
        const float *row = x + at / w->out * w->in;
        y[at] = 0;
        for (size_t b = 0; b < w->in / ELEMENTS; b++) {
            const uint8_t *block = w->payload + (b * w->out + at % w->out) * BYTES;
            const int exponent = block[1] >> 2 & 31, mantissa = (block[1] & 3) << 8 | block[0];
            const float scale = exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
            float sum = 0;
            for (size_t i = 0; i < ELEMENTS; i++) sum += (int8_t)block[2 + i] * row[b * ELEMENTS + i];
            y[at] += (block[1] >> 7 ? -scale : scale) * sum;
        }
    }
}

void answer(const Request *request, const Request *weight) {
    void *result = NULL;
    if (strcmp(request->format, "Q8_0")) {
        reply("unsupported", request->format);
    } else if (!strcmp(request->operation, "weight")) {
        reply("ok", ""); /* upload or prepack it here */
    } else if (!strcmp(request->operation, "convert")) {
        pack(weight, result = allocate(weight->bytes));
        reply_result("", result, weight->bytes);
    } else if (!strcmp(request->operation, "matmul")) {
        const size_t size = request->batch * weight->out * sizeof(float);
        matmul(weight, (const float *)request->payload, request->batch, result = allocate(size));
        reply_result("", result, size);
    } else {
        reply("unsupported", request->operation);
    }
    free(result);
}
