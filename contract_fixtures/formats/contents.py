"""What a fixture can hold, and the scales that go with each content, in any format.

The patterns made here never change: a case id keeps its inputs for ever.
"""

import math

import numpy as np

from ..arrays import Array
from ..errors import ContractError, unknown_name
from ..stream import Stream
from .floats import FloatType

CONTENTS = {
    "wide": "moderate scales with full mantissas, and sub-scales over their whole range",
    "narrow": "power-of-two scales, and weights of at most 8 significant bits",
    "subnormal": "subnormal scales, and one of zero",
    "extreme": "scales of every exponent; for F16, every finite pattern",
    "half-range": "scales of every exponent that keeps the weights within fp16",
    "heavy": "blocks whose codes are all the highest or all the lowest, with weights of up to 8 to 16",
}


def check_content(content: str, format: str, scale_type: FloatType) -> None:
    if content not in CONTENTS:
        raise ContractError(unknown_name("content", content, CONTENTS))
    if content == "subnormal" and not scale_type.has_subnormals:
        raise ContractError(f"{format} has no subnormal scales that engines agree on")


def scale_patterns(
    kind: FloatType,
    content: str,
    peak: float,
    count: int,
    stream: Stream,
    *,
    stride: float = 0.382,
    narrowest: int = -8,
    narrow_bits: int = 0,
) -> Array:
    """Of scales that are multiplied by up to `peak`. Narrow ones begin at 2 ** `narrowest`, with so many more bits."""
    lowest = kind.exponents[0]
    headroom = 1 - math.frexp(peak)[1]  # a scale below 2 ** (headroom + n) keeps weights below 2 ** (n + 1)

    def between(first: int, stop: int, step: int = 1) -> Array:
        size = (stop - first) // step
        index = stream.distinct(size * (2 if kind.signed else 1), count, stride)
        negative = index >= size
        patterns: Array = first + (index - negative * size) * step + negative * kind.sign_bit
        return patterns

    if content == "subnormal":
        patterns = between(1, 1 << kind.mantissa_bits)
        if count > 1:
            patterns[-1] = 0
        return patterns
    if content == "extreme":
        return _every_exponent(kind, kind.exponents, count, stream)
    if content == "half-range":
        return _every_exponent(kind, range(max(lowest, -13), min(kind.exponents.stop, headroom + 13)), count, stream)
    if content == "narrow":
        first = max(lowest, narrowest)
        step = 1 << max(0, kind.mantissa_bits - narrow_bits)
        return between(kind.power_of_two(first), kind.power_of_two(first + 8), step)
    # Few binades, so that no block drowns another, but enough patterns for the standard fixture's scales to differ.
    binades = 4 if kind.bytes > 1 else 6 if kind.mantissa_bits else 12
    first = max(lowest, headroom + 2 - binades)
    return between(kind.power_of_two(first), kind.power_of_two(first + binades))


def _every_exponent(kind: FloatType, exponents: range, count: int, stream: Stream) -> Array:
    powers = np.array([kind.power_of_two(exponent) for exponent in exponents], np.int64)
    if kind.bytes == 1:  # few enough to take every mantissa too
        powers = np.arange(powers[0], min(powers[-1] + (1 << kind.mantissa_bits), kind.largest + 1))
    patterns = np.resize(powers[stream.shuffled(len(powers))], count)
    if kind.bytes == 1:
        return patterns
    mantissas = (stream / "mantissa").below(1 << kind.mantissa_bits, count)
    result: Array = patterns + mantissas + (stream / "sign").below(2, count).astype(np.int64) * kind.sign_bit
    return result
