"""Time `compare` and `compare --sample` against a plain script, on a model of 3 GB, and measure their memory.

The source is F16 and the conversion Q4_0, in a 7B model's shapes. `--gigabytes` is the size of the source.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import gguf
import numpy as np

LAYER = {
    **{f"attn_{name}": (4096, 4096) for name in ("q", "k", "v", "output")},
    "ffn_gate": (11008, 4096),
    "ffn_up": (11008, 4096),
    "ffn_down": (4096, 11008),
}
EMBEDDING = (32000, 4096)

PLAIN = """
import sys, gguf, numpy as np
source, converted = ({tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors} for path in sys.argv[1:])
for name, tensor in converted.items():
    wanted = gguf.dequantize(source[name].data, source[name].tensor_type)
    print(name, np.linalg.norm(gguf.dequantize(tensor.data, tensor.tensor_type) - wanted) / np.linalg.norm(wanted))
"""
# The imports come first, so that the work can be timed apart from the start of Python.
KIT = """
import sys, time
from layout_conformance.cli import compare, main
start = time.perf_counter()
try:
    main(["compare", *sys.argv[1:]])
finally:
    print(time.perf_counter() - start)
"""


def write_model(path, format, layers):
    """Every tensor is cut from one run of Gaussian values, each at its own offset."""
    kind, shapes = gguf.GGMLQuantizationType[format], {"token_embd": EMBEDDING}
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    blocks = gguf.quantize(0.02 * np.random.default_rng(0).standard_normal((100003, 32), np.float32), kind).view("u1")
    writer = gguf.GGUFWriter(path, "llama")
    for name, (out, in_) in shapes.items():
        writer.add_tensor_info(f"{name}.weight", (out, in_), np.int8, out * in_ // 32 * blocks.shape[1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for at, (out, in_) in enumerate(shapes.values()):
        writer.write_tensor_data(np.resize(np.roll(blocks, at, axis=0), out * in_ // 32 * blocks.shape[1]))
    writer.close()


def timed(script, *arguments):
    """The seconds by the clock and of the CPU, the megabytes resident, and the last line printed."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True)
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, output
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3, output.splitlines()[-1]


@click.command(help=__doc__)
@click.option("--gigabytes", default=3.0)
def main(gigabytes):
    layers = round((gigabytes * 1e9 / 2 - np.prod(EMBEDDING)) / sum(map(np.prod, LAYER.values())))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{format}.gguf") for format in ("F16", "Q4_0")]
        with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's
            list(pool.map(write_model, paths, ("F16", "Q4_0"), [layers] * 2))
        print(", ".join(f"{path.stem} {path.stat().st_size / 1e9:.2f} GB" for path in paths))
        commands = {"plain": (PLAIN,), "compare": (KIT,), "--sample": (KIT, "--sample")}
        runs = [{name: timed(*command, *paths) for name, command in commands.items()} for _ in range(3)]
    best = {name: min(run[name] for run in runs) for name in commands}
    for name, (clock, cpu, resident, _) in best.items():
        print(f"{name:9} {clock:6.2f} s, CPU {cpu:6.2f} s, {resident:5.0f} MB resident")
    whole, sample = (float(best[name][3]) for name in ("compare", "--sample"))
    print(f"compare is {best['plain'][0] / best['compare'][0]:.1f} times as fast as the plain script")
    print(f"--sample is {best['compare'][0] / best['--sample'][0]:.1f} times as fast again, and after the imports")
    print(f"{whole / sample:.0f} times: {sample:.2f} s against {whole:.2f} s")


if __name__ == "__main__":
    main()
