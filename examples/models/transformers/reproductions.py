"""What transformers gets wrong in whole models, with nothing of the kit. Each function returns what it saw."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import bitsandbytes
import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3MoeConfig

WIDTH = 128
SIZES = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": WIDTH}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": WIDTH}
FP8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def load(folder, **options):
    """Returns the model, and which tensors it reports as missing or unexpected."""
    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", output_loading_info=True, **options)


def with_packed_projections(folder, quantization, pack, floats=()):
    """Loads a Qwen3-MoE with a module for each expert, as published ones have. `pack` gives a projection's tensors."""
    config = Qwen3MoeConfig(**SIZES, num_hidden_layers=1, vocab_size=32, num_experts=2, num_experts_per_tok=1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight") and not any(part in key for part in floats)]:
        tensors |= {key.removesuffix("weight") + name: tensor for name, tensor in pack(tensors.pop(key)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))
    return load(folder)


def compressed(packing, weights, inputs=None, ignore=()):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    head = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": packing}
    return head | {"config_groups": {"group_0": group}, "ignore": ["lm_head", "re:.*mlp.gate$", *ignore]}


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def int4(_weight):
    scale = torch.ones(WIDTH, 1, dtype=torch.bfloat16)
    return {"weight_packed": words(WIDTH, WIDTH // 8), "weight_scale": scale, "weight_shape": torch.tensor([WIDTH] * 2)}


def gptq(_weight):
    packed = {"qweight": words(WIDTH // 8, WIDTH), "qzeros": words(1, WIDTH // 8), "g_idx": words(WIDTH)}
    return packed | {"scales": torch.ones(1, WIDTH, dtype=torch.float16)}


def refusal(action):
    try:
        action()
    except RuntimeError as error:
        return f"refused: {str(error)[:60]}"
    return None


def written(writer, tensors):
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_head_count_kv(2)
    writer.add_vocab_size(32)
    for name, shape in tensors.items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def split_gguf(folder):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=1)
    written(writer, {"token_embd.weight": (32, WIDTH), "output_norm.weight": (WIDTH,)})
    _, report = load(folder, gguf_file="model-00001-of-00002.gguf")
    return "model.norm.weight" in report["missing_keys"] and "runs without the tensor that the second file holds"


def width_of_experts_in_gguf(folder):
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3moe")
    writer.add_expert_feed_forward_length(1536)
    written(writer, {"token_embd.weight": (32, WIDTH)})
    width = AutoConfig.from_pretrained(folder, gguf_file="model.gguf").moe_intermediate_size
    return width != 1536 and f"takes {width} for the file's 1536"


def global_scales_of_experts(folder):
    def halves(_weight):  # 1 · 2 / 4
        codes = torch.full((WIDTH, WIDTH // 2), 0x22, dtype=torch.uint8)
        scales = torch.full((WIDTH, WIDTH // 16), 2.0).to(torch.float8_e4m3fn)
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": torch.tensor([4.0])}

    nvfp4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    model, _ = with_packed_projections(folder, compressed("nvfp4-pack-quantized", nvfp4), halves)
    model(torch.tensor([[1]]))
    layer = model.model.layers[0]
    dense = layer.self_attn.q_proj.weight[0, 0].item()
    expert = layer.mlp.experts.down_proj[0, 0, 0].item()
    return dense != expert and f"reads the same tensors as {dense} in q_proj and as {expert} in an expert"


def input_scales_of_experts(folder):
    def fp8(weight):
        return {"weight": weight.to(torch.float8_e4m3fn), "weight_scale": torch.ones(1), "input_scale": torch.ones(1)}

    _, report = with_packed_projections(folder, compressed("float-quantized", FP8, FP8), fp8)
    dropped = [key for key in report["unexpected_keys"] if key.endswith("input_scale")]
    return dropped and f"drops {len(dropped)} input scales, such as {min(dropped)}"


def ignored_experts(folder):
    config = compressed("pack-quantized", INT4, ignore=["re:.*experts.*"])
    return refusal(lambda: with_packed_projections(folder, config, int4, floats=["experts"]))


def zero_points_of_experts(folder):
    def with_zero_points(weight):
        return int4(weight) | {"weight_zero_point": words(WIDTH // 8, 1)}

    with_packed_projections(folder, compressed("pack-quantized", INT4), int4)  # it takes the same without them
    config = compressed("pack-quantized", INT4 | {"symmetric": False})
    return refusal(lambda: with_packed_projections(folder, config, with_zero_points))


def bitsandbytes_experts(folder):
    def nf4(weight):
        codes, state = bitsandbytes.functional.quantize_4bit(weight, quant_type="nf4")
        return {"weight": codes} | {f"weight.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}

    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return refusal(lambda: with_packed_projections(folder, config, nf4))


def gptq_experts(folder):
    _, report = with_packed_projections(folder, GPTQ, gptq)
    return report["missing_keys"] and f"runs without {sorted(report['missing_keys'])}"


def gptq_dynamic(folder):
    _, report = with_packed_projections(folder, GPTQ | {"dynamic": {"-:.*o_proj": {}}}, gptq, floats=["o_proj"])
    return any("o_proj.qweight" in key for key in report["missing_keys"]) and "packs a module that `dynamic` excludes"


FAULTS = (
    split_gguf,
    width_of_experts_in_gguf,
    global_scales_of_experts,
    input_scales_of_experts,
    ignored_experts,
    zero_points_of_experts,
    bitsandbytes_experts,
    gptq_experts,
    gptq_dynamic,
)

if __name__ == "__main__":
    seen = {}
    for fault in FAULTS:
        with TemporaryDirectory() as folder:
            seen[fault.__name__] = fault(Path(folder))
    print("\n".join(f"{name}: {what or 'no longer seen'}" for name, what in seen.items()))
    sys.exit(not all(seen.values()))
