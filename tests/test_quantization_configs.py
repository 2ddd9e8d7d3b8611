"""Each module is held to the format that its loader would give it."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from whole_models import GPTQ, NVFP4, UP, Folder, compared, ct, ct_config, ct_group, fp8, gptq, mlx, nvfp4, run, said

MLP, ATTENTION, NOT_UP = r".*mlp\.\w+", r".*self_attn\.\w+", f"(?!{UP}).*_proj"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CHANNELS = {"type": "float", "bits": 8, "strategy": "channel", "group_size": None}
MLX = {"bits": 4, "group_size": 32}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
tiles = partial(fp8, tile=(32, 32), key="weight_scale_inv")


def by_row(values, **more):
    return fp8(values, (1, values.shape[1]), **more)


def mixed(packer, config, bits=8):
    """The MLPs have other bits than the attention."""
    return Folder().pack(packer, config, ATTENTION).pack(partial(packer, bits=bits), only=MLP)


def as_mlx(folder, quantization):
    folder.config["quantization"] = quantization
    return folder


def moved(folder, place):
    place(folder, folder.config.pop("quantization_config"))
    return folder


def in_file(stem):
    return lambda folder, config: folder.files.update({stem: config})


def under_text_config(folder, config):
    folder.config["text_config"] = {"quantization_config": config}


def excluding(*names):
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "exclude_modules": names}}
    return moved(Folder().pack(fp8, config), in_file("hf_quant_config"))


def with_cache_scales(number):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    folder = Folder().pack(ct, ct_config(kv_cache_scheme=scheme))
    for name in ("k_scale", "v_scale") if number is not None else ():
        folder.tensors |= {f"model.layers.{at}.self_attn.{name}": np.float32(number) for at in (0, 1)}
    return folder


def static(**scales):
    group = ct_group(**CHANNELS) | {"input_activations": {"num_bits": 8, "type": "float", "dynamic": False}}
    return Folder().pack(partial(by_row, **scales), ct_config(group, format="float-quantized"))


EIGHT_BITS = {
    f"model.layers.{at}.mlp.{name}_proj": MLX | {"bits": 8} for at in (0, 1) for name in ("gate", "up", "down")
}
# A right checkpoint; one that differs from it in one respect; and what the kit must say of that.
TWINS = {
    "a pattern goes before a class": (
        mixed(ct, ct_config(ct_group(), ct_group("re:.*mlp", 8))),
        mixed(ct, ct_config(ct_group(), ct_group("re:mlp", 8))),
        "it is not in CT_B4_G32",
    ),
    "a module that no group targets": (
        Folder().pack(ct, ct_config(ct_group("re:.*mlp")), MLP),
        Folder().pack(ct, ct_config(ct_group("re:.*mlp"))),
        "nothing in `targets` names it",
    ),
    "ignore names a packed layer": (
        Folder().pack(ct, ct_config(ignore=["lm_head", UP]), NOT_UP),
        Folder().pack(ct, ct_config(ignore=["lm_head", UP])),
        f"`ignore` has '{UP}'",
    ),
    "ignore omits a float layer": (
        Folder().pack(ct, ct_config(ignore=["lm_head", r"re:.*1\.mlp.up"]), NOT_UP),
        Folder().pack(ct, ct_config(ignore=["lm_head", "up_proj"]), NOT_UP),
        f"{UP}.weight: it is plain F32",
    ),
    "ignore omits the head": (
        Folder().pack(ct, ct_config(ignore=[]), "(.*_proj|lm_head)"),
        Folder().pack(ct, ct_config(ignore=[])),
        "lm_head.weight: it is plain F32",
    ),
    "floats under a GPTQ config": (Folder().pack(gptq, GPTQ), Folder().pack(gptq, GPTQ, "none"), "a layer of GPTQ_B4"),
    "dynamic gives other bits": (
        mixed(gptq, GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}),
        mixed(gptq, GPTQ | {"dynamic": {".*": {}, "+:.*mlp": {"bits": 8}}}),
        "it is not in GPTQ_B4_G32_SYM",
    ),
    "dynamic excludes": (
        Folder().pack(gptq, GPTQ | {"dynamic": {"-:.*mlp": {}}}, ATTENTION),
        Folder().pack(gptq, GPTQ | {"dynamic": {"-:.*mlp": {}}}),
        "`dynamic` has '-:.*mlp'",
    ),
    "GPTQ's head": (
        Folder().pack(gptq, GPTQ | {"lm_head": False}),
        Folder().pack(gptq, GPTQ | {"lm_head": True}),
        "lm_head.weight: it is plain",
    ),
    "AutoRound's layers": (
        mixed(gptq, AUTO_ROUND | {"extra_config": EIGHT_BITS}),
        mixed(gptq, AUTO_ROUND | {"extra_config": EIGHT_BITS | {UP: {"bits": 16}}}),
        f"`extra_config` has '{UP}'",
    ),
    "AutoRound's zero points": (
        Folder().pack(gptq, AUTO_ROUND),
        Folder().pack(gptq, AUTO_ROUND | {"packing_format": "auto_round"}),
        "GPTQ_V2_B4_G32",
    ),
    "modules_to_not_convert has whole words": (
        Folder().pack(tiles, FP8 | {"weight_block_size": [32, 32], "modules_to_not_convert": ["gate"]}),
        Folder().pack(tiles, FP8 | {"weight_block_size": [32, 32], "modules_to_not_convert": ["mlp"]}),
        "`modules_to_not_convert` has 'mlp'",
    ),
    "a tile's rows come first": (
        Folder().pack(partial(tiles, tile=(16, 32), scales=ml_dtypes.bfloat16), FP8 | {"weight_block_size": [16, 32]}),
        Folder().pack(partial(tiles, tile=(16, 32), scales=ml_dtypes.bfloat16), FP8 | {"weight_block_size": [32, 16]}),
        "it is not in FP8_TILE_G16_R32_BF16",
    ),
    "no block size is one scale": (
        Folder().pack(partial(fp8, codes=ml_dtypes.float8_e4m3fnuz), FP8 | {"weight_block_size": None}),
        Folder().pack(tiles, FP8 | {"weight_block_size": None}),
        "it is not in FP8_TENSOR",
    ),
    "E5M2": (
        Folder().pack(partial(fp8, codes=ml_dtypes.float8_e5m2), FP8 | {"fmt": "e5m2"}),
        Folder().pack(partial(fp8, codes=ml_dtypes.float8_e5m2), FP8 | {"weight_block_size": None}),
        "its `weight` is F8_E5M2",
    ),
    "fbgemm": (
        Folder().pack(by_row, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        Folder().pack(fp8, {"quant_method": "fbgemm_fp8"}),
        "it is not in FP8_CHANNEL_F32",
    ),
    "MLX's overrides": (
        as_mlx(mixed(mlx, None), MLX | EIGHT_BITS),
        as_mlx(mixed(mlx, None), MLX | EIGHT_BITS | {UP: False}),
        f"`quantization` has '{UP}'",
    ),
    "a float that MLX is told to quantize": (
        as_mlx(Folder().pack(mlx, only=NOT_UP), MLX),
        as_mlx(Folder().pack(mlx, only=NOT_UP), MLX | {UP: MLX}),
        f"{UP}.weight: it is plain",
    ),
    "under text_config": (
        moved(Folder().pack(ct, ct_config()), under_text_config),
        moved(Folder().pack(ct, ct_config(ct_group(bits=8))), under_text_config),
        "it is not in CT_B8_G32",
    ),
    "quantize_config.json": (
        moved(Folder().pack(gptq, GPTQ), in_file("quantize_config")),
        Folder(Folder().files | {"quantize_config": GPTQ | {"bits": 8}}).pack(gptq, GPTQ),
        "which quantize_config.json declares",
    ),
    "hf_quant_config.json": (
        excluding("lm_head"),
        excluding("lm_head", "model.layers.1*"),
        "`exclude_modules` has 'model.layers.1*'",
    ),
    "input scales of 0": (static(input_scale=0.1), static(input_scale=0), "it is 0, and should be above 0"),
    "no input scales": (static(input_scale=0.1), static(), f"{UP}.input_scale"),
    "NVFP4 with no input scales": (
        Folder().pack(nvfp4, NVFP4 | {"quant_algo": "W4A16_NVFP4"}),
        Folder().pack(nvfp4, NVFP4),
        f"{UP}.input_scale",
    ),
    "KV scales of 0": (with_cache_scales(0.1), with_cache_scales(0), "self_attn.k_scale"),
    "no KV scales": (with_cache_scales(0.1), with_cache_scales(None), "self_attn.v_scale"),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_right_config_holds_and_its_twin_does_not(tmp_path, name):
    right, wrong, words = TWINS[name]
    assert compared(tmp_path, right) == (0, "")
    assert said("inspect", tmp_path / "converted") == (0, "")
    status, text = said("compare", tmp_path / "source", wrong.write(tmp_path / "wrong"))
    assert status == 1 and words in text, text


def test_inspect_sees_a_config_that_the_bytes_contradict(tmp_path):
    status, text = said("inspect", TWINS["ignore names a packed layer"][1].write(tmp_path / "wrong"))
    assert status == 1 and text.startswith(f"{UP}.weight: it is packed")


def test_a_list_may_have_the_names_that_the_loader_gives_a_multimodal_model(tmp_path):
    renamed = UP.replace("model.", "model.language_model.")
    assert compared(tmp_path, Folder().pack(ct, ct_config(ignore=["lm_head", renamed]), NOT_UP)) == (0, "")


@pytest.mark.parametrize(
    ("packer", "config", "words"),
    [
        (gptq, GPTQ | {"rotation": "hadamard"}, "quantization_config.rotation"),
        (gptq, GPTQ | {"dynamic": {".*mlp": {"adapter": {"rank": 8}}}}, "quantization_config.adapter"),
        (gptq, GPTQ | {"checkpoint_format": "marlin"}, "`checkpoint_format` marlin"),
        (gptq, GPTQ | {"quant_method": "hqq"}, "quant_method"),
        (ct, ct_config(ct_group(sub_block_structure=[8, 8])), "weights.sub_block_structure"),
        (ct, ct_config(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (ct, ct_config(ct_group("MyLinear")), "MyLinear"),
    ],
)
def test_what_the_kit_does_not_understand_is_not_judged(tmp_path, packer, config, words):
    status, text = compared(tmp_path, Folder().pack(packer, config))
    assert status == 2 and words in text, text


def test_an_unknown_key_can_be_ignored(tmp_path):
    assert compared(tmp_path, Folder().pack(gptq, GPTQ | {"by": "me"}), None, "--expect", "by=ignored") == (0, "")


def test_a_broken_pattern_is_refused_by_name(tmp_path):
    result = run("inspect", Folder().pack(ct, ct_config(ignore=["re:*mlp"])).write(tmp_path / "model"))
    assert result.exit_code == 2 and "'*mlp' in `quantization_config` is no regular expression" in result.output
