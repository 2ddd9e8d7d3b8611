"""transformers as an engine."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def logits(path, tokens, dtype="float32"):
    path = Path(path)
    folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
    model = AutoModelForCausalLM.from_pretrained(folder, gguf_file=file, dtype=getattr(torch, dtype), device_map="cpu")
    with torch.no_grad():
        return model(torch.tensor(tokens).long()[None]).logits[0].float()
