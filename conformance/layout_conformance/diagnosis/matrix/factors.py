"""Right values times a wrong factor: all of them, a few that are negated, or those under subnormal scales."""

import numpy as np

from contract_fixtures.arrays import DATA, Array, Arrays
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.operands import SCALE
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.location import locate
from ..observe.margins import CLOSELY
from ..observe.matching import TELLING
from ..observe.observation import Observation, Written

_LEAST_FACTOR_SEEN = 2.0**-16  # from 1
_FLOAT32_ROUNDING = 2.0**-20  # of a few steps of work
_SAME_FACTOR = 0.05


def constant_factor(read: Observation) -> Diagnosis | None:
    expected = read.expected
    found = read.found
    if np.count_nonzero(np.abs(expected) > 2 * read.allowed) < TELLING or not np.isfinite(found).all():
        return None
    factor = float((found * expected).sum() / (expected * expected).sum())
    scaled = abs(factor) * (read.bounds(read.weight)[:, read.columns] + _FLOAT32_ROUNDING * np.abs(expected))
    if not factor or abs(factor - 1) < _LEAST_FACTOR_SEEN:
        return None
    if tolerance.outside(found, factor * expected, scaled + read.allowed).any():
        return None
    # Any output is within the bounds of a tiny factor, and any small error within a low precision's.
    most_left = max(CLOSELY * np.linalg.norm(found), np.linalg.norm(scaled) / 2 if isinstance(read, Written) else 0)
    if np.linalg.norm(found - factor * expected) > min(most_left, np.linalg.norm(found - expected) / 2):
        return None
    if tolerance.outside(factor * expected, expected, read.allowed).sum() < read.wrong.sum() / 2:
        return None  # the factor is too near 1 to be what is wrong
    return Diagnosis("constant-factor", f"gives every {read.format.name} value times {factor:.5g}", {"factor": factor})


def negated_elements(read: Observation) -> Diagnosis | None:
    """The same few places have the wrong sign in any weight. Whole blocks would be their scale's doing."""

    def negated(seen: Observation) -> Array | None:
        is_opposite = ~tolerance.outside(-seen.found, seen.expected, seen.allowed)
        return seen.wrong if seen.wrong.any() and is_opposite[seen.wrong].all() else None

    if read.wrong.mean() > 1 / 2 or negated(read) is None:
        return None
    other = read.of_other_values()
    shows = (np.abs(read.expected) > read.allowed) & (np.abs(other.expected) > other.allowed)
    if negated(other) is None or (read.wrong != other.wrong)[shows].any() or not (read.wrong & shows).any():
        return None
    run = read.terms.run
    if run > 1 and read.is_complete and (read.wrong | ~shows).reshape(-1, run).all(axis=1).any():
        return None
    return Diagnosis("miswired-bits", f"gives some elements the opposite sign, whatever they hold: {locate(read)}")


def subnormal_scale(read: Observation) -> Diagnosis | None:
    """The subject is right once the same blocks get the smallest normal exponent."""
    format = read.format
    kind = format.scale_type
    if isinstance(read, Written) or not kind.has_subnormals:
        return None
    lifted = read.bench.weight_of(_with_normal_scales(read), read.weight.shape)
    if lifted == read.weight or not read.again(lifted).trial.holds:
        return None
    found = read.found[read.wrong]
    expected = read.expected[read.wrong]
    how = "misreads"
    if not found.any():
        how = "flushes to zero"
    elif expected.all() and np.allclose(found / expected, np.median(found / expected), rtol=_SAME_FACTOR):
        how = f"multiplies by {np.median(found / expected):.3g}"
    what = "weights" if format.is_float else "scales"
    return Diagnosis(
        "subnormal-scale", f"{how} {format.name}'s subnormal {kind.name} {what}, and reads normal ones right"
    )


def _with_normal_scales(read: Observation) -> Arrays:
    format = read.format
    kind = format.scale_type
    smallest_normal = 1 << kind.mantissa_bits

    def lifted(patterns: Array) -> Array:
        sizes = patterns.astype(np.int64) & ~kind.sign_bit
        return np.where(sizes < smallest_normal, patterns | smallest_normal, patterns)

    if isinstance(format, TensorFormat):
        grids = format.unpack(read.weight.arrays, read.weight.shape)
        return format.pack(grids.with_patterns({SCALE: lifted(grids[SCALE])}))
    blocks = read.weight.data.reshape(-1, format.bytes).copy()
    for scale in format.scales:
        scale.write(blocks, lifted(scale.patterns(blocks)))
    return {DATA: blocks.reshape(-1)}
