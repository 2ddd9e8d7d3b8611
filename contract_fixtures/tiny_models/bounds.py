"""How far an honest engine's logits may be from the reference's, and which lost tensors that would hide.

A bound comes from running the reference with the roundings that the subject declares. It never depends on an answer.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..formats.floats import FLOAT_TYPES
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import CODE
from ..spec.contract import AnyFormat
from ..stream import Stream
from ..suite.accuracy import Stages
from ..suite.steps import PlainRounding, grouping
from .architectures import WORDS, Slot
from .model import TinyModel
from .reference import Network, RoundingPlaces, logits

PROMPT = 24  # tokens: enough to reach every expert, and fewer than engines take for a prefill
# An engine rounds several times where the reference has one step.
_ROUNDINGS_IN_A_STEP = 6
# Over the error of the rounded runs. One token's error varies more than that of them all.
_MARGIN = 1.5
_MARGIN_OF_A_TOKEN = 2.0
_TOKENS_SAMPLED = 48  # a shorter prompt is run several times, with other roundings
_MOST_RUNS = 4
_FLOAT32 = 1e-4  # the least bound. Engines in float32 are off by up to a tenth of it, mostly in RoPE's angles.
# Below the least that was measured on any format. A test holds the models to them.
_LEAST_LOSS = 0.15
_LEAST_MINOR_LOSS = 0.05
_LEAST_LOSS_OF_A_SCALE = 0.02
_SCALE_ROUNDING = 1 / 32  # the most that a converter loses in a scale of few bits, such as a sub-scale of Q3_K
_CLEARLY_OUTSIDE = 1.1  # times a bound: the engine's own roundings may take a little off an error


@dataclass(frozen=True)
class Declared:
    """A subject's arithmetic."""

    stages: Stages = field(default_factory=Stages)
    x_format: AnyFormat | None = None
    cache_format: AnyFormat | None = None


class LogitError(NamedTuple):
    """The norm of a difference, over that of the right logits: for all tokens together, and for the worst one."""

    whole: float
    token: float

    def share_of(self, bound: "LogitError") -> float:
        return max(self.whole / bound.whole, self.token / bound.token)


def token_errors(found: Array, expected: Array) -> Array:
    """Returns each token's error, over the root mean square of the right rows' norms. That of NaN is infinite."""
    with np.errstate(all="ignore"):
        size = math.sqrt(np.square(expected, dtype=np.float64).sum() / len(expected))
        errors = np.linalg.norm(found.astype(np.float64) - expected, axis=1) / size
    return np.where(np.isfinite(errors), errors, np.inf)


def error_of(errors: Array) -> LogitError:
    return LogitError(math.hypot(*errors) / math.sqrt(len(errors)), float(errors.max()))


def _relative_error(precision: str) -> float:
    """Returns the root mean square of what one rounding to a float does, over the number's size."""
    return math.ldexp(0.21, -FLOAT_TYPES[precision].mantissa_bits)


class _Noise(RoundingPlaces):
    """Errors of the size that the declared roundings make, with random signs."""

    def __init__(self, declared: Declared, model: TinyModel, stream: Stream) -> None:
        stages = declared.stages
        self._declared = declared
        self._streams = (stream / str(index) for index in count())
        self._last: tuple[Array, Array] | None = None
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
        if self._last is None or x is not self._last[0]:  # q, k and v share their input, as do gate and up
            self._last = x, self._in_format(x, self._declared.x_format)
        return self._last[1]

    def cache(self, rows: Array) -> Array:
        return self._in_format(rows, self._declared.cache_format)

    def products(self, y: Array, terms: int) -> Array:
        """The errors of many weights, and of a running sum, add up to a share of a row's usual size."""
        share = math.hypot(self._of_weights, self._of_sums * math.sqrt(terms / 2))
        return np.asarray(y + share * np.sqrt(np.square(y).mean(axis=1, keepdims=True)) * self._signs(y))


def _of_converting(model: TinyModel) -> float:
    """Returns the share of a weight that a converter may lose, where each group holds only 0 and one other value."""
    format = model.format
    if not model.is_source or format.is_float:
        return 0.0
    codes = grouping(format, (format.standard_rows, format.unit))
    half_step = 1 / len(codes.ladder)
    if codes.has_offset:
        return min(half_step, _SCALE_ROUNDING)
    if isinstance(format, TensorFormat) and format.operands[CODE].is_integer:
        return half_step  # their quantizers may put the peak between two codes
    at_zero = float(np.abs(codes.ladder).min() / np.abs(codes.ladder).max())
    return max(at_zero, min(half_step, _SCALE_ROUNDING))


