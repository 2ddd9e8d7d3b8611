"""The tests that each project had. They pass."""

from types import SimpleNamespace

import converter
import engine
import numpy as np


def weight(shape, values):
    """Each block holds one value throughout."""
    return SimpleNamespace(shape=shape, data=np.array([(1, value) for value in values], engine.BLOCK).tobytes())


def test_engine_on_a_fixture_built_in_the_kernels_own_order():
    rows_of_1_2_3_and_4_5_6 = weight((2, 96), [1, 4, 2, 5, 3, 6])
    assert engine.linear(rows_of_1_2_3_and_4_5_6, np.ones((1, 96))).tolist() == [[32 * 6, 32 * 15]]


def test_downstream_end_to_end_on_a_weight_one_block_wide():
    packed = SimpleNamespace(shape=(3, 32), data=converter.pack(weight((3, 32), [1, 2, 3])))
    assert engine.linear(packed, np.ones((1, 32))).tolist() == [[32, 64, 96]]
