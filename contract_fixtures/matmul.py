"""The reference matmul."""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Array
from .errors import ContractError
from .foreign import from_foreign
from .weight import PackedWeight

# Longer rows of x are widened piece by piece, as they are used.
_WIDENED_AT_ONCE = 1 << 17


def matmul_weight_transposed(x: ArrayLike, weight: PackedWeight) -> Array:
    """`x · Wᵀ` in float64: `[..., in]` to `[..., out]`. It decodes a few rows at a time, from any layout."""
    if not isinstance(weight, PackedWeight):
        raise ContractError(f"the second argument must be a PackedWeight, not {type(weight).__name__}")
    out, in_ = weight.shape
    x = np.asarray(from_foreign(x))
    if x.dtype.kind == "V":  # bfloat16 and its kin
        x = x.astype(np.float32)
    if x.dtype.kind in "cOSU":
        raise ContractError(f"x must hold real numbers, not {x.dtype}")
    if x.shape[-1:] != (in_,):
        hint = "; it equals `out`, so the weight's label may be swapped" if x.shape[-1:] == (out,) else ""
        raise ContractError(f"x has shape {x.shape}, but its last axis must be the weight's in = {in_}{hint}")
    format, layout = weight.contract.format(weight.format), weight.contract.layout(weight.layout)
    rows_of_x = x.reshape(-1, in_)
    if in_ <= _WIDENED_AT_ONCE:
        rows_of_x = rows_of_x.astype(np.float64, copy=False)
    y = np.zeros((len(rows_of_x), out))  # adding to +0 also keeps the sign of a zero sum from depending on the BLAS
    with np.errstate(all="ignore"):
        for rows, columns, values in format.decode_pieces(weight.arrays, weight.shape, layout):
            y[:, rows] += rows_of_x[:, columns] @ values.astype(np.float64).T
    return y.reshape(*x.shape[:-1], out)
