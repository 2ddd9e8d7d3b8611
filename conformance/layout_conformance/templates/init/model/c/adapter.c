/* The way to your engine. Call it in run(), which until then leaves the logits at zero. */
#include <stdlib.h>
#include <string.h>

#include "protocol.h"

/* Fills logits[count, words] from a GGUF file or a Hugging Face folder. Add no token of your own. */
static void run(const char *path, const int32_t *tokens, size_t count, float *logits, size_t words) {
    memset(logits, 0, count * words * sizeof(float));
}

void answer(const Request *request, const Request *weight) {
    const size_t start = request->batch * sizeof(int32_t), length = request->bytes - start;
    const size_t size = request->batch * request->out * sizeof(float);
    char *path = memcpy(allocate(length + 1), request->payload + start, length);
    float *logits = allocate(size);
    path[length] = 0;
    run(path, (const int32_t *)request->payload, request->batch, logits, request->out);
    reply_result("", logits, size);
    free(logits);
    free(path);
}
