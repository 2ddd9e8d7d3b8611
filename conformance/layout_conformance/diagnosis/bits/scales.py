"""Faults in what the codes are multiplied by, and in what is added to them."""

import numpy as np

from contract_fixtures.arrays import Array
from contract_fixtures.formats.anatomy import Part
from contract_fixtures.suite import tolerance

from ...running.trial.case import Diagnosis
from ..observe.location import listing, of_part
from ..observe.margins import CLOSELY, HARDLY_ANY, is_small_beside
from .samples import Sample

# Two sets of blocks are the same by more than chance when each has this many members and as many outside it.
_CONVINCING = 4
_LEAST_BIAS = 0.25  # of a step, or of a min. Anything less is noise.


def scale_sign(read: Sample) -> Diagnosis | None:
    """Exactly the sub-blocks with a negative factor are wrong."""
    format = read.format
    blocks = read.blocks
    terms = read.terms
    negative = {name: scale.read(blocks) < 0 for name, scale in zip(("scale", "min"), format.scales, strict=False)}
    if format.min:
        negative["scale or min"] = negative["scale"] | negative["min"]
    wrong, shows = (np.any(_by_run(read, each), axis=2) for each in (read.wrong, terms.values != 0))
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


def _by_run(sample: Sample, values: Array) -> Array:
    """`[blocks, sub-blocks, elements]`."""
    return values.reshape(len(values), -1, sample.terms.run)


def wrong_bias(sample: Sample) -> Diagnosis | None:
    """Within each sub-block, every value is off by the same amount."""
    terms = sample.terms
    name = sample.format.name
    if terms.run < _CONVINCING:
        return None
    if _fit(sample, sample.found - sample.expected, [np.ones_like(terms.values)]) is None:
        return _bias_of_some_elements(sample)
    wrong = np.any(_by_run(sample, sample.wrong), axis=2)
    errors, multipliers, offsets = (
        _by_run(sample, each).mean(axis=2)
        for each in (sample.found - sample.expected, terms.multipliers, terms.offsets)
    )
    for term in (offsets, multipliers):
        factor = np.median((errors / term)[wrong])
        if is_small_beside(errors - factor * term, errors, CLOSELY):
            if term is offsets:
                return Diagnosis("wrong-offset", f"adds {round(1 + factor, 4) + 0:g} times {name}'s min, not once")
            return Diagnosis("wrong-offset", f"takes every {name} code for {factor:+.4g} more than it stands for")
    if (
        wrong.shape[1] > 1
        and offsets.any()
        and _fit(sample, sample.found - sample.expected, [terms.offsets], whole_blocks=True) is None
        and sample.with_bits(sample.bits & ~of_part(sample.format, Part.MIN)).trial.holds
    ):
        return Diagnosis("sub-scales", f"misreads the {name} sub-mins of {_sub_blocks(wrong)}")
    return Diagnosis("wrong-offset", f"scales {name}'s codes right, and adds a wrong amount to them")


def _bias_of_some_elements(sample: Sample) -> Diagnosis | None:
    """At each place in a block, the error is one multiple of the scale or of the min, whatever the code is."""
    errors = sample.found - sample.expected
    for what, term in (("scale", sample.terms.multipliers), ("min", sample.terms.offsets)):
        factors = np.nan_to_num((errors * term).sum(axis=0) / (term * term).sum(axis=0))
        chosen = np.abs(factors) > _LEAST_BIAS
        bias = factors * term
        slack = 2 * sample.allowed + sample.rounding * np.abs(errors)
        if not chosen.any() or tolerance.outside(errors, bias, slack).any():
            continue
        # A low precision's bounds may be wider than a step, and then any error of a step is within them.
        if tolerance.outside(errors, bias, np.abs(bias) / 2 + sample.floor)[:, chosen].mean() < HARDLY_ANY:
            factor = factors[np.abs(factors).argmax()]
            message = f"adds {factor:.4g} times the {what} to element{listing(chosen)} of {sample.format.name}'s block"
            return Diagnosis("wrong-offset", message)
    return None


def _sub_blocks(wrong: Array) -> str:
    return f"sub-block{listing(np.any(wrong, axis=0))} of {wrong.shape[1]}"


