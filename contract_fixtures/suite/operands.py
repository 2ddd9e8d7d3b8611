"""What a kernel declares besides its weight: the format of `x`, a calibrated scale and a bias."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import Array, Arrays
from ..errors import ContractError
from ..formats.layout import Layout
from ..roles import INPUT_SCALE
from ..spec.contract import AnyFormat, Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import tolerance
from .accuracy import Accuracy
from .calls import Call
from .x_formats import XFormat, obstacle

OPERANDS_SINCE = 3  # the first suite revision that has them

_BIAS_ABOVE_LEAST = 16  # times the least terms of a row. A larger bias would hide those in its own rounding.
_FP16_BIASES = (2.0**-14, 2.0**11)


def check_operands(contract: Contract, x_format: str | None, x_layout: str | None, input_scale: bool) -> None:
    """Raises ContractError if these cannot work together."""
    if x_format is None:
        if x_layout or input_scale:
            key = "activation_layout" if x_layout else INPUT_SCALE
            raise ContractError(f"`{key}` needs `activations` to name a format, such as FP8_TENSOR_F32 or CT_NVFP4")
        return
    format = contract.format(x_format)
    if reason := obstacle(format):
        raise ContractError(f"activations cannot be in {format.name}: {reason}")
    if input_scale and (format.is_float or not XFormat(format).can_be_calibrated):
        raise ContractError(
            f"`input_scale` is one scale for a whole call, and {format.name} has none; FP8_TENSOR, INT8_TENSOR and "
            "CT_NVFP4 have"
        )
    if x_layout is None:
        return
    layout = contract.layout(x_layout)
    layout.check(format)
    if (tokens := math.lcm(layout.rows_multiple, format.rows_multiple)) > 1:
        raise ContractError(f"{format.name} in {layout.name} takes rows in groups of {tokens}, and a batch may be any")
    if not format.is_float and XFormat(format).is_coarse:
        raise ContractError(f"activations are packed only in formats with symmetric codes, and {format.name} is none")


@dataclass(frozen=True, eq=False)
class Operands:
    accuracy: Accuracy
    contract: Contract
    is_packed: bool = False  # whether `x` arrives rounded already
    has_input_scale: bool = False
    has_bias: bool = False

    @cached_property
    def x_format(self) -> XFormat | None:
        """None for plain floats, in which every row of `x` is exact already."""
        format = self.contract.format(self.accuracy.x_format) if self.accuracy.x_format else None
        return None if format is None or format.is_float else XFormat(format, self.has_input_scale)

    def complete(self, call: Call) -> Call:
        """The call with rows that suit the format, and the further arrays. A complete call comes back the same."""
        if call.x is None:
            return call
        if self.x_format:
            call = self._in_format(call, self.x_format)
        return replace(call, arrays={**call.arrays, "bias": self._bias(call)}) if self.has_bias else call

    def _in_format(self, call: Call, format: XFormat) -> Call:
        x = call.arrays["x"]
        grade = call.grade
        if grade != "rounded" or (self.is_packed and self.has_input_scale):
            x = format.varied(x) if call.probe else format.exact(x)
        elif self.is_packed:  # so that scales have every mantissa
            x = np.vstack([self._stored(x[rows], format) for rows in call.slices()])
        elif call.probe and call.probe.kind == "between" and call.x_errors is None:
            x = format.between_codes(x)
        if grade in ("range", "promised") and self.accuracy.is_f32 and self.accuracy.stages.activations != "f16":
            x = format.with_least_codes(x)
            grade = "dense"
        if grade == "narrow" and not self.accuracy.is_f32:  # its products may need more bits than the precision has
            grade = "wide"
        is_rounded = (grade == "rounded" and not self.is_packed) or format.is_coarse
        errors = format.rounding_errors(x) if is_rounded else np.zeros((len(x), 0))
        arrays = {**call.arrays, "x": x}
        if self.has_input_scale:
            scale = format.calibrated_scale(x)
            if is_rounded and call.probe and call.probe.kind == "natural":  # real activations outgrow a calibration
                scale, errors = format.past_calibration(x)
            arrays[INPUT_SCALE] = np.array([scale], np.float32)
        return replace(call, arrays=arrays, grade=grade, x_errors=errors)

    def _stored(self, x: Array, format: XFormat) -> Array:
        layout = self.contract.layout(format.format.canonical_layout)
        return format.format.decode(format.pack(x, layout), x.shape, layout)

    def _bias(self, call: Call) -> Array:
        """About as large as one term of each sum, in four bits. With several weights, `[experts, out]`."""
        sizes = np.stack([_usual_term(weight) for weight in call.weights]) * (np.abs(call.arrays["x"]).max() or 1)
        if self.accuracy.has_f16:
            sizes = np.clip(sizes, *_FP16_BIASES)
        stream = Stream(f"bias/{sizes.shape}/{call.arrays['x'].shape}")
        mantissas = stream.choice(np.array([*range(-15, -7), *range(8, 16)]) / 16, sizes.size).reshape(sizes.shape)
        bias = np.ldexp(mantissas, np.frexp(sizes)[1]).astype(np.float32)
        return np.asarray(bias if "ids" in call.arrays else bias[0])


def _usual_term(weight: PackedWeight) -> Array:
    """For each row of a weight, the size of its values."""
    envelope = tolerance.envelope(weight)
    least = np.where(envelope > 0, envelope, envelope.max() or 1).min(axis=1)
    return np.asarray(np.clip(envelope.mean(axis=1), least, _BIAS_ABOVE_LEAST * least))


def pack_x(
    arrays: Arrays, format: AnyFormat, layout: Layout, contract: Contract, *, poison: bool = True
) -> PackedWeight:
    """The `x` of one batch as codes and scales. A guard's ragged rows are filled up with zeros."""
    x = arrays["x"]
    x = np.pad(x, ((0, 0), (0, -x.shape[1] % format.elements)))
    with np.errstate(all="ignore"):  # a probe of the range may go past what the format holds
        if format.is_float:
            return PackedWeight(
                format.name, layout.name, x.shape, format.scale_type.encode(x).view(np.uint8), contract=contract
            )
        calibrated = float(arrays[INPUT_SCALE][0]) if INPUT_SCALE in arrays else None
        packed = XFormat(format).pack(x, layout, calibrated, poison=poison)
    return PackedWeight(format.name, layout.name, x.shape, packed, contract=contract)
