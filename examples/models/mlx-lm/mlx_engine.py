"""mlx_lm as an engine."""

import mlx.core as mx
import mlx_lm


def logits(path, tokens):
    model, _ = mlx_lm.load(path)
    return model(mx.array(tokens)[None])[0].astype(mx.float32)
