"""The reference's terms for a read-back, which several explanations fit against."""

from dataclasses import dataclass

import numpy as np

from contract_fixtures.arrays import Array, spread
from contract_fixtures.formats.blocks import codec

from ..trial.read_back import ReadBack


@dataclass(frozen=True)
class Factors:
    """The reference's terms, one for each element of `[blocks, elements]`."""

    multipliers: Array
    values: Array
    offsets: Array
    sub_blocks: int


def factors(read: ReadBack) -> Factors:
    multipliers, values, offsets = codec.terms(read.format, read.blocks)
    per_run = (multipliers, np.zeros_like(multipliers) if offsets is None else offsets)
    scale, offset = (spread(each.astype(np.float64), read.format.elements) for each in per_run)
    return Factors(scale, values.astype(np.float64), offset, multipliers.shape[1])
