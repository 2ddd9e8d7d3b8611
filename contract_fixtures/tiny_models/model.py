"""A tiny model: what it is made of, and the tensors that follow from that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache

import numpy as np

from ..arrays import Array
from ..formats.blocks.format import BlockFormat
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.operands import OUTER_DIVISOR
from ..spec.contract import AnyFormat, Contract
from ..stream import Stream
from ..weight import PackedWeight
from . import weights
from .architectures import (
    BRANCHES,
    CACHE,
    INPUTS,
    KINDS,
    LAST_OF_A_BRANCH,
    NORMS,
    PROJECTIONS,
    UNIT,
    Architecture,
    Branch,
    Slot,
    shapes,
)
from .methods import FLOATS, CheckpointMethod, method_of
from .reference import Network

# Layers and experts differ in size, so that one's scale does not serve for another.
_SIZES = (0.9, 1.1, 1.25, 0.8)
_EXPERT_GAIN = 1.5  # makes up for the mean that is taken of the chosen ones
# Powers of two, so that an engine can bring fused tensors to one scale without rounding.
_OWN_SCALES = {"q": 2.0, "k": 0.5, "gate": 2.0, "up": 0.5}
# The largest input of a matrix, or key or value, that a calibrated scale allows. About a third are larger, so an
# engine that ignores the scale gives other logits.
_INPUT_LIMITS = {"q": 0.75, "k": 0.75, "v": 0.75, "o": 0.375, "gate": 0.625, "up": 0.625, "down": 0.25}
_FOR_CLIPPING = 1.75  # gives a matrix the results that it would have with its inputs whole
_CACHE_LIMITS = {"k": 1.0, "v": 0.625}
# A word's embedding is set in this share of the channels of its first expert, of its second, and of the others. The
# router reads those channels, so no rounding can change a choice.
_ROUTED_SHARES = (0.9, 0.75, 0.0, 0.0)
_ROUTER_GAIN = 2.0**-8  # low enough that the chosen experts' shares are far from adding up to 1
_SOURCE_SHARE = 0.25  # of a converter's weights that are not 0
_KEPT_TENSORS = 64  # all those of the largest model


class StandIn(Enum):
    FLOATS = auto()
    UNIFORM = auto()
    NARROWED = auto()
    NANS = auto()


_FILLINGS: dict[StandIn, Callable[[Array], Array]] = {
    StandIn.FLOATS: np.asarray,
    StandIn.UNIFORM: lambda values: weights.in_any_float(np.full_like(values, np.abs(values).max() / 4)),
    StandIn.NARROWED: lambda values: np.where(np.arange(values.shape[-1]) < values.shape[-1] // 2, values, 0),
    StandIn.NANS: lambda values: np.full_like(values, np.nan),
}


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """One tensor: packed, or floats."""

    content: PackedWeight | Array

    @cached_property
    def values(self) -> Array:
        return self.content.decode() if isinstance(self.content, PackedWeight) else self.content


@dataclass(frozen=True)
class TinyModel:
    """Its bytes follow from these fields."""

    contract: Contract
    format: AnyFormat
    architecture: Architecture
    is_source: bool = False  # a folder of floats, which the subject converts to the format
    x_format: AnyFormat | None = None  # of activations, where a config can ask for one
    is_tied: bool = False
    files: int = 1
    partner: AnyFormat | None = None  # the format of the last layer
    has_own_scales: bool = False
    has_input_scales: bool = False
    has_cache_scales: bool = False
    unpacked: frozenset[Slot] = frozenset()
    # To rule tensors out: those that are zero, and those of floats that hold something else.
    blank: frozenset[Slot] = frozenset()
    stand_ins: frozenset[tuple[Slot, StandIn]] = frozenset()

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.format, BlockFormat) and not self.is_source

    @property
    def plain(self) -> "TinyModel":
        """The same with nothing particular about it."""
        return TinyModel(self.contract, self.format, self.architecture, self.is_source, self.x_format)

    @cached_property
    def method(self) -> CheckpointMethod:
        return FLOATS if self.is_source else method_of(self.format)

    @cached_property
    def shapes(self) -> dict[Slot, tuple[int, ...]]:
        return {
            slot: shape for slot, shape in shapes(self.architecture).items() if slot.kind != "head" or not self.is_tied
        }

    @property
    def branches(self) -> tuple[Branch, ...]:
        """Those that add something."""
        live = {slot.branch for slot in self.shapes if slot.kind in LAST_OF_A_BRANCH and slot not in self.blank}
        return tuple(branch for branch in BRANCHES if branch in live)

    def with_only(self, branch: Branch | None, expert: int | None = None) -> "TinyModel":
        """Returns the model in which no other branch, and no other expert if one is given, adds anything."""
        last = (slot for slot in self.shapes if slot.kind in LAST_OF_A_BRANCH)
        others = {slot for slot in last if slot.branch != branch or expert not in (None, slot.expert)}
        return replace(self, blank=self.blank | others)

    def name_of(self, slot: Slot) -> str:
        """Returns the tensor's name in the files, and its place in a stack of experts."""
        if slot.scale_of == CACHE:
            return f"model.layers.{slot.layer}.{self.method.cache_scales[slot.kind]}"
        if slot.scale_of == INPUTS:
            divides = isinstance(self.format, TensorFormat) and OUTER_DIVISOR in self.format.operands
            return slot.name.removesuffix("weight") + ("input_global_scale" if divides else "input_scale")
        name = slot.gguf_name if self.is_gguf else self.method.name_of(slot)
        is_stacked = slot.expert is not None and name != slot.name
        return f"{name}[{slot.expert}]" if is_stacked else name

    def format_of(self, slot: Slot) -> AnyFormat | None:
        """Returns None for a tensor that is stored as floats."""
        ends = ("head",) if self.architecture.experts else ("embedding", "head")
        is_packed = slot.kind in PROJECTIONS or (slot.kind in ends and self.method.packs_ends)
        if self.is_source or not is_packed or slot in self.unpacked:
            return None
        # As in Q4_K_M, one of the tensors that an engine may fuse has the other format.
        is_other = slot.layer == BRANCHES[-1].layer or (self.is_gguf and slot.kind == "v")
        return self.partner if self.partner and is_other else self.format

    def stored(self, slot: Slot) -> ModelTensor:
        tensor = _tensor(self.contract, *self._recipe(slot))
        content = tensor.content
        if isinstance(content, PackedWeight):
            if slot not in self.blank:
                return tensor
            arrays = self.contract.format(content.format).blank(content.arrays, content.shape)
            return ModelTensor(
                PackedWeight(content.format, content.layout, content.shape, arrays, contract=self.contract)
            )
        if slot in self.blank:
            return ModelTensor(np.zeros_like(content))
        stand_in = dict(self.stand_ins).get(slot)
        return ModelTensor(_FILLINGS[stand_in](content)) if stand_in else tensor

    def _recipe(self, slot: Slot) -> tuple[Slot, tuple[int, ...], float, AnyFormat | None, int, int]:
        shape = self.shapes[slot]
        size = KINDS[slot.kind].gain
        if slot.kind in PROJECTIONS:
            own_size = _SIZES[((slot.layer or 0) + (slot.expert or 0)) % len(_SIZES)]
            size *= 1 / own_size**2 if slot.kind == "down" else own_size
            size *= _EXPERT_GAIN if slot.kind == "down" and slot.expert is not None else 1
            size *= _OWN_SCALES.get(slot.kind, 1) if self.has_own_scales else 1
            size *= _FOR_CLIPPING if self.has_input_scales else 1
        if slot.kind in (*PROJECTIONS, "head"):
            size /= math.sqrt(shape[1])
        run = math.gcd(self.format.unit, shape[-1]) if self.is_source and not self.format.is_float else 0
        experts = self.architecture.experts if slot.kind == "embedding" else 0
        return slot, shape, size, self.format_of(slot), run, experts

    @property
    def limits(self) -> dict[Slot, float]:
        """The size to which each calibrated scale clips."""
        limits = {}
        for slot in self.shapes:
            if self.has_input_scales and slot.kind in _INPUT_LIMITS and self.format_of(slot):
                limits[slot._replace(scale_of=INPUTS)] = _INPUT_LIMITS[slot.kind]
            if self.has_cache_scales and slot.kind in _CACHE_LIMITS:
                limits[slot._replace(scale_of=CACHE)] = _CACHE_LIMITS[slot.kind]
        return limits

    def network(self) -> Network:
        """Returns what the reference needs of it."""
        live = (None, *self.branches)
        values = {slot: self.stored(slot).values for slot in self.shapes if slot.branch in live}
        limits = {slot: limit for slot, limit in self.limits.items() if slot.branch in live}
        turns_neighbours = self.is_gguf and self.architecture.is_permuted_in_gguf
        return Network(self.architecture, values, self.branches, turns_neighbours, limits)


