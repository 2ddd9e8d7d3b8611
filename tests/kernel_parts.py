"""The parts of the tests' kernels, on `gguf` and NumPy, and a way to run one."""

import ml_dtypes
import numpy as np

from checkpoint_files import run_subject
from subjects import decode

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def through(name, values):
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32).astype(TYPES[name]).astype(np.float32)


def int8(x, run=32, *, peak=lambda blocks: np.abs(blocks).max(axis=2), round=np.rint, scale_type="f16"):
    """The codes `[batch, blocks, run]`, and the scales `[batch, blocks, 1]`."""
    blocks = x.reshape(len(x), -1, run or x.shape[1])
    scales = peak(blocks)[..., None] / np.float32(127)
    return round(blocks / np.where(scales, scales, 1)).clip(-128, 127), through(scale_type, scales)


def product(weight, codes, scales):
    return (codes * scales).reshape(len(codes), -1) @ decode(weight).T


def verdicts(folder, kernel, format, keys="", role="matmul", **options):
    with np.errstate(all="ignore"):
        return run_subject(folder, role, kernel, [format], keys=f'layout = "ROW_MAJOR"\n{keys}', **options)


def failing_kinds(folder, kernel, format, keys="", role="matmul", **options):
    """The kinds of case that do not pass."""
    found = verdicts(folder, kernel, format, keys, role, **options)
    assert "error" not in {verdict.outcome for verdict in found.values()}
    return {name.split("/")[2] for name, verdict in found.items() if verdict.outcome != "passed"}
