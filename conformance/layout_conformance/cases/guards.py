"""Cases for `guards = true`: bad input must be refused."""

from collections.abc import Callable
from functools import partial

import numpy as np

from contract_fixtures import fixture
from contract_fixtures.arrays import Shape
from contract_fixtures.formats import Format

from ..diagnosis.faults import Diagnosis
from ..subjects.base import Refused, SubjectError, Unavailable, Unsupported, Weight
from .bench import Bench
from .case import PASSED, Case, Verdict, case_name


def guard_cases(bench: Bench) -> list[Case]:
    format, spec = bench.format, bench.spec
    out, in_ = spec.limits.telling_shape(format)
    size = format.size((out, in_))
    bad = [("short", "a buffer too short for its shape is refused", (out, in_), (size - 1, size - format.bytes))]
    if format.elements > 1:
        # A length check alone passes whichever way it rounds the partial block, so give it both lengths.
        sizes = (size, format.size((out, in_ + format.elements)))
        bad.append(("ragged", "a row that ends inside a block is refused", (out, in_ + format.elements // 2), sizes))
    batches = dict.fromkeys([1, spec.limits.batch(33)] if spec.role == "matmul" else [None])
    return [
        Case(
            spec.name, format.name, case_name(name, shape, batch), purpose, partial(_check, bench, shape, sizes, batch)
        )
        for name, purpose, shape, sizes in bad
        for batch in batches
    ]


def _check(bench: Bench, shape: Shape, sizes: tuple[int, int], batch: int | None) -> Verdict:
    format = bench.format
    good = bench.give(fixture(format.name, bench.spec.limits.telling_shape(format), contract=bench.contract).canonical)
    x = np.ones((batch, shape[1]), np.float32) if batch else None

    def attempt(size: int) -> None:
        with bench.subject.hold(Weight(format.name, good.layout, shape, np.resize(good.data, size))) as call:
            call(x)

    for size in sizes:
        short = f"a buffer of {size} bytes, where {format.name} {list(shape)} takes {format.size(shape)}"
        verdict = expect_refusal(
            partial(attempt, size), ragged(format, shape[1]) if shape[1] % format.elements else short
        )
        if verdict is not PASSED:
            return verdict
    return PASSED


def ragged(format: Format, in_: int) -> str:
    return f"in = {in_}, which is not whole {format.name} blocks of {format.elements}"


def expect_refusal(attempt: Callable[[], object], what: str) -> Verdict:
    try:
        attempt()
    except Refused:
        return PASSED
    except (Unavailable, Unsupported):
        raise
    except SubjectError as error:
        diagnosis = Diagnosis("no-refusal", f"breaks on {what}, instead of refusing it")
        return Verdict("failed", str(error), diagnosis, excusable=False)
    return Verdict("failed", diagnosis=Diagnosis("no-refusal", f"accepts {what}"))
