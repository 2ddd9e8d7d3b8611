"""The formats of contract 1.3.0 against the libraries that write them, in the environment of .ci/torch."""

import ast
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from contract_fixtures import PackedWeight, fixture

pytestmark = [pytest.mark.slow, pytest.mark.torch]

SHAPE = (128, 256)
# Packages that cannot be installed beside the others. .ci/torch unpacks each into a folder of this one.
APART = Path(os.environ.get("TORCH_APART", Path(__file__).parents[1] / ".tools" / "torch-apart"))


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="see .ci/torch")
    torch.manual_seed(0)
    return torch


def decoded(format, tensors, shape=SHAPE):
    return PackedWeight(format, "CHECKPOINT", shape, tensors).decode()


@pytest.mark.parametrize(
    "format",
    [f"FP8_{family}_{codes}" for family in ("TENSOR", "CHANNEL") for codes in ("FNUZ", "E5M2_BF16")],
)
def test_other_fp8_codes_mean_what_they_do_in_pytorch(torch, format):
    weight = fixture(format, SHAPE).canonical
    tensors = weight.torch()
    expected = tensors["weight"].float() * tensors["weight_scale"].float()
    np.testing.assert_array_equal(decoded(format, tensors), expected.numpy())


@pytest.mark.parametrize("suffix", ["G32_R32_F32", "G128_R64_BF16", "G128_R1", "G128_R128_E8M0", "G64_R16_FNUZ"])
def test_transformers_reads_tiles_alike(torch, suffix):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight = fixture(f"FP8_TILE_{suffix}", SHAPE).canonical
    tensors = weight.torch()
    found = Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["weight_scale_inv"], torch.float32)
    np.testing.assert_array_equal(weight.decode(), found.numpy())


