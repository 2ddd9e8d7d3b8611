"""Cases from the tensors of a real model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from contract_fixtures import ContractError, PackedWeight, activations, codec, tolerance
from contract_fixtures.arrays import Array, Bytes, round_up
from contract_fixtures.content import make_blocks
from contract_fixtures.formats import Format
from contract_fixtures.layouts import ROW_MAJOR
from contract_fixtures.packing import Base3
from contract_fixtures.probes import Vectors
from contract_fixtures.stream import Stream

from ..checkpoints.matrices import expert_of
from ..checkpoints.opening import open_model
from ..checkpoints.tensors import Checkpoint, Tensor
from ..diagnosis.files import diagnose_axes, diagnose_shape
from .bench import Bench
from .case import PASSED, Case, Verdict, case_name
from .loaders import check_file, diagnose_values, plain_file
from .values import judge

# The most elements handed over at once. A larger matrix goes in slabs of whole rows.
PACKED_SLAB = 1 << 26
DECODED_SLAB = 1 << 22
# A loader returns a whole tensor, which the kit must then hold twice.
MAX_LOADED = 1 << 25

_BATCH = 16
_SCALE_RANGE = 2.0**64  # beyond it, and below its inverse, a float32 sum of products may overflow or be flushed
_LARGEST_FOR_F16 = 16.0


def model_cases(benches: Sequence[Bench], path: Path, every_tensor: bool) -> list[Case]:
    """One case for each subject and tensor: of every tensor, or of the first of each format and shape."""
    model, cases = open_model(path, benches[0].contract), []
    firsts = {(tensor.type, tensor.shape): tensor for tensor in reversed(model.tensors)}
    chosen = [tensor for tensor in model.tensors if every_tensor or firsts[tensor.type, tensor.shape] is tensor]
    for bench in benches:
        for tensor in chosen:
            # A vector is not a weight, but a loader and a decoder still meet it.
            takes = bench.spec.role in (("convert", "matmul") if tensor.has_grid else ()) + ("decode", "load")
            if takes and tensor.format is bench.format and tensor.size and tensor.shape:
                check = partial(_check, bench, model, tensor, every_tensor)
                cases.append(Case(bench.spec.name, tensor.type, _name(tensor), "a real tensor is right too", check))
    if not cases:
        types = ", ".join(dict.fromkeys(tensor.type for tensor in model.tensors))
        raise ContractError(
            f"--layout-gguf: no convert, decode, matmul or load subject takes a weight of {path}, which has {types}"
        )
    for tensor in chosen:
        if tensor.unreadable:
            skip = partial(Verdict, "skipped", f"{tensor.name!r} is not checked: {tensor.unreadable}")
            cases.append(Case(cases[0].subject, tensor.type.replace(" ", ""), _name(tensor), "is reported", skip))
    return cases


def _name(tensor: Tensor) -> str:
    return case_name(f"model-{quote(tensor.name, safe='')}", tensor.shape)


def _check(bench: Bench, model: Checkpoint, tensor: Tensor, every_expert: bool) -> Verdict:
    if bench.spec.role == "load" and _loads_in_place(bench, model, tensor):
        verdicts = _load_in_place(bench, tensor)
    else:
        experts = range(tensor.experts) if every_expert else sorted({0, tensor.experts - 1})
        verdicts = ((where, _judge_slab(bench, weight)) for where, weight in _slabs(bench, tensor, experts))
    shares = []
    for where, verdict in verdicts:
        if verdict.outcome != "passed":
            return replace(verdict, message=f"{where}: {verdict.message}")
        shares += [] if verdict.share is None else [verdict.share]
    return replace(PASSED, share=max(shares, default=None))


def _slabs(bench: Bench, tensor: Tensor, experts: Sequence[int]) -> Iterator[tuple[str, PackedWeight]]:
    """The experts' real blocks. Rows and blocks are repeated until the shape fits the subject's limits."""
    format, limits, contract = bench.format, bench.spec.limits, bench.contract
    out, in_ = tensor.matrix_shape
    packed = bench.spec.role in ("convert", "matmul") and not format.is_float
    step = round_up(max(1, (PACKED_SLAB if packed else DECODED_SLAB) // in_), limits.rows_multiple)
    with tensor.path.open("rb", buffering=0) as file:
        layout = contract.layout(tensor.layout)
        step = round_up(step, layout.rows_multiple)
        for expert in experts:
            for start in range(0, out, step):
                rows = range(start, min(start + step, out))
                data = expert_of(tensor, file, layout, expert).read((rows, range(in_ // format.elements)))
                blocks = data.reshape(len(rows), -1, format.bytes)
                # To ggml a matrix of one row is a vector.
                shape = limits.shape(format, (max(len(rows), 2 * (bench.spec.role == "load")), in_))
                if shape != (len(rows), in_):
                    more = (shape[0] - len(rows), (shape[1] - in_) // format.elements, 0)
                    blocks = np.pad(blocks, [(0, each) for each in more], "wrap")
                where = f"expert {expert}, " * (len(tensor.shape) > 2) + f"rows {start} to {rows[-1]}"
                yield where, PackedWeight(format.name, ROW_MAJOR, shape, blocks, contract=contract)


def _judge_slab(bench: Bench, weight: PackedWeight) -> Verdict:
    if bench.spec.role == "convert":  # it only moves bytes, so it gets them all as they are
        return judge(bench, bench.trial(Vectors(weight, "wide")))
    weight = _agreed(bench, weight)
    if bench.spec.role == "load":
        return check_file(bench, *plain_file(weight))
    if bench.spec.role == "decode":
        return judge(bench, bench.trial(Vectors(weight, "wide")))
    batch, in_ = bench.spec.limits.batch(_BATCH), weight.shape[1]
    stream = Stream(f"{weight.format}/model/{in_}")
    x = np.vstack([make(batch + 1, in_, stream) for make in (activations.lattice, activations.spots)])
    return judge(bench, bench.trial(_UnevenVectors(weight, "dense", x, (batch, 1) * 2)))


@dataclass(frozen=True, eq=False)
class _UnevenVectors(Vectors):
    """A real row may hold an outlier, and then every later addition rounds at the outlier's size.

    The tolerances are set for rows of even size, so each run is bounded as if it were as large as the row's largest.
    """

    def bounds(self, accuracy: tolerance.Accuracy) -> Array:
        usual = super().bounds(accuracy)
        if self.x is None:
            return usual
        t = tolerance.tolerance(self.grade, accuracy, self.weight.shape[1])
        sizes = np.abs(self.x, dtype=np.float64).sum(axis=1)
        widened: Array = np.maximum(usual, t * np.outer(sizes, tolerance.envelope(self.weight).max(axis=1)))
        return widened


def _agreed(bench: Bench, weight: PackedWeight) -> PackedWeight:
    """The weight, with a fixture's blocks in place of those that honest engines disagree on."""
    blocks = weight.data.reshape(-1, bench.format.bytes)
    disputed = _disputed(bench, blocks)
    if not disputed.any():
        return weight
    blocks = blocks.copy()
    spare = make_blocks(bench.format, "wide", 1 << 10, Stream(f"{weight.format}/model/spare"))
    blocks[disputed] = np.resize(spare, (np.count_nonzero(disputed), bench.format.bytes))
    return PackedWeight(weight.format, ROW_MAJOR, weight.shape, blocks, contract=bench.contract)


