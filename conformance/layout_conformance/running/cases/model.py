"""Cases from the tensors of a real model."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import round_up
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.suite.calls import Call
from contract_fixtures.suite.real_weights import REAL_BATCH, real_product, without_disputed_blocks
from contract_fixtures.suite.scope import case_name

from ...models.checkpoints.matrices import expert_of
from ...models.checkpoints.opening import open_model
from ...models.checkpoints.tensors import Checkpoint, FileEntry
from ..trial.bench import Bench
from ..trial.case import Case, Verdict, first_failure
from ..trial.role import Role
from .probes import check_call

# The most elements handed over at once. A larger matrix goes in slabs of whole rows.
PACKED_SLAB = 1 << 26
DECODED_SLAB = 1 << 22


def model_cases(benches: Sequence[tuple[Role, Bench]], path: Path, every_tensor: bool) -> list[Case]:
    """One case for each subject and tensor: of every tensor, or of the first of each format and shape."""
    model = open_model(path, benches[0][1].contract)
    cases = []
    firsts = {(tensor.type, tensor.shape): tensor for tensor in reversed(model.tensors)}
    chosen = [tensor for tensor in model.tensors if every_tensor or firsts[tensor.type, tensor.shape] is tensor]
    for role, bench in benches:
        for tensor in chosen:
            takes = tensor.has_grid or (role.takes_vectors and tensor.size and tensor.shape)
            if role.check_tensor and takes and tensor.format is bench.format:
                check = partial(role.check_tensor, bench, model, tensor, every_tensor)
                rows = bench.limits.batch(REAL_BATCH) if bench.multiplies else 1
                work = rows * min(math.prod(tensor.matrix_shape), PACKED_SLAB)
                cases.append(bench.case(_name(tensor), "a real tensor is right too", check, work=work))
    if not cases:
        types = ", ".join(dict.fromkeys(tensor.type for tensor in model.tensors))
        raise ContractError(f"--layout-gguf: no subject takes a weight of {path}, which has {types}")
    for tensor in chosen:
        if tensor.unreadable:
            skip = partial(Verdict, "skipped", f"{tensor.name!r} is not checked: {tensor.unreadable}")
            cases.append(Case(cases[0].subject, tensor.type.replace(" ", ""), _name(tensor), "is reported", skip))
    return cases


def _name(tensor: FileEntry) -> str:
    return case_name(f"model-{quote(tensor.name, safe='')}", tensor.shape)


def slabs(
    bench: Bench, tensor: FileEntry, every_expert: bool, *, decoded: bool = False, least_rows: int = 1
) -> Iterator[tuple[str, PackedWeight]]:
    """The real blocks of each expert, or of the first and the last, in smaller slabs if they come back `decoded`.

    Rows and blocks are repeated until the shape fits the subject's limits.
    """
    format = bench.block_format
    limits = bench.limits
    contract = bench.contract
    out, in_ = tensor.matrix_shape
    experts = range(tensor.experts) if every_expert else sorted({0, tensor.experts - 1})
    step = round_up(max(1, (DECODED_SLAB if decoded or format.is_float else PACKED_SLAB) // in_), limits.rows_multiple)
    with tensor.path.open("rb", buffering=0) as file:
        layout = contract.layout(tensor.layout)
        step = round_up(step, layout.rows_multiple)
        for expert in experts:
            for start in range(0, out, step):
                rows = range(start, min(start + step, out))
                data = expert_of(tensor, file, layout, expert).read((rows, range(in_ // format.elements)))
                blocks = data.reshape(len(rows), -1, format.bytes)
                shape = limits.shape(format, (max(len(rows), least_rows), in_))
                if shape != (len(rows), in_):
                    more = (shape[0] - len(rows), (shape[1] - in_) // format.elements, 0)
                    blocks = np.pad(blocks, [(0, each) for each in more], "wrap")
                where = f"{tensor.expert_label(expert)}rows {start} to {rows[-1]}"
                yield where, PackedWeight(format.name, ROW_MAJOR, shape, blocks, contract=contract)


def check_slabs(bench: Bench, _model: Checkpoint, tensor: FileEntry, every_expert: bool) -> Verdict:
    """Judge a real tensor by one call for each slab of it."""
    is_decoded = not bench.multiplies and not bench.writes_layout
    parts = slabs(bench, tensor, every_expert, decoded=is_decoded)
    if not bench.writes_layout:  # which only moves bytes, and so gets the disputed blocks too
        parts = ((where, without_disputed_blocks(weight, bench.scope)) for where, weight in parts)

    def call_of(weight: PackedWeight) -> Call:
        return real_product(weight, bench.scope) if bench.multiplies else Call((weight,))

    return first_failure((where, check_call(bench, call_of(weight))) for where, weight in parts)
