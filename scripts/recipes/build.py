"""Build the tiny models of models.toml, and convert each with llama.cpp's converter. This needs PyTorch.

    build.py TOOLS OUT NAME...

TOOLS is the folder that .ci/compare fills. OUT/NAME gets source/, bf16.gguf, q4_k_m.gguf and perhaps mmproj.gguf.
"""

import json
import logging
import runpy
import shutil
import subprocess
import sys
import tomllib
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

TABLE = tomllib.loads(Path(__file__).with_name("models.toml").read_text())
WORDS = TABLE["groups"]["common"]["vocab_size"]


def random_model(entry):
    settings = {}
    for group in ["common", *entry.get("with", [])]:
        settings |= TABLE["groups"][group]
    settings = json.loads(json.dumps(settings | entry.get("settings", {})))  # a config changes what it is given
    if "vision" in entry:
        settings = {"text_config": settings, "vision_config": dict(entry["vision"]), **entry.get("outer", {})}
    torch.manual_seed(0)
    kind = getattr(transformers, entry["class"])
    model = kind(kind.config_class(**settings))
    for tensor in model.state_dict().values():  # norms and biases start as constants, which hide any change of order
        if tensor.is_floating_point():
            size = tensor.square().mean().sqrt().item() or 0.1
            tensor += 0.2 * size * torch.randn_like(tensor)
    return model.to(torch.bfloat16)


def stack_experts(tensors):
    """Qwen's later models are published with all of a layer's experts in two tensors."""
    for name in [name for name in tensors if name.endswith(".experts.0.up_proj.weight")]:
        stem = name.removesuffix(".0.up_proj.weight")
        count = sum(each.startswith(stem) for each in tensors) // 3
        stacks = {}
        for role in ("gate", "up", "down"):
            stacks[role] = torch.stack([tensors.pop(f"{stem}.{at}.{role}_proj.weight") for at in range(count)])
        tensors[f"{stem}.gate_up_proj"] = torch.cat([stacks["gate"], stacks["up"]], dim=1)
        tensors[f"{stem}.down_proj"] = stacks["down"]


def add_further_layer(tensors, config, style):
    """The layer that predicts a further token, which transformers does not build. It is shaped like the last."""
    settings = config.get("text_config", config)
    count = settings["num_hidden_layers"]
    width = settings["hidden_size"]
    if style == "qwen":
        layer = "mtp.layers.0."
        own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        layer = f"model.layers.{count}."
        own = [layer + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    last = f".layers.{count - 1}."
    shapes = {layer + key.partition(last)[2]: tensor.shape for key, tensor in tensors.items() if last in key}
    shapes |= {f"{name}.weight": (width,) for name in own} | {f"{own[0]}.weight": (width, 2 * width)}
    tensors |= {key: (0.05 * torch.randn(shape)).to(torch.bfloat16) for key, shape in shapes.items()}
    settings |= {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}


def pack_experts(tensors, config):
    """gpt-oss is published with its experts in MXFP4. Any codes and scales will do."""
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, in_, out = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, out, in_ // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 122, (experts, out, in_ // 32), dtype=torch.uint8)
    config["quantization_config"] = {"quant_method": "mxfp4"}


def save_as_published(name, entry, folder):
    random_model(entry).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config", {})):
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in (section.get("rope_parameters") or {}):
                section[key] = section["rope_parameters"][key]
        section |= entry.get("published", {})
        for key in entry.get("without", []):
            section.pop(key, None)
    tensors = load_file(folder / "model.safetensors")
    for old, new in entry.get("renamed", {}).items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    if "further" in entry:
        add_further_layer(tensors, config, entry["further"])
    if name == "qwen3_5_moe":
        stack_experts(tensors)
    if name == "qwen3_vl_moe":  # published as [experts, in, out]
        tensors |= {key: tensor.mT.contiguous() for key, tensor in tensors.items() if ".experts." in key}
    if name == "gpt_oss_mxfp4":
        pack_experts(tensors, config)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def save_tokenizer(folder):
    special = ["<pad>", "<s>", "</s>", "<unk>", "[IMG]", "[IMG_BREAK]"]
    words = special + [f"word{number}" for number in range(len(special), WORDS)]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), eos_token="</s>")
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def load_converter(folder):
    """Returns a function that runs the converter in this process. It knows no made-up vocabulary, so it writes none."""
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    import conversion

    conversion.load_all_models()
    for kind in conversion.ModelBase._model_classes[conversion.ModelType.TEXT].values():
        kind.set_vocab = lambda model: model._set_vocab_none()

    def convert(source, target, *flags):
        sys.argv = ["convert", str(source), "--outtype", "bf16", "--outfile", str(target), *flags]
        runpy.run_path(str(folder / "convert_hf_to_gguf.py"), run_name="__main__")

    return convert


def build(name, folder, convert, quantizer):
    entry = TABLE["models"][name]
    save_as_published(name, entry, folder / "source")
    save_tokenizer(folder / "source")
    unreadable = mock.patch("transformers.AutoConfig.from_pretrained", side_effect=OSError)
    with unreadable if entry.get("raw") else nullcontext():
        convert(folder / "source", folder / "bf16.gguf", *entry.get("flags", []))
    if "vision" in entry:
        convert(folder / "source", folder / "mmproj.gguf", "--mmproj")
    command = [quantizer, "--allow-requantize", folder / "bf16.gguf", folder / "q4_k_m.gguf", "Q4_K_M", "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr[-300:])


def main(tools, out, *names):
    logging.basicConfig(level=logging.ERROR)
    transformers.logging.disable_progress_bar()
    convert = load_converter(Path(tools, "converter"))
    failed = []
    for name in names:
        unfinished = Path(out, f"unfinished-{name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            build(name, unfinished, convert, Path(tools, "llama/bin/llama-quantize"))
            unfinished.rename(Path(out, name))
        except (Exception, SystemExit):
            failed.append(f"FAILED {name}: {traceback.format_exc(limit=-1)}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
