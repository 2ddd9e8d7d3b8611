"""Triton's interpreter, mended where it differs from a GPU, and single source files of vLLM to run in it."""

import os
import runpy
import sys
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import torch

APART = Path(__file__).resolve().parents[2] / ".tools" / "torch-apart"  # where .ci/torch puts Triton and GemLite
sys.path += [str(APART / "triton"), str(APART / "gemlite")]
os.environ["TRITON_INTERPRET"] = "1"  # which is read as Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra.cuda import libdevice  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

FLOATS = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
LAYERS = "vllm.model_executor.layers"
OWN_ATOMIC = interpreter.InterpreterBuilder.create_atomic_rmw
OWN_PATCH = interpreter._patch_lang_core


def widened(bits, dtype):
    return np.asarray(bits).view(FLOATS[dtype.name]).astype(np.float32)


def convert_float(bits, source, target, _rounding):
    """The interpreter's own loses a carry, and so casts 1.97 to FP8 as 1.0."""
    return widened(bits, source).astype(FLOATS[target.name]).view(f"u{target.primitive_bitwidth // 8}")


def dot(_builder, a, b, accumulator, _input_precision, _imprecise_terms):
    """The interpreter's own multiplies the bits of bf16 as integers."""
    if a.dtype.scalar.is_floating():
        product = widened(a.data, a.dtype.scalar) @ widened(b.data, b.dtype.scalar)
    else:
        product = np.matmul(a.data, b.data, dtype=accumulator.data.dtype)
    total = product + accumulator.data
    return interpreter.TensorHandle(total.astype(accumulator.data.dtype), accumulator.dtype.scalar)


def atomic(builder, operation, pointers, values, mask, *order):
    """The interpreter's own raises where an fp16 sum overflows. No kernel here repeats an address in one tile."""
    if operation.name != "FADD" or values.data.dtype != np.float16:
        return OWN_ATOMIC(builder, operation, pointers, values, mask, *order)
    before = builder.create_masked_load(pointers, mask, None, None, False)
    builder.create_masked_store(pointers, builder.create_fadd(before, values), mask, None)
    return before


def patch_language(language, scope):
    """The interpreter's `tl.range` counts in Python's integers, which lack a tensor's methods."""
    OWN_PATCH(language, scope)
    integers = language.range

    def tensors(*bounds, **options):
        return map(interpreter.interpreter_semantic.to_tensor, integers(*bounds, **options))

    scope.set_attr(language, "range", tensors)


def round_half_away(x):
    """CUDA's `round`. The interpreter has none of libdevice's functions."""
    values = x.handle.data.astype(np.float64)
    rounded = np.trunc(values + np.copysign(0.5, values))
    return tl.tensor(interpreter.TensorHandle(rounded.astype(np.float32), tl.float32), x.type)


def stand_ins():
    """What the files import from the rest of vLLM: a platform that has no kernels of its own and no tuned configs."""
    platform = MagicMock(
        fp8_dtype=lambda: torch.float8_e4m3fn, is_cuda=bool, is_cuda_alike=bool, is_xpu=bool, is_rocm=bool
    )
    unused = [
        *("vllm", "vllm.logger", "vllm.triton_utils.allocation"),
        *("vllm.model_executor.parameter", "vllm.model_executor.utils", f"{LAYERS}.quantization.utils.w8a8_utils"),
        *(f"vllm.utils.{name}" for name in ("deep_gemm", "math_utils", "platform_utils", "torch_utils")),
        *(f"{LAYERS}.fused_moe.{name}" for name in ("activation", "config", "modular_kernel", "utils")),
        f"{LAYERS}.fused_moe.moe_align_block_size",
    ]
    modules = {name: MagicMock() for name in unused}
    modules["vllm.envs"] = modules["vllm"].envs
    modules["vllm.envs"].VLLM_BATCH_INVARIANT = False
    modules["vllm.platforms"] = MagicMock(current_platform=platform)
    modules["vllm.triton_utils"] = MagicMock(triton=triton, tl=tl, use_tensor_descriptor=bool)
    modules[f"{LAYERS}.quantization.utils.quant_utils"] = MagicMock(get_fp8_min_max=lambda: (-448.0, 448.0))
    return modules


def load(module):
    """A module of `vllm.model_executor.layers`."""
    sys.modules.update(stand_ins())
    path = distribution("vllm").locate_file(f"{LAYERS}.{module}".replace(".", "/") + ".py")
    return SimpleNamespace(**runpy.run_path(str(path)))


interpreter._convert_float = convert_float
interpreter.InterpreterBuilder.create_dot = dot
interpreter.InterpreterBuilder.create_atomic_rmw = atomic
interpreter._patch_lang_core = patch_language
libdevice.round = round_half_away
