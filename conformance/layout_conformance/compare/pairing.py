"""Which part of the source each part of the converted model is meant to hold."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import multimode

import numpy as np

from contract_fixtures.arrays import Array

from .architectures import EMBEDDING, FUSED, HEAD, NOT_WEIGHTS
from .changes import TRANSPOSED, Change, Changes, changed
from .intent import GGUF, Intent
from .likeness import distances, fingerprint
from .model import Model
from .names import Key, gguf_key, is_mapped, layer_of, matches, own_key, without_layer
from .parts import Part

BY_NAME, BY_VALUE, TIED = "name", "value", "tie"
_LIKE = 0.6  # the greatest distance between the fingerprints of a pair


@dataclass(frozen=True, eq=False)
class Pair:
    source: Part
    converted: Part
    name: str  # in GGUF, as far as that is known
    expected: Changes
    paired_by: str = BY_NAME


@dataclass
class Pairing:
    """Each step moves parts from the two lists of those that are left into `pairs`."""

    intent: Intent
    sources: list[Part]
    converted: list[Part]
    pairs: list[Pair] = field(default_factory=list)

    def key(self, part: Part) -> Key:
        return gguf_key(part, self.intent.name)

    def pair(self, source: Part, converted: Part, paired_by: str = BY_NAME, name: str | None = None) -> Pair:
        if name is None:
            name = self._name_for(source, converted)
        return Pair(source, converted, name, self.intent.expected(source, converted, name), paired_by)

    def _name_for(self, source: Part, converted: Part) -> str:
        if self.intent.conventions[self.intent.source] == GGUF and source.name == converted.name:
            return source.name
        return self.key(source)[0]

    def add(self, pairs: list[Pair]) -> None:
        self.pairs += pairs
        used = {part for pair in pairs for part in (pair.source, pair.converted)}
        self.sources = [part for part in self.sources if part not in used]
        self.converted = [part for part in self.converted if part not in used]


def pair_up(intent: Intent) -> Pairing:
    pairing = Pairing(intent, list(intent.source.parts), list(intent.converted.parts))
    _pair_by_key(pairing, lambda part: (part.name, part.expert))
    _pair_by_key(pairing, own_key)
    if pairing.sources and pairing.converted:
        _split_fused(pairing, intent.source, pairing.sources, pairing.converted)
        _split_fused(pairing, intent.converted, pairing.converted, pairing.sources)
        _pair_by_key(pairing, lambda part: _piece_key(pairing, part))
        _pair_by_value(pairing)
    _pair_tied_head(pairing)
    pairing.pairs = [
        replace(pair, source=_read_as(pair.source, pair.converted), converted=_read_as(pair.converted, pair.source))
        for pair in pairing.pairs
    ]
    return pairing


def _read_as(part: Part, partner: Part) -> Part:
    """Tensors that no config describes may fit several shapes, and then the other side's decides."""
    if part.problem is None or sorted(part.shape) == sorted(partner.shape):
        return part
    other = next((each for each in part.other_readings() if sorted(each.shape) == sorted(partner.shape)), part)
    return replace(other, problem=part.problem, other_readings=part.other_readings)


def _by_key(parts: list[Part], key_of: Callable[[Part], Key]) -> dict[Key, Part]:
    """Without those that share a key."""
    keys = [key_of(part) for part in parts]
    counts = Counter(keys)
    return {key: part for key, part in zip(keys, parts, strict=True) if counts[key] == 1}


def _pair_by_key(pairing: Pairing, key_of: Callable[[Part], Key]) -> None:
    sources, converted = _by_key(pairing.sources, key_of), _by_key(pairing.converted, key_of)
    pairs = []
    for key, part in converted.items():
        if key in sources:
            pairs.append(pairing.pair(sources[key], part, name=key[0] if sources[key].piece else None))
    pairing.add(pairs)


def _piece_key(pairing: Pairing, part: Part) -> Key:
    name, expert = pairing.key(part)
    return (_with_role(name, part.piece) if part.piece else name), expert


def _with_role(name: str, role: str) -> str:
    """`blk.3.attn_qkv.bias` with `attn_k` is `blk.3.attn_k.bias`."""
    *layer, _, suffix = name.split(".")
    return ".".join([*layer, role, suffix])


