"""The permutation, against indices written out by hand."""

import numpy as np
import pytest

from contract_fixtures import PackedWeight, block_tag_fixture, fixture
from subjects import CONTRACT

CANONICAL = [0x00, 0x01, 0x02, 0x10, 0x11, 0x12, 0x20, 0x21, 0x22, 0x30, 0x31, 0x32]
KERNEL_NATIVE = [0x00, 0x10, 0x20, 0x30, 0x01, 0x11, 0x21, 0x31, 0x02, 0x12, 0x22, 0x32]
PAIRS = [
    (f, name) for name, each in CONTRACT.layouts.items() for f in CONTRACT.formats if each.holds(CONTRACT.format(f))
]


@pytest.mark.parametrize("name", CONTRACT.formats)
def test_block_tags_in_both_orders(name):
    tags, size = block_tag_fixture(name), CONTRACT.format(name).bytes
    assert tags.canonical.data.tolist() == [tag for tag in CANONICAL for _ in range(size)]
    assert tags.kernel_native.data.tolist() == [tag for tag in KERNEL_NATIVE for _ in range(size)]
    native = PackedWeight(name, "INPUT_BLOCK_MAJOR", tags.canonical.shape, np.repeat(np.uint8(KERNEL_NATIVE), size))
    assert native.to_layout("ROW_MAJOR").data[::size].tolist() == CANONICAL


@pytest.mark.parametrize(("name", "out", "blocks"), [("Q4_0", 1031, 67), ("F16", 700, 1300), ("Q6_K", 259, 11)])
def test_rule_3_across_bands(name, out, blocks):
    format = CONTRACT.format(name)
    weight = fixture(name, (out, blocks * format.elements)).canonical
    o, b = np.divmod(np.arange(out * blocks), blocks)
    moved = weight.to_layout("INPUT_BLOCK_MAJOR")
    assert np.array_equal(moved.data.reshape(-1, format.bytes)[b * out + o], weight.data.reshape(-1, format.bytes))
    assert moved.to_layout("ROW_MAJOR") == weight


def test_a_ggml_tile_by_hand():
    canonical = np.arange(4 * 18, dtype=np.uint8)
    scales = [0, 1, 18, 19, 36, 37, 54, 55]
    starts = [2, 20, 38, 56, 10, 28, 46, 64]
    tile = PackedWeight("Q4_0", "ROW_MAJOR", (4, 32), canonical).to_layout("GGML_4X8")
    assert tile.data.tolist() == scales + [(start + byte) ^ 0x88 for start in starts for byte in range(8)]


@pytest.mark.parametrize(("name", "layout"), PAIRS)
def test_every_layout_holds_the_same_matrix(name, layout):
    weight = fixture(name, (24, 3 * CONTRACT.format(name).unit)).canonical
    moved = weight.to_layout(layout)
    assert np.array_equal(moved.decode(), weight.decode())
    assert moved.to_layout(layout) is moved
    assert moved.to_layout("INPUT_BLOCK_MAJOR") == weight.to_layout("INPUT_BLOCK_MAJOR")
    assert (moved.data.tobytes() == weight.data.tobytes()) == (layout == "ROW_MAJOR")


def test_there_are_sixteen_ggml_tile_layouts():
    assert sum(layout.startswith("GGML") for _, layout in PAIRS) == 16
