"""Faults of a kernel that reads each weight right, and goes wrong in adding them up."""

from dataclasses import replace

import numpy as np

from contract_fixtures import PackedWeight, fixture
from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Part
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.operands import BIAS, CODE
from contract_fixtures.stream import Stream
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.calls import matrix_call
from contract_fixtures.suite.real_weights import rounded_to

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.location import listing, of_part
from ..observe.margins import EXACTLY, ROUGHLY, WELL, is_small_beside
from .rounding import LOW_FLOATS

_SHRINK = 2.0**-12
_RUN = 16  # the shortest that a kernel gives an int8 scale, or a sum, of its own
_GROSS = 2.0**-8  # of a sum's terms, which is more than any rounding
_MOST_BLOCKS_TRIED = 16  # in a row, each with a call of its own


def _with_x(bench: Bench, trial: Trial, x: Array) -> Trial:
    return bench.trial(matrix_call(trial.call.weight, "levels", x.astype(np.float32), trial.call.batches))


def nan_from_zeros(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    trial = failure.trial
    x = trial.call.x
    if x is None or x.all() or np.isfinite(trial.found).all():
        return None
    if not np.isfinite(_with_x(bench, trial, np.where(x == 0, np.abs(x).max() or 1, x)).found).all():
        return None
    if np.isfinite(_with_x(bench, trial, x).found).all():
        return None  # these rows are made exact as the filled ones were, and that alone cures it
    spoilt = ~np.isfinite(trial.found).all(axis=1)
    what = "a block of zeros in x" if x[spoilt].any() else "a row of zeros in x"
    return Diagnosis("nan-from-zeros", f"gives NaN or infinity for {what}, and not once the zeros are filled in")


def float_overflow(failure: Failure) -> Diagnosis | None:
    """Results are not finite, and become so when x, or else the weights, are smaller."""
    bench = failure.bench
    trial = failure.trial
    x = trial.call.x
    spoilt = ~np.isfinite(trial.found)
    if trial.is_of_bytes or not spoilt.any():
        return None
    if x is not None and np.isfinite(_with_x(bench, trial, x * _SHRINK).found).all():
        return Diagnosis(
            "overflow", f"gives infinity or NaN, and finite results for an x {1 / _SHRINK:.0f} times smaller"
        )
    sizes = np.abs(trial.call.weight.decode())
    large = sizes > 1.001 * tolerance.LARGEST_F16
    fits = np.array_equal(spoilt, large) if x is None else np.array_equal(np.any(spoilt, axis=0), np.any(large, axis=1))
    if fits:
        return Diagnosis("overflow", "gives infinity or NaN just where a weight is above 65,504, the largest fp16")
    return None


def integer_overflow(failure: Failure) -> Diagnosis | None:
    """It is far off when every int8 code is ±127, and right when, with the same signs and scales, most are ±1."""
    bench = failure.bench
    trial = failure.trial
    x = trial.call.x
    if x is None:
        return None
    largest = np.where(x < 0, -1, 1) * 127 * 2.0 ** np.floor(np.log2(np.abs(x).max() / 127))
    full = _with_x(bench, trial, largest)
    terms = np.abs(largest) @ np.abs(trial.call.weight.decode()).T
    if not (full.answer.wrong & ~(np.abs(full.found - full.answer.expected) < _GROSS * terms)).any():
        return None
    is_peak = np.arange(x.shape[1]) % _RUN == Stream("peaks").below(_RUN, len(x))[:, None]
    signs = Stream("signs").choice(np.array([-1, 1]), x.size).reshape(x.shape)
    for peaks in (largest, largest * signs):  # now and then, the peaks alone are too much
        if (
            _with_x(bench, trial, np.where(is_peak, peaks, largest / 127)).answer.wrong.sum()
            > WELL * full.answer.wrong.sum()
        ):
            return None
    at = np.unravel_index(full.answer.shares.argmax(), full.found.shape)
    message = (
        f"overflows or saturates on large terms: when every activation is at its block's peak it gives "
        f"{full.found[at]:.5g} for {full.answer.expected[at]:.5g}, and the errors go when most are small"
    )
    return Diagnosis("overflow", message)


def offset_sums(failure: Failure) -> Diagnosis | None:
    """Other codes under the same scales leave the error as it is, so it is in the term that has no code."""
    bench = failure.bench
    trial = failure.trial
    call = trial.call
    format = bench.format
    weight = call.weight
    errors = trial.found - trial.answer.expected
    if call.x is None or format.is_float or not np.isfinite(errors).all():
        return None

    def errors_with(other: PackedWeight) -> Array:
        again = bench.trial(replace(call, weights=(other,)))
        return np.asarray(again.found - again.answer.expected)

    recoded, without_min = _with_other_codes(bench, weight)
    if recoded == weight or not is_small_beside(errors_with(recoded) - errors, errors, EXACTLY):
        return None
    is_min = without_min != weight and is_small_beside(errors_with(without_min), errors, ROUGHLY)
    terms = format.terms(weight.arrays, weight.shape)
    factors, what = (terms.offsets, "min") if is_min else (terms.multipliers, "bias")
    if isinstance(format, TensorFormat):
        factors = terms.offsets
        what = "bias" if BIAS in format.operands else "zero point"
    message = f"gets the sum of x wrong that multiplies {format.name}'s {what}"
    return Diagnosis("wrong-offset", message + (_rounded_sums(call.x, factors, errors) or _blocks(bench, trial)))


def _with_other_codes(bench: Bench, weight: PackedWeight) -> tuple[PackedWeight, PackedWeight]:
    """The weight with another's codes, since its own may be all alike, and the weight without its mins."""
    format = bench.format
    shape = weight.shape
    other = fixture(format.name, shape, seed=1, contract=bench.contract).canonical
    if isinstance(format, TensorFormat):
        grids = format.unpack(weight.arrays, shape)
        codes = format.unpack(other.arrays, shape)[CODE]
        return bench.weight_of(format.pack(grids.with_patterns({CODE: codes})), shape), weight
    bits, others = (format.bits(each.arrays, shape).reshape(-1, len(format.block_bits)) for each in (weight, other))
    recoded = np.where(of_part(format, Part.CODE, Part.HIGH), others, bits)
    return bench.weight_of_bits(recoded, shape), bench.weight_of_bits(bits & ~of_part(format, Part.MIN), shape)


def _rounded_sums(x: Array, factors: Array, errors: Array) -> str:
    for run in (each for each in (_RUN, 2 * _RUN, 4 * _RUN) if x.shape[1] % each == 0):
        sums = x.reshape(len(x), -1, run).sum(axis=2, dtype=np.float64)
        for name in LOW_FLOATS:
            guess = (rounded_to(sums, name) - sums) @ factors[:, ::run].T
            if is_small_beside(errors - guess * (guess * errors).sum() / (guess * guess).sum(), errors, ROUGHLY):
                return f": each sum of {run} is rounded to {name}"
    return ""


def _blocks(bench: Bench, trial: Trial) -> str:
    """Where in a short row the error comes from, by giving one block of x at a time."""
    x = trial.call.x
    unit = bench.format.unit
    assert x is not None
    block = np.arange(x.shape[1]) // unit
    if not 0 < block[-1] < _MOST_BLOCKS_TRIED:
        return ""
    wrong = np.array([not bench.trial(trial.call.with_x(x * (block == each))).holds for each in np.unique(block)])
    return f", in block{listing(wrong)} of a row of {len(wrong)}" if wrong.any() and not wrong.all() else ""
