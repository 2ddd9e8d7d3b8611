"""Judge what only one side has: whole tensors, and the rows that pad a vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

from ..checkpoints.wildcards import matches
from .findings import Finding, Relation, fault, note, unjudged
from .intent import Intent
from .names import EMBEDDING, HEAD, unwrapped
from .pairs import Outcome, Pair, Pairing
from .parts import TensorPart
from .recipe import GGUF
from .steps import applied
from .views import bands

IS_IGNORED = note(Relation.IGNORED, "it was not compared, as --expect asks")
_BY_WORD = (EMBEDDING, HEAD, "output.bias", "per_layer_token_embd.weight")  # these have a row for each word
_MOST_PADDING = 1024  # rows


def _is_zero(part: TensorPart) -> bool:
    if part.view is None:
        return False
    return not any(part.take(band).any() for band in bands(range(part.shape[0]), part.shape[1]))


def unpaired(pairing: Pairing) -> Iterator[Outcome]:
    intent = pairing.intent
    absences = _Absences(pairing)
    for each in pairing.sources:
        finding = _harmless(intent, each.part, Relation.MISSING) or absences.finding(each.part)
        if finding is None:
            detail = f"there is no {each.name}" if each.name and intent.target.convention == GGUF else ""
            finding = fault(Relation.MISSING, "the converted model lacks it", detail if intent.has_recipe else "")
        yield Outcome(each.name or pairing.usual_name(each.part), each.part, None, finding)
    for part in pairing.converted:
        finding = _harmless(intent, part, Relation.EXTRA) or part.problem
        if not finding or finding.relation == Relation.DIALECT:
            finding = unjudged(Relation.EXTRA, "the source has no such tensor")
        yield Outcome(pairing.usual_name(part), None, part, finding)
    names = {pair.name for pair in pairing.pairs} | {pairing.usual_name(each.part) for each in pairing.sources}
    ties = [model.settings.get("tie_word_embeddings") for model in (intent.source, intent.converted)]
    if ties[1] is False and ties[0] is not False and HEAD not in names and not pairing.converted:
        message = "the source's head is tied to it, but the converted model's config unties it, and there is no head"
        for pair in pairing.pairs:
            if pair.name == EMBEDDING:
                yield Outcome(HEAD, pair.source, None, fault(Relation.TIED_HEAD, message))


class _Absences:
    """What a recipe lets a conversion leave out. That is only ever the whole of something."""

    def __init__(self, pairing: Pairing) -> None:
        self._intent = pairing.intent
        present = {pair.source.name: pair.source for pair in pairing.pairs} if pairing.sources else {}
        self._begun = {reason for part in present.values() for reason in self._intent.excuses(part)}
        extra = [unwrapped(part.name).split(".") for part in pairing.converted if pairing.intent.converted.config]
        self._modules = {".".join(words[:length]) for words in extra for length in (-1, -2)}
        self._towers = {self._intent.tower_of(part) for part in present.values()}

    def finding(self, part: TensorPart) -> Finding | None:
        """Returns None if nothing explains why the converted model lacks this part."""
        intent = self._intent
        if intent.recipe.only and not matches(intent.recipe.only, unwrapped(part.name)):
            return note(Relation.MISSING, "it is no part of the tower, which is all that an mmproj file holds")
        if set(self._intent.excuses(part)) - self._begun:
            return note(Relation.MISSING, "the converter leaves it out on purpose")
        module, _, last = unwrapped(part.name).rpartition(".")
        if last == "weight" and module in self._modules and not part.is_vector and _is_quantized(intent):
            return unjudged(Relation.MISSING, "its module has tensors that may hold it, in no format of the contract")
        tower = intent.tower_of(part)
        if tower is None or tower in self._towers or intent.recipe.only:
            return None
        if intent.converted.config.get(tower):
            return fault(Relation.MISSING, f"the converted model lacks its tower, but its config still has `{tower}`")
        return note(Relation.MISSING, "it is no part of the text model, which is all that was converted")


def _is_quantized(intent: Intent) -> bool:
    return "quantization_config" in intent.converted.settings


def _harmless(intent: Intent, part: TensorPart, relation: Relation) -> Finding | None:
    if intent.is_ignored(part):
        return IS_IGNORED
    if matches(intent.recipe.not_weights, unwrapped(part.name)):
        return note(relation, "it is no weight, so one side may lack it")
    if part.name.endswith((".bias", "_correction_bias")) and _is_zero(part):
        return note(relation, "it is a bias of zeros, so one side may lack it")
    return None


def without_padding(pair: Pair, intent: Intent) -> tuple[Pair, Finding | None]:
    """Returns the pair with the rows of the words that both sides have, and what there is to say of the others."""
    source = pair.source
    converted = pair.converted
    if pair.name not in _BY_WORD or pair.problem or not (source.view and converted.view):
        return pair, None
    is_alike = source.dims[1:] == converted.dims[1:] and applied(source, pair.steps).dims == source.dims
    if source.dims == converted.dims or not is_alike:
        return pair, None
    shorter, longer = sorted((source, converted), key=lambda part: part.dims[0])
    words = shorter.dims[0]
    spare = range(words, longer.dims[0])
    detail = f"{converted.dims[0]:,} rows, where the source has {source.dims[0]:,}"
    vocabulary = intent.source.settings.get("vocab_size")
    is_past_vocabulary = isinstance(vocabulary, int) and vocabulary <= words
    is_trimmed = intent.recipe.trims_vocabulary and len(spare) <= min(_MOST_PADDING, words // 4)
    if _is_zero(longer.outputs(spare)) or (longer is source and (is_past_vocabulary or is_trimmed)):
        finding = note(Relation.PADDED, "the two vocabularies differ only by padding", detail)
    elif longer is source:
        finding = fault(Relation.SHAPE, "its last rows are missing", detail)
    else:
        finding = unjudged(Relation.PADDED, "it has rows past the source's last, and they are not zeros", detail)
    kept = longer.outputs(range(words))
    return (replace(pair, source=kept) if longer is source else replace(pair, converted=kept)), finding
