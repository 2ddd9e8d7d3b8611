/* A small engine: a converter from ROW_MAJOR to INPUT_BLOCK_MAJOR, and a kernel that reads the result. */
#ifndef ENGINE_H
#define ENGINE_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    size_t elements, bytes;
    void (*decode)(const uint8_t *block, float *values);
} Format;

/* NULL for a format that the engine lacks. */
const Format *find_format(const char *name);

void pack(const Format *format, const uint8_t *source, uint8_t *target, size_t out, size_t in);

/* y[batch, out] = x[batch, in] times the transpose of w[out, in]. */
void matmul(const Format *format, const uint8_t *w, const float *x, float *y, size_t out, size_t in, size_t batch);

/* The same for one vector, with offsets, as a JNI binding would call it. */
void matvec(const char *format, const float *x, size_t x_offset, const uint8_t *w, size_t w_byte_offset, size_t in,
            size_t out, float *y, size_t y_offset);

#endif
