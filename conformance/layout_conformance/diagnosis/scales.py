"""Faults in what the codes are multiplied by."""

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.suite import tolerance

from ..trial.case import Diagnosis
from ..trial.read_back import ReadBack
from .factors import factors
from .location import listing

# Two sets of blocks are the same by more than chance when each has this many members and as many outside it.
_CONVINCING = 4


def constant_factor(read: ReadBack) -> Diagnosis | None:
    expected, found = read.expected, read.found
    telling = np.abs(expected) > 8 * read.allowed
    if telling.sum() < _CONVINCING or not np.isfinite(found).all():
        return None
    factor = float((found * expected).sum() / (expected * expected).sum())
    scaled = np.abs(factor) * (read.bounds(read.weight)[:, read.columns] + 2.0**-20 * np.abs(expected))
    if (
        not factor
        or abs(factor - 1) < 2.0**-16
        or tolerance.outside(found, factor * expected, scaled + read.allowed).any()
    ):
        return None
    if np.linalg.norm(found - factor * expected) > min(
        np.linalg.norm(found) / 16, np.linalg.norm(found - expected) / 2
    ):
        return None  # any output is within the bounds of a tiny factor, and any small error within a low precision's
    if tolerance.outside(factor * expected, expected, read.allowed).sum() < read.wrong.sum() / 2:
        return None  # the factor is too near 1 to be what is wrong
    return Diagnosis("constant-factor", f"gives every {read.format.name} value times {factor:.5g}", {"factor": factor})


def subnormal_scale(read: ReadBack) -> Diagnosis | None:
    """The subject is right once the same blocks get the smallest normal exponent."""
    format, blocks = read.format, read.blocks.copy()
    kind = format.scale.type
    smallest_normal = 1 << kind.mantissa_bits
    for scale in format.scales if kind.mantissa_bits else ():
        patterns = scale.patterns(blocks).astype(np.int64)
        scale.write(blocks, np.where(patterns & ~kind.sign_bit < smallest_normal, patterns | smallest_normal, patterns))
    if np.array_equal(blocks, read.blocks) or not read.again(blocks).trial.holds:
        return None
    found, expected = read.found[read.wrong], read.expected[read.wrong]
    how = "misreads"
    if not found.any():
        how = "flushes to zero"
    elif expected.all() and np.allclose(found / expected, np.median(found / expected), rtol=0.05):
        how = f"multiplies by {np.median(found / expected):.3g}"
    what = "weights" if format.is_float else "scales"
    return Diagnosis(
        "subnormal-scale", f"{how} {format.name}'s subnormal {kind.name} {what}, and reads normal ones right"
    )


def scale_sign(read: ReadBack) -> Diagnosis | None:
    """Exactly the sub-blocks with a negative factor are wrong."""
    if not read.is_complete:
        return None
    format, blocks, terms = read.format, read.blocks, factors(read)
    negative = {name: scale.read(blocks) < 0 for name, scale in zip(("scale", "min"), format.scales, strict=False)}
    if format.min:
        negative["scale or min"] = negative["scale"] | negative["min"]
    wrong, shows = (
        np.any(each.reshape(len(blocks), terms.sub_blocks, -1), axis=2) for each in (read.wrong, terms.values != 0)
    )
    flipped = not tolerance.outside(-read.found, read.expected, read.allowed)[read.wrong].any()
    if format.is_float and not flipped:
        return None  # a kernel that clamps its result is also wrong for just the negative weights
    if format.sub_scales and not format.min and (format.sub_scales.signed or flipped):
        negative["sub-scale"] = format.sub_scales.read(blocks) < 0
        negative["scale or sub-scale"] = negative["scale"] | negative["sub-scale"]
        negative["product of scale and sub-scale"] = negative["scale"] ^ negative["sub-scale"]
    for name, where in negative.items():
        if min(where.sum(), (~where).sum()) >= _CONVINCING and (wrong == where)[shows].all():
            what = "weight" if format.is_float else name
            return Diagnosis("scale-sign", f"is wrong exactly where a {format.name} {what} is negative")
    return None


