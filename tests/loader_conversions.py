"""Quantize a tiny llama with the libraries of .ci/torch, each through its own way of saving."""

import copy
import json
from functools import partial

import torch
import transformers
from safetensors.torch import save_file

TOKENS = torch.arange(64).reshape(2, 32)


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


def by_transformers(config, source, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config(), device_map="cpu")
    model.save_pretrained(folder)


def torchao(name, **settings):
    import torchao.quantization

    return transformers.TorchAoConfig(getattr(torchao.quantization, name)(**settings))


def by_compressed_tensors(presets, source, folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    groups = {preset: preset_name_to_scheme(preset, [target]) for preset, target in presets.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            tiles = module.weight.data.reshape(rows, len(module.weight) // rows, columns, -1)
            scale, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
            if hasattr(module, "input_scale"):
                module.input_scale.data.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def by_modelopt(preset, source, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, preset)), lambda each: each(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)


def by_fp8(settings, source, folder):
    """transformers quantizes a whole model only on a GPU, so its quantizer is given one weight at a time."""
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.config.quantization_config = transformers.FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=model.config.quantization_config))
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= quantizer.convert({name: [tensors[name]]})
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").write_text(json.dumps(model.generation_config.to_diff_dict()))


CONVERSIONS = {
    "bnb-8": partial(by_transformers, partial(transformers.BitsAndBytesConfig, load_in_8bit=True)),
    "torchao-int8": partial(by_transformers, partial(torchao, "Int8WeightOnlyConfig")),
    "torchao-fp8": partial(by_transformers, partial(torchao, "Float8WeightOnlyConfig")),
    "ct-block": partial(by_compressed_tensors, {"FP8_BLOCK": "Linear"}),
    "ct-static": partial(by_compressed_tensors, {"FP8": "Linear"}),
    "ct-mxfp4": partial(by_compressed_tensors, {"MXFP4A16": "Linear"}),
    "ct-mxfp8": partial(by_compressed_tensors, {"MXFP8A16": "Linear"}),
    "ct-mixed": partial(by_compressed_tensors, {"FP8_DYNAMIC": "re:.*attn.*_proj", "W4A16": "Linear"}),
    "modelopt-fp8": partial(by_modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-channel": partial(by_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-block": partial(by_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "fp8-32": partial(by_fp8, {"weight_block_size": (32, 64)}),
    "fp8-e8m0": partial(by_fp8, {"scale_fmt": "ue8m0"}),
    "fp8-tensor": partial(by_fp8, {"weight_block_size": None}),
}
