"""Find the fault behind a wrong result, by probing the subject until one explanation is left.

First what depends on the calls is ruled out. Then the matrix that the subject uses is read back, on a small weight
if the fault shows there and otherwise on the failing shape, and each explanation in turn is held against it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures.arrays import Shape
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.accuracy import PRECISIONS
from contract_fixtures.suite.plan import CODEBOOK_ROWS, READ_BACK_BATCH
from contract_fixtures.suite.probes import Probe, make_inputs

from ..subjects.base import SubjectError, Violation
from ..trial.bench import Bench, Trial
from ..trial.case import Diagnosis, Verdict
from ..trial.read_back import ReadBack, exam_shape, read_back, read_fixture
from . import calls, gaps, scales
from .faults import EXPLANATIONS
from .location import locate_read_back, locate_trial

_GAPS = (gaps.unwritten_rows, gaps.dropped_blocks)
_LARGE = 1 << 22  # elements
_READABLE_ROW = 1280  # past the 1024 at which kernels often change path, and short enough to read back whole


def diagnosed(verdict: Verdict) -> Verdict:
    """The verdict with its diagnosis. Whatever the subject does when it is probed further, the verdict stands."""
    if verdict.examine is None:
        return verdict
    try:
        with np.errstate(all="ignore"):
            diagnosis = verdict.examine()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # even an adapter's pytest.skip
        cause = (str(error) if isinstance(error, SubjectError | Violation) else f"led to {error!r}").partition("\n")[0]
        where = locate_trial(verdict.trial) if verdict.trial else verdict.message
        diagnosis = Diagnosis("unknown", f"is wrong ({where}), and on a further probe it {cause}")
    return replace(verdict, diagnosis=diagnosis, examine=None)


def examine_trial(bench: Bench, trial: Trial) -> Diagnosis:
    if not trial.answer.is_whole:
        return gaps.wrong_length(bench, trial)
    rerun = bench.trial(trial.inputs)
    if found := calls.stale_weight(bench, trial, rerun):
        return found
    if rerun.holds:
        return Diagnosis(
            "unknown", f"is right on a second try, so look for a race or unset memory; {locate_trial(trial)}"
        )
    if found := calls.changed_by_use(bench, rerun) or calls.batch_rows(bench, rerun):
        return found
    batch = next(iter(calls.one_call(rerun)[1].calls), None)
    found = _on_small_weights(bench, batch) or _on_this_weight(bench, rerun, batch)
    if found.fault == "unknown":
        return replace(found, message=found.message + _accuracy_hint(bench, trial))
    return found


def _small_read_backs(bench: Bench, batch: int | None) -> Iterator[ReadBack]:
    shape = exam_shape(bench)
    wanted = [(shape, "narrow"), (shape, "wide")]
    if bench.format.codebook:
        wanted.append((bench.limits.shape(bench.format, (CODEBOOK_ROWS, bench.format.elements)), "narrow"))
    for each, content in wanted:
        try:
            yield read_fixture(bench, each, batch, content)
        except SubjectError:  # a swapped grid, for one, fits only some shapes
            return


def _on_small_weights(bench: Bench, batch: int | None) -> Diagnosis | None:
    """The fault, if it shows whatever the shape. Every failing case asks, so the answer is kept."""
    known = bench.learnt.fault_on_small_weights
    if batch not in known:
        found = None
        for read in _small_read_backs(bench, batch):
            if not read.trial.holds:
                latest = _remembered(read)
                found = latest if latest.fault != "unknown" else found or latest
                if found.fault != "unknown":
                    break
        known[batch] = found and _with_batch(bench, batch, found)
    return known[batch]


def _remembered(read: ReadBack) -> Diagnosis:
    key = (read.trial.inputs.grade, read.found.tobytes())  # most batches give the same matrix
    known = read.bench.learnt.fault_of_matrix
    if key not in known:
        known[key] = explain(read)
    return known[key]


def _with_batch(bench: Bench, batch: int | None, diagnosis: Diagnosis) -> Diagnosis:
    other = _other_batch(bench, batch)
    if batch in (None, other):
        return diagnosis
    is_right = bench.learnt.right_at_batch
    if other not in is_right:
        is_right[other] = all(read.trial.holds for read in _small_read_backs(bench, other))
    note = f" (at batch {batch}; at batch {other} it is right)" if is_right[other] else ""
    return replace(diagnosis, message=diagnosis.message + note)


def _fails_at(bench: Bench, shape: Shape, batch: int | None) -> bool:
    probe = Probe("dense" if batch else "shape", bench.format.name, shape, batch)
    try:
        return not bench.trial(make_inputs(probe, bench.contract)).holds
    except SubjectError:
        return False


def _on_this_weight(bench: Bench, trial: Trial, batch: int | None) -> Diagnosis:
    """Small ordinary weights are read right, so the fault needs this shape, this content or these activations."""
    weight, (rows, width) = trial.inputs.weight, exam_shape(bench)
    out, in_ = weight.shape
    if not _fails_at(bench, weight.shape, batch):
        read = read_back(bench, weight, batch, trial.inputs.grade)
        if not read.trial.holds:
            return scales.subnormal_scale(read) or explain(read, content_matters=True)
    else:
        long_row = bench.limits.shape(bench.format, (rows, min(in_, _READABLE_ROW)))
        shapes = {"some row lengths": long_row, "this row length": (rows, in_), "this row count": (out, width)}
        failing = (key for key, each in shapes.items() if math.prod(each) <= _LARGE and _fails_at(bench, each, batch))
        cause = next(failing, "this shape")
        shape = shapes.get(cause, weight.shape)
        known = bench.learnt.fault_at_shape
        if (shape, batch) not in known:
            known[shape, batch] = _at_shape(bench, shape, batch)
        if found := known[shape, batch]:
            return Diagnosis(
                found.fault, f"{found.message} (only at {cause}: [{rows}, {width}] is right)", found.details
            )
    message = f"reads single weights back right, but not their sum over this x: {locate_trial(trial)}"
    return Diagnosis("unknown", message)


def _at_shape(bench: Bench, shape: Shape, batch: int | None) -> Diagnosis | None:
    read_backs = (read_fixture(bench, shape, batch, content) for content in ("narrow", "wide"))
    read = next((each for each in read_backs if not each.trial.holds), None)
    if read is None:
        return None
    found, (rows, width) = explain(read), exam_shape(bench)
    if found.fault == "unknown" and gaps.is_blank(read):
        fault = "dropped-blocks" if shape[0] == rows and shape[1] < width else "unwritten-rows"
        return Diagnosis(fault, f"gives no output at all for [{shape[0]}, {shape[1]}]")
    return found


def explain(read: ReadBack, content_matters: bool = False) -> Diagnosis:
    """With `content_matters`, other weights of this shape are right, so no part of the work is simply left out."""
    bench = read.bench
    if not read.trial.answer.is_whole:
        return gaps.wrong_length(bench, read.trial)
    if not read.wrong.any():
        return Diagnosis(
            "unknown", f"changes bytes, though not the values that they stand for: {locate_trial(read.trial)}"
        )
    if gaps.is_blank(read) and not content_matters and (found := _on_larger_weights(read)):
        return found
    for explanation, largest in EXPLANATIONS.items() if read.found.any() else ():
        if math.prod(read.weight.shape) > largest or (content_matters and explanation in _GAPS):
            continue
        if found := explanation(read):
            where = f"; {locate_read_back(read)}" if found.fault == "unknown" else ""
            return replace(found, message=found.message + where)
    what = "is wrong"
    if not np.isfinite(read.found[read.wrong]).any():
        what = "returns NaN or infinity"
    elif not read.found[read.wrong].any():
        what = "returns zeros"
    if content_matters:
        what += " for some scales or codes"
    return Diagnosis("unknown", f"{what}: {locate_read_back(read)}")


def _on_larger_weights(read: ReadBack) -> Diagnosis | None:
    """No output at all may be a remainder of rows, of blocks or of the batch. More of each shows which."""
    bench, (out, in_) = read.bench, read.weight.shape
    for shape in ((out + 128, in_), (out, in_ + 8 * bench.format.unit)):
        if math.prod(shape) > _LARGE:
            continue
        larger = read_fixture(bench, bench.limits.shape(bench.format, shape), read.batch)
        if larger.wrong.any() and (found := gaps.unwritten_rows(larger) or gaps.dropped_blocks(larger)):
            return found
    if read.batch:
        other = _other_batch(bench, read.batch)
        if other != read.batch and read_back(bench, read.weight, other).trial.holds:
            return Diagnosis("batch-rows", f"gives no output for a batch of {read.batch}")
    return None


def _other_batch(bench: Bench, batch: int | None) -> int:
    return bench.limits.batch(READ_BACK_BATCH) if batch == 1 else 1


def _accuracy_hint(bench: Bench, trial: Trial) -> str:
    declared = bench.accuracy
    if trial.answer.allowed is None or trial.inputs.grade in ("levels", "rounded", "range"):
        return ""  # these bounds already allow for rounded activations
    wider = {f'precision = "{name}"': replace(declared, precision=name) for name in PRECISIONS[1:]}
    if trial.inputs.x is not None:
        wider['activations = "approximate"'] = replace(declared, approximate=True)
    fitting = [
        key
        for key, each in wider.items()
        if not tolerance.outside(trial.found, trial.answer.expected, trial.inputs.bounds(each)).any()
    ]
    return f". The error is small: if the subject rounds on purpose, declare {' or '.join(fitting)}" if fitting else ""
