"""Whether a case shows more than the small probe that its fault was named on, and so may hide a second fault."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import Array, Shape, round_up
from contract_fixtures.suite.calls import matrix_call
from contract_fixtures.suite.probes import Probe

from ...running.trial.approximation import Approximates
from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ...subjects.base import SubjectError, Violation
from . import reduce

_FEWEST_RESULTS = 8  # below which results can be zero, or far off, by chance
_SAME_FACTOR = 1 / 16  # how far from a multiple of the right results some may be, in relative norm
# Errors in relative norm. One fault does not go from the first to the second as the shape grows.
_SLIGHT = 1 / 32
_GROSS = 1 / 2
_UNEXPLAINED = 1 / 4  # the share of a case's error that its known fault may leave unexplained
_MOST_TILES = 128  # in a row
_MORE_ROWS = 5  # of x in the control than in a tile, so that a fault of some places in a batch shows there


def going_beyond(diagnosis: Diagnosis, fault: str, message: str) -> Diagnosis:
    return replace(diagnosis, details={**diagnosis.details, "beyond": {"fault": fault, "message": message}})


def for_trial(diagnosis: Diagnosis, trial: Trial) -> Diagnosis:
    """A diagnosis that may have been made on another trial, for this one."""
    sample = diagnosis.sample
    if sample is None:
        return diagnosis
    layout = diagnosis.details.get("layout")
    if (
        layout
        and not isinstance(trial.answer, Approximates)
        and _is_in_layout(sample, layout)
        and _is_in_layout(trial, layout) is False
    ):
        diagnosis = going_beyond(diagnosis, "unknown", f"is not right for {layout} either")
    return with_own_result(diagnosis, trial, sample)


def _is_in_layout(trial: Trial, layout: str) -> bool | None:
    """Whether the subject wrote that layout, or took its weight to be in it. None if it cannot hold this shape."""
    weight = trial.call.weight
    try:
        if trial.is_of_bytes:
            return np.array_equal(trial.found, weight.to_layout(layout).data)
        relabelled = PackedWeight(weight.format, layout, weight.shape, trial.given.arrays, contract=weight.contract)
    except ContractError:
        return None
    predicted = matrix_call(relabelled, trial.call.grade, trial.call.x).expected
    if not np.isfinite(predicted).all():
        return None
    return _norm(trial.found - predicted) <= _UNEXPLAINED * _norm(trial.found - trial.answer.expected)


def with_own_result(diagnosis: Diagnosis, trial: Trial, examined: Trial) -> Diagnosis:
    """The diagnosis that was made on one trial, with anything further that another shows."""
    own = trial.found, trial.answer.expected
    sample = examined.found, examined.answer.expected
    if np.isfinite(sample[0]).all() and not np.isfinite(own[0]).all():
        return going_beyond(diagnosis, "not-finite", "gives NaN or infinity")
    if own[0].shape != own[1].shape or sample[0].shape != sample[1].shape or own[0].size < _FEWEST_RESULTS:
        return diagnosis
    if sample[0].any() and own[1].any() and not own[0].any():
        return going_beyond(diagnosis, "unwritten-rows", "gives nothing but zeros")
    if _relative_error(*sample) < _SLIGHT and _relative_error(*own) > _GROSS:
        return going_beyond(diagnosis, "unknown", "is far further off")
    if diagnosis.fault == "constant-factor" and not _has_factor(*own, _factor(*sample)):
        return going_beyond(diagnosis, "unknown", "is not off by that factor alone")
    return diagnosis


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def _relative_error(found: Array, expected: Array) -> float:
    return _norm(found.astype(np.float64) - expected) / (_norm(expected) or 1)


def _factor(found: Array, expected: Array) -> float:
    """That of the results which are most wrong, since others may be right."""
    errors = np.abs(found.astype(np.float64) - expected)
    worst = errors >= errors.max() / 2
    return float(np.median(found[worst] / expected[worst]))


def _has_factor(found: Array, expected: Array, factor: float) -> bool:
    """Whether each result is either right or the right one times the factor."""
    expected = expected.astype(np.float64)
    rest = np.minimum(np.abs(found - expected), np.abs(found - factor * expected))
    return _norm(rest) <= _SAME_FACTOR * max(1, abs(factor)) * _norm(expected)


def differs_from_its_tiles(bench: Bench, trial: Trial) -> bool:
    """Whether a result is not what the subject's own answers for small tiles of the weight add up to.

    That shows a second fault only if the first is one of single blocks, so it is tried on a control first.
    """
    if bench.writes_layout or bench.rounds or bench.spec.operand_keys:
        return False
    tile = bench.ordinary_probes[0]
    control_batch = tile.batch and bench.limits.batch(tile.batch + _MORE_ROWS)
    if tile.batch and not reduce.fails(bench, tile):  # the fault may need the batch that this case has
        tile = replace(tile, batch=trial.first_wrong()[1].batches[0])
        control_batch = tile.batch
    rows, columns = tile.shape
    larger = bench.limits.shape(bench.format, (3 * rows, columns + 2 * bench.format.unit))
    control = replace(tile, shape=larger, batch=control_batch)
    known = bench.learnt.is_of_single_blocks
    with suppress(SubjectError, Violation, ContractError):  # it need not take such tiles, nor the format allow them
        if tile not in known:
            known[tile] = False  # which it stays if the subject gives no answer
            if reduce.fails(bench, control):
                known[tile] = _adds_up(bench, reduce.trial_of(bench, control), tile) is True
        return known[tile] and _adds_up(bench, trial, tile) is False
    return False


def _adds_up(bench: Bench, trial: Trial, tile: Probe) -> bool | None:
    """Whether the first and the last band of rows are the sums of their tiles. None if that cannot be seen."""
    out, in_ = trial.call.weight.shape
    rows, columns = tile.shape
    if out < rows or not columns <= in_ <= _MOST_TILES * columns or in_ % bench.format.unit:
        return None
    index, call = trial.first_wrong()
    stop = sum(trial.call.batches[: index + 1])
    x = None if call.x is None else call.x[-(tile.batch or 0) :]
    for first in {0, round_up(out + 1, rows) - 2 * rows}:
        band = slice(first, first + rows)
        place = (band,) if x is None else (slice(stop - len(x), stop), band)
        found = trial.found[place]
        expected = trial.answer.expected[place]
        of_tiles = _from_tiles(bench, trial, np.arange(first, first + rows), tile, x)
        if not np.isfinite(of_tiles).all():
            return None
        slack = _UNEXPLAINED * _norm(found - expected) + 2 * _norm(trial.answer.allowed[place])
        if not _norm(found - of_tiles) <= slack:
            return False
    return True


def _from_tiles(bench: Bench, trial: Trial, rows: Array, tile: Probe, x: Array | None) -> Array:
    """The results for some rows of the weight. The last tile overlaps the one before it."""
    weight = trial.call.weight
    width = tile.shape[1]
    in_ = weight.shape[1]
    band_shape: Shape = (len(rows), in_)
    band = weight.take_rows(rows).arrays
    total = np.zeros(band_shape if x is None else (len(x), len(rows)))
    for fresh in range(0, in_, width):
        start = min(fresh, in_ - width)
        arrays = bench.format.take(band, band_shape, np.arange(len(rows)), range(start, start + width))
        part = bench.weight_of(arrays, tile.shape)
        if x is None:
            total[:, start : start + width] = bench.answer(part, None)
            continue
        x_part = np.resize(x[:, start : start + width], (tile.batch or 0, width))
        x_part[:, : fresh - start] = 0
        total += bench.answer(part, x_part)[: len(x)]
    return total
