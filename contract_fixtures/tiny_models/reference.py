"""The one forward pass, in float32, for every architecture."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .architectures import ATTENTION, CACHE, INPUTS, Architecture, Branch, Slot


@dataclass(frozen=True, eq=False)
class Network:
    architecture: Architecture
    values: Mapping[Slot, Array]
    branches: tuple[Branch, ...]
    turns_neighbours: bool  # in RoPE, and not the two halves of a head
    limits: Mapping[Slot, float]  # the size to which each calibrated scale clips


class RoundingPlaces:
    """The places at which an engine may round. This one leaves every number as it is."""

    def step(self, numbers: Array) -> Array:
        return numbers

    def inputs(self, x: Array) -> Array:
        return x

    def products(self, y: Array, terms: int) -> Array:
        return y

    def cache(self, rows: Array) -> Array:
        return rows


def logits(network: Network, tokens: Array, rounding: RoundingPlaces | None = None) -> Array:
    """Returns float32 `[len(tokens), words]`."""
    with np.errstate(all="ignore"):  # the diagnosis runs networks that overflow
        return _Pass(network, rounding or RoundingPlaces()).logits(tokens)


@dataclass(frozen=True)
class _Pass:
    network: Network
    rounding: RoundingPlaces

    def logits(self, tokens: Array) -> Array:
        values = self.network.values
        state = self.rounding.products(values[Slot("embedding")][tokens], 1)
        for layer, name in self.network.branches:
            branch = self._attention if name == ATTENTION else self._feed_forward
            state = self.rounding.step(state + branch(state, layer))
        head = Slot("head") if Slot("head") in values else Slot("embedding")
        return self._linear(self._norm(state, Slot("norm")), head)

    def _norm(self, x: Array, slot: Slot) -> Array:
        if slot not in self.network.values:
            return x
        size = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + self.network.architecture.epsilon)
        return self.rounding.step(x / size * self.network.values[slot])

    def _linear(self, x: Array, slot: Slot) -> Array:
        x = self.rounding.inputs(_clipped(x, self.network.limits.get(slot._replace(scale_of=INPUTS))))
        # BLAS is faster with the tall matrix on the left.
        y = self.rounding.products(np.ascontiguousarray((self.network.values[slot] @ x.T).T), x.shape[1])
        return self.rounding.step(y + self.network.values.get(Slot(f"{slot.kind}_bias", slot.layer), 0))

    def _heads(self, x: Array, slot: Slot) -> Array:
        """Returns `[tokens, heads, head size]`: queries, or keys or values as they come out of the cache."""
        heads = self._linear(x, slot).reshape(len(x), -1, self.network.architecture.head_size)
        if slot.kind != "v":
            heads = self._turned(self._norm(heads, Slot(f"{slot.kind}_norm", slot.layer)))
        if slot.kind == "q":
            return heads
        rows = _clipped(heads.reshape(len(x), -1), self.network.limits.get(slot._replace(scale_of=CACHE)))
        return self.rounding.cache(rows).reshape(heads.shape)

    def _turned(self, heads: Array) -> Array:
        half = heads.shape[-1] // 2
        angles = np.arange(len(heads))[:, None, None] * self.network.architecture.rope_base ** (-np.arange(half) / half)
        cos = np.cos(angles).astype(np.float32)
        sin = np.sin(angles).astype(np.float32)
        first = slice(0, None, 2) if self.network.turns_neighbours else slice(half)
        second = slice(1, None, 2) if self.network.turns_neighbours else slice(half, None)
        turned = np.empty_like(heads)
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return self.rounding.step(turned)

    def _attention(self, state: Array, layer: int) -> Array:
        x = self._norm(state, Slot("attention_norm", layer))
        q, k, v = (self._heads(x, Slot(kind, layer)).swapaxes(0, 1) for kind in "qkv")
        grouped = q.reshape(len(k), -1, *q.shape[1:])
        scores = self.rounding.step(grouped @ k[:, None].swapaxes(-1, -2) * q.shape[-1] ** -0.5)
        shares = _softmax(np.where(np.tri(len(x), dtype=bool), scores, -np.inf))
        mixed = (shares @ v[:, None]).reshape(q.shape).swapaxes(0, 1).reshape(len(x), -1)
        return self._linear(self.rounding.step(mixed), Slot("o", layer))

    def _feed_forward(self, state: Array, layer: int) -> Array:
        architecture = self.network.architecture
        x = self._norm(state, Slot("feed_forward_norm", layer))
        if not architecture.experts:
            return self._gated(x, layer, None)
        shares = _softmax(self._linear(x, Slot("router", layer)))
        ranks = np.argsort(np.argsort(-shares, axis=1, kind="stable"), axis=1)
        shares = np.where(ranks < architecture.experts_used, shares, 0)
        if architecture.normalizes_choices:
            shares /= shares.sum(axis=1, keepdims=True)
        total = np.zeros_like(state)
        for expert in np.flatnonzero(shares.any(axis=0)):
            rows = np.flatnonzero(shares[:, expert])
            total[rows] += shares[rows, expert, None] * self._gated(x[rows], layer, int(expert))
        return total

    def _gated(self, x: Array, layer: int, expert: int | None) -> Array:
        gate = self._linear(x, Slot("gate", layer, expert))
        up = self._linear(x, Slot("up", layer, expert))
        return self._linear(self.rounding.step(gate / (1 + np.exp(-gate)) * up), Slot("down", layer, expert))


def _clipped(numbers: Array, limit: float | None) -> Array:
    return numbers if limit is None else numbers.clip(-limit, limit)


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
