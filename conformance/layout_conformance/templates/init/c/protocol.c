/* Reads requests from stdin and writes replies to stdout. Nothing here depends on the code under test. */
#include "protocol.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK = 1 << 15, POISON_BYTES = 1 << 12 };

static unsigned long sequence;
static char digits[2 * CHUNK];

static void die(const char *why) {
    fprintf(stderr, "adapter: %s\n", why);
    exit(1);
}

void *allocate(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) die("out of memory");
    return memory;
}

void reply(const char *status, const char *text) {
    printf("@layout-reply %lu %s %s\n", sequence, status, text);
    fflush(stdout);
}

void reply_result(const char *shape, const void *data, size_t bytes) {
    const uint8_t *next = data;
    printf("@layout-reply %lu ok %s%s", sequence, shape, *shape ? " " : "");
    while (bytes) {
        size_t count = bytes < CHUNK ? bytes : CHUNK;
        for (size_t i = 0; i < count; i++, next++) {
            digits[2 * i] = "0123456789abcdef"[*next >> 4];
            digits[2 * i + 1] = "0123456789abcdef"[*next & 15];
        }
        fwrite(digits, 2, count, stdout);
        bytes -= count;
    }
    putchar('\n');
    fflush(stdout);
}

static int nibble(char digit) { return (digit & 15) + 9 * (digit >> 6); }

/* Text is ended by a zero. After anything else come NaNs, so that a read past its end shows in the result. */
static uint8_t *read_payload(size_t bytes, int is_text) {
    uint8_t *payload = allocate(bytes + POISON_BYTES), *next = payload;
    while (bytes) {
        size_t count = bytes < CHUNK ? bytes : CHUNK;
        if (fread(digits, 2, count, stdin) != count) die("the input ends inside a payload");
        for (size_t i = 0; i < count; i++) *next++ = (uint8_t)(nibble(digits[2 * i]) << 4 | nibble(digits[2 * i + 1]));
        bytes -= count;
    }
    memset(next, is_text ? 0 : 0xFF, POISON_BYTES);
    if (getchar() != '\n') die("a payload is longer than its header says");
    return payload;
}

int main(void) {
    Request request = {0}, weight = {0};
    char header[1024];
    while (fgets(header, sizeof header, stdin)) {
        if (sscanf(header, "%lu %31s %127s %127s %zu %zu %zu %zu", &sequence, request.operation, request.format,
                   request.layout, &request.out, &request.in, &request.batch, &request.bytes) != 8)
            die("a header has fewer than eight fields");
        request.payload = read_payload(request.bytes, !strcmp(request.operation, "load"));
        if (!strcmp(request.operation, "weight")) {
            free(weight.payload);
            weight = request;
        }
        if (!strcmp(request.operation, "hello")) reply("ok", "1 1.0.0");
        else if (!strcmp(request.operation, "ping")) reply("ok", "");
        else answer(&request, &weight);
        if (request.payload != weight.payload) free(request.payload);
    }
    free(weight.payload);
    return 0;
}
