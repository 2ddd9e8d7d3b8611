"""The formats of several tensors that the self-test knows, and a weight of one with its packing undone."""

import re
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from contract_fixtures.arrays import Array, Arrays

CHECKPOINT, MARLIN, SWIZZLED = "CHECKPOINT", "MARLIN", "SWIZZLED_128X4"

V1, V1_3_BITS, V2, V2_ACT = "GPTQ_B4_G32", "GPTQ_B3_G32", "GPTQ_V2_B4_G32", "GPTQ_V2_B4_G32_ACT"
AWQ, CT, CT_ZP, MLX = "AWQ_B4_G32", "CT_B4_G32", "CT_B4_G32_ZP", "MLX_B4_G32"
NBITS, NBITS_ZP, NF4, NF4_NESTED = "NBITS_B4_G32", "NBITS_B4_G32_ZP", "BNB_NF4_G64", "BNB_NF4_G64_NESTED"
FP8 = ("FP8_TENSOR", "FP8_CHANNEL", "FP8_BLOCK128")
MX = ("MLX_MXFP4", "MLX_MXFP8", "HF_MXFP4")
NVFP4 = ("MODELOPT_NVFP4", "CT_NVFP4")
TENSOR_FORMATS = (
    *(V1, V1_3_BITS, V2, V2_ACT, AWQ, CT, CT_ZP, MLX, NBITS, NBITS_ZP, NF4, NF4_NESTED),
    *(*FP8, "INT8_CHANNEL", *MX, *NVFP4),
)
IN_FOLDERS = tuple(name for name in TENSOR_FORMATS if name not in (NBITS, NBITS_ZP))

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn

# The bits and the group size of the formats whose names give neither. A group of 0 is a whole row.
_FIXED = {
    **dict.fromkeys(("FP8_TENSOR", "FP8_CHANNEL", "INT8_CHANNEL"), (8, 0)),
    **dict.fromkeys(("MLX_MXFP4", "HF_MXFP4"), (4, 32)),
    **dict.fromkeys(NVFP4, (4, 16)),
    "FP8_BLOCK128": (8, 128),
    "MLX_MXFP8": (8, 32),
}


@dataclass(frozen=True)
class FormatTraits:
    """What a format's name says."""

    family: str
    bits: int
    group: int
    options: str = ""

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle_code(self) -> int:
        return 1 << self.bits - 1

    @property
    def has_zeros(self) -> bool:
        return self.family in ("GPTQ", "GPTQ_V2", "AWQ") or self.options == "_ZP"


@dataclass(frozen=True)
class Parts:
    dialect: FormatTraits
    codes: Array  # uint8 `[out, in]`, as stored
    scales: Array  # as stored, with a column for each group. bitsandbytes has one row of them.
    zeros: Array | None = None  # the zero points themselves, beside the scales
    rest: Arrays = field(default_factory=dict)  # tensors that need no unpacking, by their own names


def dialect_of(format: str) -> FormatTraits:
    if format in _FIXED:
        return FormatTraits(format, *_FIXED[format])
    match = re.fullmatch(r"(\w+?)(?:_B(\d))?_G(\d+)(\w*)", format)
    if match is None:
        raise KeyError(format)
    return FormatTraits(match[1], int(match[2] or 4), int(match[3]), match[4])


def up(count: int, size: int) -> int:
    return (count + size - 1) // size


def filled_out(grid: Array, rows: int, columns: int) -> Array:
    """The grid with zeros after it, up to these multiples."""
    return np.pad(grid, ((0, -grid.shape[0] % rows), (0, -grid.shape[1] % columns)))
