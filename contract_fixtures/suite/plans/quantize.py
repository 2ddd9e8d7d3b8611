"""The cases of whatever turns values into a weight: a quantizer, or a converter that must requantize."""

from dataclasses import dataclass, field

import numpy as np

from ...arrays import Array, Shape, dtype_named, round_up
from ...formats.blocks.format import BlockFormat
from ...formats.layout import ROW_MAJOR
from ...formats.tensors.format import TensorFormat
from ...formats.tensors.operands import OUTER, SCALE
from ...spec.contract import AnyFormat, Contract
from ...weight import PackedWeight
from ..accuracy import PRECISIONS
from ..calls import Call
from ..large import large_shape, own_shapes
from ..plan import PAST_INT16, PAST_UINT16, THIN_ELEMENTS, edge_shapes
from ..probes import Probe
from ..scope import Scope, case_name
from ..steps import code_ladder
from .block_values import FEW_LEVELS, block_values
from .tensor_values import LONE_PEAKS, tensor_values

PURPOSES = {
    "levels": "a few well-separated levels come back at the right elements",
    "steps": "values over the whole range of codes come back within about one step",
    "mirrored": "a value as large as the block's extreme but of the other sign is clamped, not wrapped",
    "one-sided": "blocks whose values all have one sign come back within about one step",
    "zeros": "blocks of zeros stay zero, and do not disturb their neighbours",
    "small": "values so small that their scale is subnormal are not lost",
    "peaks": "blocks whose peaks sweep whole binades, and their edges, get a scale that fits",
    "carries": "a scale just below a power of two is rounded up into the next exponent",
    "constant": "a block of one value comes back within about one step",
    "tiny": "values too small for any scale come back finite and near zero",
    "natural": "on natural values the error is no larger than that of plain rounding to the nearest code",
    "blank": "a weight of nothing but zeros stays zero",
    "edge": "a partial group, tile or word is quantized right",
    "faint": "a whole tensor of weights as small as a real model's smallest is not lost",
    "first-peak": "a scale of a whole row, tile or tensor fits a lone peak at its very start",
    "last-peak": "a scale of a whole row, tile or tensor fits a lone peak at its very end",
    "large": "a weight as large as a real model's comes back within about one step",
}
_SINCE = dict.fromkeys(("peaks", "carries", "constant", "tiny", "natural"), 2) | {"faint": 3}
# The grades of a call whose values are of these kinds. Any other grade is for values of which nothing is known.
SPANNING = "spanning"  # each block's values span its codes
CONSTANT = "constant"  # each group has one value, so every element has the same error, which no average brings down
NATURAL = "natural"
AVERAGED_COLUMNS = 2048  # in a row of natural values. An average over fewer says too little.


@dataclass(frozen=True)
class QuantizerProbe(Probe):
    """Its kind is a key of PURPOSES. Its format is that of the floats that are handed over."""

    target: str = field(default="", kw_only=True)
    prefix: str = field(default="", kw_only=True)  # of its name

    @property
    def name(self) -> str:
        return self.prefix + case_name(self.kind, self.shape)

    @property
    def purpose(self) -> str:
        return PURPOSES[self.kind]

    @property
    def can_be_judged(self) -> bool:
        return self.kind != NATURAL or self.shape[1] >= AVERAGED_COLUMNS


def quantizer_plan(format: AnyFormat, scope: Scope) -> list[QuantizerProbe]:
    wanted = _of_tensors(format, scope) if isinstance(format, TensorFormat) else _of_blocks(format, scope)
    wanted += [("large", shape, 1) for shape in own_shapes(format, scope)]
    if scope.level != "quick":
        wanted.append(("large", large_shape(format, scope), 3))
    return scope.select(
        QuantizerProbe(kind, "F32", shape, since=since, target=format.name) for kind, shape, since in wanted
    )


def quantizer_values(format: AnyFormat, kind: str, shape: Shape) -> Array:
    if isinstance(format, TensorFormat):
        return tensor_values(format, kind, shape)
    return block_values(format, kind, shape)


def quantizer_call(probe: QuantizerProbe, contract: Contract) -> Call:
    target = contract.format(probe.target)
    weight = weight_of_floats(quantizer_values(target, probe.kind, probe.shape), probe.format, contract)
    grade = SPANNING if isinstance(target, BlockFormat) and probe.kind != NATURAL else probe.kind
    return Call((weight,), grade=grade, probe=probe)


