"""The reference matmul."""

import numpy as np
from numpy.typing import ArrayLike

from . import codec
from .arrays import Array, round_up
from .errors import ContractError
from .weight import PackedWeight, canonical_bands


def matmul_weight_transposed(x: ArrayLike, weight: PackedWeight) -> Array:
    """`x · Wᵀ` in float64: `[..., in]` to `[..., out]`. It decodes a few rows at a time, from any layout."""
    if not isinstance(weight, PackedWeight):
        raise ContractError(f"the second argument must be a PackedWeight, not {type(weight).__name__}")
    out, in_ = weight.shape
    x = np.asarray(x)
    if x.dtype.kind in "cOSU":
        raise ContractError(f"x must hold real numbers, not {x.dtype}")
    if x.shape[-1:] != (in_,):
        hint = "; it equals `out`, so the weight's label may be swapped" if x.shape[-1:] == (out,) else ""
        raise ContractError(f"x has shape {x.shape}, but its last axis must be the weight's in = {in_}{hint}")
    format, rows_of_x = weight.contract.format(weight.format), x.reshape(-1, in_)
    span = round_up(codec.PIECE_ELEMENTS, format.elements)
    if in_ <= span:  # else each part of x is widened as it is used
        rows_of_x = rows_of_x.astype(np.float64, copy=False)
    y = np.zeros((len(rows_of_x), out))  # adding to +0 also keeps the sign of a zero sum from depending on the BLAS
    with np.errstate(all="ignore"):
        for rows, blocks in canonical_bands(weight):
            grid = blocks.reshape(rows.stop - rows.start, -1, format.bytes)
            for start in range(0, in_, span):
                part = grid[:, start // format.elements : (start + span) // format.elements]
                values = codec.decode(format, part.reshape(-1, format.bytes)).reshape(len(grid), -1)
                y[:, rows] += rows_of_x[:, start : start + span] @ values.astype(np.float64).T
    return y.reshape(*x.shape[:-1], out)
