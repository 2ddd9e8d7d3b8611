"""llama.cpp 9222 aborts on a model whose NVFP4 embedding is also its head. `LLAMA_PREFIX` is the folder of its bin/."""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

WIDTH = 64
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def write(path, ends):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(32)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(WIDTH)
    writer.add_tokenizer_model("none")
    for name in ends:
        writer.add_tensor(
            f"{name}.weight", np.zeros((WIDTH, gguf.GGML_QUANT_SIZES[NVFP4][1]), np.uint8), raw_dtype=NVFP4
        )
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.ones((WIDTH, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


bench = Path(os.environ["LLAMA_PREFIX"], "bin", "llama-bench")
for title, ends in {"with a head": ("token_embd", "output"), "tied": ("token_embd",)}.items():
    with TemporaryDirectory() as folder:
        write(f"{folder}/model.gguf", ends)
        command = [bench, "-m", f"{folder}/model.gguf", "-p", "1", "-n", "0", "-r", "1", "-t", "1"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    print(f"{title}: {'fails an assertion' if 'GGML_ASSERT' in done.stderr else f'exits {done.returncode}'}")