def _split_fused(pairing: Pairing, model: Model, parts: list[Part], others: list[Part]) -> None:
    """Replace each fused tensor by its pieces, where the other side has those."""
    intent, theirs = pairing.intent, _by_key(others, pairing.key)
    other_model = intent.converted if model is intent.source else intent.source
    ours, result = {pairing.key(part) for part in parts}, []
    for part in parts:
        name, expert = pairing.key(part)
        roles = FUSED.get(["", *name.split(".")][-2], ())
        keys = [(_with_role(name, role), expert) for role in roles]
        if not (roles and part.values) or keys[0] in ours:
            result.append(part)
            continue
        sizes = [
            theirs[key].shape[_output_axis(intent, other_model, theirs[key], name)] if key in theirs else 0
            for key in keys
        ]
        axis = _output_axis(intent, model, part, name)
        rest = part.shape[axis] - sum(sizes)
        if sizes.count(0) == 1 and rest in sizes and keys[-1][0] != name:  # that piece is missing
            sizes[sizes.index(0)] = rest
        if sum(sizes) != part.shape[axis] or not all(sizes):
            result.append(part)
            continue
        spans = [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
        if intent.architecture.alternates_gate_and_up and len(roles) == 2:
            spans = [range(first, sum(sizes), 2) for first in (0, 1)]
        result += [part.cut(span, axis == 1, role) for span, role in zip(spans, roles, strict=True)]
    parts[:] = result


def _output_axis(intent: Intent, model: Model, part: Part, name: str) -> int:
    """A stack's biases are one matrix, with a row for each expert."""
    return 1 if part.is_vector or name.endswith(".bias") or intent.is_input_major(model, part, name) else 0


def _pair_by_value(pairing: Pairing) -> None:
    """The nearest first. What is then left alone with its shape on both sides is a pair too."""
    found: dict[tuple[int, ...], list[Part]] = defaultdict(list)
    wanted: dict[tuple[int, ...], list[Part]] = defaultdict(list)
    for parts, by_shape in ((pairing.converted, found), (pairing.sources, wanted)):
        for part in parts:
            if part.values and not matches(NOT_WEIGHTS, part.name) and not pairing.intent.is_ignored(part):
                by_shape[tuple(sorted(part.shape))].append(part)
    # Two tensors that both have well-known names, and different ones, are not one tensor renamed.
    known = {part for part in (*pairing.sources, *pairing.converted) if is_mapped(part, pairing.intent.name)}
    matched: dict[Part, Part] = {}
    last: dict[Part, Part] = {}
    for shape in sorted(found.keys() & wanted.keys(), reverse=True):
        sources, converted = wanted[shape], found[shape]
        apart = _distances(pairing, sources, converted)
        apart[np.outer([part in known for part in converted], [part in known for part in sources])] = np.inf
        rows, columns = set(range(len(converted))), set(range(len(sources)))
        alike = np.argwhere(apart <= _LIKE)
        for row, column in alike[apart[apart <= _LIKE].argsort(kind="stable")].tolist():
            if row in rows and column in columns:
                matched[converted[row]] = sources[column]
                rows.remove(row)
                columns.remove(column)
        if len(rows) == len(columns) == 1 and np.isfinite(apart[min(rows), min(columns)]):
            last[converted[min(rows)]] = sources[min(columns)]
    if matched or pairing.pairs:
        regular = _regular(last | matched, pairing)
        pairing.add([pairing.pair(source, part, BY_VALUE) for part, source in regular.items()])


def _regular(matched: dict[Part, Part], pairing: Pairing) -> dict[Part, Part]:
    """If unknown names follow one scheme in most layers, hold the rest to it, so that a swap shows."""

    def kind(part: Part) -> tuple[str, int | None, str]:
        return without_layer(part.name), part.expert, part.piece

    numbered = {part: source for part, source in matched.items() if layer_of(part.name) is not None}
    if sum(layer_of(part.name) == layer_of(source.name) for part, source in numbered.items()) <= len(numbered) / 2:
        return matched
    votes = defaultdict(list)
    for part, source in numbered.items():
        votes[kind(part)].append(kind(source))
    scheme = {own: multimode(theirs) for own, theirs in votes.items()}
    sources, result = {(kind(each), layer_of(each.name)): each for each in pairing.sources}, dict(matched)
    for part in pairing.converted:
        usual = scheme.get(kind(part), [])
        if len(usual) == 1 and (usual[0], layer_of(part.name)) in sources:
            result[part] = sources[usual[0], layer_of(part.name)]
    return result


def _distances(pairing: Pairing, sources: list[Part], converted: list[Part]) -> Array:
    """`[converted, sources]`. A source counts both as it is and as it is meant to be."""
    apart = np.full((len(converted), len(sources)), np.inf)
    for shape in {part.shape for part in converted}:
        rows = [at for at, part in enumerate(converted) if part.shape == shape]
        prints = np.array([fingerprint(converted[at].matrix) for at in rows])
        for column, source in enumerate(sources):
            for form in _forms(pairing, source, converted[rows[0]]):
                apart[rows, column] = np.minimum(apart[rows, column], distances(fingerprint(form.matrix), prints))
    return apart


def _forms(pairing: Pairing, source: Part, converted: Part) -> Iterator[Part]:
    turned = () if source.shape == converted.shape else (Change(TRANSPOSED),)
    for changes in {turned, pairing.pair(source, converted).expected}:
        if (form := changed(source, changes)) and form.shape == converted.shape:
            yield form


def _pair_tied_head(pairing: Pairing) -> None:
    """A model without a head, or whose config ties it, uses its embedding for one."""
    embedding = next((pair for pair in pairing.pairs if pair.name == EMBEDDING), None)
    if embedding is None:
        return
    ties = [model.config.get("tie_word_embeddings") for model in (pairing.intent.source, pairing.intent.converted)]
    pairs = [pairing.pair(embedding.source, part, TIED) for part in pairing.converted if pairing.key(part)[0] == HEAD]
    heads = [part for part in pairing.sources if pairing.key(part)[0] == HEAD and ties[1] is not False]
    if ties[1] is True and ties[0] is not True:
        heads += [pair.source for pair in pairing.pairs if pair.name == HEAD]
    pairing.add(pairs + [pairing.pair(head, embedding.converted, TIED) for head in heads])
