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
CONTRACT = load_contract()
TYPE_COUNT = 42  # of the pinned build of ggml
TILES = [(name, format) for name, layout in CONTRACT.layouts.items() for format in layout.tiles or ()]


@pytest.fixture(scope="module")
def ggml():
    if "GGML_PREFIX" not in os.environ:
        pytest.skip("GGML_PREFIX is not set; see docs/engines.md")
    return SimpleNamespace(**runpy.run_path(ROOT / "examples" / "ggml" / "ggml_adapter.py"))


@pytest.fixture(scope="module")
def page():
    return (ROOT / "docs" / "engines.md").read_text(encoding="utf-8")


def random_weight(name, rows, blocks):
    """Any bytes at all, not only those that fixtures hold."""
    format = CONTRACT.format(name)
    data = np.random.default_rng(0).integers(0, 256, rows * blocks * format.bytes, np.uint8)
    return PackedWeight(name, "ROW_MAJOR", (rows, blocks * format.elements), data)


@pytest.mark.ggml
@pytest.mark.parametrize("name", [name for name, format in CONTRACT.formats.items() if format.ggml_type < TYPE_COUNT])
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
    repacked = getattr(ggml, f"repack_{layout[-3:].lower()}")(weight)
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
    held, report = runpy.run_path(ROOT / "examples" / "engines_table.py")["run"]("ggml", *options)
    assert held and len(report["cases"]) > 300


@pytest.mark.ggml
@pytest.mark.parametrize("options", [("--layout-level=quick",), ("-k", "Q4_1 or Q6_K")], ids=["quick", "standard"])
def test_ggmls_own_functions_hold_from_a_config_alone(ggml, options):
    held, report = runpy.run_path(ROOT / "examples" / "engines_table.py")["run"]("ggml-native", *options)
    assert held and len(report["cases"]) > 300


@pytest.mark.parametrize("engine", ["ggml", "ggml-native", "ggml-avx2", "candle"])
def test_an_engine_holds_and_the_table_says_what_it_did(engine, page, need):
    variable = {"ggml": "GGML_PREFIX", "ggml-native": "GGML_PREFIX", "ggml-avx2": "GGML_AVX2_PREFIX"}.get(engine)
    if variable is None:
        need("cargo")
    elif variable not in os.environ:
        pytest.skip(f"{variable} is not set; see docs/engines.md")
    table = SimpleNamespace(**runpy.run_path(ROOT / "examples" / "engines_table.py"))
    held, report = table.run(engine)
    assert held
    for *cells, _share in table.rows(f"{engine} {table.ENGINES[engine]()}", report):  # the share depends on the CPU
        assert f"| {' | '.join(cells)} |" in page, "run `python examples/engines_table.py --write`"