def fitted(architecture: Architecture, format: AnyFormat) -> Architecture:
    """Returns the architecture, widened if that is needed for rows of three groups."""
    is_flat = isinstance(format, TensorFormat) and format.is_flat
    times = 1 if is_flat else math.lcm(UNIT, format.unit) // UNIT
    sizes = {name: times * getattr(architecture, name) for name in ("hidden", "inner", "heads")}
    return replace(architecture, **sizes)


@lru_cache(maxsize=_KEPT_TENSORS)
def _tensor(
    contract: Contract,
    slot: Slot,
    shape: tuple[int, ...],
    size: float,
    format: AnyFormat | None,
    run: int,
    experts: int,
) -> ModelTensor:
    """`run` is that of a converter's scales. `experts` are those that an embedding chooses from."""
    stream = Stream(f"{format.name if format else 'float'}/tiny/{slot.name}/{'x'.join(map(str, shape))}")
    if slot.kind in NORMS:  # with both signs, so that no other vector comes near
        return ModelTensor(weights.in_any_float(size * weights.spread(shape[0], stream, signed=True)))
    if slot.kind == "router":
        norm = _tensor(contract, Slot("feed_forward_norm", slot.layer), shape[1:], 1.0, None, 0, 0).values
        owners = (np.arange(shape[1]) + (slot.layer or 0)) % shape[0]
        reads = (owners == np.arange(shape[0])[:, None]) - 1 / shape[0]
        return ModelTensor(weights.in_any_float(_ROUTER_GAIN * reads / norm))
    if experts:
        ranks = np.stack([(stream / str(word)).shuffled(experts) for word in range(shape[0])])
        shares = np.array(_ROUTED_SHARES)[ranks[:, np.arange(shape[1]) % experts]]
        return ModelTensor(weights.two_levels(shares, shape[1], size, stream, signed=False))
    if format:
        out, in_ = shape
        arrays = weights.packed(format, (out, in_), size, stream)
        return ModelTensor(PackedWeight(format.name, format.canonical_layout, (out, in_), arrays, contract=contract))
    if run and len(shape) == 2:
        return ModelTensor(weights.two_levels(np.broadcast_to(_SOURCE_SHARE, shape), run, size, stream, signed=True))
    return ModelTensor(weights.floats(shape, size, stream))
