"""mlx_lm as an engine, alone and after its own converter."""

from tempfile import TemporaryDirectory

import mlx.core as mx
import mlx_lm


def logits(path, tokens):
    model, _ = mlx_lm.load(path)
    return model(mx.array(tokens)[None])[0].astype(mx.float32)


def converted(path, tokens):
    with TemporaryDirectory() as folder:
        mlx_lm.convert(path, f"{folder}/model", quantize=True, q_bits=4, q_group_size=64)
        return logits(f"{folder}/model", tokens)
