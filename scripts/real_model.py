"""Run relayout, audit and --layout-gguf on a real model, quantized by llama.cpp.

It needs `huggingface_hub`, `safetensors`, `llama-quantize`, and GGML_PREFIX as for examples/ggml.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUT = "INPUT_BLOCK_MAJOR"
FORGOTTEN = "blk.7.ffn_down.weight"
GGML_EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "ggml"


def write_f16(path):
    config, tokenizer = (
        json.loads(Path(hf_hub_download(MODEL, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(safetensors.deserialize(Path(hf_hub_download(MODEL, "model.safetensors")).read_bytes())):
        data = np.frombuffer(tensor["data"], np.uint8)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor["dtype"]]).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves of a head
            values = values.reshape(-1, 2, head // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), values.astype("f2" if values.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def kit(*arguments, status=0):
    click.secho(f"layout-conformance {' '.join(map(str, arguments))}", bold=True)
    done = subprocess.run([sys.executable, "-m", "layout_conformance", *arguments], stdout=subprocess.PIPE, text=True)
    click.echo(done.stdout)
    require(done.returncode == status, f"the exit status is {done.returncode}, not {status}")
    return done.stdout


def require(condition, message):
    if not condition:
        raise click.ClickException(message)


def leave_in_file_order(source, converted):
    """Put one tensor's original bytes back, as a converter that missed it would."""
    original = next(tensor for tensor in gguf.GGUFReader(source).tensors if tensor.name == FORGOTTEN)
    moved = next(tensor for tensor in gguf.GGUFReader(converted).tensors if tensor.name == FORGOTTEN)
    with converted.open("r+b") as file:
        file.seek(moved.data_offset)
        file.write(original.data.tobytes())


def run(folder, llama_quantize):
    f16, source, converted, back = (folder / f"{name}.gguf" for name in ("f16", "q4_k_m", "converted", "back"))
    write_f16(f16)
    done = subprocess.run([llama_quantize, f16, source, "Q4_K_M"], capture_output=True, text=True, errors="replace")
    require(done.returncode == 0, f"llama-quantize failed:\n{done.stderr[-2000:]}")

    for layout in ("GGML_8X8", LAYOUT):
        kit("relayout", source, converted, "--layout", layout, "--force")
        kit("audit", source, converted, "--layout", layout)
    kit("relayout", converted, back, "--layout", "ROW_MAJOR", "--force")
    require(back.read_bytes() == source.read_bytes(), "converting back did not give the source")

    leave_in_file_order(source, converted)
    said = kit("audit", source, converted, "--layout", LAYOUT, status=1)
    require(FORGOTTEN in said and "in ROW_MAJOR" in said and " 1 wrong-layout" in said, "the tensor was not named")

    pytest = [sys.executable, "-m", "pytest", "-q", "layout-conformance.toml", "--layout-gguf", source, "-k", "model-"]
    require(subprocess.run(pytest, cwd=GGML_EXAMPLE).returncode == 0, "ggml did not pass --layout-gguf")


@click.command(help=__doc__)
@click.option("--llama-quantize", default="llama-quantize", help="The program's path, if it is not on the PATH.")
@click.option("--keep", type=click.Path(file_okay=False, path_type=Path), help="Leave the models in this folder.")
def main(llama_quantize, keep):
    require(shutil.which(llama_quantize), f"{llama_quantize} was not found; conda-forge's llama.cpp has it")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        run(folder, llama_quantize)


if __name__ == "__main__":
    main()
