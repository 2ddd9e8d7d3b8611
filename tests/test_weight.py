import copy
import dataclasses
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from contract_fixtures import ContractError, PackedWeight, fixture, matmul_weight_transposed
from subjects import decode


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Q4_0", "ROW_MAJOR", (4, 100), bytes(216)), "in = 100 is not a multiple of the 32"),
        (("Q4_0", "ROW_MAJOR", (96, 4), bytes(216)), r"\(4, 96\) would fit, so the label may be swapped"),
        (("Q4_0", "ROW_MAJOR", (4, 96), bytes(215)), "too short.*216 bytes, and it has 215"),
        (("Q4_0", "ROW_MAJOR", (4, 96), bytes(217)), "too long"),
        (("Q4_0", "ROW_MAJOR", (4, 96), b""), "too short"),
        (("Q4_0", "ROW_MAJOR", (0, 96), b""), "must be positive"),
        (("Q4_0", "ROW_MAJOR", (4.0, 96), bytes(216)), "two integers"),
        (("Q4_0", "ROW_MAJOR", (4, 96), "text"), "buffer of bytes, not str"),
        (("Q4_0", "ROW_MAJOR", (4, 96), np.zeros(432, np.uint8)[::2]), "not contiguous"),
        (("Q4K", "ROW_MAJOR", (4, 96), bytes(216)), "did you mean 'Q4_K'"),
        (("Q4_0", "ROWMAJOR", (4, 96), bytes(216)), "did you mean 'ROW_MAJOR'"),
        (("Q5_0", "GGML_4X4", (4, 96), bytes(264)), "not defined for Q5_0"),
        (("Q4_0", "GGML_8X8", (4, 96), bytes(216)), "groups of 8"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(ContractError, match=message):
        PackedWeight(*arguments)


def test_a_swap_is_suggested_only_where_it_would_fit():
    with pytest.raises(ContractError) as caught:
        PackedWeight("Q4_0", "ROW_MAJOR", (96, 4), bytes(100))
    assert "swapped" not in str(caught.value)


def test_it_is_an_immutable_view_with_names_in_any_case():
    data = np.zeros((4, 54), np.uint8)
    weight = PackedWeight("q4_0", "row_major", (4, 96), data)
    assert (weight.format, weight.layout, weight.data.shape) == ("Q4_0", "ROW_MAJOR", (216,))
    assert np.shares_memory(weight.data, data)
    assert data.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        weight.data[0] = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        weight.layout = "INPUT_BLOCK_MAJOR"
    assert not copy.deepcopy(weight).data.flags.writeable
    assert not hasattr(weight, "T")


@pytest.mark.parametrize("ask", [lambda weight: weight.T, lambda weight: weight.transpose(), np.transpose])
def test_there_is_no_transpose(ask):
    with pytest.raises(ContractError, match=r"matmul_weight_transposed.*to_layout"):
        ask(fixture("Q4_K").canonical)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_K", "BF16", "IQ2_S"])
@pytest.mark.parametrize("lead", [(), (3,), (2, 5), (0,)])
def test_matmul_equals_gguf_and_numpy_from_either_layout(name, lead):
    both = fixture(name, (300, 512))
    x = np.random.default_rng(0).standard_normal((*lead, 512)).astype(np.float32)
    expected = x.astype(np.float64) @ decode(both.canonical).astype(np.float64).T
    for weight in (both.canonical, both.kernel_native):
        y = matmul_weight_transposed(x, weight)
        assert (y.dtype, y.shape) == (np.float64, (*lead, 300))
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-10)


def test_matmul_over_a_row_of_several_pieces():
    weight = fixture("Q5_0", (3, 300_000)).canonical
    x = np.random.default_rng(0).integers(-9, 9, (2, 300_000))
    assert np.array_equal(matmul_weight_transposed(x, weight), x @ decode(weight).astype(np.float64).T)


def test_matmul_refuses_x_of_the_wrong_length():
    with pytest.raises(ContractError, match="in = 96; it equals `out`"):
        matmul_weight_transposed(np.ones((2, 4)), fixture("Q4_0").canonical)


@pytest.mark.parametrize("shape", [(4096, 4096), (1, 1 << 24)])
def test_matmul_memory_is_bounded(shape):
    weight, x = PackedWeight("Q4_0", "INPUT_BLOCK_MAJOR", shape, bytes(18 << 19)), np.ones(shape[1], np.float32)
    tracemalloc.start()
    matmul_weight_transposed(x, weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 << 20  # the decoded weight would take 64 MB


def test_the_library_imports_neither_pytest_nor_the_suite():
    code = "import sys, contract_fixtures as c; c.fixture('Q4_K').kernel_native; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "numpy" in loaded
    assert not {"pytest", "layout_conformance"} & set(loaded)
