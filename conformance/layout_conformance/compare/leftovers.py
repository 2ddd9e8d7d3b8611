"""Judge what only one side has: whole tensors, and the rows that pad a vocabulary."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .architectures import BY_WORD, EMBEDDING, HEAD, NOT_WEIGHTS, OTHER_MODALITIES
from .changes import IGNORED
from .intent import Intent
from .names import is_mapped, matches
from .pairing import Pair, Pairing
from .parts import FAULT, HOLDS, UNJUDGED, Finding, Outcome, Part
from .views import bands

MISSING, EXTRA = "missing", "extra"
IS_IGNORED = Finding(HOLDS, IGNORED, "it was not compared, as --expect asks")
_MOST_PADDING = 1024  # rows


def _is_zero(part: Part) -> bool:
    if part.values is None:
        return False
    return not any(part.matrix.take(band).any() for band in bands(np.arange(part.shape[0]), part.shape[1]))


def unpaired(pairing: Pairing) -> Iterator[Outcome]:
    intent = pairing.intent
    strangers = [part for part in pairing.converted if not is_mapped(part, intent.name)]
    room = sum(math.prod(part.shape) if part.values else math.inf for part in strangers if _is_weight(part))
    has_other_modalities = any(matches(OTHER_MODALITIES, part.name) for part in intent.converted.parts)
    for part in pairing.sources:
        finding = _harmless(intent, part, MISSING)
        if not finding and not has_other_modalities and matches(OTHER_MODALITIES, part.name):
            finding = Finding(HOLDS, MISSING, "it is no part of the text model, which is all that was converted")
        if not finding and room >= max(1, math.prod(part.shape)):
            finding = Finding(UNJUDGED, MISSING, "no tensor was found to hold it, but some of unknown names may")
        lacked = Finding(FAULT, MISSING, "the converted model lacks it")
        yield Outcome(pairing.key(part)[0], part, None, finding or lacked)
    for part in pairing.converted:
        finding = _harmless(intent, part, EXTRA) or part.problem
        if not finding or finding.relation == "dialect":
            finding = Finding(UNJUDGED, EXTRA, "the source has no such tensor")
        yield Outcome(pairing.key(part)[0], None, part, finding)
    names = {pair.name for pair in pairing.pairs} | {pairing.key(part)[0] for part in pairing.sources}
    ties = [model.config.get("tie_word_embeddings") for model in (intent.source, intent.converted)]
    if ties[1] is False and ties[0] is not False and HEAD not in names and not pairing.converted:
        message = "the source's head is tied to it, but the converted model's config unties it, and there is no head"
        for pair in pairing.pairs:
            if pair.name == EMBEDDING:
                yield Outcome(HEAD, pair.source, None, Finding(FAULT, "tied-head", message))


def _is_weight(part: Part) -> bool:
    return not matches(NOT_WEIGHTS, part.name)


def _harmless(intent: Intent, part: Part, relation: str) -> Finding | None:
    if intent.is_ignored(part):
        return IS_IGNORED
    if not _is_weight(part):
        return Finding(HOLDS, relation, "it is no weight, so one side may lack it")
    if part.name.endswith(".bias") and _is_zero(part):
        return Finding(HOLDS, relation, "it is a bias of zeros, so one side may lack it")
    return None


def without_padding(pair: Pair, intent: Intent) -> tuple[Pair, Finding | None]:
    """The rows of the words that both sides have, and what there is to say of the others."""
    source, converted = pair.source, pair.converted
    if pair.name not in BY_WORD or not (source.values and converted.values) or source.outputs == converted.outputs:
        return pair, None
    shorter, longer = sorted((source, converted), key=lambda part: part.outputs)
    if source.is_vector != converted.is_vector or (not source.is_vector and source.shape[1] != converted.shape[1]):
        return pair, None
    words, spare = shorter.outputs, range(shorter.outputs, longer.outputs)
    kept, rest = (longer.cut(span, longer.is_vector) for span in (range(words), spare))
    detail = f"{converted.outputs:,} rows, where the source has {source.outputs:,}"
    vocabulary = intent.source.config.get("vocab_size")
    is_past_vocabulary = isinstance(vocabulary, int) and vocabulary <= words
    is_trimmed = intent.architecture.trims_vocabulary and len(spare) <= min(_MOST_PADDING, words // 4)
    if _is_zero(rest) or (longer is source and (is_past_vocabulary or is_trimmed)):
        finding = Finding(HOLDS, "padded", "the two vocabularies differ only by padding", detail)
    elif longer is source:
        finding = Finding(FAULT, "shape", "its last rows are missing", detail)
    else:
        finding = Finding(UNJUDGED, "padded", "it has rows past the source's last, and they are not zeros", detail)
    return (replace(pair, source=kept) if longer is source else replace(pair, converted=kept)), finding
