"""Single source files of vLLM, with their Triton kernels run on the CPU by Triton's interpreter."""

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

os.environ["TRITON_INTERPRET"] = "1"  # which is read as Triton is imported
sys.path.append(str(Path(__file__).parents[2] / ".tools" / "torch-apart" / "triton"))  # where .ci/torch puts it

import triton
from triton.runtime import interpreter

FLOATS = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
QUANTIZATION = "vllm.model_executor.layers.quantization"


def convert_float(bits, source, target, _rounding):
    """The interpreter's own loses a carry, and so casts 1.97 to FP8 as 1.0."""
    values = np.asarray(bits).view(FLOATS[source.name]).astype(np.float32)
    return values.astype(FLOATS[target.name]).view(f"u{target.primitive_bitwidth // 8}")


def stand_ins():
    """What the files import from the rest of vLLM: a platform that has no kernels of its own and no tuned configs."""
    platform = MagicMock(fp8_dtype=lambda: torch.float8_e4m3fn, is_cuda_alike=bool, is_xpu=bool, is_rocm=bool)
    unused = [
        *("vllm", "vllm.envs", "vllm.logger", "vllm.triton_utils.allocation", "vllm.utils.deep_gemm"),
        *("vllm.utils.platform_utils", "vllm.model_executor.parameter", "vllm.model_executor.utils"),
        f"{QUANTIZATION}.utils.w8a8_utils",
    ]
    return {name: MagicMock() for name in unused} | {
        "vllm.platforms": MagicMock(current_platform=platform),
        "vllm.triton_utils": MagicMock(triton=triton, tl=triton.language, use_tensor_descriptor=bool),
        f"{QUANTIZATION}.utils.quant_utils": MagicMock(get_fp8_min_max=lambda: (-448.0, 448.0)),
    }


def load(module):
    path = distribution("vllm").locate_file(f"{QUANTIZATION}.{module}".replace(".", "/") + ".py")
    return SimpleNamespace(**runpy.run_path(str(path)))


interpreter._convert_float = convert_float
sys.modules.update(stand_ins())
