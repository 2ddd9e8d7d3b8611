"""Cases from the tensors of a real model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import round_up
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.suite.real_weights import REAL_BATCH
from contract_fixtures.suite.scope import case_name

from ...models.checkpoints.matrices import expert_of
from ...models.checkpoints.opening import open_model
from ...models.checkpoints.tensors import Tensor
from ..trial.bench import Bench
from ..trial.case import PASSED, Case, Verdict

# The most elements handed over at once. A larger matrix goes in slabs of whole rows.
PACKED_SLAB = 1 << 26
DECODED_SLAB = 1 << 22


def model_cases(benches: Sequence[Bench], path: Path, every_tensor: bool) -> list[Case]:
    """One case for each subject and tensor: of every tensor, or of the first of each format and shape."""
    model, cases = open_model(path, benches[0].contract), []
    firsts = {(tensor.type, tensor.shape): tensor for tensor in reversed(model.tensors)}
    chosen = [tensor for tensor in model.tensors if every_tensor or firsts[tensor.type, tensor.shape] is tensor]
    for bench in benches:
        for tensor in chosen:
            role = bench.role
            takes = tensor.has_grid or (role.takes_vectors and tensor.size and tensor.shape)
            if role.check_tensor and takes and tensor.format is bench.format:
                check = partial(role.check_tensor, bench, model, tensor, every_tensor)
                rows = bench.limits.batch(REAL_BATCH) if role.multiplies else 1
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


def _name(tensor: Tensor) -> str:
    return case_name(f"model-{quote(tensor.name, safe='')}", tensor.shape)


def first_failure(verdicts: Iterable[tuple[str, Verdict]]) -> Verdict:
    """One verdict from those of a tensor's parts, each of which comes with words for where it is."""
    shares = []
    for where, verdict in verdicts:
        if verdict.outcome != "passed":
            return replace(verdict, message=f"{where}: {verdict.message}")
        if verdict.share is not None:
            shares.append(verdict.share)
    return replace(PASSED, share=max(shares, default=None))


def slabs(
    bench: Bench, tensor: Tensor, every_expert: bool, *, decoded: bool = False, least_rows: int = 1
) -> Iterator[tuple[str, PackedWeight]]:
    """The real blocks of each expert, or of the first and the last, in smaller slabs if they come back `decoded`.

    Rows and blocks are repeated until the shape fits the subject's limits.
    """
    format, limits, contract = bench.block_format, bench.limits, bench.contract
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
