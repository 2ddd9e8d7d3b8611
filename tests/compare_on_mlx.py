"""The conversions that need mlx_lm. tests/compare_conversions.py runs this in that environment."""

import json
import sys

from huggingface_hub import snapshot_download
from mlx_lm import convert


def download(name, target):
    wanted = ["*.json", "model.safetensors", "merges.txt", "vocab.txt", "spiece.model"]
    snapshot_download(name, local_dir=target, allow_patterns=wanted, ignore_patterns=["onnx/*", "openvino/*"])


def quantize(source, target, settings):
    convert(source, target, quantize=True, **json.loads(settings))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
