"""Real models, and their conversions by other people's tools. Each is made once, under COMPARE_TOOLS."""

import json
import os
import shutil
import subprocess
from pathlib import Path

TESTS = Path(__file__).parent
MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
MODELS |= {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "t5": "google-t5/t5-small"}
GPTQ_SETTINGS = {
    "gptq2": {"bits": 2, "group_size": 32, "sym": False},
    "gptq3": {"bits": 3, "group_size": 32},
    "gptq4": {"bits": 4},
    "gptq8": {"bits": 8, "group_size": -1, "act_group_aware": False},
    "gptqact": {"bits": 4, "desc_act": True, "sym": False},
}
MLX_SETTINGS = {
    "mlx2": {"q_bits": 2, "q_group_size": 32},
    "mlx4": {},
    "mlx8": {"q_bits": 8},
    "mlxmixed": {"quant_predicate": "mixed_3_6"},
    **{f"mlx{mode}": {"q_mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")},
}


def tool(path):
    return Path(os.environ["COMPARE_TOOLS"], path)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def on(library, *arguments):
    run(
        tool(f"{library}/bin/python"),
        TESTS / ("compare_on_mlx.py" if library == "mlx" else "compare_on_torch.py"),
        *arguments,
    )


def made(name):
    """`smol`, `smol-Q4_0.gguf`, `smol-iIQ1_S.gguf` (with an importance matrix), `gpt2-mlx4`, `few-gptq4`, ..."""
    path, unfinished = tool("models") / name, tool("models") / f"unfinished-{name}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        shutil.rmtree(unfinished, ignore_errors=True)
        make(name, unfinished)
        unfinished.rename(path)
    if path.is_dir() and "-" in name and not (path / "tokenizer.json").exists():  # some tools leave that to the user
        for pattern in ("tokenizer*", "special_tokens_map.json", "chat_template.jinja"):
            for file in made(name.partition("-")[0]).glob(pattern):
                shutil.copy(file, path)
    return path


def make(name, target):
    model, _, kind = name.removesuffix(".gguf").partition("-")
    if name in MODELS:
        on("mlx", "download", MODELS[name], target)
    elif name == "few":
        on("torch", "first_layers", made("smol"), target)
    elif kind in GPTQ_SETTINGS:
        on("torch", "gptqmodel", made(model), target, json.dumps(GPTQ_SETTINGS[kind]))
    elif kind.startswith("awq"):
        on("torch", "autoawq", made(model), target, kind.removeprefix("awq"))
    elif kind.startswith("lc"):
        on("compressor", "llm_compressor", made(model), target, kind.removeprefix("lc"))
    elif kind == "resaved":
        on("torch", "resave", made(model), target)
    elif kind in MLX_SETTINGS:
        on("mlx", "quantize", made(model), target, json.dumps(MLX_SETTINGS[kind]))
    elif kind.startswith("bnb"):
        on("torch", "bitsandbytes", made(model), target, kind.removeprefix("bnb"))
    elif kind.startswith("ct"):
        on("torch", "compressed_tensors", made(model), target, kind.removeprefix("ct"))
    elif kind == "F16":
        script, folder = tool("converter/convert_hf_to_gguf.py"), made("gpt2-resaved" if model == "gpt2" else model)
        run(tool("torch/bin/python"), script, folder, "--outtype", "f16", "--outfile", target)
    elif kind == "imatrix":
        text = TESTS.parent / "docs/reference/tolerances.md"
        run(tool("llama/bin/llama-imatrix"), "-m", made(f"{model}-F16.gguf"), "-f", text, "--chunks", 3, "-o", target)
    else:
        weighted = ["--imatrix", made(f"{model}-imatrix.gguf")] if kind.startswith("i") else []
        run(tool("llama/bin/llama-quantize"), *weighted, made(f"{model}-F16.gguf"), target, kind.removeprefix("i"))
