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
    format, (out, in_) = bench.format, bench.spec.limits.telling_shape(bench.format)
    size, batch = format.size((out, in_)), 1 if bench.spec.role == "matmul" else None
    bad = [("short", "a buffer too short for its shape is refused", in_, (size - 1, size - format.bytes))]
    if format.elements > 1:
        # A length check alone passes whichever way it rounds the partial block, so give it both lengths.
        sizes = (size, format.size((out, in_ + format.elements)))
        bad.append(("ragged", "a row that ends inside a block is refused", in_ + format.elements // 2, sizes))
    return [
        Case(
            bench.spec.name,
            format.name,
            case_name(name, (out, width), batch),
            purpose,
            partial(_check, bench, (out, width), sizes),
        )
        for name, purpose, width, sizes in bad
    ]


def _check(bench: Bench, shape: Shape, sizes: tuple[int, int]) -> Verdict:
    format = bench.format
    good = bench.give(fixture(format.name, bench.spec.limits.telling_shape(format), contract=bench.contract).canonical)
    x = np.ones((1, shape[1]), np.float32) if bench.spec.role == "matmul" else None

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
