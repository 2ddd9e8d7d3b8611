"""How far an honest engine's logits may be from the reference's, and which lost tensors that would hide.

A bound comes from running the reference with the roundings that the subject declares. It never depends on an answer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..formats.floats import FLOAT_TYPES
from ..spec.contract import AnyFormat
from ..stream import Stream
from ..suite.accuracy import Stages
from ..suite.steps import PlainRounding, grouping
from .architectures import WORDS, Slot
from .model import Model
from .reference import Network, Rounding, logits

PROMPT = 24  # tokens: enough to reach every expert, and fewer than engines take for a prefill
# An engine rounds several times where the reference has one step.
_ROUNDINGS_IN_A_STEP = 6
# Over the error of the rounded runs. One token's error varies more than that of them all.
_MARGIN = 1.5
_MARGIN_OF_A_TOKEN = 2.0
_TOKENS_SAMPLED = 48  # a shorter prompt is run several times, with other roundings
_MOST_RUNS = 4
_FLOAT32 = 1e-4  # the least bound. Engines in float32 are off by up to a tenth of it, mostly in RoPE's angles.
# The loss of any one tensor moves a prompt's logits by more than this, so a smaller bound needs no trial.
SURELY_SEEN = 0.1
_CLEARLY_OUTSIDE = 1.1  # times a bound: the engine's own roundings may take a little off an error


@dataclass(frozen=True)
class Declared:
    """A subject's arithmetic."""

    stages: Stages = field(default_factory=Stages)
    x_format: AnyFormat | None = None
    cache_format: AnyFormat | None = None


class Error(NamedTuple):
    """The norm of a difference, over that of the right logits: for all tokens together, and for the worst one."""

    whole: float
    token: float

    def share_of(self, bound: "Error") -> float:
        return max(self.whole / bound.whole, self.token / bound.token)


def token_errors(found: Array, expected: Array) -> Array:
    """Returns each token's error, over the root mean square of the right rows' norms. That of NaN is infinite."""
    with np.errstate(all="ignore"):
        size = math.sqrt(np.square(expected, dtype=np.float64).sum() / len(expected))
        errors = np.linalg.norm(found.astype(np.float64) - expected, axis=1) / size
    return np.where(np.isfinite(errors), errors, np.inf)


def error_of(errors: Array) -> Error:
    return Error(math.hypot(*errors) / math.sqrt(len(errors)), float(errors.max()))


def _relative_error(precision: str) -> float:
    """Returns the root mean square of what one rounding to a float does, over the number's size."""
    return math.ldexp(0.21, -FLOAT_TYPES[precision].mantissa_bits)


