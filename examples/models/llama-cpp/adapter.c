/* llama.cpp as an engine. `CACHE` is the ggml type of its keys and values, and `STEP` the tokens that it takes at once. */
#include <llama.h>
#include <stdlib.h>
#include <string.h>

#include "protocol.h"

static int run(const char *path, llama_token *tokens, int count, float *logits, int words) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = count < 32 ? 32 : count;
    params.n_threads = params.n_threads_batch = 1;
    params.embeddings = true; /* so that every token gets logits */
    params.type_k = params.type_v = getenv("CACHE") ? atoi(getenv("CACHE")) : GGML_TYPE_F16;
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    int step = getenv("STEP") ? atoi(getenv("STEP")) : count, failed = !context;
    for (int at = 0; at < count && !failed; at += step)
        if (!(failed = llama_decode(context, llama_batch_get_one(tokens + at, step))))
            memcpy(logits + at * words, llama_get_logits(context), sizeof(float) * step * words);
    llama_free(context);
    llama_model_free(model);
    return failed;
}

void answer(const Request *request, const Request *weight) {
    const size_t start = sizeof(llama_token) * request->batch, size = sizeof(float) * request->batch * request->out;
    char *path = strndup((const char *)request->payload + start, request->bytes - start);
    float *logits = allocate(size);
    if (run(path, (llama_token *)request->payload, request->batch, logits, request->out))
        reply("error", "llama.cpp failed; see its log");
    else
        reply_result("", logits, size);
    free(logits);
    free(path);
}