def _disputed(bench: Bench, blocks: Bytes) -> Array:
    step, in_f16 = max(1, codec.PIECE_ELEMENTS // bench.format.elements), bench.spec.accuracy.precision == "f16"
    found = [_disputed_piece(bench.format, blocks[at : at + step], in_f16) for at in range(0, len(blocks), step)]
    return np.concatenate(found)


def _disputed_piece(format: Format, blocks: Bytes, in_f16: bool) -> Array:
    reasons = []
    for scale in format.scales:
        kind, sizes = scale.type, np.abs(scale.read(blocks))
        reasons.append(scale.patterns(blocks).astype(np.int64) & ~kind.sign_bit > kind.largest)
        reasons.append((sizes > _SCALE_RANGE) | ((sizes < 1 / _SCALE_RANGE) & (sizes != 0)))
    for integers in filter(None, (format.codes, format.sub_scales)):
        if integers.reserved:
            reasons.append(np.isin(integers.packing.read(blocks), integers.reserved))
        if isinstance(integers.packing, Base3):  # bytes that no quantizer writes
            rewritten = blocks.copy()
            integers.packing.write(rewritten, integers.packing.read(blocks))
            reasons.append(rewritten != blocks)
    if in_f16:  # results must stay below 65,504
        reasons.append(codec.envelope(format, blocks) > _LARGEST_FOR_F16)
    return np.asarray(np.hstack(reasons).any(axis=1))


def _loads_in_place(bench: Bench, model: Checkpoint, tensor: Tensor) -> bool:
    """A right loader may refuse a split model, or a whole file over one tensor that it does not declare."""
    is_ordinary = model.container == "gguf" and len(model.paths) == 1 and model.record is None
    is_declared = all(each.type in bench.spec.formats for each in model.tensors)
    fits = bench.spec.limits.shape(bench.format, tensor.matrix_shape) == tensor.matrix_shape
    return is_ordinary and is_declared and fits and math.prod(tensor.shape) <= MAX_LOADED


def _load_in_place(bench: Bench, tensor: Tensor) -> Iterator[tuple[str, Verdict]]:
    format, (_, in_) = bench.format, tensor.matrix_shape
    found = bench.subject.load(str(tensor.path), tensor.name)
    if [size for size in found.shape if size > 1] != [size for size in tensor.shape if size > 1]:
        yield "the whole tensor", Verdict("failed", "has the wrong shape", diagnose_shape(found.shape, tensor.shape))
        return
    found, step = found.reshape(-1, in_), max(1, DECODED_SLAB // in_)
    with tensor.path.open("rb", buffering=0) as file:
        matrix = expert_of(tensor, file, bench.contract.layout(ROW_MAJOR), None)
        for start in range(0, len(found), step):
            part = found[start : start + step]
            real = matrix.read((range(start, start + len(part)), range(in_ // format.elements)))
            weight = _agreed(
                bench, PackedWeight(format.name, ROW_MAJOR, (len(part), in_), real, contract=bench.contract)
            )
            vectors = Vectors(weight, "wide")
            # The loader saw the disputed blocks as they are, so whatever it made of them is right.
            replaced = (weight.data != real).reshape(-1, format.bytes).any(axis=1)
            part.reshape(-1, format.elements)[replaced] = vectors.expected.reshape(-1, format.elements)[replaced]
            trial = bench.compare(vectors, bench.give(weight), part)
            where = f"rows {start} to {start + len(part) - 1}"
            if trial.holds:
                yield where, judge(bench, trial)
            else:
                axes = diagnose_axes(trial, tensor.shape) if len(part) == len(found) else None
                yield where, Verdict("failed", trial.summary(), axes or diagnose_values(bench, trial), trial)
