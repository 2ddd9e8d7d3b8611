"""Measure which small faults `compare` sees in real conversions, for the lists in docs/reference/limits.md.

    planted_faults.py TOOLS [CONVERSION...]

TOOLS is the folder that .ci/compare fills. Each fault is planted once in each of up to twelve tensors of a conversion.
It goes into the source's side, so that the converted bytes stay those of the real quantizer.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from contract_fixtures import load_contract
from layout_conformance.models.compare.intent import Intent
from layout_conformance.models.compare.measuring import measure
from layout_conformance.models.compare.noise import noise_of
from layout_conformance.models.compare.pairing import pair_up
from layout_conformance.models.compare.reading import Standard
from layout_conformance.models.compare.recipe import Recipes
from layout_conformance.models.compare.sides import open_sides

TENSORS = 12
# By conversion, the type of the tensors that get the faults.
CONVERSIONS = {
    **{f"gpt2-{kind}.gguf": kind for kind in ("Q8_0", "Q4_0", "IQ4_XS", "Q2_K", "TQ1_0", "Q1_0")},
    **{f"gpt2-i{kind}.gguf": kind for kind in ("Q4_0", "IQ4_XS", "IQ3_S", "IQ2_XXS", "IQ1_S")},
    "gpt2-iQ4_K_M.gguf": "Q4_K",
    **{f"smol-{kind}": "" for kind in ("mlx8", "mlx4", "mlx2", "mlxmxfp4", "mlxnvfp4", "bnbnf4", "ctFP8_DYNAMIC")},
    **{f"few-gptq{bits}": "" for bits in (8, 4, 3, 2)},
}


def copy(values, row, block, to, source):
    values[to(row, block)] = values[source(row, block)]


def divide(values, row, block, where, factor):
    values[where(row, block)] /= factor


def swap_columns(values, _row, block):
    values[:, [block.start, block.start + 1]] = values[:, [block.start + 1, block.start]]


def negate_peak(values, row, block):
    values[row, block.start + np.abs(values[row, block]).argmax()] *= -1


FAULTS = {
    "row": partial(copy, to=lambda row, _: row, source=lambda row, _: row - 7),
    "block": partial(copy, to=lambda row, block: (row, block), source=lambda row, block: (row - 7, block)),
    "columns": swap_columns,
    "value": negate_peak,
    "all×1.2": partial(divide, where=lambda *_: ..., factor=1.2),
    "all×1.03": partial(divide, where=lambda *_: ..., factor=1.03),
    "row×2": partial(divide, where=lambda row, _: row, factor=2),
    "block×2": partial(divide, where=lambda row, block: (row, block), factor=2),
}


def is_seen(pair, standard, fault, random):
    values = pair.wanted.floats(np.arange(pair.wanted.shape[0]))
    noise = noise_of(pair.converted)
    size = min(max(noise.block, noise.group or 32), 256, values.shape[1] // 2)
    start = size * int(random.integers(values.shape[1] // size))
    fault(values, int(random.integers(len(values))), slice(start, start + size))
    return bool(measure(pair.wanted.then(lambda _, rows: values[rows]), pair.converted, standard).failed)


def main(tools, *names):
    contract = load_contract()
    print(f"{'':22}", *(f"{fault:>8}" for fault in FAULTS))
    for name in names or CONVERSIONS:
        folder = Path(tools, "models")
        source, (converted,) = open_sides(folder / name.partition("-")[0], [folder / name], contract)
        intent = Intent(source, converted, Recipes())
        pairs = [pair for pair in pair_up(intent, contract).pairs if pair.converted.is_quantized]
        pairs = [pair for pair in pairs if pair.converted.type.startswith(CONVERSIONS[name]) and "blk." in pair.name]
        pairs = pairs[:: max(1, len(pairs) // TENSORS)][:TENSORS]
        standard = Standard(intent.method)
        assert not any(is_seen(pair, standard, lambda *_: None, np.random.default_rng(0)) for pair in pairs)
        random = np.random.default_rng(0)
        counts = (sum(is_seen(pair, standard, fault, random) for pair in pairs) for fault in FAULTS.values())
        print(f"{name:22}", *(f"{count:5}/{len(pairs):<2}" for count in counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
