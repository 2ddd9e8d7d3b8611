/* The layout-conformance line protocol, version 1. protocol.c has main(); the adapter supplies answer(). */
#ifndef PROTOCOL_H
#define PROTOCOL_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    char operation[32], format[128], layout[128];
    size_t out, in, batch, bytes;
    uint8_t *payload; /* `bytes` long; that of `load` is followed by a zero byte. Floats in it are little-endian. */
    void *memory;     /* these two are for protocol.c */
    size_t mapped;
} Request;

/* Must call reply() or reply_result() once. `weight` is the latest `weight` request, which may be this one. */
void answer(const Request *request, const Request *weight);

/* `status` is "ok", "refused", "unsupported" or "error". */
void reply(const char *status, const char *text);

/* `shape` is for `load`, such as "4x96". Otherwise it is "". */
void reply_result(const char *shape, const void *data, size_t bytes);

/* malloc that never returns NULL. */
void *allocate(size_t bytes);

#endif
