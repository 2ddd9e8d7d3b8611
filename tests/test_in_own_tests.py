"""`layout_conformance.testing`, and other libraries' arrays."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest

from child_projects import write_config
from contract_fixtures import ContractError, PackedWeight, fixture, matmul_weight_transposed
from contract_fixtures.foreign import _TensorStart, from_foreign
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from layout_conformance.running.runner import Suite
from layout_conformance.testing import assert_conforms, cases
from subjects import decode, dequantize, multiply

KERNEL_CASES = cases("matmul", ["Q4_0"], layout="INPUT_BLOCK_MAJOR", level="quick")
PAGE = Path(__file__).parents[1] / "docs/how-to/own-tests.md"


def kernel(weight, x):
    return multiply(decode(weight), x)


def as_row_major(weight, x):
    return multiply(dequantize(weight.data.reshape(weight.shape[0], -1), weight.format), x)


def test_the_cases_are_a_config_files(tmp_path):
    keys = {"layout": "ROW_MAJOR", "precision": {"weights": "f16"}, "guards": True, "rows_multiple": 4}
    table = {"role": "matmul", "formats": ["Q4_K", "F16"], "python": "subjects:multiply", **keys}
    listed = [case.id for case in Suite(load_config(write_config(tmp_path, s=table))).cases]
    assert [
        f"s/{case}" for case in cases("matmul", (gguf.GGMLQuantizationType.Q4_K, "f16"), level="quick", **keys)
    ] == listed


def test_one_case_judges_each_function_afresh():
    case = KERNEL_CASES[0]
    for function, said in (
        (as_row_major, "wrong-layout: subject reads Q4_0 as ROW_MAJOR"),
        (lambda *it: 2 * kernel(*it), "constant-factor"),
    ):
        with pytest.raises(AssertionError, match=said):
            case.check(function)
    for each in KERNEL_CASES:
        each.check(multiply, prepare=decode)


def test_an_exception_a_skip_and_a_known_failure_are_pytests_own():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        KERNEL_CASES[0].check(lambda weight, x: 1 / 0)
    with pytest.raises(pytest.skip.Exception, match="no GPU"):
        KERNEL_CASES[0].check(lambda weight, x: pytest.skip("no GPU"))
    known = [{"cases": "*", "fault": "wrong-layout", "reason": "bug 7"}]
    case = cases("matmul", ["Q4_0"], layout="INPUT_BLOCK_MAJOR", xfail=known)[0]
    with pytest.raises(pytest.xfail.Exception, match="bug 7"):
        case.check(as_row_major)
    with pytest.raises(AssertionError, match="lists this case under wrong-layout"):
        case.check(lambda *it: 2 * kernel(*it))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"layot": "ROW_MAJOR"}, "did you mean 'layout'"),
        ({}, "say which layout"),
        ({"isolate": True}, "is for a config file"),
    ],
)
def test_bad_keys_are_refused(keys, said):
    with pytest.raises(ConfigError, match=said):
        cases("matmul", ["Q4_0"], **keys)


@pytest.mark.slow
def test_the_manuals_examples_pass_and_a_failure_shows_no_frame_of_the_kit(pytester):
    source = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))
    pytester.makepyfile(test_right=source)
    assert pytester.runpytest_subprocess().ret == 0
    pytester.makepyfile(test_right=source.replace("x @ values.T", "x @ values[::-1].T"))
    result = pytester.runpytest_subprocess("-x")
    result.stdout.fnmatch_lines(["E *AssertionError: misplaced-rows: *"])
    assert "testing.py" not in result.stdout.str()


def real_inputs(format="Q4_0"):
    rng = np.random.default_rng(0)
    kind = gguf.GGMLQuantizationType[format]
    blocks = gguf.quantize(rng.standard_t(4, (48, 1024)).astype(np.float32), kind)
    return PackedWeight(kind, "ROW_MAJOR", (48, 1024), blocks), rng.standard_normal((5, 1024), np.float32)


def with_int8(weight, x):
    return kernel(
        weight, gguf.dequantize(gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0)
    )


def in_bf16(weight, x):
    values, rows = (each.astype(ml_dtypes.bfloat16).astype(np.float32) for each in (decode(weight), x))
    return multiply(values, rows).astype(ml_dtypes.bfloat16)


def test_own_inputs_get_the_kits_bound():
    weight, x = real_inputs()
    assert_conforms(decode, weight.to_layout("INPUT_BLOCK_MAJOR"))
    assert_conforms(kernel, weight, x)
    assert_conforms(in_bf16, weight, x, precision="bf16")
    assert_conforms(with_int8, weight, x, int8=True)
    with pytest.raises(AssertionError, match="pass int8=True"):
        assert_conforms(with_int8, weight, x)
    with pytest.raises(AssertionError, match=r"constant-factor: subject gives every Q4_0 value times 1\.001"):
        assert_conforms(lambda *it: 1.001 * kernel(*it), weight, x)
    with pytest.raises(AssertionError, match="wrong-layout"):
        assert_conforms(as_row_major, weight.to_layout("INPUT_BLOCK_MAJOR"), x, int8=True)


@pytest.mark.parametrize(
    ("x", "said"), [(np.ones(1024), r"must be \[batch, in\]"), (np.full((1, 1024), np.nan), "no right answer")]
)
def test_own_inputs_without_an_answer_are_refused(x, said):
    with pytest.raises(ContractError, match=said):
        assert_conforms(kernel, real_inputs()[0], x)


class OnlyDLPack:
    """As a bf16 array of PyTorch or MLX is: NumPy cannot read it by itself."""

    dtype = "bfloat16"

    def __init__(self, values, needs_gradient=False):
        self.values, self.shape, self.needs_gradient = values.astype(ml_dtypes.bfloat16), values.shape, needs_gradient

    def __array__(self, *_, **__):
        raise TypeError("unsupported type")

    def detach(self):
        return OnlyDLPack(self.values)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self):
        assert not self.needs_gradient
        capsule = self.values.view(np.uint16).__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        _TensorStart.from_address(
            pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ).type_code = 4
        return capsule


def test_a_result_may_be_bf16_that_needs_a_gradient():
    for case in cases("matmul", ["Q4_0"], layout="ROW_MAJOR", precision="bf16", level="quick")[:4]:
        case.check(lambda *it: OnlyDLPack(kernel(*it), needs_gradient=True))
    np.testing.assert_array_equal(from_foreign(OnlyDLPack(np.array([[1.5, -2]]))).astype(float), [[1.5, -2]])


def test_an_array_with_only_a_numpy_method_keeps_its_type():
    widening = SimpleNamespace(dtype="dtypes.bfloat16", shape=(2,), numpy=lambda: np.array([1.5, -2], np.float32))
    assert from_foreign(widening).tobytes() == np.array([1.5, -2], ml_dtypes.bfloat16).tobytes()


@pytest.mark.slow
@pytest.mark.mlx_onnx
def test_mlxs_arrays_go_in_and_come_out():
    mx = pytest.importorskip("mlx.core", reason="see docs/reference/engines.md")
    for dtype in (mx.bfloat16, mx.float16, mx.float32):
        for case in cases("matmul", ["Q4_0"], layout="ROW_MAJOR", precision={"output": "bf16"}, level="quick")[:2]:
            case.check(lambda *it, dtype=dtype: mx.array(kernel(*it).T).astype(dtype).T)
    values = mx.random.normal((8, 64), key=mx.random.key(0)).astype(mx.bfloat16)
    tensors = dict(zip(("weight", "scales", "biases"), mx.quantize(values, 32, 4), strict=True))
    weight = PackedWeight("MLX_B4_G32_BF16", "CHECKPOINT", (8, 64), tensors)
    assert abs(weight.decode() - np.array(values.astype(mx.float32))).max() < 0.5
    blocks = fixture("Q4_0").canonical
    assert PackedWeight("Q4_0", "ROW_MAJOR", blocks.shape, mx.array(blocks.data)) == blocks
    assert matmul_weight_transposed(values, weight).shape == (8, 8)