def block_factors(sample: Sample) -> Diagnosis | None:
    """The codes are right if one other scale and min fit all those of a block."""
    terms = sample.terms
    if sample.format.is_float:
        return None
    fit = _fit(sample, sample.found, [terms.multipliers * terms.values, terms.offsets], whole_blocks=True)
    if fit is None:
        return _cured_by_another_scale(sample)
    ratios = fit[sample.wrong_blocks, 0, 0]
    low, high = (f"{value + 0:.4g}" for value in (ratios.min().round(6), ratios.max().round(6)))
    factor = low if low == high else f"{low} to {high}"
    some = "" if sample.wrong_blocks.all() else " in some blocks"
    message = f"reads {sample.format.name}'s codes right, but{some} uses {factor} times the scale"
    return Diagnosis("wrong-scale", message + _scales_that_fail(sample))


def _scales_that_fail(sample: Sample) -> str:
    sizes = np.abs(sample.format.scale.read(sample.blocks)).max(axis=1)
    wrong = sizes[sample.wrong_blocks]
    right = sizes[~sample.wrong_blocks]
    if len(right) < _CONVINCING or ((right >= wrong.min()) & (right <= wrong.max())).any():
        return ""
    return f"; those scales are from {wrong.min():.4g} to {wrong.max():.4g} in size"


def _cured_by_another_scale(sample: Sample) -> Diagnosis | None:
    """Nothing can be fitted to NaN. But the fault may go with the scale, from one block to another."""
    wrong = sample.wrong_blocks
    is_scale = of_part(sample.format, Part.SCALE)
    if wrong.all() or np.isfinite(sample.found[wrong]).all(axis=1).any():
        return None
    if not sample.with_bits(np.where(is_scale, sample.bits[wrong.argmin()], sample.bits)).trial.holds:
        return None
    message = (
        f"turns some {sample.format.name} scales into NaN or infinity, and reads the same codes right under others"
    )
    return Diagnosis("wrong-scale", message + _scales_that_fail(sample))


def sub_scales(sample: Sample) -> Diagnosis | None:
    """The codes are right if some scale and min fit those of each sub-block."""
    terms = sample.terms
    if terms.run == sample.format.elements:
        return None
    fit = _fit(sample, sample.found, [terms.values, np.full_like(terms.values, terms.offsets.any())])
    if fit is None:
        return None
    wrong = np.any(_by_run(sample, sample.wrong), axis=2)
    ratios = fit[..., 0] / _by_run(sample, terms.multipliers)[..., 0]
    at = np.unravel_index((wrong & np.isfinite(ratios)).argmax(), wrong.shape)
    example = f"sub-block {at[1]} of one block gets {ratios[at] + 0:.4g} times its scale"
    return Diagnosis("sub-scales", f"misreads the {sample.format.name} sub-scales of {_sub_blocks(wrong)}: {example}")


def _fit(sample: Sample, target: Array, terms: list[Array], whole_blocks: bool = False) -> Array | None:
    """Factors `[blocks, parts, terms]` that make `target` from the terms, in each sub-block or each whole block."""
    if not np.isfinite(target).all():
        return None
    parts = (len(target), -1, sample.format.elements if whole_blocks else sample.terms.run)
    basis = np.nan_to_num(np.stack([term.reshape(parts) for term in terms], axis=-1))
    solution = np.linalg.pinv(basis, 1e-10) @ target.reshape(parts)[..., None]
    residual = np.abs((basis @ solution)[..., 0] - target.reshape(parts))
    size, error, allowed = (
        np.abs(each).reshape(parts).max(axis=2, keepdims=True)
        for each in (sample.found, sample.found - sample.expected, sample.allowed)
    )
    floor = 2 * tolerance.FP16_STEP if sample.bench.accuracy.has_f16 else 0
    # A narrow weight shows errors far below a low precision's rounding, and those must not be fitted away.
    wrong = np.any(sample.wrong.reshape(parts), axis=2, keepdims=True)
    if (residual > 2 * sample.rounding * size + allowed + floor).any() or (
        wrong & (residual > error / 2 + floor)
    ).any():
        return None
    return np.asarray(solution[..., 0])