@dataclass(frozen=True, eq=False)
class Golden:
    """A model with a prompt, the right logits, and their bound."""

    model: TinyModel
    length: int
    declared: Declared
    changed: Network | None = None  # what is run in the model's place, to see whether an engine runs that

    def network(self) -> Network:
        """Returns it anew, since the cases that are kept must not keep their values."""
        return self.changed or self.model.network()

    @cached_property
    def tokens(self) -> Array:
        """A shorter prompt is the start of a longer one."""
        return np.resize(Stream("tiny/tokens").shuffled(WORDS)[:-1], self.length).astype(np.int32)

    @cached_property
    def expected(self) -> Array:
        return logits(self.network(), self.tokens)

    @cached_property
    def bound(self) -> LogitError:
        if self.declared == Declared() and not _of_converting(self.model):
            return LogitError(_FLOAT32, _FLOAT32)
        network = self.network()
        runs = min(_MOST_RUNS, math.ceil(_TOKENS_SAMPLED / self.length))
        noises = (_Noise(self.declared, self.model, Stream(f"tiny/noise/{run}")) for run in range(runs))
        errors = [token_errors(logits(network, self.tokens, noise), self.expected) for noise in noises]
        error = error_of(np.concatenate(errors))
        margin = _MARGIN if self.length >= PROMPT else _MARGIN_OF_A_TOKEN
        return LogitError(max(_FLOAT32, margin * error.whole), max(_FLOAT32, _MARGIN_OF_A_TOKEN * error.token))

    def error(self, found: Array) -> LogitError:
        return error_of(token_errors(found, self.expected))

    def share(self, found: Array) -> float:
        """Returns how much of the bound these logits use. Above 1 they are wrong."""
        return self.error(found).share_of(self.bound)

    def loss(self, slot: Slot) -> LogitError:
        """Returns what the start of the prompt loses with a tensor or a calibrated scale."""
        found = logits(_without(self.network(), slot), self.tokens[:PROMPT])
        return error_of(token_errors(found, self.expected[:PROMPT]))

    def hides(self, slot: Slot) -> bool:
        """Returns whether the tensor could be lost within the bound."""
        if self.bound.whole * _CLEARLY_OUTSIDE <= least_loss(slot):
            return False
        loss = self.loss(slot)
        is_used = loss.whole > _FLOAT32 or self.length >= PROMPT  # a few tokens claim nothing of what they do not use
        return is_used and loss.share_of(self.bound) < _CLEARLY_OUTSIDE

    def closer_looks(self) -> tuple[list["Golden"], list[Slot]]:
        """Returns what else must be asked before a pass, and the tensors that could be lost even then.

        A tensor that the bound hides gets a model with only its branch, or its expert, in which less is rounded.
        """
        model = self.model
        tensors = (slot for slot in model.shapes if slot.kind not in ("gate", "up"))  # which are lost with `down`
        scales = (slot for slot in model.limits if not slot.expert)
        looks: dict[TinyModel, Golden] = {}
        hidden = []
        for slot in filter(self.hides, (*tensors, *scales)):
            alone = model.with_only(slot.branch, None if slot.scale_of else slot.expert)
            if looks.setdefault(alone, replace(self, model=alone)).hides(slot):
                hidden.append(slot)
        return list(looks.values()), hidden


def least_loss(slot: Slot) -> float:
    """Returns an error that the loss of this tensor is known to exceed, so that a smaller bound needs no trial."""
    if slot.scale_of:
        return _LEAST_LOSS_OF_A_SCALE
    is_minor = slot.expert is not None or slot.kind == "router" or slot.kind.endswith("_bias")
    return _LEAST_MINOR_LOSS if is_minor else _LEAST_LOSS


def _without(network: Network, slot: Slot) -> Network:
    """Returns the network with zeros for a tensor. A scale is lost for all the experts, which are loaded together."""
    if slot.scale_of:
        kept = {other: limit for other, limit in network.limits.items() if other._replace(expert=slot.expert) != slot}
        return replace(network, limits=kept)
    return replace(network, values={**network.values, slot: np.zeros_like(network.values[slot])})
