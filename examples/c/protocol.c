/* Reads requests from stdin and writes replies to stdout. Nothing here depends on the code under test. */
#define _DEFAULT_SOURCE /* for MAP_ANONYMOUS */
#include "protocol.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

enum { CHUNK = 1 << 15, POISON_BYTES = 1 << 12, ALIGNMENT = 16 };
enum { FENCE_BYTES = 1 << 22 }; /* a multiple of any page size */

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

/* Sets `payload`, and returns how many bytes may be written after it. Past a fenced one, a read crashes. */
static size_t reserve(Request *request, int is_fenced) {
    request->mapped = 0;
#ifndef _WIN32
    if (is_fenced) {
        const size_t spare = -request->bytes % ALIGNMENT, room = (request->bytes / FENCE_BYTES + 1) * FENCE_BYTES;
        request->mapped = room + FENCE_BYTES;
        request->memory = mmap(NULL, request->mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (request->memory == MAP_FAILED || mprotect(request->memory, room, PROT_READ | PROT_WRITE))
            die("out of memory");
        request->payload = (uint8_t *)request->memory + room - spare - request->bytes;
        return spare;
    }
#else
    (void)is_fenced;
#endif
    request->payload = request->memory = allocate(request->bytes + POISON_BYTES);
    return POISON_BYTES;
}

static void release(const Request *request) {
    if (!request->mapped) free(request->memory);
#ifndef _WIN32
    else munmap(request->memory, request->mapped);
#endif
}

/* Text is ended by a zero. After anything else come NaNs, so that a read past its end shows in the result. */
static void read_payload(Request *request, int is_fenced) {
    const size_t spare = reserve(request, is_fenced);
    size_t bytes = request->bytes;
    uint8_t *next = request->payload;
    while (bytes) {
        size_t count = bytes < CHUNK ? bytes : CHUNK;
        if (fread(digits, 2, count, stdin) != count) die("the input ends inside a payload");
        for (size_t i = 0; i < count; i++) *next++ = (uint8_t)(nibble(digits[2 * i]) << 4 | nibble(digits[2 * i + 1]));
        bytes -= count;
    }
    memset(next, strcmp(request->operation, "load") ? 0xFF : 0, spare);
    if (getchar() != '\n') die("a payload is longer than its header says");
}

int main(void) {
    Request request = {0}, weight = {0};
    char header[1024];
    while (fgets(header, sizeof header, stdin)) {
        if (sscanf(header, "%lu %31s %127s %127s %zu %zu %zu %zu", &sequence, request.operation, request.format,
                   request.layout, &request.out, &request.in, &request.batch, &request.bytes) != 8)
            die("a header has fewer than eight fields");
        read_payload(&request, strstr(header, " fenced=1") != NULL);
        if (!strcmp(request.operation, "weight")) {
            release(&weight);
            weight = request;
        }
        if (!strcmp(request.operation, "hello")) reply("ok", "1 1.0.0");
        else if (!strcmp(request.operation, "ping")) reply("ok", "");
        else answer(&request, &weight);
        if (request.payload != weight.payload) release(&request);
    }
    release(&weight);
    return 0;
}
