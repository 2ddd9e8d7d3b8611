/* Answers the kit's requests with the engine. */
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "protocol.h"

void answer(const Request *request, const Request *weight) {
    const Format *format = find_format(request->format);
    const size_t out = request->out, in = request->in;
    if (!format) {
        reply("unsupported", request->format);
    } else if (!strcmp(request->operation, "weight")) {
        if (in % format->elements) reply("refused", "a row ends inside a block");
        else if (weight->bytes != in / format->elements * out * format->bytes) reply("refused", "wrong length");
        else reply("ok", "");
    } else if (!strcmp(request->operation, "convert")) {
        uint8_t *packed = allocate(weight->bytes);
        pack(format, weight->payload, packed, out, in);
        reply_result("", packed, weight->bytes);
        free(packed);
    } else if (!strcmp(request->operation, "matmul")) {
        const size_t bytes = request->batch * out * sizeof(float);
        float *y = allocate(bytes);
        matmul(format, weight->payload, (const float *)request->payload, y, out, in, request->batch);
        reply_result("", y, bytes);
        free(y);
    } else {
        reply("unsupported", request->operation);
    }
}
