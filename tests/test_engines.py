"""The kit against engines that share no code with it. ggml is found through GGML_PREFIX."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from contract_fixtures import PackedWeight, load_contract

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TABLE = SimpleNamespace(**runpy.run_path(ROOT / "examples" / "engines_table.py"))
CONTRACT = load_contract()
TYPE_COUNT = 42  # of the pinned build of ggml
TILES = [(name, format) for name, layout in CONTRACT.layouts.items() for format in layout.tiles or ()]


@pytest.fixture(scope="module")
def ggml():
    if "GGML_PREFIX" not in os.environ:
        pytest.skip("GGML_PREFIX is not set; see docs/reference/engines.md")
    return SimpleNamespace(**runpy.run_path(ROOT / "examples" / "ggml" / "ggml_adapter.py"))


@pytest.fixture(scope="module")
def page():
    return (ROOT / "docs/reference/engines.md").read_text(encoding="utf-8")


def need_lavapipe():
    if not (ROOT / ".tools" / "vulkan").exists():
        pytest.skip("lavapipe is not in .tools/vulkan; see docs/reference/engines.md")


def random_weight(name, rows, blocks):
    """Any bytes at all, not only those that fixtures hold."""
    format = CONTRACT.format(name)
    data = np.random.default_rng(0).integers(0, 256, rows * blocks * format.bytes, np.uint8)
    return PackedWeight(name, "ROW_MAJOR", (rows, blocks * format.elements), data)


@pytest.mark.ggml
@pytest.mark.parametrize(
    "name", [name for name in CONTRACT.weight_formats if CONTRACT.format(name).ggml_type < TYPE_COUNT]
)
def test_the_codec_equals_to_float(ggml, name):
    weight, format = random_weight(name, 64, 64), CONTRACT.format(name)
    traits = ggml.type_traits(format.ggml_type).contents
    assert (traits.name.decode().upper(), traits.block_size, traits.type_size) == (name, format.elements, format.bytes)
    with np.errstate(all="ignore"):  # some random scales are not finite
        values = weight.decode()
    assert np.isfinite(values).mean() > 0.9
    np.testing.assert_array_equal(values, ggml.to_float(weight))


@pytest.mark.ggml
@pytest.mark.parametrize(("layout", "format"), TILES)
def test_a_tile_layout_equals_the_repacker(ggml, layout, format):
    weight = random_weight(format, 24, 5)
    repacked = ggml.repack(weight, rows=int(layout[-3]), width=int(layout[-1]))
    assert weight.to_layout(layout).data.tobytes() == repacked
    assert PackedWeight(format, layout, weight.shape, repacked).to_layout("ROW_MAJOR") == weight


@pytest.mark.ggml
def test_the_iq4_nl_fault_shows_without_the_kit(ggml, page):
    script = ROOT / "examples" / "ggml" / "iq4_nl_8x8.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert f"iq4_nl_8x8.py\n{done.stdout}```" in page


@pytest.mark.ggml
@pytest.mark.parametrize("options", [("--layout-level=quick",), ("-k", "Q4_K and not repack")], ids=["quick", "Q4_K"])
def test_ggml_holds(ggml, options):
    held, report = TABLE.run("ggml", *options)
    assert held and len(report["cases"]) > 300


@pytest.mark.ggml
@pytest.mark.parametrize("options", [("--layout-level=quick",), ("-k", "Q4_1 or Q6_K")], ids=["quick", "standard"])
def test_ggmls_own_functions_hold_from_a_config_alone(ggml, options):
    held, report = TABLE.run("ggml-native", *options)
    assert held and len(report["cases"]) > 300


@pytest.mark.parametrize("folder", ["ggml", "ggml-native", "ggml-activations", "ggml-avx2", "ggml-vulkan", "candle"])
def test_an_engine_holds_and_the_table_says_what_it_did(folder, need):
    if folder == "candle":
        need("cargo")
    elif folder == "ggml-vulkan":
        need_lavapipe()
    elif (variable := "GGML_AVX2_PREFIX" if folder == "ggml-avx2" else "GGML_PREFIX") not in os.environ:
        pytest.skip(f"{variable} is not set; see docs/reference/engines.md")
    held, report = TABLE.run(folder)
    assert held
    assert TABLE.stale_rows(folder, report) == [], f"run `python examples/engines_table.py {folder} --write`"


def test_the_fp16_sum_shows_without_the_kit(page):
    need_lavapipe()
    folder = ROOT / "examples" / "ggml-vulkan"
    variables = TABLE.read_toml(folder / "layout-conformance.toml")["subjects"]["mul_mat"]["env"]
    done = subprocess.run(
        [sys.executable, "fp16_sum.py"],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    assert f"fp16_sum.py\n{done.stdout}```" in page
