"""Run a case with an unmapped page after each input, and tell a crash on that page from any other."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from ...subjects.base import EVERY_ARRAY, Crashed
from ..trial.bench import Bench
from ..trial.case import Case, Diagnosis, Verdict

Checking = Callable[[], Verdict]

_FIX = (
    "Mask or bound each load, and not only the use of its value. The last tensor of a mapped file ends at such a page."
)


def fenced(bench: Bench, case: Case) -> Case:
    """The same case. A subject in this process gets no fences, since its crash would end the run."""
    return replace(case, check=partial(_check, bench, case.check)) if bench.spec.in_child else case


def _behind_fences(bench: Bench, names: Collection[str], check: Checking) -> Verdict:
    bench.subject.fence(names)
    try:
        return check()
    finally:
        bench.subject.fence(())


def _check(bench: Bench, check: Checking) -> Verdict:
    try:
        return _behind_fences(bench, [EVERY_ARRAY], check)
    except Crashed as crash:
        message = str(crash)
    verdict = check()  # a wrong result, or a crash with no fences, says more
    if verdict.outcome != "passed":
        return verdict
    return Verdict("failed", message, examine=partial(_examine, bench, check), is_crash=True)


def _examine(bench: Bench, check: Checking) -> Diagnosis:
    for name, words in _inputs(bench).items():
        try:
            _behind_fences(bench, [name], check)
        except Crashed:
            message = f"reads past the end of {words}: it crashes if an unmapped page follows, and is right otherwise"
            return Diagnosis("reads-past-end", message, {"fix": _FIX})
    return Diagnosis("unknown", "crashed once and was right on a second try, so look for a race or unset memory")


def _inputs(bench: Bench) -> dict[str, str]:
    """The words for each array that the subject gets, by its name."""
    signature = bench.signature
    names = {name: f"`{name}`" for name in signature.pointers.values() if name not in ("weight", "weights")}
    if bench.spec.x_packing:
        x = bench.packed_x({"x": np.ones((1, bench.exam_shape[1]), np.float32)})
        names |= {f"x.{name}": f"x's `{name}`" for name in x.tensors}
    names |= {"bias": "`bias`"} if bench.spec.bias else {}
    if "w" not in signature.pointers:
        return names
    weight = bench.give(bench.standard_weight())
    of_weight = {name: f"the weight's `{name}`" if weight.tensors else "the weight" for name in weight.arrays}
    # An adapter of the line protocol fences all tensors as one, and so only the last.
    return dict(reversed(of_weight.items())) | names