def sub_scales(read: ReadBack) -> Diagnosis | None:
    """The codes are right if some scale and min fit them: one pair for each block, or else for each sub-block."""
    format = read.format
    if format.is_float or not read.is_complete or not np.isfinite(read.found).all():
        return None
    terms, count = factors(read), len(read.blocks)
    if fit := _fit(read, terms.multipliers * terms.values, terms.offsets, 1):
        return _block_factors(read, *fit)
    if terms.sub_blocks == 1 or not read.is_systematic:
        return None
    fit = _fit(read, terms.values, np.full_like(terms.values, bool(format.min)), terms.sub_blocks)
    if fit is None:
        return None
    multipliers = terms.multipliers.reshape(count, terms.sub_blocks, -1)[:, :, 0]
    wrong = np.any(read.wrong.reshape(count, terms.sub_blocks, -1), axis=2)
    where = f"sub-block{listing(np.any(wrong, axis=0))} of {terms.sub_blocks}"
    if format.sub_scales is None:  # each sub-block has a float of its own, so a wrong one must be a neighbour's
        borrowed = np.any(np.isclose(fit[0][:, :, None], multipliers[:, None], rtol=4 * read.rounding, atol=0), axis=2)
        return (
            Diagnosis("sub-scales", f"gives {format.name} {where} another one's scale")
            if borrowed[wrong].all()
            else None
        )
    with np.errstate(all="ignore"):
        used, meant = (each / format.scale.read(read.blocks) for each in (fit[0], multipliers))
    if not (np.abs(used - used.round()) <= 1e-3 + 4 * read.rounding * np.abs(used).max())[wrong].all():
        return None  # a misread integer is still an integer
    if not (differs := wrong & (np.abs(used - meant) > 0.5)).any():
        return _sub_mins(read, where)
    at = np.unravel_index(differs.argmax(), differs.shape)
    example = f"sub-scale {at[1]} of one block is {meant[at]:.0f}, and it used {used[at] + 0:.0f}"
    return Diagnosis("sub-scales", f"misreads the {format.name} sub-scales of {where}: {example}")


def _sub_mins(read: ReadBack, where: str) -> Diagnosis | None:
    """What is added to each sub-block is wrong. It is the sub-min only if the error goes with the min."""
    format, blocks = read.format, read.blocks.copy()
    if format.min is None:
        return None
    format.min.write(blocks, 0)
    if not read.again(blocks).trial.holds:
        return None
    return Diagnosis("sub-scales", f"misreads the {format.name} sub-mins of {where}")


def _fit(read: ReadBack, first: Array, second: Array, parts: int) -> tuple[Array, Array] | None:
    """`a` and `b`, each `[blocks, parts]`, such that `found = a · first + b · second` within each part."""
    count = len(read.blocks)
    basis = np.nan_to_num(np.stack([first, second], axis=-1)).reshape(count, parts, -1, 2)
    found = read.found.reshape(count, parts, -1, 1)
    solution = np.linalg.pinv(basis, 1e-10) @ found
    size = (np.abs(basis) @ np.abs(solution)).max(axis=2, keepdims=True)
    floor = 2 * tolerance.FP16_STEP if read.bench.accuracy.has_f16 else 0
    # A narrow weight shows errors far below a low precision's rounding, and those must not be fitted away.
    residual = np.abs(basis @ solution - found)
    error = np.abs(found - read.expected.reshape(found.shape)).max(axis=2, keepdims=True)
    wrong = np.any(read.wrong.reshape(found.shape), axis=2, keepdims=True)
    if (residual > read.rounding * size + floor).any() or (wrong & (residual > error / 2 + floor)).any():
        return None
    return solution[:, :, 0, 0], solution[:, :, 1, 0]


def _block_factors(read: ReadBack, scales: Array, mins: Array) -> Diagnosis:
    format = read.format
    wrong = np.any(read.by_block(read.wrong), axis=1)
    name, ratios = ("scale", scales[wrong])
    if format.min and np.abs(mins[wrong] - 1).max() > np.abs(ratios - 1).max():
        name, ratios = "min", mins[wrong]
    low, high = (f"{value + 0:.4g}" for value in (ratios.min().round(6), ratios.max().round(6)))
    factor = low if low == high else f"{low} to {high}"
    return Diagnosis("unknown", f"reads {format.name}'s codes right, but its {name} is {factor} times the true one")
