"""Stream a model's values, for what is wrong with them whatever the source was."""

import numpy as np

from ..checkpoints.wildcards import matches
from .findings import Finding, Relation, fault, note, worst
from .parts import TensorPart
from .stored import BAND_ELEMENTS
from .views import bands

# Masks, and the bounds of clipped layers, hold infinities and zeros on purpose.
_ANY_VALUES = ("*.attn.bias", "*.attention.bias", "*.masked_bias", "*_ids", "*put_min", "*put_max")


def soundness(part: TensorPart) -> Finding:
    """Returns the finding for one matrix or vector. A scale that is not finite makes its values so."""
    if part.view is None or matches(_ANY_VALUES, part.name):
        return worst(part.problem, note(Relation.SAME))
    has_values = False
    with np.errstate(all="ignore"):
        for rows in bands(range(part.shape[0]), part.shape[1], BAND_ELEMENTS):
            values = part.take(rows)
            ends = (values.min(), values.max())
            if not np.isfinite(ends).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                detail = f"[{rows[row]}, {column}] is {values[row, column]}"
                return fault(Relation.NOT_FINITE, "a value or its scale is NaN or infinite", detail)
            has_values = has_values or any(ends)
    if not has_values and len(part.dims) > 1 and not part.name.endswith("bias"):
        return fault(Relation.ZEROS, "all its values are zero")
    return worst(part.problem, note(Relation.SAME))