@pytest.mark.parametrize(
    "format",
    [
        "CT_FP8_TILE_G128_R64_F32",
        "CT_FP8_TILE_G32_R16_F32",
        "CT_MXFP4",
        "CT_MXFP8",
        "FP8_G128_F32",
        "INT8_G64_F32",
        "INT8_TENSOR_F32",
    ],
)
def test_the_codec_reads_what_compressed_tensors_writes_under_the_contracts_config(torch, format):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.quantization.utils import calculate_qparams

    from contract_fixtures import load_contract
    from contract_fixtures.spec.checkpoints import config_of

    config = QuantizationConfig.model_validate(config_of(load_contract().format(format))["quantization_config"])
    scheme = config.config_groups["group_0"]
    group = scheme.weights.group_size
    rows, columns = scheme.weights.block_structure or ((1, group) if group else SHAPE)
    values = torch.randn(SHAPE)
    tiles = values.reshape(SHAPE[0] // rows, rows, -1, columns)
    scale, _ = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
    scale = scale.reshape(1) if scheme.weights.strategy == "tensor" else scale
    compressor = BaseCompressor.get_value_from_registry(config.format)
    tensors = compressor.compress({"weight": values, "weight_scale": scale}, scheme)
    found = decoded(format, tensors)
    np.testing.assert_array_equal(found, compressor.decompress(tensors, scheme)["weight"].float().numpy())
    assert np.linalg.norm(found - values.numpy()) < 0.2 * values.norm()


ACT_ORDER = """
import sys, torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs
from safetensors.torch import save_file

torch.manual_seed(0)
args = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
g_idx = (torch.randperm(256) // 32).int()
scale = torch.rand(128, 8) + 0.5
compressor = PackedQuantizationCompressor()
tensors = compressor.compress_weight(4 * torch.randn(128, 256), scale, args, g_idx=g_idx)
tensors |= {"weight_scale": scale, "weight_g_idx": g_idx}
save_file(tensors | {"values": compressor.decompress_weight(tensors, args)}, sys.argv[1])
"""


def test_the_codec_reads_the_act_order_groups_of_an_older_compressed_tensors(torch, tmp_path):
    from safetensors.torch import load_file

    environment = os.environ | {"PYTHONPATH": str(APART / "compressed-tensors")}
    subprocess.run([sys.executable, "-c", ACT_ORDER, tmp_path / "saved"], env=environment, check=True)
    tensors = load_file(tmp_path / "saved")
    values = tensors.pop("values")
    np.testing.assert_array_equal(decoded("CT_B4_G32_ACT_F32", tensors), values.numpy())


def test_the_codec_reads_the_8_bits_of_bitsandbytes(torch):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(SHAPE[1], SHAPE[0], bias=False, has_fp16_weights=False).to("cpu")
    tensors = layer.state_dict()
    expected = bitsandbytes.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    # The library multiplies by 1 / 127 last, so the two may round to neighbours.
    np.testing.assert_allclose(decoded("BNB_INT8", tensors), expected.numpy(), rtol=2.0**-22)


@pytest.mark.parametrize(("group", "mapping"), [("CHANNEL", "SYMMETRIC"), ("G64", "ASYMMETRIC")])
def test_the_codec_reads_torchaos_int8(torch, group, mapping):
    from torchao.quantization import Int8Tensor, MappingType, PerGroup, PerRow

    granularity = PerRow() if group == "CHANNEL" else PerGroup(64)
    weight = Int8Tensor.from_hp(torch.randn(SHAPE) + 0.5, granularity, MappingType[mapping])
    tensors = {"qdata": weight.qdata, "scale": weight.scale, "zero_point": weight.zero_point}
    np.testing.assert_array_equal(decoded(f"TORCHAO_INT8_{group}_F32", tensors), weight.dequantize().numpy())


def test_the_codec_reads_torchaos_int4(torch, monkeypatch):
    """torchao packs it with two functions of mslk, which cannot be imported without a GPU. So those are run alone."""
    from torchao.quantization.quantize_.workflows.int4 import int4_tensor

    module = ast.parse((APART / "mslk-cuda/mslk/quantize/shuffle.py").read_text(encoding="utf-8"))
    module.body = [node for node in module.body if "mslk" not in (getattr(node, "module", None) or "")]
    functions = {}
    exec(compile(module, "shuffle.py", "exec"), functions)
    for name in ("int4_row_quantize_zp", "pack_int4"):
        monkeypatch.setattr(int4_tensor, name, functions[name])
    codes = torch.randint(16, (SHAPE[0], SHAPE[1] // 32, 32))
    codes[..., :2] = torch.tensor([0, 15])
    steps = torch.randint(1, 64, (*codes.shape[:2], 1)) / 64
    values = (codes * steps - torch.randint(64, steps.shape) / 16).reshape(SHAPE)
    weight = int4_tensor.Int4Tensor.from_hp(values, [1, 32])
    tensors = {"qdata": weight.qdata, "scale": weight.scale, "zero_point": weight.zero_point}
    np.testing.assert_array_equal(decoded("TORCHAO_INT4_G32_F32", tensors), values.numpy())


def test_the_codec_reads_symmetric_awq(torch):
    from awq.modules.linear.gemm import WQLinear_GEMM

    scales = torch.randint(1, 64, (SHAPE[0], 2)) / 64
    linear = torch.nn.Linear(SHAPE[1], SHAPE[0], bias=False)
    linear.weight.data = torch.randint(-8, 8, SHAPE) * scales.repeat_interleave(128, 1)
    layer = WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=torch.full_like(scales.T, 8))
    np.testing.assert_array_equal(decoded("AWQ_B4_G128_SYM", layer.state_dict()), linear.weight.data.numpy())


def functions_of(path, names, **known):
    """Some functions of a file whose package cannot be imported without a GPU."""
    module = ast.parse(path.read_text(encoding="utf-8"))
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name in names]
    exec(compile(module, path.name, "exec"), known)
    return SimpleNamespace(**known)


@pytest.fixture
def deep_gemm(torch, monkeypatch):
    """Its quantizers, from the copy in vLLM. Its packer is CUDA, so this is its PyTorch reference, from SGLang."""
    vllm = Path(importlib.metadata.distribution("vllm").locate_file("vllm"))
    names = ("ceil_div", "align", "ceil_to_ue8m0", "pack_ue8m0_to_int", "per_token_cast_to_fp8")
    utils = functions_of(vllm / "third_party/deep_gemm/utils/math.py", names, torch=torch, Tuple=tuple)
    sizes = functions_of(vllm / "utils/deep_gemm.py", ["get_tma_aligned_size"], _align=utils.align)
    utils.get_tma_aligned_size = sizes.get_tma_aligned_size
    monkeypatch.setitem(sys.modules, "deep_gemm.utils", utils)
    name = "_get_mn_major_tma_aligned_packed_ue8m0_tensor_torch_impl"
    packers = functions_of(APART / "sglang/sglang/srt/layers/quantization/fp8_utils.py", [name], torch=torch)
    utils.pack = getattr(packers, name)
    return utils


@pytest.mark.parametrize("shape", [(1, 128), (5, 640), (8, 1024), (130, 1152)])
@pytest.mark.parametrize(("format", "group"), [("FP8_G128_E8M0", 128), ("CT_MXFP8", 32)])
def test_the_codec_reads_deepgemms_packed_exponents(torch, deep_gemm, format, group, shape):
    x = torch.randn(shape) * 2.0 ** torch.randint(-8, 8, (shape[0], shape[1] // group)).repeat_interleave(group, 1)
    codes, scales = deep_gemm.per_token_cast_to_fp8(x, True, group)
    packed = deep_gemm.pack(scales)
    memory = packed.as_strided((packed.shape[1], packed.stride(1)), (packed.stride(1), 1))
    weight = PackedWeight(format, "DEEPGEMM_PACKED", shape, {"weight": codes, "weight_scale": memory})
    np.testing.assert_array_equal(weight.decode(), (codes.float() * scales.repeat_interleave(group, 1)).numpy())
    np.testing.assert_array_equal(weight.tensors["weight_scale"][:, : shape[0]].T, packed.numpy())


@pytest.fixture
def aiter(torch):
    folder = APART / "amd-aiter/aiter"
    weights = functions_of(folder / "ops/shuffle.py", ["shuffle_weight"], torch=torch)
    return functions_of(folder / "utility/fp4_utils.py", ["e8m0_shuffle"], **vars(weights))


@pytest.mark.parametrize("shape", [(16, 64), (48, 320), (272, 512)])
@pytest.mark.parametrize(
    "format",
    [
        "FP8_G32",
        "INT8_G32",
        "FP8_CHANNEL_FNUZ",
        "INT8_CHANNEL",
        "FP8_TENSOR",
        "INT8_TENSOR",
        "FP8_BLOCK128",
        "FP8_TILE_G32_R16",
        "CT_FP8_TILE_G32_R16",
    ],
)
def test_codes_are_shuffled_as_aiter_does_it(torch, aiter, format, shape):
    weight = fixture(format, shape).canonical
    tensors = weight.torch()
    tensors["weight"] = aiter.shuffle_weight(tensors["weight"])
    assert PackedWeight(format, "AITER_16X16", shape, tensors) == weight.to_layout("AITER_16X16")


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        *(("AITER_SCALES", shape) for shape in [(1, 32), (33, 288), (512, 512)]),
        *(("AITER_16X16_SCALES", shape) for shape in [(16, 64), (272, 320), (512, 512)]),
    ],
)
def test_the_codec_reads_mxfp4_as_aiter_shuffles_it(torch, aiter, layout, shape):
    weight = fixture("CT_MXFP4", shape).canonical
    tensors = weight.torch()
    tensors["weight_scale"] = aiter.e8m0_shuffle(tensors["weight_scale"])
    if layout == "AITER_16X16_SCALES":
        tensors["weight_packed"] = aiter.shuffle_weight(tensors["weight_packed"])
    assert PackedWeight("CT_MXFP4", layout, shape, tensors).to_layout("CHECKPOINT") == weight