class _Noise(Rounding):
    """Errors of the size that the declared roundings make, with random signs."""

    def __init__(self, declared: Declared, model: Model, stream: Stream) -> None:
        stages = declared.stages
        self._declared = declared
        self._streams = (stream / str(index) for index in count())
        several = math.sqrt(_ROUNDINGS_IN_A_STEP)
        self._of_steps = several * max(map(_relative_error, (stages.activations, stages.output)))
        self._of_weights = math.hypot(several * _relative_error(stages.weights), _of_converting(model))
        self._of_sums = _relative_error(stages.accumulator or "f32")

    def _signs(self, like: Array) -> Array:
        bits = np.unpackbits(next(self._streams).words(-(-like.size // 8)), count=like.size)
        return bits.reshape(like.shape) * np.float32(2) - 1

    def _in_format(self, rows: Array, format: AnyFormat | None) -> Array:
        if format is None:
            return rows
        if format.is_float:
            return rows * (1 + _relative_error(format.scale_type.name) * self._signs(rows))
        errors = PlainRounding(grouping(format, (len(rows), rows.shape[1]), finest=True), rows).errors
        return rows + errors.astype(np.float32) * self._signs(rows)

    def step(self, numbers: Array) -> Array:
        return numbers * (1 + self._of_steps * self._signs(numbers))

    def inputs(self, x: Array) -> Array:
        return self._in_format(x, self._declared.x_format)

    def cache(self, rows: Array) -> Array:
        return self._in_format(rows, self._declared.cache_format)

    def products(self, y: Array, terms: int) -> Array:
        """The errors of many weights, and of a running sum, add up to a share of a row's usual size."""
        share = math.hypot(self._of_weights, self._of_sums * math.sqrt(terms / 2))
        return np.asarray(y + share * np.sqrt(np.square(y).mean(axis=1, keepdims=True)) * self._signs(y))


def _of_converting(model: Model) -> float:
    """Returns the share of a weight that a converter may lose: half a step of codes that span both signs."""
    if not model.is_source or model.format.is_float:
        return 0.0
    return 1 / len(grouping(model.format, (model.format.standard_rows, model.format.unit)).ladder)


@dataclass(frozen=True, eq=False)
class Golden:
    """A model with a prompt, the right logits, and their bound."""

    model: Model
    length: int
    declared: Declared

    @cached_property
    def tokens(self) -> Array:
        """A shorter prompt is the start of a longer one."""
        return np.resize(Stream("tiny/tokens").shuffled(WORDS)[:-1], self.length).astype(np.int32)

    @cached_property
    def expected(self) -> Array:
        return logits(self.model.network(), self.tokens)

    @cached_property
    def bound(self) -> Error:
        if self.declared == Declared() and not _of_converting(self.model):
            return Error(_FLOAT32, _FLOAT32)
        network = self.model.network()
        runs = min(_MOST_RUNS, math.ceil(_TOKENS_SAMPLED / self.length))
        noises = (_Noise(self.declared, self.model, Stream(f"tiny/noise/{run}")) for run in range(runs))
        errors = [token_errors(logits(network, self.tokens, noise), self.expected) for noise in noises]
        error = error_of(np.concatenate(errors))
        margin = _MARGIN if self.length >= PROMPT else _MARGIN_OF_A_TOKEN
        return Error(max(_FLOAT32, margin * error.whole), max(_FLOAT32, _MARGIN_OF_A_TOKEN * error.token))

    def error(self, found: Array) -> Error:
        return error_of(token_errors(found, self.expected))

    def share(self, found: Array) -> float:
        """Returns how much of the bound these logits use. Above 1 they are wrong."""
        return self.error(found).share_of(self.bound)

    def losses(self) -> Iterator[tuple[Slot, Error]]:
        """Returns what the start of the prompt loses with each tensor, and with each calibrated scale."""
        network = self.model.network()
        for slot, changed in _without_each(network):
            yield slot, error_of(token_errors(logits(changed, self.tokens[:PROMPT]), self.expected[:PROMPT]))

    @cached_property
    def hidden(self) -> list[Slot]:
        """The tensors that could be lost within the bound. A few tokens do not use every tensor, and claim nothing of those."""
        is_calibrated = self.model.has_input_scales or self.model.has_cache_scales
        if not is_calibrated and self.bound.whole * _CLEARLY_OUTSIDE < SURELY_SEEN:
            return []
        used = ((slot, error) for slot, error in self.losses() if error.whole > _FLOAT32 or self.length >= PROMPT)
        return [slot for slot, error in used if error.share_of(self.bound) < _CLEARLY_OUTSIDE]

    def closer_looks(self) -> list["Golden"]:
        """Returns the same with one branch at a time, for each that has a hidden tensor. Less is rounded there."""
        branches = dict.fromkeys(slot.branch for slot in self.hidden)
        return [replace(self, model=self.model.with_only(branch)) for branch in branches]


def _without_each(network: Network) -> Iterator[tuple[Slot, Network]]:
    for slot, values in network.values.items():
        if slot.kind not in ("gate", "up"):  # whose loss is the same as that of `down`
            yield slot, replace(network, values={**network.values, slot: np.zeros_like(values)})
    for slot in network.input_limits.keys() & network.values.keys():
        yield slot, replace(network, input_limits={**network.input_limits, slot: math.inf})
    for slot in network.cache_limits.keys() & network.values.keys():
        yield slot, replace(network, cache_limits={**network.cache_limits, slot: math.inf})
