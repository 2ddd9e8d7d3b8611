"""Formats of several tensors against MLX and ONNX Runtime. Both are imported late, so that other runs need neither."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from contract_fixtures import PackedWeight

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
TABLE = SimpleNamespace(**runpy.run_path(EXAMPLES / "engines_table.py"))


@pytest.fixture(scope="module")
def mlx():
    pytest.importorskip("mlx.core", reason="see docs/reference/engines.md")
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "mlx" / "mlx_adapter.py"))


@pytest.fixture(scope="module")
def ort():
    pytest.importorskip("onnxruntime", reason="see docs/reference/engines.md")
    return SimpleNamespace(**runpy.run_path(EXAMPLES / "onnxruntime" / "ort_adapter.py"))


def random_values(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.mlx_onnx
@pytest.mark.parametrize("scales", ["", "_BF16", "_F32"])
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8])
def test_the_codec_reads_what_mlx_writes(mlx, bits, group, scales):
    format, values = f"MLX_B{bits}_G{group}{scales}", random_values((7, 384))
    weight = PackedWeight(format, "CHECKPOINT", values.shape, mlx.quantize(values, format))
    np.testing.assert_array_equal(weight.decode(), mlx.dequantize(weight))


@pytest.mark.mlx_onnx
@pytest.mark.parametrize("format", ["MLX_MXFP4", "MLX_MXFP8", "MLX_NVFP4"])
def test_the_codec_reads_mlx_float_modes(mlx, format):
    values = random_values((7, 96))
    weight = PackedWeight(format, "CHECKPOINT", values.shape, mlx.quantize(values, format))
    np.testing.assert_array_equal(weight.decode(), mlx.dequantize(weight))


@pytest.mark.mlx_onnx
@pytest.mark.parametrize("zeros", ["", "_ZP"])
@pytest.mark.parametrize("group", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_codec_reads_what_onnx_runtime_writes(ort, bits, group, zeros):
    format, values = f"NBITS_B{bits}_G{group}{zeros}_F32", random_values((7, 2 * group + 5))
    weight = PackedWeight(format, "CHECKPOINT", values.shape, ort.quantize(values, format))
    identity = np.eye(values.shape[1], dtype=np.float32)
    np.testing.assert_array_equal(weight.decode(), ort.matmul(ort.session(weight), identity).T)


@pytest.mark.mlx_onnx
@pytest.mark.usefixtures("mlx")
def test_q4_0_converts_into_mlx_in_under_30_lines():
    files = [EXAMPLES / "q4-to-mlx" / name for name in ("q4_to_mlx.py", "layout-conformance.toml")]
    assert sum(len(file.read_bytes().splitlines()) for file in files) < 30
    held, report = TABLE.run("q4-to-mlx")
    assert held and report["outcome"] == "holds"
    assert any("/pair/" in case["id"] for case in report["cases"])


@pytest.mark.mlx_onnx
@pytest.mark.usefixtures("mlx", "ort")
@pytest.mark.parametrize(
    ("library", "option"),
    [
        ("mlx", "--layout-level=quick"),
        ("mlx", "-kMLX_B4_G64"),
        ("onnxruntime", "--layout-level=quick"),
        ("onnxruntime", "-kNBITS_B4_G128_ZP_F32"),
    ],
)
def test_a_library_holds_in_part(library, option):
    held, report = TABLE.run(library, option)
    assert held and len(report["cases"]) > 200


@pytest.mark.usefixtures("mlx", "ort")
@pytest.mark.parametrize("folder", ["mlx", "mlx-gguf", "onnxruntime", "onnxruntime-serving"])
def test_a_library_holds_and_the_table_says_what_it_did(folder):
    held, report = TABLE.run(folder)
    assert held and report["outcome"] == "holds"
    assert TABLE.stale_rows(folder, report) == [], f"run `python examples/engines_table.py {folder} --write`"


@pytest.mark.usefixtures("mlx")
@pytest.mark.parametrize(
    "name", [pytest.param("mlx/nvfp4_odd_groups.py", marks=pytest.mark.mlx_onnx), "mlx-gguf/load_faults.py"]
)
def test_a_fault_shows_without_the_kit(name):
    script = EXAMPLES / name
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert f"{script.name}\n{done.stdout}```" in (ROOT / "docs/reference/engines.md").read_text(encoding="utf-8")


@pytest.mark.mlx_onnx
@pytest.mark.parametrize("pins", ["mlx-onnx.txt", "torch.txt", "torch-no-deps.txt"])
def test_the_manual_states_the_pinned_versions(pins):
    oracles = (ROOT / ".ci" / pins).read_text(encoding="utf-8").split("\n#")[0].splitlines()[1:]
    page = (ROOT / "docs/reference/engines.md").read_text(encoding="utf-8").lower()
    assert oracles
    assert [pin for pin in oracles if f"| {pin.replace('[cpu]', '').replace('==', ' ')} |" not in page] == []
