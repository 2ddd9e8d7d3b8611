"""On the CPU, MLX refuses an nvfp4 weight with an odd number of groups of 16, except in its kernel."""

import mlx.core as mx

codes, scales = mx.zeros((3, 2), mx.uint32), mx.zeros((3, 1), mx.uint8)
calls = {
    "quantized_matmul": lambda: mx.quantized_matmul(mx.ones((1, 16)), codes, scales, mode="nvfp4"),
    "dequantize": lambda: mx.dequantize(codes, scales, mode="nvfp4"),
    "quantize": lambda: mx.quantize(mx.ones((3, 16)), mode="nvfp4"),
}
for name, call in calls.items():
    try:
        mx.eval(call())
        print(f"{name}: runs")
    except ValueError as error:
        print(f"{name}: {error}")
