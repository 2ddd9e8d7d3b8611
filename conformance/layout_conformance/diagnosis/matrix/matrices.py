"""Hold each explanation in turn against the matrix that a subject used."""

import math

import numpy as np

from contract_fixtures.formats.blocks.format import BlockFormat

from ...running.trial.case import Diagnosis
from ...running.trial.read_back import ReadBack, read_fixture
from ..bits import scales
from ..faults import EXPLANATIONS, TENSOR_EXPLANATIONS
from ..observe.location import locate_read_back
from . import gaps

_OF_ANY_CONTENT = (gaps.unwritten_rows, gaps.dropped_blocks, scales.constant_factor)
_LARGE = 1 << 22  # elements


def explain(read: ReadBack, content_matters: bool = False) -> Diagnosis | None:
    """With `content_matters`, other weights of this shape are right, so nothing is simply left out or scaled."""
    if gaps.is_blank(read) and not content_matters:
        return _without_any_output(read)
    explanations = EXPLANATIONS if isinstance(read.bench.format, BlockFormat) else TENSOR_EXPLANATIONS
    for explanation, largest in explanations.items():
        if math.prod(read.weight.shape) > largest or (content_matters and explanation in _OF_ANY_CONTENT):
            continue
        if found := explanation(read):
            return found
    return None


def unexplained(read: ReadBack) -> Diagnosis:
    wrong = read.found[read.wrong]
    if read.bench.role.writes_layout:
        is_reordered = np.array_equal(np.sort(read.trial.found), np.sort(read.trial.answer.expected))
        what = "the right bytes in another order, which breaks up the blocks" if is_reordered else "other bytes"
        return Diagnosis("unknown", f"writes {what}: {locate_read_back(read)}")
    if np.isfinite(wrong).mean() < 0.5:  # bytes read at random also make a few NaNs
        return Diagnosis("not-finite", f"returns NaN or infinity: {locate_read_back(read)}")
    return Diagnosis("unknown", f"{'is wrong' if wrong.any() else 'returns zeros'}: {locate_read_back(read)}")


def _without_any_output(read: ReadBack) -> Diagnosis | None:
    """That may be a remainder of rows, of blocks or of the batch. More of each shows which."""
    bench, (out, in_) = read.bench, read.weight.shape
    for shape in ((out + 129, in_), (out, in_ + 8 * bench.format.unit)):
        if math.prod(shape) > _LARGE:
            continue
        larger = read_fixture(bench, bench.limits.shape(bench.format, shape), read.batch)
        if larger.wrong.any() and (found := gaps.unwritten_rows(larger) or gaps.dropped_blocks(larger)):
            return found
    if read.batch and read.batch > 1 and read_fixture(bench, (out, in_), 1).trial.holds:
        return Diagnosis("batch-rows", f"gives no output for a batch of {read.batch}")
    # A misread scale may be zero too, but not in every weight.
    other = read_fixture(bench, (out, in_), read.batch, "extreme") if out * in_ <= _LARGE // 16 else read
    if not gaps.is_blank(other):
        return explain(other)
    usual = read_fixture(bench, bench.limits.telling_shape(bench.format), read.batch and 1)
    if not read.found.any() and not usual.found.any():
        message = "returns only zeros, for any weight: it writes nothing, or all its scales come out as zero"
        return Diagnosis("unknown", message)
    return gaps.no_output(read)
