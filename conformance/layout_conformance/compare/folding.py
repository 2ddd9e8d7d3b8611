"""Factors that AWQ or SmoothQuant moved from a norm, or from a matrix's rows, into the columns that those feed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array

from . import limits
from .guessing import Probe
from .measuring import measure
from .noise import noise_of
from .pairs import Pair
from .parts import Part
from .patterns import slopes
from .reading import Reading, Standard
from .stored import CACHED_ELEMENTS
from .views import bands

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv")
_FEED_FORWARD = tuple(f"ffn_{role}{kind}" for role in ("gate", "up", "gate_up") for kind in ("", "_exps", "_shexp"))
_FEED_FORWARD += ("ffn_gate_inp", "ffn_gate_inp_shexp")
# By GGUF's names: what reads each norm. In a layer with one norm, attention and feed-forward both read that.
_READS_NORM = {"attn_norm": _ATTENTION, "ffn_norm": _FEED_FORWARD}
# The matrix that reads the last rows of another, with nothing between them that a factor would not pass through.
_READS_ROWS = {"attn_v": "attn_output", "attn_qkv": "attn_output"}
_READS_ROWS |= {f"ffn_up{kind}": f"ffn_down{kind}" for kind in ("", "_exps", "_shexp")}
# What a layer may have besides, without a path from those norms that the tables lack.
_BYSTANDERS = ("attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm", "exp_probs_b", "attn_sinks")
_KNOWN = {*_READS_NORM, *_ATTENTION, *_FEED_FORWARD, *_READS_ROWS.values(), *_BYSTANDERS}
_EVIDENCE_ROWS = 128


@dataclass(frozen=True, eq=False)
class Layer:
    pairs: Sequence[Pair]
    standard: Standard
    norm_shift: float  # what the model adds to its norms' stored weights
    head_size: int | None


@dataclass
class Folded:
    """By the number of each pair that a fold touches: the pair with the fold in its source, and how that reads."""

    pairs: dict[int, Pair] = field(default_factory=dict)
    readings: dict[int, Reading] = field(default_factory=dict)
    is_certain: bool = True  # that nothing else in the layer reads what was rescaled


def role_of(pair: Pair) -> str:
    return pair.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def may_be_folded(pair: Pair) -> bool:
    return role_of(pair) in _KNOWN


def _times_columns(factors: Array, values: Array, _rows: Array) -> Array:
    return np.asarray(values * factors)


def _times_rows(factors: Array, values: Array, rows: Array) -> Array:
    return np.asarray(values * factors[rows, None])


def _usable(factors: Array) -> Array:
    return np.where(np.isfinite(factors) & (factors != 0), factors, 1).astype(np.float32)


class _Unfolding:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self.wanted = {at: pair.wanted for at, pair in enumerate(layer.pairs) if pair.wanted}
        self.doubts: dict[int, float] = {}
        self.is_certain = all(role_of(pair) in _KNOWN for pair in layer.pairs)
        self._by_name: dict[tuple[str, str, int | None], int] = {}
        for at in self.wanted:
            pair = layer.pairs[at]
            self._by_name[role_of(pair), pair.name.rpartition(".")[2], pair.source.expert_number] = at

    def _change(self, at: int, function: partial[Array], doubt: float) -> None:
        self.wanted[at] = self.wanted[at].then(function)
        self.doubts[at] = self.doubts.get(at, 0) + doubt

    def _is_evident(self, readers: list[int], factors: Array) -> bool:
        """Whether these matrices' columns follow the factors. Their rows may have factors of their own."""
        errors = np.zeros(2)
        for at in readers[:_EVIDENCE_ROWS]:
            probe = Probe.of(self._layer.pairs[at].converted, count=_EVIDENCE_ROWS)
            plain = self.wanted[at].floats(probe.rows)
            for which, wanted in enumerate((plain, plain * factors)):
                rest = probe.found - wanted * slopes(wanted, probe.found, 1)
                errors[which] += np.square(rest, dtype=float).sum() / max(
                    np.square(probe.found, dtype=float).sum(), 1e-300
                )
        return bool(errors[1] < (1 - limits.FOLD_EVIDENCE) * errors[0])

    def from_norm(self, norm: str) -> None:
        at = self._by_name.get((norm, "weight", None))
        if at is None or not self.wanted[at].is_vector:
            return
        roles = _READS_NORM[norm]
        if not any(role == "ffn_norm" for role, _, _ in self._by_name):
            roles += _FEED_FORWARD
        readers = [each for (role, kind, _), each in self._by_name.items() if role in roles and kind == "weight"]
        row = np.zeros(1, int)
        converted = self._layer.pairs[at].converted
        before, after = (part.floats(row)[0] + self._layer.norm_shift for part in (self.wanted[at], converted))
        factors = _usable(before / after)
        if any(self.wanted[each].shape[1] != len(factors) for each in readers) or not self._is_evident(
            readers, factors
        ):
            return
        shift = np.float32(self._layer.norm_shift)
        self._change(at, partial(_as_unfolded, before / factors - shift, converted.floats(row)), limits.FOLD_ROUNDING)
        if (bias := self._by_name.get((norm, "bias", None))) is not None and self.wanted[bias].size == len(factors):
            self._change(bias, partial(_times_columns, 1 / factors), limits.FOLD_ROUNDING)
        # A norm that is stored less one keeps few digits of a small weight.
        magnifier = float(np.clip(np.abs((after - shift) / after).max(), 1, 8)) if shift else 1.0
        for each in readers:
            self._change(each, partial(_times_columns, factors), magnifier * limits.FOLD_ROUNDING)

    def from_rows(self, role: str, expert: int | None) -> None:
        at = self._by_name[role, "weight", expert]
        reader = self._by_name.get((_READS_ROWS[role], "weight", expert))
        if reader is None:
            return
        converted = self._layer.pairs[at].converted
        inputs = self.wanted[reader].shape[1]
        factors = _row_factors(self.wanted[at], converted)
        factors[: max(0, len(factors) - inputs)] = 1  # a fused tensor's earlier pieces
        columns = self._by_input(1 / factors[-inputs:], inputs)
        if columns is None or not self._is_evident([reader], columns):
            return
        is_gated = len(factors) == 2 * inputs or (role.replace("up", "gate"), "weight", expert) in self._by_name
        self.is_certain &= is_gated or role.startswith("attn")
        doubt = limits.FOLD_ROUNDING + limits.CHANCE * noise_of(converted).relative / math.sqrt(converted.shape[1])
        self._change(at, partial(_times_rows, factors), doubt)
        self._change(reader, partial(_times_columns, columns), doubt)
        if (bias := self._by_name.get((role, "bias", expert))) is not None and self.wanted[bias].size == len(factors):
            self._change(bias, partial(_times_columns, factors), doubt)

    def _by_input(self, factors: Array, inputs: int) -> Array | None:
        """Returns a factor for each input of the reader. Several heads may read one head's values."""
        size = self._layer.head_size
        if len(factors) == inputs:
            return factors
        if not size or len(factors) % size or inputs % len(factors):
            return None
        return np.repeat(factors.reshape(-1, size), inputs // len(factors), axis=0).reshape(-1)

    def producers(self) -> list[tuple[str, int | None]]:
        return [(role, expert) for role, kind, expert in self._by_name if role in _READS_ROWS and kind == "weight"]


def _as_unfolded(meant: Array, found: Array, _values: Array, _rows: Array) -> Array:
    """The factors come from the norm, so it is right by definition wherever they could be taken."""
    return np.where(np.isclose(meant, found, rtol=1e-3, atol=1e-6), found, meant)


def _row_factors(wanted: Part, converted: Part) -> Array:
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
        for norm in _READS_NORM:
            unfolding.from_norm(norm)
        for role, expert in unfolding.producers():
            unfolding.from_rows(role, expert)
    folded = Folded(is_certain=unfolding.is_certain)
    for at, doubt in unfolding.doubts.items():
        pair = layer.pairs[at]
        folded.pairs[at] = replace(
            pair, source=unfolding.wanted[at], steps=(), cuts=pair.cuts + pair.steps, is_folded=True
        )
        folded.readings[at] = measure(unfolding.wanted[at], pair.converted, replace(layer.standard, doubt=doubt))
    return folded
