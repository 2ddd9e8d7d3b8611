"""Factors that AWQ or SmoothQuant moved from a norm, or from a matrix's rows, into the columns that those feed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from . import limits
from .guessing import RowSample
from .measuring import measure
from .names import use_of
from .noise import noise_of
from .pairs import Pair
from .parts import TensorPart
from .patterns import slopes
from .reading import Reading, Standard
from .stored import CACHED_ELEMENTS
from .views import bands

_ATTENTION: tuple[str, ...] = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_q_a", "attn_kv_a_mqa")
_ATTENTION += ("ssm_in", "ssm_ba", "ssm_alpha", "ssm_beta")
_FEED_FORWARD = tuple(f"ffn_{role}{kind}" for role in ("gate", "up", "gate_up") for kind in ("", "_exps", "_shexp"))
_FEED_FORWARD += ("ffn_gate_inp", "ffn_gate_inp_shexp")
# By GGUF's names: what reads each norm.
_READS_NORM = {"attn_norm": _ATTENTION, "ffn_norm": _FEED_FORWARD}
_READS_NORM |= {"attn_q_a_norm": ("attn_q_b",), "attn_kv_a_norm": ("attn_kv_b",)}
# The matrix that reads the last rows of another, with nothing between them that a factor would not pass through.
_READS_ROWS = {"attn_v": "attn_output", "attn_qkv": "attn_output"}
_READS_ROWS |= {f"ffn_up{kind}": f"ffn_down{kind}" for kind in ("", "_exps", "_shexp")}
# What a layer may have besides, without a path from those norms that the tables lack.
_BYSTANDERS: tuple[str, ...] = ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm", "exp_probs_b")
_BYSTANDERS += ("ssm_a", "ssm_dt", "ssm_conv1d", "ssm_norm", "ssm_out")
_KNOWN = {
    *_READS_NORM,
    *(role for roles in _READS_NORM.values() for role in roles),
    *_READS_ROWS.values(),
    *_BYSTANDERS,
}
_EVIDENCE_ROWS = 128


@dataclass(frozen=True, eq=False)
class Layer:
    pairs: Sequence[Pair]
    standard: Standard
    norm_shift: float | None  # what the model adds to its norms' stored weights, if that is known
    head_size: int | None


@dataclass
class Folded:
    """By the number of each pair that a fold touches: the pair with the fold in its source, and how that reads."""

    pairs: dict[int, Pair] = field(default_factory=dict)
    readings: dict[int, Reading] = field(default_factory=dict)
    is_certain: bool = True  # that nothing else in the layer reads what was rescaled


def _times_columns(factors: Array, values: Array, _rows: Array) -> Array:
    return np.asarray(values * factors)


def _times_rows(factors: Array, values: Array, rows: Array) -> Array:
    return np.asarray(values * factors[rows, None])


def _usable(factors: Array) -> Array:
    return np.where(np.isfinite(factors) & (factors > 0), factors, 1).astype(np.float32)


class _Unfolding:
    """In a layer that the tables describe, they say what reads what. In any other, the columns themselves do."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.wanted = {at: pair.wanted for at, pair in enumerate(layer.pairs) if pair.wanted}
        self.doubts: dict[int, float] = {}
        self._roles = {at: use_of(pair.name) for at, pair in enumerate(layer.pairs)}
        present = set(self._roles.values())
        self._is_known = present <= _KNOWN and layer.norm_shift is not None
        self.is_certain = self._is_known
        self._reads_norm = dict(_READS_NORM)
        if not present & {"ffn_norm", "post_ffw_norm"}:  # it has another name, or one norm serves both halves
            norm = "post_attention_norm" if "post_attention_norm" in present else "attn_norm"
            self._reads_norm[norm] = self._reads_norm.get(norm, ()) + _FEED_FORWARD
        self._by_name = {(layer.pairs[at].name, self._expert(at)): at for at in self.wanted}
        weights = [at for at in self.wanted if not layer.pairs[at].name.endswith(".bias")]
        self.norms = [at for at in weights if self.wanted[at].is_vector and self._roles[at] not in _FEED_FORWARD]
        self.matrices = [at for at in weights if at not in self.norms and len(self.wanted[at].dims) <= 2]
        self._by_expert = defaultdict(list)
        for at in self.matrices:
            self._by_expert[self._expert(at)].append(at)

    def _expert(self, at: int) -> int | None:
        return self._layer.pairs[at].source.expert_number

    def _change(self, at: int, function: partial[Array], doubt: float) -> None:
        self.wanted[at] = self.wanted[at].then(function)
        self.doubts[at] = self.doubts.get(at, 0) + doubt

    def _change_bias(self, at: int, factors: Array, doubt: float) -> None:
        bias = self._by_name.get((self._layer.pairs[at].name.removesuffix(".weight") + ".bias", self._expert(at)))
        if bias is not None and self.wanted[bias].dims == factors.shape:
            self._change(bias, partial(_times_columns, factors), doubt)

    def _is_evident(self, readers: list[int], factors: Array) -> bool:
        """Whether these matrices' columns follow the factors. Their rows may have factors of their own."""
        errors = np.zeros(2)
        for at in readers[:_EVIDENCE_ROWS]:
            probe = RowSample.of(self._layer.pairs[at].converted, count=_EVIDENCE_ROWS)
            plain = self.wanted[at].floats(probe.rows)
            for which, wanted in enumerate((plain, plain * factors)):
                rest = probe.found - wanted * slopes(wanted, probe.found, 1)
                errors[which] += np.nan_to_num(
                    np.square(rest).sum(dtype=float) / np.square(probe.found).sum(dtype=float)
                )
        return bool(errors[1] < (1 - limits.FOLD_EVIDENCE) * errors[0])

    def from_norm(self, at: int, shift: float) -> None:
        row = np.zeros(1, int)
        before = self.wanted[at].floats(row)[0] + shift
        after = self._layer.pairs[at].converted.floats(row)[0] + shift
        factors = _usable(before / after)
        if at in self.doubts or np.allclose(factors, 1, rtol=0, atol=limits.BF16_ROUNDING):
            return
        readers = [each for each in self.matrices if self.wanted[each].shape[1] == len(factors)]
        if self._is_known:
            readers = [each for each in readers if self._roles[each] in self._reads_norm.get(self._roles[at], ())]
        else:
            readers = [each for each in readers if self._is_evident([each], factors)]
        if not self._is_evident(readers, factors):
            return
        self._change(at, partial(_as_unfolded, before / factors - shift, after - shift), limits.FOLD_ROUNDING)
        self._change_bias(at, 1 / factors, limits.FOLD_ROUNDING)
        # A norm that is stored less one keeps few digits of a small weight.
        magnifier = float(np.clip(np.abs((after - shift) / after).max(), 1, 8)) if shift else 1.0
        for each in readers:
            self._change(each, partial(_times_columns, factors), magnifier * limits.FOLD_ROUNDING)

    def from_rows(self, at: int) -> None:
        converted = self._layer.pairs[at].converted
        role = self._roles[at]
        readers = [each for each in self._by_expert[self._expert(at)] if each != at]
        if self._is_known:
            readers = [each for each in readers if self._roles[each] == _READS_ROWS.get(role)]
        chance = limits.STANDARD_ERRORS * noise_of(converted).relative / math.sqrt(converted.shape[1])
        factors = _row_factors(self.wanted[at], converted) if readers else np.ones(1)
        if np.allclose(factors, 1, rtol=0, atol=chance / 2):
            return
        for reader in readers:
            inputs = self.wanted[reader].shape[1]
            columns = self._by_input(1 / factors[-inputs:], inputs)
            if columns is None or not self._is_evident([reader], columns):
                continue
            factors[: max(0, len(factors) - inputs)] = 1  # a fused tensor's earlier pieces
            is_gated = len(factors) == 2 * inputs or role.replace("up", "gate") in self._roles.values()
            self.is_certain &= is_gated or role.startswith("attn")
            self._change(at, partial(_times_rows, factors), limits.FOLD_ROUNDING + chance)
            self._change(reader, partial(_times_columns, columns), limits.FOLD_ROUNDING + chance)
            self._change_bias(at, factors, limits.FOLD_ROUNDING + chance)
            return

    def _by_input(self, factors: Array, inputs: int) -> Array | None:
        """Returns a factor for each input of the reader. Several heads may read one head's values."""
        size = self._layer.head_size
        if len(factors) == inputs:
            return factors
        if not size or len(factors) % size or inputs % len(factors):
            return None
        return np.repeat(factors.reshape(-1, size), inputs // len(factors), axis=0).reshape(-1)


def _as_unfolded(meant: Array, found: Array, _values: Array, _rows: Array) -> Array:
    """The factors come from the norm, so it is right by definition wherever they could be taken."""
    return np.where(np.isclose(meant, found, rtol=1e-3, atol=1e-6), found, meant)[None]


def _row_factors(wanted: TensorPart, converted: TensorPart) -> Array:
    """Returns by how much each row was scaled. Values far from a first fit may be clipped, and are left out."""
    factors = []
    for band in bands(range(wanted.shape[0]), wanted.shape[1], 2 * CACHED_ELEMENTS):
        source = wanted.floats(band)
        found = converted.floats(band)
        rest = np.abs(found - source * slopes(source, found, 1))
        is_kept = rest <= 2 * np.quantile(rest, 0.9, axis=1, keepdims=True)
        factors.append(slopes(source * is_kept, found, 1)[:, 0])
    return _usable(np.concatenate(factors))


def unfold(layer: Layer) -> Folded:
    """Returns the pairs that a fold touches, for each fold that the columns it feeds bear out."""
    with np.errstate(all="ignore"):
        unfolding = _Unfolding(layer)
        for at in unfolding.norms:
            for shift in (0, 1) if layer.norm_shift is None else (layer.norm_shift,):
                unfolding.from_norm(at, shift)
        for at in unfolding.matrices:
            unfolding.from_rows(at)
    folded = Folded(is_certain=unfolding.is_certain)
    for at, doubt in unfolding.doubts.items():
        pair = layer.pairs[at]
        folded.pairs[at] = replace(
            pair, source=unfolding.wanted[at], steps=(), cuts=pair.cuts + pair.steps, fold_doubt=doubt
        )
        folded.readings[at] = measure(unfolding.wanted[at], pair.converted, replace(layer.standard, doubt=doubt))
    return folded
