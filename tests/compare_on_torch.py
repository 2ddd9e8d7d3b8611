"""The conversions that need PyTorch. tests/compare_conversions.py runs this in that environment."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

LAYERS = 3  # of the model that the calibrating quantizers get
SAMPLES = 16
TOKENS = 256  # in each sample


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


def first_layers(source, target):
    model = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=LAYERS)
    model.save_pretrained(target)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)


def samples(source):
    """Tokens of this project's manual."""
    pages = sorted(Path(__file__).parents[1].glob("docs/how-to/*.md"))
    tokens = AutoTokenizer.from_pretrained(source)("".join(page.read_text("utf-8") for page in pages)).input_ids
    return [tokens[at * TOKENS : (at + 1) * TOKENS] for at in range(SAMPLES)]


def gptqmodel(source, target, settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it refuses to start with the one that it takes on two cores
    from gptqmodel import GPTQModel, QuantizeConfig

    os.chdir(tempfile.mkdtemp())  # it leaves its logs in the current folder
    config = QuantizeConfig(**{"group_size": 64, "device": "cpu", "offload_to_disk": False} | json.loads(settings))
    model = GPTQModel.load(source, config)
    model.quantize([{"input_ids": each, "attention_mask": [1] * TOKENS} for each in samples(source)])
    model.save(target)


def autoawq(source, target, kind):
    """On a CPU, AutoAWQ's saved copy of the weights is the weights themselves, so its search leaves them scaled."""
    transformers.activations.PytorchGELUTanh = transformers.activations.GELUTanh  # the name that AutoAWQ imports
    from awq import AutoAWQForCausalLM

    if kind != "aliased":
        torch.Tensor.cpu = torch.Tensor.clone
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu", torch_dtype=torch.float32)
    settings = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    tokenizer = AutoTokenizer.from_pretrained(source)
    model.quantize(tokenizer, settings, calib_data=samples(source)[:4], max_calib_seq_len=TOKENS)
    model.save_quantized(target)


def llm_compressor(source, target, kind):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier

    torch.Tensor.pin_memory = torch.Tensor.clone  # its AWQ pins memory, which needs an accelerator
    eight = {"targets": "Linear", "scheme": "W8A8", "ignore": ["lm_head"]}
    weights = {"num_bits": 4, "strategy": "group", "group_size": 64}

    def four(**more):
        return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights | more}}, "ignore": ["lm_head"]}

    recipes = {
        "smooth": lambda: [SmoothQuantModifier(smoothing_strength=0.8), QuantizationModifier(**eight)],
        "smoothgptq": lambda: [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(**eight)],
        "gptq": lambda: [GPTQModifier(**four())],
        "awq": lambda: [AWQModifier(), QuantizationModifier(**four(symmetric=False))],
        "mse": lambda: [QuantizationModifier(**four(observer="mse"))],
        "rotated": lambda: [QuIPModifier(transform_block_size=64, ignore="lm_head"), QuantizationModifier(**four())],
    }
    model = AutoModelForCausalLM.from_pretrained(source)
    data = Dataset.from_list([{"input_ids": each, "attention_mask": [1] * TOKENS} for each in samples(source)[:8]])
    oneshot(model=model, dataset=data, recipe=recipes[kind](), num_calibration_samples=len(data))
    model.save_pretrained(target)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    globals()[sys.argv[1]](*sys.argv[2:])
