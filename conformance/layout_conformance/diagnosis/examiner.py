"""Find the fault behind a wrong result, by probing the subject until one explanation is left.

First what depends on the calls is ruled out. Then the matrix that the subject uses is read back, on a small weight
if the fault shows there and otherwise on the failing shape, and each explanation in turn is held against it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures import tolerance
from contract_fixtures.arrays import Shape
from contract_fixtures.plan import CODEBOOK_ROWS, READ_BACK_BATCH
from contract_fixtures.probes import Probe, make_vectors

from ..cases.bench import Bench, Trial
from ..cases.succession import Lapse
from ..subjects.base import SubjectError, Violation
from . import calls, codes, gaps, placement, scales, variations
from .faults import Diagnosis
from .location import locate_reading, locate_trial
from .reading import Reading, exam_shape, read_back, read_fixture

Explanation = Callable[[Reading], Diagnosis | None]

_GAPS = (gaps.unwritten_rows, gaps.dropped_blocks)
_SMALL, _MEDIUM, _LARGE = 1 << 16, 1 << 19, 1 << 22
# In the order that they are tried, each with the most elements that it is worth trying on. After the gaps, which
# nothing else resembles, those that predict every value come before those that only fit a pattern.
_EXPLANATIONS: tuple[tuple[Explanation, float], ...] = (
    *((gap, math.inf) for gap in _GAPS),
    (placement.wrong_layout, math.inf),
    (placement.misapplied_move, math.inf),
    (placement.varied_tile, _SMALL),
    (variations.float_codec, _MEDIUM),
    (variations.other_format, _SMALL),
    (scales.constant_factor, _MEDIUM),
    (variations.field_offset, _MEDIUM),
    (scales.scale_sign, _MEDIUM),
    (variations.block_stride, _SMALL),
    (calls.not_linear, _MEDIUM),
    (placement.other_permutation, _MEDIUM),
    (codes.code_fault, _MEDIUM),
    (scales.sub_scales, _MEDIUM),
)
_READABLE_ROW = 1280  # past the 1024 at which kernels often change path, and short enough to read back whole


def diagnose(bench: Bench, trial: Trial) -> Diagnosis:
    return _guarded(trial, lambda: _examine(bench, trial))


def diagnose_lapse(bench: Bench, lapse: Lapse) -> Diagnosis:
    return _guarded(lapse.trial, lambda: calls.lapse_fault(bench, lapse) or _examine(bench, lapse.trial))


def _guarded(trial: Trial, examine: Callable[[], Diagnosis]) -> Diagnosis:
    try:
        with np.errstate(all="ignore"):
            return examine()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # even an adapter's pytest.skip: the verdict is in, and must not be lost
        cause = (str(error) if isinstance(error, SubjectError | Violation) else f"led to {error!r}").partition("\n")[0]
        return Diagnosis("unknown", f"is wrong ({locate_trial(trial)}), and on a further probe it {cause}")


def _examine(bench: Bench, trial: Trial) -> Diagnosis:
    if not trial.is_whole:
        return gaps.wrong_length(bench, trial)
    rerun = bench.trial(trial.vectors)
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


def _small_readings(bench: Bench, batch: int | None) -> Iterator[Reading]:
    shape = exam_shape(bench)
    wanted = [(shape, "narrow"), (shape, "wide")]
    if bench.format.codebook:
        wanted.append((bench.spec.limits.shape(bench.format, (CODEBOOK_ROWS, bench.format.elements)), "narrow"))
    for each, content in wanted:
        try:
            yield read_fixture(bench, each, batch, content)
        except SubjectError:  # a swapped grid, for one, fits only some shapes
            return


def _on_small_weights(bench: Bench, batch: int | None) -> Diagnosis | None:
    """The fault, if it shows whatever the shape. Every failing case asks, so the answer is kept."""
    if ("small", batch) not in bench.notes:
        found = None
        for reading in _small_readings(bench, batch):
            if not reading.trial.holds:
                latest = _remembered(reading)
                found = latest if latest.fault != "unknown" else found or latest
                if found.fault != "unknown":
                    break
        bench.notes["small", batch] = found and _with_batch(bench, batch, found)
    result: Diagnosis | None = bench.notes["small", batch]
    return result


def _remembered(reading: Reading) -> Diagnosis:
    key = (reading.trial.vectors.grade, reading.found.tobytes())  # most batches give the same matrix
    if key not in reading.bench.notes:
        reading.bench.notes[key] = explain(reading)
    diagnosis: Diagnosis = reading.bench.notes[key]
    return diagnosis


def _with_batch(bench: Bench, batch: int | None, diagnosis: Diagnosis) -> Diagnosis:
    other = _other_batch(bench, batch)
    if batch in (None, other):
        return diagnosis
    if ("right", other) not in bench.notes:
        bench.notes["right", other] = all(reading.trial.holds for reading in _small_readings(bench, other))
    note = f" (at batch {batch}; at batch {other} it is right)" if bench.notes["right", other] else ""
    return replace(diagnosis, message=diagnosis.message + note)


def _fails_at(bench: Bench, shape: Shape, batch: int | None) -> bool:
    probe = Probe("dense" if batch else "shape", bench.format.name, shape, batch)
    try:
        return not bench.trial(make_vectors(probe, bench.contract)).holds
    except SubjectError:
        return False


def _on_this_weight(bench: Bench, trial: Trial, batch: int | None) -> Diagnosis:
    """Small ordinary weights are read right, so the fault needs this shape, this content or these activations."""
    weight, (rows, width) = trial.vectors.weight, exam_shape(bench)
    out, in_ = weight.shape
    if not _fails_at(bench, weight.shape, batch):
        reading = read_back(bench, weight, batch, trial.vectors.grade)
        if not reading.trial.holds:
            return scales.subnormal_scale(reading) or explain(reading, content_matters=True)
    else:
        long_row = bench.spec.limits.shape(bench.format, (rows, min(in_, _READABLE_ROW)))
        shapes = {"some row lengths": long_row, "this row length": (rows, in_), "this row count": (out, width)}
        failing = (key for key, each in shapes.items() if math.prod(each) <= _LARGE and _fails_at(bench, each, batch))
        cause = next(failing, "this shape")
        shape = shapes.get(cause, weight.shape)
        if ("shape", shape, batch) not in bench.notes:
            bench.notes["shape", shape, batch] = _at_shape(bench, shape, batch)
        if found := bench.notes["shape", shape, batch]:
            return Diagnosis(
                found.fault, f"{found.message} (only at {cause}: [{rows}, {width}] is right)", found.details
            )
    message = f"reads single weights back right, but not their sum over this x: {locate_trial(trial)}"
    return Diagnosis("unknown", message)


def _at_shape(bench: Bench, shape: Shape, batch: int | None) -> Diagnosis | None:
    readings = (read_fixture(bench, shape, batch, content) for content in ("narrow", "wide"))
    reading = next((each for each in readings if not each.trial.holds), None)
    if reading is None:
        return None
    found, (rows, width) = explain(reading), exam_shape(bench)
    if found.fault == "unknown" and gaps.is_blank(reading):
        fault = "dropped-blocks" if shape[0] == rows and shape[1] < width else "unwritten-rows"
        return Diagnosis(fault, f"gives no output at all for [{shape[0]}, {shape[1]}]")
    return found


def explain(reading: Reading, content_matters: bool = False) -> Diagnosis:
    """With `content_matters`, other weights of this shape are right, so no part of the work is simply left out."""
    bench = reading.bench
    if not reading.trial.is_whole:
        return gaps.wrong_length(bench, reading.trial)
    if not reading.wrong.any():
        return Diagnosis(
            "unknown", f"changes bytes, though not the values that they stand for: {locate_trial(reading.trial)}"
        )
    if gaps.is_blank(reading) and not content_matters and (found := _on_larger_weights(reading)):
        return found
    for explanation, largest in _EXPLANATIONS if reading.found.any() else ():
        if math.prod(reading.weight.shape) > largest or (content_matters and explanation in _GAPS):
            continue
        if found := explanation(reading):
            where = f"; {locate_reading(reading)}" if found.fault == "unknown" else ""
            return replace(found, message=found.message + where)
    what = "is wrong"
    if not np.isfinite(reading.found[reading.wrong]).any():
        what = "returns NaN or infinity"
    elif not reading.found[reading.wrong].any():
        what = "returns zeros"
    return Diagnosis("unknown", f"{what}{' for some scales or codes' * content_matters}: {locate_reading(reading)}")


def _on_larger_weights(reading: Reading) -> Diagnosis | None:
    """No output at all may be a remainder of rows, of blocks or of the batch. More of each shows which."""
    bench, (out, in_) = reading.bench, reading.weight.shape
    for shape in ((out + 128, in_), (out, in_ + 8 * bench.format.unit)):
        if math.prod(shape) > _LARGE:
            continue
        larger = read_fixture(bench, bench.spec.limits.shape(bench.format, shape), reading.batch)
        if larger.wrong.any() and (found := gaps.unwritten_rows(larger) or gaps.dropped_blocks(larger)):
            return found
    if reading.batch:
        other = _other_batch(bench, reading.batch)
        if other != reading.batch and read_back(bench, reading.weight, other).trial.holds:
            return Diagnosis("batch-rows", f"gives no output for a batch of {reading.batch}")
    return None


def _other_batch(bench: Bench, batch: int | None) -> int:
    return bench.spec.limits.batch(READ_BACK_BATCH) if batch == 1 else 1


def _accuracy_hint(bench: Bench, trial: Trial) -> str:
    declared = bench.spec.accuracy
    if trial.allowed is None:
        return ""
    wider = {f'precision = "{name}"': replace(declared, precision=name) for name in tolerance.PRECISIONS[1:]}
    if trial.vectors.x is not None:
        wider['activations = "approximate"'] = replace(declared, approximate=True)
    fitting = [
        key
        for key, each in wider.items()
        if not tolerance.outside(trial.found, trial.expected, trial.vectors.bounds(each)).any()
    ]
    return f". The error is small: if the subject rounds on purpose, declare {' or '.join(fitting)}" if fitting else ""
