"""llama.cpp's converter and quantizer, and then transformers as the engine."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM


def logits(path, tokens, format):
    with TemporaryDirectory() as folder, torch.no_grad():
        subprocess.run(
            [sys.executable, os.environ["LLAMA_CONVERTER"], path, "--outfile", f"{folder}/f.gguf"], check=True
        )
        quantize = f"{os.environ['LLAMA_PREFIX']}/bin/llama-quantize"
        subprocess.run([quantize, f"{folder}/f.gguf", f"{folder}/q.gguf", format, "1"], check=True)
        model = AutoModelForCausalLM.from_pretrained(folder, gguf_file="q.gguf", dtype=torch.float32)
        return model(torch.tensor(tokens).long()[None]).logits[0]
