"""On a CPU, MLX multiplies by experts that are not quantized only in float32."""

import mlx.core as mx

for dtype in (mx.float32, mx.float16, mx.bfloat16):
    try:
        y = mx.gather_mm(mx.ones((1, 1, 8), dtype), mx.ones((2, 8, 8), dtype), rhs_indices=mx.array([1]))
        print(f"{dtype}: eight ones add up to {y[0, 0, 0].item():g}")
    except RuntimeError as error:
        print(f"{dtype}: {error}")
