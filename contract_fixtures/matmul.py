"""The reference matmul."""

import numpy as np
from numpy.typing import ArrayLike

from . import codec
from .arrays import Array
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
    format, rows_of_x = weight.contract.format(weight.format), x.reshape(-1, in_).astype(np.float64, copy=False)
    y = np.empty((len(rows_of_x), out))
    with np.errstate(all="ignore"):
        for rows, blocks in canonical_bands(weight):
            y[:, rows] = rows_of_x @ codec.decode(format, blocks).reshape(-1, in_).astype(np.float64).T
    y += 0.0  # the sign of a zero sum would otherwise depend on the BLAS
    return y.reshape(*x.shape[:-1], out)
