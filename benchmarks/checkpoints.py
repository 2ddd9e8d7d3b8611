"""Time opening and auditing a model. As a script, also measure `relayout` and `audit` on 0.3 GB and 3 GB."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from contract_fixtures import load_contract
from layout_conformance.models.checkpoints.audit import audit
from layout_conformance.models.checkpoints.opening import open_checkpoint, open_model
from layout_conformance.models.checkpoints.placement import place
from layout_conformance.models.checkpoints.relayout import relayout

CONTRACT = load_contract()
LAYOUT = "INPUT_BLOCK_MAJOR"
WORDS = 49152
# One layer of a model with 7 billion weights: 0.13 GB.
LAYER = {
    **{f"attn_{name}": ("Q4_K", (4096, 4096)) for name in ("q", "k", "output")},
    "attn_v": ("Q6_K", (4096, 4096)),
    "ffn_gate": ("Q4_K", (11008, 4096)),
    "ffn_up": ("Q4_K", (11008, 4096)),
    "ffn_down": ("Q6_K", (4096, 11008)),
    "attn_norm": ("F32", (4096,)),
}


def write_model(path, layers, vocabulary):
    """Random bytes in a real model's shapes, behind a tokenizer with merges."""
    writer = gguf.GGUFWriter(path, "llama")
    words = [f"Ġw{index:x}" for index in range(WORDS)]
    writer.add_token_list(words)
    writer.add_token_types([1] * WORDS)
    writer.add_token_merges([f"{word[:3]} {word[3:]}" for word in words[252:]])
    tensors = {"token_embd": ("Q8_0", (vocabulary, 4096))}
    tensors |= {f"blk.{layer}.{name}": tensor for layer in range(layers) for name, tensor in LAYER.items()}
    sizes = []
    for name, (format, shape) in tensors.items():
        sizes.append(CONTRACT.format(format).size((1, *shape)[-2:]))
        writer.add_tensor_info(f"{name}.weight", shape, np.int8, sizes[-1], gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    noise = np.frombuffer(np.random.default_rng(0).bytes(max(sizes)), np.int8)
    for size in sizes:
        writer.write_tensor_data(noise[:size])
    writer.close()
    return path


def best(work, repeats=5):
    """CPU seconds, which other programs disturb less than the clock's. The files are in the page cache."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def read_through(*paths):
    buffer = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def audit_files(source, converted, layout):
    model = open_model(source, CONTRACT)
    names = {tensor.name: tensor.name for tensor in model.tensors}
    findings = audit(place(model, CONTRACT, layout), open_checkpoint(converted, CONTRACT), names, CONTRACT)
    assert {finding.status for _, finding in findings} <= {"as-declared", "left-canonical"}


def rows(layouts=(LAYOUT,)):
    """(work, peer, seconds, the peer's seconds)"""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, converted = write_model(Path(folder, "source.gguf"), 2, 8192), Path(folder, "converted.gguf")
        model = open_model(source, CONTRACT)
        times = best(lambda: open_model(source, CONTRACT)), best(lambda: gguf.GGUFReader(source), 1)
        found = [(f"opening a GGUF with {WORDS:,} words and their merges", "gguf.GGUFReader", *times)]
        for layout in layouts:
            relayout(model, place(model, CONTRACT, layout), converted, CONTRACT, overwrite=True)
            times = best(partial(audit_files, source, converted, layout)), best(lambda: read_through(source, converted))
            found.append((f"audit of 0.3 GB in {layout}", "reading both files", *times))
    return found


# A fresh process for each run, whose peak is its own. VmHWM is Linux's; elsewhere resident memory is not shown.
_MEASURED = """
import pathlib, sys, time, tracemalloc
if sys.argv[1] == "traced":
    tracemalloc.start()
from layout_conformance.cli import main
try:
    main(sys.argv[2:])
except SystemExit as stop:
    assert not stop.code
status = pathlib.Path("/proc/self/status")
resident = int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 if status.exists() else "nan"
print(time.process_time(), resident, tracemalloc.get_traced_memory()[1])
"""


def measure(mode, *arguments):
    """Seconds on the clock, CPU seconds, and the peaks of resident and of allocated bytes."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURED, mode, *map(str, arguments)], text=True)
    return time.perf_counter() - start, *map(float, output.splitlines()[-1].split())


def main():
    for work, peer, seconds, peer_seconds in rows((LAYOUT, "GGML_8X8")):
        print(f"{work}: {seconds:.3f} s; {peer}: {peer_seconds:.3f} s; ratio {seconds / peer_seconds:.3g}")
    for layers, vocabulary in ((2, 8192), (18, 152064)):  # the larger has one tensor of 0.66 GB
        with tempfile.TemporaryDirectory() as folder:
            source, output = write_model(Path(folder, "source.gguf"), layers, vocabulary), Path(folder, "output.gguf")
            for command, *options in (("relayout", "--force"), ("audit",)):
                arguments = (command, source, output, "--layout", LAYOUT, *options)
                allocated = measure("traced", *arguments)[3]
                clock, cpu, resident, _ = measure("timed", *arguments)
                print(
                    f"{command}, {source.stat().st_size / 1e9:.2f} GB: {clock:.1f} s ({cpu:.1f} s of CPU), "
                    f"{allocated / 1e6:.0f} MB allocated, {resident / 1e6:.0f} MB resident"
                )


if __name__ == "__main__":
    main()
