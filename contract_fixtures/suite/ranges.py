"""The inputs that find over which sizes of activation a kernel is right, or hold it to the sizes that it promises."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, Shape, round_up, spread
from ..fixtures import fixture
from ..formats.protocol import Format
from ..spec.contract import Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import tolerance
from .accuracy import Accuracy
from .activations import at_peak
from .calls import Call, matrix_call
from .large import prefill_call
from .plan import MAX_FITTED_ELEMENTS, paths
from .scope import Scope, case_name
from .tolerance import LARGEST_F16

MEASURED_EXPONENTS = range(-24, 25)  # of the peaks that are tried to find where a kernel goes wrong
# What a kernel promises unless it says otherwise. The activations of real models reach both ends.
DEFAULT_PROMISE: dict[int, tuple[float, float] | None] = {1: None, 3: (2.0**-8, 2.0**8)}

_PROMISED_PEAKS = 8  # at most, between the two ends


@dataclass(frozen=True)
class RangeProbe:
    """One weight and batch, to be run with activations of several sizes."""

    kind: str
    shape: Shape
    batch: int
    is_light: bool  # a low precision gets ordinary weights, since it cannot add up a row of heavy ones
    since: int = 2
    grade: str = "range"
    is_costly: bool = False  # so it gets only the two ends of a promise

    @property
    def name(self) -> str:
        return case_name(f"{self.kind}-light" if self.is_light else self.kind, self.shape, self.batch)

    def weight(self, format: str, contract: Contract) -> PackedWeight:
        return fixture(format, self.shape, content="narrow" if self.is_light else "heavy", contract=contract).canonical

    def promised_peaks(self, lowest: float, highest: float) -> list[float]:
        """The two ends, moved inwards to 8 significant bits, and some powers of two between them."""
        (low, first), (high, last) = math.frexp(lowest), math.frexp(highest)
        ends = [math.ldexp(math.floor(high * 256), last - 8), math.ldexp(math.ceil(low * 256), first - 8)]
        step = max(1, math.ceil((last - first) / _PROMISED_PEAKS))
        between = [] if self.is_costly else [2.0**exponent for exponent in range(first, last, step)]
        return list(dict.fromkeys([*ends, *between]))

    def inputs(self, weight: PackedWeight, peak: float) -> Call:
        x = at_peak(round_up(4, self.batch), self.shape[1], peak, Stream(self.name))
        return matrix_call(weight, self.grade, x, (self.batch,) * (len(x) // self.batch))


def measuring_probes(format: Format, scope: Scope) -> list[RangeProbe]:
    in_ = 2 * format.unit
    return _fitted("range", [((8, in_), 1), ((64, in_), 33)], format, scope)


def promise_probes(format: Format, scope: Scope) -> list[RangeProbe]:
    probes = _fitted("promised-range", paths(format, scope.level), format, scope)
    if scope.level != "quick" and not scope.limits.row_by_row:
        prefills = _fitted("promised-range", [prefill_call(format, scope)], format, scope)
        probes += [replace(probe, since=3, is_costly=True) for probe in prefills]
    grade = "promised" if scope.revision >= 3 else "range"
    return scope.select(replace(probe, grade=grade) for probe in probes)


def _fitted(kind: str, wanted: list[tuple[Shape, int]], format: Format, scope: Scope) -> list[RangeProbe]:
    limits, is_light = scope.limits, scope.accuracy.stages.sums != "f32"
    fitted = (RangeProbe(kind, limits.shape(format, shape), limits.batch(batch), is_light) for shape, batch in wanted)
    return scope.select(probe for probe in fitted if math.prod(probe.shape) <= MAX_FITTED_ELEMENTS)


def beyond_output(call: Call, accuracy: Accuracy) -> Array:
    """The results that a subject need not get right, because their terms add up to more than its fp16 output holds."""
    assert call.x is not None
    sizes = (
        np.abs(call.x, dtype=np.float64) @ spread(tolerance.envelope(call.weight, with_bias=True), call.x.shape[1]).T
    )
    is_f16 = "f16" in (accuracy.stages.sums, accuracy.stages.output)
    beyond: Array = sizes > (LARGEST_F16 / 2 if is_f16 else np.inf)
    return beyond
