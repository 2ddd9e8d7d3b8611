"""A tiny llama with its settings and tokenizer, as a folder and as a GGUF. The packers here use nothing of the kit."""

import json
import re
from dataclasses import dataclass, field

import gguf
import ml_dtypes
import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

from compare_models import gaussian, permuted
from contract_fixtures.spec.schema import check_schema
from layout_conformance.cli import main

WIDTH, INNER, WORDS, HEADS, KV_HEADS, LAYERS = 64, 128, 40, 4, 2, 2
HEAD_SIZE = WIDTH // HEADS
LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
SHAPES = {
    "model.embed_tokens": (WORDS, WIDTH),
    **{f"model.layers.{at}.{name}": shape for at in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm": (WIDTH,),
    "lm_head": (WORDS, WIDTH),
}
SPECIAL = ["<|text|>", "<|start|>", "<|end|>"]
VOCABULARY = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyzéĠ", *(f"a{letter}" for letter in "abcdefghi")]
MERGES = [f"a {letter}" for letter in "abcdefghi"]
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
UP = "model.layers.1.mlp.up_proj"
GROUP = 32


def files():
    """Returns the JSON files of the source, by their stems."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": WORDS, "num_hidden_layers": LAYERS}
    start = [{"SpecialToken": {"id": "<|start|>"}}, {"Sequence": {"id": "A"}}]
    return {
        "config": {
            **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 512, **sizes},
            **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "tie_word_embeddings": False},
            **{"rope_theta": 100000, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2},
        },
        "generation_config": {"bos_token_id": 1, "eos_token_id": 2},
        "tokenizer": {
            "added_tokens": [{"id": at, "content": word, "special": True} for at, word in enumerate(SPECIAL)],
            "pre_tokenizer": {"type": "ByteLevel"},
            "post_processor": {"type": "TemplateProcessing", "single": start},
            "model": {"type": "BPE", "vocab": {word: at for at, word in enumerate(VOCABULARY)}, "merges": [*MERGES]},
        },
        "tokenizer_config": {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE},
    }


def weights():
    return {f"{name}.weight": gaussian(shape, at) for at, (name, shape) in enumerate(SHAPES.items())}


@dataclass
class Folder:
    files: dict = field(default_factory=files)
    tensors: dict = field(default_factory=weights)

    @property
    def config(self):
        return self.files["config"]

    def pack(self, packer, config=None, only=".*_proj"):
        """Packs the matrices whose modules match."""
        for module in [name.removesuffix(".weight") for name in self.tensors if re.fullmatch(rf"{only}\.weight", name)]:
            packed = packer(self.tensors.pop(f"{module}.weight"))
            self.tensors |= {f"{module}.{key}": array for key, array in packed.items()}
        self.config.update({"quantization_config": config} if config else {})
        return self

    def write(self, path):
        path.mkdir()
        save_file({name: np.array(each, order="C") for name, each in self.tensors.items()}, path / "model.safetensors")
        for stem, content in self.files.items():
            (path / f"{stem}.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
        return path


def gguf_keys():
    return {
        **{"llama.block_count": LAYERS, "llama.context_length": 512, "llama.embedding_length": WIDTH},
        **{"llama.feed_forward_length": INNER, "llama.attention.head_count": HEADS, "llama.vocab_size": WORDS},
        **{"llama.attention.head_count_kv": KV_HEADS, "llama.rope.dimension_count": HEAD_SIZE},
        **{"llama.rope.freq_base": 100000.0, "llama.attention.layer_norm_rms_epsilon": 1e-5},
        **{"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "smollm", "tokenizer.ggml.tokens": [*VOCABULARY]},
        **{"tokenizer.ggml.token_type": [3] * 3 + [1] * (WORDS - 3), "tokenizer.ggml.merges": [*MERGES]},
        **{"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2, "tokenizer.ggml.add_bos_token": True},
        "tokenizer.chat_template": TEMPLATE,
    }


def gguf_weights():
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    tensors = {names.get_name(name, [".weight"]): values for name, values in weights().items()}
    heads = {"attn_q": HEADS, "attn_k": KV_HEADS}
    return {name: permuted(each, heads[role]) if (role := name.split(".")[-2]) in heads else each
            for name, each in tensors.items()}  # fmt: skip


@dataclass
class Gguf:
    keys: dict = field(default_factory=gguf_keys)
    tensors: dict = field(default_factory=gguf_weights)
    architecture: str = "llama"

    def write(self, path):
        """A key of None is left out."""
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            if value is not None:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for name, values in self.tensors.items():
            writer.add_tensor(name, np.asarray(values, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def _rounded(values, bits):
    groups = values.reshape(len(values), -1, GROUP)
    scales = (np.abs(groups).max(2) / (2 ** (bits - 1) - 1)).astype(np.float16)
    return np.rint(groups / scales[..., None]).reshape(values.shape) + 2 ** (bits - 1), scales


def _words(codes, bits):
    shifted = codes.astype("u4").reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits, dtype="u4")
    return shifted.sum(2, dtype="u4").view("i4")


def ct(values, bits=4):
    codes, scales = _rounded(values, bits)
    return {"weight_packed": _words(codes, bits), "weight_scale": scales, "weight_shape": np.array(values.shape)}


def gptq(values, bits=4):
    codes, scales = _rounded(values, bits)
    zeros = _words(np.full(scales.T.shape, 2 ** (bits - 1) - 1), bits)
    g_idx = np.arange(values.shape[1], dtype="i4") // GROUP
    return {"qweight": _words(codes, bits).T, "scales": scales.T, "qzeros": zeros, "g_idx": g_idx}


def mlx(values, bits=4):
    codes, scales = _rounded(values, bits)
    return {"weight": _words(codes, bits).view("u4"), "scales": scales, "biases": scales * -(2 ** (bits - 1))}


def fp8(values, tile=None, key="weight_scale", codes=ml_dtypes.float8_e4m3fn, scales=np.float32, **more):
    rows, columns = tile or values.shape
    tiles = values.reshape(len(values) // rows, rows, -1, columns)
    largest = float(ml_dtypes.finfo(codes).max)
    scale = (np.abs(tiles).max((1, 3)) / largest).astype(scales)
    scaled = (tiles / scale.astype("f4")[:, None, :, None]).clip(-largest, largest)
    others = {name: np.float32(number) for name, number in more.items()}
    return {"weight": scaled.reshape(values.shape).astype(codes), key: scale, **others}


def nvfp4(values, **more):
    groups = values.reshape(len(values), -1, 16)
    outer = np.float32(np.abs(values).max() / (6 * 448))
    scales = (np.abs(groups).max(2) / 6 / outer).astype(ml_dtypes.float8_e4m3fn)
    scaled = (groups / (scales.astype("f4") * outer)[..., None]).clip(-6, 6)
    codes = scaled.astype(ml_dtypes.float4_e2m1fn).view("u1").reshape(values.shape)
    others = {name: np.float32(number) for name, number in more.items()}
    return {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": outer, **others}


def ct_config(*groups, **more):
    config_groups = {f"group_{at}": group for at, group in enumerate(groups or [ct_group()])}
    usual = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    return {**usual, "config_groups": config_groups, **more}


def ct_group(target="Linear", bits=4, **weights):
    return {"targets": [target], "weights": {"num_bits": bits, "group_size": GROUP, **weights}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def said(*arguments):
    """Returns the exit status, and a line for each tensor or key that does not hold."""
    result = run(*arguments, "--json")
    assert result.stdout, result.output
    report = json.loads(result.stdout)
    check_schema(report, "compare", "the report")
    rows = [row for row in report["settings"] + report["tensors"] if row["status"] != "holds"]
    return result.exit_code, "\n".join(f"{row['label']}: {row['message']}: {row['detail']}" for row in rows)


def compared(folder, converted, source=None, *options):
    return said(
        "compare", (source or Folder()).write(folder / "source"), converted.write(folder / "converted"), *options
    )
