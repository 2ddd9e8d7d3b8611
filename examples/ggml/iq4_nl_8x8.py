"""Show, with ggml alone, that ggml_gemm_iq4_nl_8x8_q8_0 gives what the 4x4 kernel gives. Exits 1 while it is wrong."""

import sys
from types import SimpleNamespace

import ggml_adapter as ggml
import numpy as np

# One tile: eight rows of one block. Every code is 8, which stands for 1, and row r has the scale r + 1.
blocks = np.full((8, 18), 0x88, np.uint8)
blocks[:, :2] = np.arange(1, 9, dtype="<f2").view(np.uint8).reshape(8, 2)
weight = SimpleNamespace(format="IQ4_NL", shape=(8, 32), data=blocks)
tile = ggml.repack(weight, rows=8, width=8)

x, quantized = np.full((4, 32), 127, np.float32), np.empty(4 * 34, np.uint8)
ggml.bind("ggml_quantize_mat_q8_0_4x8", *ggml.QUANTIZER)(x.ctypes.data, quantized.ctypes.data, 32)

results = {"ggml_mul_mat": ggml.mul_mat(weight, x)}
for name in ("ggml_gemm_iq4_nl_8x8_q8_0_generic", "ggml_gemm_iq4_nl_8x8_q8_0", "ggml_gemm_iq4_nl_4x4_q8_0"):
    results[name] = y = np.empty((4, 8), np.float32)
    ggml.bind(name, *ggml.KERNEL)(32, y.ctypes.data, 8, tile, quantized.ctypes.data, 4, 8)
for name, y in results.items():
    print(f"{name:34}", *(f"{value:6.0f}" for value in y[0]))
sys.exit(not np.array_equal(results["ggml_gemm_iq4_nl_8x8_q8_0"], results["ggml_mul_mat"]))
