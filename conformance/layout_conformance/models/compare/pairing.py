"""Which part of the source each part of the converted model is meant to hold."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from contract_fixtures.spec.contract import Contract

from ..checkpoints.wildcards import matches
from .intent import Intent
from .likeness import pair_by_value
from .linking import Linker
from .names import EMBEDDING, HEAD, unwrapped
from .pairs import BY_NAME, BY_VALUE, TIED, Pair, Pairing
from .parts import TensorPart
from .planning import Group, grouped, plans_for
from .recipe import GGUF
from .steps import SCALED, applied, step


def pair_up(intent: Intent, contract: Contract) -> Pairing:
    recipe = intent.recipe
    origins = grouped(intent.origin.parts, recipe.respelt)
    if intent.target.convention == GGUF:
        targets: dict[str, Group] = {part.name: {None: part} for part in intent.target.parts}
    else:
        targets = grouped(intent.target.parts, recipe.respelt if intent.keeps_convention else {})
    if intent.origin.convention == GGUF:
        origins = {part.name: {None: part} for part in intent.origin.parts}
    linker = Linker(Pairing(intent), contract, targets)
    for plan in plans_for(intent, origins, targets):
        linker.link(plan)
    pairing = linker.finish()
    _apply_outer_scales(pairing)
    _pair_tied_head(pairing)
    _pair_by_value(pairing)
    _check_wrappers(pairing)
    return pairing


def _apply_outer_scales(pairing: Pairing) -> None:
    """llama.cpp multiplies `X.weight` by `X.scale`, which has a number for each expert."""
    for is_converted, parts in ((False, [each.part for each in pairing.sources]), (True, pairing.converted)):
        model = pairing.intent.converted if is_converted else pairing.intent.source
        scales = {part.name: part for part in parts if part.name.endswith(".scale") and part.view}
        used = set()
        for at, pair in enumerate(pairing.pairs if scales and model.convention == GGUF else ()):
            own = pair.converted if is_converted else pair.source
            scale = scales.get(own.name.removesuffix(".weight") + ".scale")
            if scale and scale.is_vector and (scale.size == 1 or own.expert in range(scale.size)):
                factor = np.float64(scale.take(np.zeros(1, int))[0, own.expert if scale.size > 1 else 0].item())
                with np.errstate(all="ignore"):
                    outer = step(SCALED, 1 / factor if is_converted else factor)
                pairing.pairs[at] = replace(pair, steps=(*pair.steps, outer))
                used.add(scale)
        pairing.sources = [each for each in pairing.sources if each.part not in used]
        pairing.converted = [part for part in pairing.converted if part not in used]


def _pair_tied_head(pairing: Pairing) -> None:
    """A model without a head, or whose config ties it, uses its embedding for one."""
    embedding = next((pair for pair in pairing.pairs if pair.name == EMBEDDING), None)
    if embedding is None:
        return
    ties = [model.settings.get("tie_word_embeddings") for model in (pairing.intent.source, pairing.intent.converted)]
    copies = [part for part in pairing.converted if pairing.usual_name(part) == HEAD]
    lost = [each for each in pairing.sources if pairing.usual_name(each.part) == HEAD and ties[1] is not False]
    if pairing.intent.converted.convention == GGUF:
        copies = [part for part in copies if part.name == HEAD]
    heads = [each.part for each in lost]
    if ties[1] is True and ties[0] is not True:
        heads += [pair.source for pair in pairing.pairs if pair.name == HEAD]
    pairing.pairs += [replace(embedding, converted=part, name=HEAD, paired_by=TIED) for part in copies]
    pairing.pairs += [replace(embedding, source=head, name=HEAD, paired_by=TIED) for head in heads]
    pairing.converted = [part for part in pairing.converted if part not in copies]
    pairing.sources = [each for each in pairing.sources if each not in lost]


def _pair_by_value(pairing: Pairing) -> None:
    """Finds what was only renamed."""
    intent = pairing.intent

    def is_sought(part: TensorPart) -> bool:
        is_weight = not matches(intent.recipe.not_weights, unwrapped(part.name))
        return part.view is not None and is_weight and not intent.is_ignored(part)

    sources = [each for each in pairing.sources if is_sought(each.part) and not intent.excuses(each.part)]
    wholes = [part for part in pairing.converted if is_sought(part)]
    if not (sources and wholes):
        return
    converted = [entry for part in wholes for entry in part.entries()]
    found = pair_by_value([applied(each.part, each.steps) for each in sources], converted)
    for at, source_at in found.items():
        source = sources[source_at]
        pair = Pair(source.part, converted[at], source.name or pairing.usual_name(source.part), source.steps)
        pairing.pairs.append(replace(pair, paired_by=BY_VALUE))
    used = {sources[at] for at in found.values()}
    pairing.sources = [each for each in pairing.sources if each not in used]
    paired = {converted[at].name for at in found}
    pairing.converted = [part for part in pairing.converted if part.name not in paired]
    pairing.converted += [part for at, part in enumerate(converted) if part.name in paired and at not in found]


def _check_wrappers(pairing: Pairing) -> None:
    """A loader allows for one prefix in place of another, but not for a tensor that differs in it from its like."""
    if pairing.intent.converted.convention == GGUF or pairing.intent.source.convention == GGUF:
        return

    def prefix(part: TensorPart) -> str:
        return part.name.removesuffix(unwrapped(part.name))

    def family(pair: Pair) -> tuple[str, str]:
        is_apart = not prefix(pair.source) or pairing.intent.tower_of(pair.source) or pair.name == HEAD
        return prefix(pair.source), unwrapped(pair.source.name).partition(".")[0] if is_apart else ""

    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for pair in pairing.pairs:
        counts[family(pair)][prefix(pair.converted)] += 1
    for at, pair in enumerate(pairing.pairs):
        if pair.paired_by == BY_NAME and prefix(pair.converted) != counts[family(pair)].most_common(1)[0][0]:
            pairing.pairs[at] = replace(pair, paired_by=BY_VALUE)
