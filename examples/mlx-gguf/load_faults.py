"""Three valid GGUF files that mx.load gets wrong, each beside what the `gguf` package reads."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

Q4_K = gguf.GGMLQuantizationType.Q4_K
# In a process of its own, which may crash.
LOAD = "import sys, mlx.core as mx; print(*mx.load(sys.argv[1])['a.weight'][0, ::32].tolist())"
METADATA = {
    "no other key": lambda writer: None,
    "a float64 key": lambda writer: writer.add_float64("key", 1.0),
    "a nested array": lambda writer: writer.add_array("key", [[1, 2]]),
}

# One block: d is 1, every min is 0, every code is 1, and the eight sub-blocks have the scales 1 to 8.
block = np.array([[0x00, 0x3C, 0, 0, 1, 2, 3, 4, 0, 0, 0, 0, 5, 6, 7, 8] + [0x11] * 128], np.uint8)

for name, add_metadata in METADATA.items():
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        add_metadata(writer)
        writer.add_tensor("a.weight", block, raw_dtype=Q4_K)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        values = gguf.dequantize(gguf.GGUFReader(path).tensors[0].data, Q4_K)[0, ::32]
        done = subprocess.run([sys.executable, "-c", LOAD, path], capture_output=True, text=True, check=False)
    failure = "crashes" if done.returncode < 0 else done.stderr.strip().rpartition("\n")[2]
    print(f"{name}:\n  gguf:", *values)
    print("  MLX: ", done.stdout.strip() or failure)
