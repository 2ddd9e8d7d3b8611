"""The tensors that llama.cpp's converter computes from RoPE's settings. Each divides the frequencies."""

import numpy as np

from contract_fixtures.arrays import Array

from ..metadata.files import Table, section
from .checks import KeyChecks
from .findings import Relation, fault, unjudged
from .model import Model

FREQUENCIES = "rope_freqs.weight"
_LISTED = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
_UNROTATED = 1e30
_FLOAT32_POWERS = 1e-4  # the converter works in float32, and the ramp magnifies its rounding by the factor


def _factors_in(model: Model) -> dict[str, Array]:
    parts = (part for part in model.parts if part.name in (FREQUENCIES, *_LISTED) and part.view)
    return {part.name: part.take(np.arange(1)).reshape(-1) for part in parts}


def _computed(keys: Table, settings: Table) -> dict[str, Array]:
    """Returns the tensors that a config calls for. `keys` are those of the GGUF."""
    rope = section(settings, "rope_scaling")
    if rope.get("rope_type") == "longrope":
        return {name: np.array(rope[key], float) for name, key in _LISTED.items()}
    if rope.get("rope_type") == "proportional":
        pairs = int(keys["attention.key_length"]) // 2
        rotated = int(pairs * float(settings["partial_rotary_factor"]))
        return {FREQUENCIES: np.where(np.arange(pairs) < rotated, 1, _UNROTATED)}
    if rope.get("rope_type") != "llama3":
        return {}
    size = int(keys["rope.dimension_count"])
    frequencies = float(settings["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    turns = frequencies * float(rope["original_max_position_embeddings"]) / (2 * np.pi)
    kept = np.interp(turns, [float(rope["low_freq_factor"]), float(rope["high_freq_factor"])], [0, 1])
    return {FREQUENCIES: 1 / (kept + (1 - kept) / float(rope["factor"]))}


def compare_factors(gguf: Model, keys: Table, source: Model | Table, checks: KeyChecks) -> None:
    """Holds a GGUF's tensors to those of another, or to a config. An absent one counts as all ones."""
    found = _factors_in(gguf)
    try:
        meant = _factors_in(source) if isinstance(source, Model) else _computed(keys, source)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        checks.add("rope_scaling", unjudged(Relation.SETTING, "RoPE's factors cannot be worked out", repr(error)))
        return
    for name in meant | found:
        wanted = meant[name] if name in meant else np.ones_like(found[name])
        stored = found.get(name, np.ones_like(wanted))
        if stored.shape != wanted.shape:
            detail = f"it has {stored.size} factors, and should have {wanted.size}"
        elif (wrong := np.flatnonzero(~np.isclose(stored, wanted, _FLOAT32_POWERS, 0))).size:
            at = wrong[0]
            value = f"{stored[at]:.6g}" if name in found else "1, since the tensor is absent"
            detail = f"factor {at} is {value}, and should be {wanted[at]:.6g}"
        else:
            checks.holds(name)
            continue
        checks.add(name, fault(Relation.SETTING, "it is not what the source's RoPE settings give", detail))
