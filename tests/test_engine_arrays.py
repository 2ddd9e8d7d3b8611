"""Real arrays of PyTorch, JAX and tinygrad, as results and as weights, in the environment that .ci/torch makes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from contract_fixtures import PackedWeight, fixture
from layout_conformance.testing import cases

pytestmark = [pytest.mark.slow, pytest.mark.torch]


def torch_array(values, dtype):
    torch = pytest.importorskip("torch", reason="see docs/reference/engines.md")
    return torch.tensor(values).to(getattr(torch, dtype))


def torch_array_with_gradient(values, dtype):
    return torch_array(values, dtype).requires_grad_() * 1


def torch_array_by_columns(values, dtype):
    return torch_array(values, dtype).T.contiguous().T


def jax_array(values, dtype):
    return pytest.importorskip("jax.numpy", reason="see docs/reference/engines.md").asarray(values).astype(dtype)


def tinygrad_array(values, dtype):
    return pytest.importorskip("tinygrad", reason="see docs/reference/engines.md").Tensor(values).cast(dtype)


def decode(weight):
    return gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]).reshape(weight.shape)


LIBRARIES = [torch_array, jax_array, tinygrad_array]


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "f32"), ("float16", "f16"), ("bfloat16", "bf16")])
@pytest.mark.parametrize("array", [*LIBRARIES, torch_array_with_gradient, torch_array_by_columns])
def test_a_result_is_judged_as_it_is(array, dtype, precision):
    case, *_ = cases("decode", ["Q4_0"], layout="ROW_MAJOR", level="quick", precision=precision)
    case.check(lambda weight: array(decode(weight), dtype))
    with pytest.raises(AssertionError, match="constant-factor"):
        case.check(lambda weight: array(decode(weight) / 2, dtype))


@pytest.mark.parametrize("array", LIBRARIES)
def test_a_weight_takes_a_byte_tensor(array):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((4, 64), np.float32), kind)
    weight = PackedWeight(kind, "ROW_MAJOR", (4, 64), array(blocks, "uint8"))
    np.testing.assert_array_equal(weight.decode(), gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("array", LIBRARIES)
def test_a_weight_takes_bf16_scales(array):
    codes, scales = np.arange(-4, 4, dtype=np.int8).reshape(2, 4), np.float32([[0.5], [3]])
    tensors = {"weight": array(codes, "int8"), "weight_scale": array(scales, "bfloat16")}
    weight = PackedWeight("INT8_CHANNEL_BF16", "CHECKPOINT", codes.shape, tensors)
    assert weight.tensors["weight_scale"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(weight.decode(), codes * scales)


@pytest.mark.parametrize(
    "format",
    ["Q4_0", "AWQ_B4_G32_BF16", "MLX_B4_G32", "MODELOPT_NVFP4", "FP8_G32_E8M0", "FP8_TENSOR_FNUZ", "FP8_CHANNEL_E5M2"],
)
def test_a_weight_gives_pytorch_its_types_and_values(format):
    torch = pytest.importorskip("torch", reason="see docs/reference/engines.md")
    weight = fixture(format).canonical
    arrays = weight.tensors or {"data": weight.data}
    tensors = weight.torch()
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        assert tensors[name].dtype == getattr(torch, array.dtype.name)
        np.testing.assert_array_equal(tensors[name].double().numpy(), array.astype(np.float64), strict=True)
        assert tensors[name].data_ptr() != array.ctypes.data
    assert {tensor.device.type for tensor in weight.torch("meta").values()} == {"meta"}


def test_a_write_to_a_subjects_torch_tensors_is_seen():
    pytest.importorskip("torch", reason="see docs/reference/engines.md")

    def right(weight):
        tensors = weight.torch()
        return tensors["weight"].float() * tensors["weight_scale"].float()

    def writes(weight):
        values = right(weight)
        weight.torch()["weight_scale"].mul_(2)
        return values

    case, *_ = cases("decode", ["FP8_CHANNEL_BF16"], level="quick")
    case.check(right)
    with pytest.raises(AssertionError, match="changed-by-use"):
        case.check(writes)
