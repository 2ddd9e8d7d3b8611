"""The conversions that need mlx_lm. tests/compare_conversions.py runs this in that environment."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx_lm import convert
from mlx_lm.utils import load_model, quantize_model, save_config, save_model


def download(name, target):
    wanted = ["*.json", "model.safetensors", "merges.txt"]
    snapshot_download(name, local_dir=target, allow_patterns=wanted, ignore_patterns=["*/*"])


def quantize(source, target, settings):
    convert(source, target, quantize=True, **json.loads(settings))


def small_models(folder, target, *model_types):
    """The steps of `convert`, without a tokenizer."""
    for model_type in model_types:
        settings = {"rope_theta": 1e4} | ({"num_experts": 4} if "moe" in model_type else {})  # under mlx_lm's names
        model, config = quantize_model(*load_model(Path(folder, model_type), model_config=settings), 32, 4)
        mx.eval(model.parameters())
        save_model(Path(target, model_type), model)
        save_config(config, Path(target, model_type, "config.json"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
