"""The conversions that need PyTorch. tests/compare_conversions.py runs this in that environment."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

SIZES = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "llama": {"attention_bias": True, "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 512}},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 128, "head_dim": 32},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_ctx": 1024},
}


def resave(source, target):
    """Without GPT-2's attention masks, which llama.cpp's converter refuses."""
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(target)
    for path in Path(source).glob("[tv]*.json"):
        shutil.copy(path, target)


def bitsandbytes(source, target, kind):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=kind == "nf4")
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(target)


def compressed_tensors(source, target, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = AutoModelForCausalLM.from_pretrained(source), preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    if args.group_size == 128:  # which does not divide SmolLM2's rows
        args.group_size = 64
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups, outer = module.weight.data.reshape(*module.weight_scale.shape, -1), None
            if hasattr(module, "weight_global_scale"):
                outer = module.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale=outer)
            module.weight_scale.data = scale.to(module.weight_scale.dtype)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(target)
    compressor.update_config(target)


def with_mxfp4_experts(folder):
    """As gpt-oss is published: random codes and scales in place of the experts."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, in_, out = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, out, in_ // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 122, (experts, out, in_ // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def small_models(converter, target, *model_types):
    """A random model of each type, and what llama.cpp's converter makes of it, without a tokenizer."""
    sys.path[:0] = [converter, f"{converter}/gguf-py"]
    import gguf
    from conversion import get_model_class

    for name in model_types:
        torch.manual_seed(0)
        model_type = name.removesuffix("-mxfp4")
        config, folder = (
            AutoConfig.for_model(model_type, **SIZES | SETTINGS.get(model_type, {})),
            Path(target, name),
        )
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # norms and biases start as constants
            parameter.data += 0.05 * torch.randn_like(parameter)
        model.to(torch.bfloat16).save_pretrained(folder)
        if name != model_type:
            with_mxfp4_experts(folder)
        words = {"model": {"vocab": {f"w{number}": number for number in range(300)}}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(words))
        kind = get_model_class(type(model).__name__)
        kind.set_vocab = lambda self: None
        kind(folder, gguf.LlamaFileType.MOSTLY_Q8_0, Path(target, f"{name}.gguf")).write()
        (folder / "tokenizer.json").unlink()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    globals()[sys.argv[1]](*sys.argv[2:])