def float_type(format: AnyFormat) -> str | None:
    """NumPy's name for a format's numbers, if it is plain floats."""
    is_plain = isinstance(format, BlockFormat) and format.is_float and format.scale.factor == 1
    return format.scale_type.numpy_name if is_plain and format.scale_type.name in PRECISIONS else None


def weight_of_floats(values: Array, format: str, contract: Contract) -> PackedWeight:
    """The nearest weight in a format of plain floats."""
    data = np.ascontiguousarray(values, dtype_named(str(float_type(contract.format(format))))).view(np.uint8)
    return PackedWeight(format, ROW_MAJOR, values.shape, data, contract=contract)


def _of_tensors(format: TensorFormat, scope: Scope) -> list[tuple[str, Shape, int]]:
    """The kind, the shape and the first revision of each case."""
    unit = format.unit
    limits = scope.limits
    usual = limits.telling_shape(format)
    larger = limits.shape(format, (max(24, usual[0]), round_up(AVERAGED_COLUMNS, unit)))
    shapes = [usual, (1, unit), (33, 5 * unit)]
    if scope.level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (515, 2 * unit), (2, round_up(PAST_UINT16, unit))]
    if scope.level == "thorough":
        shapes.append((PAST_UINT16, unit))
    wanted = [("steps", limits.shape(format, shape)) for shape in shapes]
    wanted += [("edge", shape) for shape in edge_shapes(format, scope)]
    wanted += [("one-sided", usual), ("peaks", larger), ("constant", larger), ("natural", larger)]
    wanted += [("zeros", usual), ("blank", usual)]
    later = [("faint", larger)]
    if scope.level != "quick" and _has_wide_scale(format):
        long_rows = limits.shape(format, (2, round_up(PAST_UINT16, unit)))
        later += [(kind, shape) for kind in LONE_PEAKS for shape in (long_rows, large_shape(format, scope))]
    return [*((kind, shape, 2) for kind, shape in wanted), *((kind, shape, 3) for kind, shape in later)]


def _has_wide_scale(format: TensorFormat) -> bool:
    """Whether some scale serves more than one group of a row, so that its peak may be found in several rounds."""
    spans = (format.operands[name].per for name in (SCALE, *OUTER) if name in format.operands)
    return any(rows != 1 or columns is None for rows, columns in spans)


def _of_blocks(format: BlockFormat, scope: Scope) -> list[tuple[str, Shape, int]]:
    unit = format.unit
    limits = scope.limits
    shapes = [(1, unit), (33, 5 * unit)]
    if scope.level != "quick":
        shapes += [(7, 9 * unit), (64, 8 * unit), (96, 7 * unit), (515, 2 * unit), (3, round_up(11008, unit))]
    if scope.level == "thorough":
        shapes += [(2 * unit, 3 * unit), (PAST_INT16, unit)]
    # The later kinds take more blocks, to sweep a range or to average over.
    larger = limits.shape(format, (24, round_up(AVERAGED_COLUMNS, unit)))
    since = _SINCE if format.scale.type.name == "f16" else {**_SINCE, "small": 2}
    usual = limits.telling_shape(format)
    wanted = [(kind, larger, since[kind]) if kind in since else (kind, usual, 1) for kind in _block_kinds(format)]
    wanted += [("steps", limits.shape(format, shape), 1) for shape in shapes]
    thin = [] if scope.level == "quick" else [(2, round_up(PAST_UINT16, unit))]
    if scope.level == "thorough" or (thin and PAST_UINT16 * unit <= THIN_ELEMENTS):
        thin.append((PAST_UINT16, unit))
    return wanted + [("steps", limits.shape(format, shape), 2) for shape in thin]


def _block_kinds(format: BlockFormat) -> list[str]:
    ladder = code_ladder(format.codes) if format.codes else np.zeros(1)
    applies = {
        "levels": format.codes is not None,
        "mirrored": format.min is None and len(ladder) > FEW_LEVELS and ladder[0] < -ladder[-1] < 0,
        "one-sided": format.min is not None,
        "small": format.scale.type.has_subnormals,
        **dict.fromkeys(("peaks", "constant", "tiny"), format.codes is not None),
        "carries": format.scale.type.name in ("f16", "bf16") and format.sub_scales is None,
        "natural": len(ladder) > 2,
        "faint": format.scale.type.bytes > 1 or not format.scale.type.mantissa_bits,  # or no scale is that small
        "large": False,  # which has shapes of its own
        **dict.fromkeys(("blank", "edge", *LONE_PEAKS), False),  # which are for formats of several tensors
    }
    return [kind for kind in PURPOSES if applies.get(kind, True)]
