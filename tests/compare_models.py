"""Small models for `compare`, written by `gguf` and `safetensors`, with names and permutations done by hand."""

import json

import gguf
import ml_dtypes
import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

from contract_fixtures.spec.schema import check_schema
from layout_conformance.cli import main

WIDTH, INNER, WORDS, HEADS, KV_HEADS = 256, 512, 320, 8, 2
# transformers' name, GGUF's, and the shape.
LAYER = [
    ("self_attn.q_proj", "attn_q", (WIDTH, WIDTH)),
    ("self_attn.k_proj", "attn_k", (WIDTH // HEADS * KV_HEADS, WIDTH)),
    ("self_attn.v_proj", "attn_v", (WIDTH // HEADS * KV_HEADS, WIDTH)),
    ("self_attn.o_proj", "attn_output", (WIDTH, WIDTH)),
    ("mlp.gate_proj", "ffn_gate", (INNER, WIDTH)),
    ("mlp.up_proj", "ffn_up", (INNER, WIDTH)),
    ("mlp.down_proj", "ffn_down", (WIDTH, INNER)),
    ("input_layernorm", "attn_norm", (WIDTH,)),
    ("post_attention_layernorm", "ffn_norm", (WIDTH,)),
]
TENSORS = [
    ("model.embed_tokens", "token_embd", (WORDS, WIDTH)),
    *((f"model.layers.{at}.{theirs}", f"blk.{at}.{ours}", shape) for at in (0, 1) for theirs, ours, shape in LAYER),
    ("model.norm", "output_norm", (WIDTH,)),
    ("lm_head", "output", (WORDS, WIDTH)),
]
CONFIG = {"model_type": "llama", "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}


def gaussian(shape, seed):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    values = 1 + 0.2 * values if len(shape) == 1 else 0.02 * values
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def source_tensors(seed=0):
    return {f"{name}.weight": gaussian(shape, [seed, at]) for at, (name, _, shape) in enumerate(TENSORS)}


def permuted(values, heads):
    """Row 2i of a head is its row i, and row 2i + 1 is row i of its second half."""
    size = len(values) // heads
    return values[[head * size + row // 2 + row % 2 * (size // 2) for head in range(heads) for row in range(size)]]


def gguf_tensors(source, permutes=True):
    tensors = {
        f"{ours}.weight": source[f"{name}.weight"].copy() for name, ours, _ in TENSORS if f"{name}.weight" in source
    }
    for name in tensors if permutes else ():
        if heads := {"attn_q": HEADS, "attn_k": KV_HEADS}.get(name.split(".")[-2]):
            tensors[name] = permuted(tensors[name], heads)
    return tensors


def write_folder(folder, tensors, config=CONFIG):
    """Floats of 32 bits are stored as BF16."""
    folder.mkdir(exist_ok=True)
    narrow = {name: each.astype(ml_dtypes.bfloat16) for name, each in tensors.items() if each.dtype == np.float32}
    save_file(
        {name: np.ascontiguousarray(each) for name, each in (tensors | narrow).items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path, tensors, format="Q4_0", architecture="llama", keys=(), **options):
    """A tensor of bytes is taken to be in the format already."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, number in dict(keys).items():
        writer.add_uint32(key, number)
    for name, values in tensors.items():
        kind = gguf.GGMLQuantizationType[format if values.ndim > 1 else "F32"]
        data = values if values.dtype == np.uint8 else gguf.quantize(np.ascontiguousarray(values), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)])


def report_of(*arguments):
    result = run(*arguments, "--json")
    assert result.stdout, result.output
    report = json.loads(result.stdout)
    check_schema(report, "compare", "the report")
    assert result.exit_code == {"holds": 0, "violation": 1, "incomplete": 2}[report["outcome"]]
    return report


def wrong_rows(*arguments):
    return [row for row in report_of(*arguments)["tensors"] if row["status"] != "holds"]


def findings(*arguments):
    """By label, the status and relation of whatever does not hold."""
    report = report_of(*arguments)
    found = {
        row["label"]: f"{row['status']} {row['relation']}" for row in report["tensors"] if row["status"] != "holds"
    }
    assert bool(found) == (report["outcome"] != "holds")
    return found
