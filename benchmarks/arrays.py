"""Decoding, the reference matmul and relayout, each beside its peer."""

import ctypes
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from contract_fixtures import PackedWeight, fixture, load_contract, matmul_weight_transposed

CONTRACT = load_contract()
PLANE_FORMATS = [name for name in CONTRACT.weight_formats if CONTRACT.formats[name].codes]
IN_GGUF = [name for name in PLANE_FORMATS if name in gguf.GGMLQuantizationType.__members__ and name != "Q1_0"]
Row = tuple[str, str]  # work, figure


def best(*works: Callable[[], object], rounds: int = 5) -> list[float]:
    """The shortest time of each. They take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]


def ratio(work: Callable[[], object], peer: Callable[[], object], rounds: int = 5) -> float:
    own, other = best(work, peer, rounds=rounds)
    return own / other


def peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def spread(ratios: dict[str, float]) -> str:
    low, high = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
    return f"{statistics.geometric_mean(ratios.values()):.1f}× ({ratios[low]:.1f}× {low} to {ratios[high]:.1f}× {high})"


def gguf_decode(weight: PackedWeight) -> np.ndarray:
    return gguf.dequantize(weight.data.reshape(weight.shape[0], -1), gguf.GGMLQuantizationType[weight.format])


def gguf_matmul(x: np.ndarray, weight: PackedWeight) -> np.ndarray:
    return x @ gguf_decode(weight).astype(np.float64).T


def ggml_decode(library: ctypes.CDLL, weight: PackedWeight) -> np.ndarray:
    name = weight.format.lower().replace("_k", "_K")
    values = np.empty(weight.shape, np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (weight.data, values))
    getattr(library, f"dequantize_row_{name}")(*pointers, ctypes.c_int64(values.size))
    return values


def rows() -> Iterator[Row]:
    prefix = os.environ.get("GGML_PREFIX")
    library = ctypes.CDLL(str(Path(prefix, "lib", "libggml-base.so"))) if prefix else None
    x = np.random.default_rng(0).standard_normal((4, 4096)).astype(np.float32)
    decode, ggml, matmul, memory = {}, {}, {}, 0.0
    for name in IN_GGUF:
        weight = fixture(name, (4096, 4096)).canonical
        peers = [partial(gguf_decode, weight)] + ([partial(ggml_decode, library, weight)] if library else [])
        own, peer, *native = best(weight.decode, *peers)
        decode[name] = peer / own
        if native:
            ggml[name] = peer / native[0]
        product = partial(matmul_weight_transposed, x, weight)
        matmul[name] = 1 / ratio(product, partial(gguf_matmul, x, weight), rounds=3)
        memory = max(memory, peak_megabytes(product))
    yield "decode 4096 × 4096: speed over `gguf.dequantize`", spread(decode)
    yield "libggml's `to_float`: speed over the same", spread(ggml) if ggml else "set GGML_PREFIX to measure"
    yield "reference matmul, batch 4: speed over `gguf` and float64 NumPy", spread(matmul)
    yield "reference matmul: memory beyond its inputs", f"{memory:.1f} MB"

    relayout = {}
    for name in (*PLANE_FORMATS, "F16"):
        weight = fixture(name, (4096, 11008)).canonical
        relayout[name] = ratio(partial(weight.to_layout, "INPUT_BLOCK_MAJOR"), weight.data.copy)
    half = relayout.pop("F16")
    yield "relayout 4096 × 11008: time over a plain copy", spread(relayout)
    yield "the same for F16", f"{half:.1f}×"

    small, large = (fixture("Q4_K", (out, 4096)).canonical for out in (4096, 40960))
    works: dict[str, Callable[[PackedWeight], object]] = {
        "decode": PackedWeight.decode,
        "reference matmul": partial(matmul_weight_transposed, x),
        "relayout": lambda weight: weight.to_layout("INPUT_BLOCK_MAJOR"),
    }
    for work, run in works.items():
        growth = ratio(partial(run, large), partial(run, small), rounds=3)
        held = peak_megabytes(partial(run, large)) / peak_megabytes(partial(run, small))
        yield (
            f"{work} of ten times the rows (Q4_K)",
            f"{growth:.1f}× the time, {held:.1f}× the memory",
        )
