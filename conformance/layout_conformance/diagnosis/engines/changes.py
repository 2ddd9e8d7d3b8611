"""What engines are known to do to a model. Each function returns the changes of one fault that a part could have."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import combinations, permutations
from typing import Any

import numpy as np

from contract_fixtures import PackedWeight
from contract_fixtures.arrays import Array
from contract_fixtures.formats.layout import ROW_MAJOR
from contract_fixtures.formats.tensors.format import TensorFormat
from contract_fixtures.formats.tensors.operands import OUTER_DIVISOR, OUTER_SCALE, SCALE
from contract_fixtures.tiny_models.architectures import CACHE, FUSED, NORMS, PROJECTIONS, Slot
from contract_fixtures.tiny_models.methods import whole_tensor_scales
from contract_fixtures.tiny_models.reference import Network, logits

from .isolating import WrongPart

# The kinds that engines treat together.
_TOGETHER = (
    *FUSED,
    ("q", "k"),
    ("k", "v"),
    ("q", "k", "q_bias", "k_bias"),
    ("q_bias", "k_bias", "v_bias"),
    ("q_norm", "k_norm"),
    ("embedding", "head"),
    NORMS,
    PROJECTIONS,
)
# By setting: its key in a config, that in GGUF, and what engines take without it.
_DEFAULTS: dict[str, tuple[str, str, tuple[float, ...]]] = {
    "epsilon": ("rms_norm_eps", "attention.layer_norm_rms_epsilon", (1e-5,)),
    "rope_base": ("rope_theta", "rope.freq_base", (1e4, 5e5, 1e6)),
    "normalizes_choices": ("norm_topk_prob", "norm_topk_prob", (False,)),
    "experts_used": ("num_experts_per_tok", "expert_used_count", (1, 4)),
}
_FACTOR_STEPS = 6  # of the secant method


@dataclass(frozen=True, eq=False)
class KnownChange:
    fault: str
    words: str  # they read on from the subject's name, with {} for the tensors
    slots: tuple[Slot, ...]
    values: Mapping[Slot, Array] = field(default_factory=dict)
    limits: Mapping[Slot, float] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def applied(self, network: Network) -> Network:
        return replace(
            network,
            architecture=replace(network.architecture, **self.settings),
            values={**network.values, **self.values},
            limits={**network.limits, **self.limits},
        )


def _groups(slots: list[Slot]) -> list[tuple[Slot, ...]]:
    """Returns each tensor alone, each kind in all the experts, and the kinds that go together."""
    groups: list[tuple[Slot, ...]] = [(slot,) for slot in slots]
    for kinds in (*((slot.kind,) for slot in slots), *_TOGETHER):
        groups.append(tuple(slot for slot in slots if slot.kind in kinds))
    return list(dict.fromkeys(filter(None, groups)))


def _each(fault: str, words: str, slots: list[Slot], changed: Callable[[Slot], Array]) -> Iterator[KnownChange]:
    remembered = cache(changed)
    return (KnownChange(fault, words, group, {slot: remembered(slot) for slot in group}) for group in _groups(slots))


def _of_values(
    part: WrongPart, fault: str, words: str, slots: list[Slot], change: Callable[[Array], Array]
) -> Iterator[KnownChange]:
    return _each(fault, words, slots, lambda slot: change(part.model.stored(slot).values))


def _packed(part: WrongPart) -> dict[Slot, PackedWeight]:
    contents = {slot: part.model.stored(slot).content for slot in part.slots}
    return {slot: content for slot, content in contents.items() if isinstance(content, PackedWeight)}


def settings(part: WrongPart) -> Iterator[KnownChange]:
    model = part.model
    for name, (key, gguf_key, defaults) in _DEFAULTS.items():
        own = getattr(model.architecture, name)
        for default in defaults:
            words = f"takes {default} for `{gguf_key if model.is_gguf else key}`, where this model has {own}"
            yield KnownChange("ignored-setting", words, (), settings={name: default})


def missing(part: WrongPart) -> Iterator[KnownChange]:
    yield from _of_values(part, "missing-tensor", "has zeros in place of {}", part.slots, np.zeros_like)
    norms = [slot for slot in part.slots if slot.kind in NORMS]
    yield from _of_values(part, "missing-tensor", "has ones in place of {}", norms, np.ones_like)


def norm_offsets(part: WrongPart) -> Iterator[KnownChange]:
    norms = [slot for slot in part.slots if slot.kind in NORMS]
    for offset, words in ((1, "adds 1 to {}"), (-1, "takes 1 from {}")):
        yield from _of_values(part, "norm-offset", words, norms, partial(np.add, np.float32(offset)))


def rope_orders(part: WrongPart) -> Iterator[KnownChange]:
    half = part.model.architecture.head_size // 2
    slots = [slot for slot in part.slots if slot.kind.partition("_")[0] in ("q", "k")]

    def permuted(sizes: tuple[int, int], rows: Array) -> Array:
        return rows.reshape(-1, *sizes, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    orders = {(2, half): "interleaves the two halves of", (half, 2): "separates the even and the odd rows of"}
    for sizes, verb in orders.items():
        words = f"pairs the wrong rows in RoPE, as if it {verb} each head of {{}}"
        yield from _of_values(part, "rope-order", words, slots, partial(permuted, sizes))
        values = {slot: permuted(sizes, part.model.stored(slot).values) for slot in slots}
        yield KnownChange("rope-order", words, tuple(slots), values)


def layouts(part: WrongPart) -> Iterator[KnownChange]:
    weights = _packed(part)
    contract = part.model.contract

    def read_as(layout: str, slot: Slot) -> Array:
        return replace(weights[slot], layout=layout).decode()

    def moved_to(layout: str, slot: Slot) -> Array:
        return replace(weights[slot].to_layout(layout), layout=ROW_MAJOR).decode()

    for name, layout in contract.layouts.items():
        slots = [slot for slot, it in weights.items() if layout.fits(contract.format(it.format), it.shape)]
        if name != ROW_MAJOR:
            unmoved = f"reads {{}} as {name}, but never moves the blocks from the file's order"
            yield from _each("wrong-layout", unmoved, slots, partial(read_as, name))
            twice = f"moves the blocks of {{}} to {name} once more than its kernel expects"
            yield from _each("permuted-twice", twice, slots, partial(moved_to, name))
    matrices = [slot for slot in part.slots if len(part.model.shapes[slot]) == 2]
    for words, swapped in {
        "takes the values of {} for [in, out]": lambda rows: rows.reshape(rows.shape[::-1]).T,
        "transposes {} and keeps its shape": lambda rows: rows.T.reshape(rows.shape),
    }.items():
        yield from _of_values(part, "orientation", words, matrices, swapped)


def exchanges(part: WrongPart) -> Iterator[KnownChange]:
    model = part.model
    for first, second in (pair for kinds in FUSED for pair in combinations(kinds, 2)):
        pairs = {slot: slot._replace(kind=second) for slot in part.slots if slot.kind == first}
        for group in _groups([slot for slot in pairs if model.shapes[slot] == model.shapes[pairs[slot]]]):
            sources = {one: other for slot in group for one, other in permutations((slot, pairs[slot]))}
            values = {slot: model.stored(source).values for slot, source in sources.items()}
            yield KnownChange("part-order", "exchanges {}", tuple(sources), values)


def other_tensors(part: WrongPart) -> Iterator[KnownChange]:
    model = part.model
    for slot in model.shapes if len(model.branches) > 1 else part.slots:
        for source, shape in model.shapes.items():
            is_near = sum(own != other for own, other in zip(slot, source, strict=True)) == 1
            if is_near and shape == model.shapes[slot] and source not in model.blank:
                words = f"uses `{model.name_of(source)}` in place of {{}}"
                yield KnownChange("wrong-tensor", words, (slot,), {slot: model.stored(source).values})
    later = [slot for slot in part.slots if slot.expert]
    yield from _each(
        "wrong-expert",
        "uses the first expert in place of {}",
        later,
        lambda it: model.stored(it._replace(expert=0)).values,
    )


def missing_scales(part: WrongPart) -> Iterator[KnownChange]:
    model = part.model
    weights = _packed(part)

    def unscaled(names: tuple[str, ...], slot: Slot) -> Array:
        format = model.format_of(slot)
        assert isinstance(format, TensorFormat)
        grids = format.unpack(weights[slot].arrays, weights[slot].shape)
        ones = {it: format.operands[it].patterns(np.ones(grids[it].shape)) for it in names if it in format.operands}
        return grids.with_patterns(ones).decode()

    if isinstance(model.format, TensorFormat):
        outer = (OUTER_SCALE, OUTER_DIVISOR)
        yield from _each("missing-scale", "applies no scale to {}", list(weights), partial(unscaled, (SCALE, *outer)))
        if model.format.operands.keys() & outer:
            yield from _each(
                "missing-scale", "leaves out the global scale of {}", list(weights), partial(unscaled, outer)
            )
    limits = {slot: limit for slot, limit in model.limits.items() if slot.branch in model.branches}
    for group in _groups(list(limits)):
        yield KnownChange("missing-scale", "does not apply {}", group, limits=dict.fromkeys(group, np.inf))
    cached = [slot for slot in limits if slot.scale_of == CACHE]
    for slot, source in zip(cached, reversed(cached), strict=True):
        words = f"uses `{model.name_of(source)}` in place of {{}}"
        yield KnownChange("shared-scale", words, (slot,), limits={slot: limits[source]})


def shared_scales(part: WrongPart) -> Iterator[KnownChange]:
    weights = _packed(part)
    names = whole_tensor_scales(part.model.format)
    choices = {
        f"of `{kind}`": {it: it._replace(kind=kind) for it in weights if it.kind in kinds}
        for kinds in FUSED
        for kind in kinds
    }
    choices["of the first expert"] = {slot: slot._replace(expert=0) for slot in weights if slot.expert}

    def with_scale_of(sources: Mapping[Slot, Slot], slot: Slot) -> Array:
        own = weights[slot]
        arrays = {**own.arrays, **{name: weights[sources[slot]].arrays[name] for name in names}}
        return PackedWeight(own.format, own.layout, own.shape, arrays, contract=own.contract).decode()

    for whose, sources in choices.items() if names and not part.model.partner else ():
        slots = [slot for slot, source in sources.items() if source != slot and source in weights]
        words = f"applies the scale {whose} to {{}}"
        yield from _each("shared-scale", words, slots, partial(with_scale_of, sources))
        yield KnownChange("shared-scale", words, tuple(slots), {slot: with_scale_of(sources, slot) for slot in slots})


def factors(part: WrongPart) -> Iterator[KnownChange]:
    golden = part.answer.golden
    network = part.model.network()

    def scaled(group: tuple[Slot, ...], factor: float) -> KnownChange:
        values = {slot: network.values[slot] * np.float32(factor) for slot in group}
        return KnownChange("constant-factor", f"multiplies {{}} by {factor:.3g}", group, values)

    for group in _groups(part.slots):
        last_factor = 1.0
        last = golden.expected
        factor = 1.5
        for _ in range(_FACTOR_STEPS):
            now = logits(scaled(group, factor).applied(network), golden.tokens)
            step = now - last
            if not step.any():
                break
            further = float(np.vdot(part.answer.found - now, step) / np.vdot(step, step)) * (factor - last_factor)
            last_factor, last, factor = factor, now, factor + further
        yield scaled(group, factor)
