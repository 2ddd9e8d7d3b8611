"""Formats of several tensors against PyTorch and the libraries on it, in the environment of .ci/torch."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from contract_fixtures import PackedWeight

pytestmark = [pytest.mark.slow, pytest.mark.torch]

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "torch-libraries"
TABLE = SimpleNamespace(**runpy.run_path(EXAMPLE.parent / "engines_table.py"))
RAGGED, WHOLE = (37, 301), (37, 384)

# A format and a shape; then the adapter, its function that packs, and its function that decodes.
ROUND_TRIPS = [
    *(
        (f"CT_B{bits}_{group}{zeros}", shape, "ct_adapter", "compress", "decompress")
        for bits in range(2, 9)
        for group, shape in (("G128", WHOLE), ("CHANNEL", RAGGED))
        for zeros in ("", "_ZP")
    ),
    *((name, RAGGED, "ct_adapter", "compress", "decompress") for name in ("FP8_TENSOR", "FP8_CHANNEL", "INT8_CHANNEL")),
    *(
        (f"BNB_{table}_G{group}{nested}", (67, 301), "bnb_adapter", "quantize", "dequantize")
        for table in ("NF4", "FP4")
        for group in (32, 64, 4096)
        for nested in ("", "_NESTED")
    ),
    *(
        (f"{family}_B{bits}_{group}", (64, 384) if bits == 3 else RAGGED, "gptq_adapter", "quantize", "dequantize")
        for family in ("GPTQ", "GPTQ_V2")
        for bits in (2, 3, 4, 8)
        for group in ("G128", "G64_SYM", "CHANNEL")
    ),
    *((name, WHOLE, "torchao_adapter", "quantize", "decode") for name in ("HF_MXFP4", "MLX_MXFP4", "MLX_MXFP8")),
    ("FP8_BLOCK128", (256, 384), "transformers_adapter", "quantize", "decode"),
    ("MODELOPT_NVFP4", WHOLE, "modelopt_adapter", "quantize", "dequantize"),
]


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return pytest.importorskip("torch", reason="see docs/reference/engines.md")


def packed_by(pack, format, shape):
    return PackedWeight(format, "CHECKPOINT", shape, pack(np.random.default_rng(0).standard_normal(shape, "f"), format))


def known_weight(torch, shape, bits, g_idx):
    """Values that are exact in any order of working, and the scales and zero points `[out, groups]` that made them."""
    torch.manual_seed(0)
    grid = (shape[0], int(g_idx.max()) + 1)
    scales, zeros = torch.randint(1, 64, grid) / 64, torch.randint(1, 2**bits, grid).float()
    return (torch.randint(2**bits, shape) - zeros[:, g_idx]) * scales[:, g_idx], scales, zeros


@pytest.mark.parametrize(("format", "shape", "module", "pack", "decode"), ROUND_TRIPS, ids=[r[0] for r in ROUND_TRIPS])
def test_the_codec_reads_what_a_library_writes(torch, format, shape, module, pack, decode):
    adapter = importlib.import_module(module)
    weight = packed_by(getattr(adapter, pack), format, shape)
    np.testing.assert_array_equal(weight.decode(), getattr(adapter, decode)(weight).float().numpy())


def test_the_codec_reads_compressed_tensors_nvfp4(torch):
    """The library's `decompress` rounds to bf16, so its steps are called one by one."""
    import ct_adapter
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    weight = packed_by(ct_adapter.compress, "CT_NVFP4", WHOLE)
    tensors, args = weight.torch(), ct_adapter.scheme_of("CT_NVFP4")[1].weights
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *WHOLE, dtype=torch.float32)
    values = dequantize(codes, tensors["weight_scale"].float(), args=args, global_scale=tensors["weight_global_scale"])
    np.testing.assert_array_equal(weight.decode(), values.numpy())


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("family", ["GPTQ", "GPTQ_V2"])
def test_the_codec_reads_gptqmodel_in_act_order(torch, family, bits):
    from gptq_adapter import pack

    format, shape = f"{family}_B{bits}_G32_ACT", (64, 160)
    g_idx = torch.tensor(np.random.default_rng(0).permutation(shape[1]) // 32, dtype=torch.int32)
    values, scales, zeros = known_weight(torch, shape, bits, g_idx)
    weight = PackedWeight(format, "CHECKPOINT", shape, pack(values, format, scales, zeros, g_idx))
    np.testing.assert_array_equal(weight.decode(), values.numpy())


@pytest.mark.parametrize("group", [32, 128])
def test_the_codec_reads_what_autoawq_writes(torch, group):
    from awq_adapter import gemm

    shape, linear = (96, 384), torch.nn.Linear(384, 96, bias=False)
    linear.weight.data, scales, zeros = known_weight(torch, shape, 4, torch.arange(384) // group)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    weight = PackedWeight(f"AWQ_B4_G{group}", "CHECKPOINT", shape, layer.state_dict())
    np.testing.assert_array_equal(weight.decode(), linear.weight.data.numpy())


@pytest.mark.parametrize(("name", "group"), [("G32", 32), ("G128", 128), ("CHANNEL", 256)])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_codec_reads_what_the_marlin_packers_write(torch, bits, name, group):
    from marlin_adapter import marlin, reference

    rows, columns = shape = (192, 256)
    g_idx = torch.arange(columns) // group
    values, scales, zeros = known_weight(torch, shape, bits, g_idx)
    codes = (values / scales[:, g_idx] + zeros[:, g_idx]).int()
    tensors = {
        "qweight": reference.marlin_weights(codes.T, columns, rows, bits, reference.get_weight_perm(bits)),
        "scales": marlin.marlin_permute_scales(scales.T.half(), columns, rows, group),
        "qzeros": marlin.marlin_zero_points(zeros.T.int(), columns // group, rows, bits),
    }
    weight = PackedWeight(f"GPTQ_V2_B{bits}_{name}", "MARLIN", shape, tensors)
    np.testing.assert_array_equal(weight.decode(), values.numpy())


@pytest.mark.parametrize("folder", TABLE.TORCH_FOLDERS)
def test_an_engine_holds_and_the_table_says_what_it_did(torch, folder):
    held, report = TABLE.run(folder)
    assert held and report["outcome"] == "holds"
    # How many of PyTorch's ragged rows fail depends on the width of the processor's vectors.
    stale = [line for line in TABLE.stale_rows(folder, report) if "[PyTorch]" not in line]
    assert stale == [], f"run `python examples/engines_table.py {folder} --write`"


@pytest.mark.parametrize(
    ("script", "lines"),
    [
        ("gemlite/scales_overread.py", 4),
        ("serving-kernels/experts_overread.py", 2),
        ("serving-kernels/int8_truncation.py", 2),
        ("torch-activations/torchao_faults.py", 3),
        ("torch-libraries/fp8_partial_tile.py", 2),
        ("torch-libraries/gptq_positive_group.py", 3),
        ("torch-libraries/int8pack_tail.py", 2),
        ("torch-libraries/nvfp4_zeros.py", 1),
        ("transformers-gguf/nested_array.py", 1),
    ],
)
def test_a_fault_shows_without_the_kit(torch, script, lines):
    done = subprocess.run([sys.executable, EXAMPLE.parent / script], capture_output=True, text=True, check=True)
    shown = "\n".join(done.stdout.splitlines()[-lines:])  # gptqmodel prints a banner first
    assert f"{script}\n{shown}\n```" in (ROOT / "docs/reference/engines.md").read_text(encoding="utf-8")
