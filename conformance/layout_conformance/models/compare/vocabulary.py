"""Hold a converted model's tokenizer to its source's."""

import filecmp
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from ..metadata.tokenizer import DEFAULT_TEMPLATE, ROLES, STOP, Tokenizer
from .checks import KeyChecks, shown
from .findings import Relation, fault, note, unjudged

NO_TOKENIZER = "the tokenizer, since the model has none"
_DIFFERS = "it is not what the source has"
_TEXT_SHOWN = 30


def compare_tokenizers(source: Tokenizer, converted: Tokenizer, checks: KeyChecks) -> None:
    if converted.is_left_out:
        return
    if source.files and not converted.files:
        detail = f"the source has {source.files[0].name}"
        checks.add("tokenizer", fault(Relation.TOKENIZER, "the converted model has no tokenizer", detail))
        return
    if source.files or not converted.kind:
        _compare_ids(source, converted, checks)
    if not source.files:
        checks.not_made += ["the tokenizer's words, since the source has none"] if converted.files else []
        return
    prefix = "tokenizer.ggml." if converted.kind else "tokenizer."
    if source.words and converted.words:
        _compare_words(prefix, source, converted, checks)
    elif filecmp.cmp(source.files[0], converted.files[0], shallow=False):
        checks.holds(f"{prefix}tokens")
    else:
        unread = (converted if source.words else source).files[0].name
        checks.add(f"{prefix}tokens", unjudged(Relation.TOKENIZER, f"the kit cannot read the vocabulary in {unread}"))
    _compare_flags(source, converted, checks)
    _compare_templates(source, converted, checks)
    if converted.files[0].name == source.files[0].name == "tokenizer.json":
        if source.pre_tokenizer:  # transformers rewrites the details when it saves one
            found = source.pre_tokenizer if converted.pre_tokenizer else None
            checks.equal("tokenizer.pre_tokenizer", found, source.pre_tokenizer)
        if converted.truncation and not source.truncation:  # which calibration leaves behind
            checks.equal("tokenizer.truncation", converted.truncation, None)


def _compare_flags(source: Tokenizer, converted: Tokenizer, checks: KeyChecks) -> None:
    """Where a source's flag and its post-processor disagree, loaders do too, so either will do."""
    for role, flags in converted.adds.items():
        meant = list(source.adds.get(role, {}).values())
        for key, flag in flags.items() if meant else ():
            named = f"tokenizer.add_{role}_token" if key == "tokenizer.post_processor" else key
            checks.equal(named, flag, flag if flag in meant else meant[0])


def _spelt(word: str, number: int, tokenizer: Tokenizer, kind: str) -> tuple[str, ...]:
    """Returns the ways in which a GGUF of some kind may spell a folder's word."""
    if kind == "bert":  # WordPiece marks where a word goes on, and llama.cpp where one begins
        marked = word[2:] if word.startswith("##") else f"▁{word}"
        return (word, marked) if number in tokenizer.added or word.startswith("[") else (marked,)
    return (word, word.replace("▁", " ")) if number in tokenizer.added else (word,)


def _differing(source: Tokenizer, converted: Tokenizer) -> list[int]:
    """Returns the ids of the source's words that the other lacks. It may have more, such as a word for padding."""
    if bool(source.kind) == bool(converted.kind):
        return [number for number, word in source.words.items() if converted.words.get(number) != word]
    folder, gguf = (converted, source) if source.kind else (source, converted)
    wrong = []
    for number, word in folder.words.items():
        found = gguf.words.get(number)
        # An added word may lie past the embedding. For T5 and XLM-RoBERTa the converter pads over those for training.
        is_dropped = found is None or (gguf.kind == "t5" and found.startswith("[PAD"))
        if found not in _spelt(word, number, folder, gguf.kind) and not (is_dropped and number in folder.added):
            wrong.append(number)
    return wrong


def _compare_words(prefix: str, source: Tokenizer, converted: Tokenizer, checks: KeyChecks) -> None:
    if wrong := _differing(source, converted):
        found, meant = (each.words.get(min(wrong)) for each in (converted, source))
        detail = f"word {min(wrong)} is {shown(found)}, and should be {shown(meant)}; {len(wrong):,} differ"
        checks.add(f"{prefix}tokens", fault(Relation.TOKENIZER, _DIFFERS, detail), found, meant)
        return
    checks.holds(f"{prefix}tokens", len(source.words))
    split = (source.special & converted.words.keys()) - converted.special - converted.added
    if split and (converted.kind or not source.kind):  # a folder does not mark its words for single bytes
        detail = f"word {min(split)}, {shown(source.words[min(split)])}, is normal, and should be special"
        checks.add(f"{prefix}token_type", fault(Relation.TOKENIZER, "a special word will be split as text", detail))
    elif source.special:
        checks.holds(f"{prefix}token_type")
    if source.merges and (converted.merges or converted.kind != "llama"):  # that kind merges by its scores
        _compare_lists(f"{prefix}merges", converted.merges, source.merges, checks)
    if source.scores and (converted.scores or converted.kind in ("llama", "t5")):
        unscored = source.added | source.special | converted.added | converted.special
        scores = (np.array(each.scores[: len(source.scores)], np.float32).tolist() for each in (converted, source))
        kept = ([0 if at in unscored else score for at, score in enumerate(each)] for each in scores)
        _compare_lists(f"{prefix}scores", next(kept), next(kept), checks)


def _compare_lists(key: str, found: Sequence[Any], meant: Sequence[Any], checks: KeyChecks) -> None:
    for at, pair in enumerate(zip_longest(found, meant)):
        if pair[0] != pair[1]:
            detail = f"entry {at} is {shown(pair[0])}, and should be {shown(pair[1])}"
            checks.add(key, fault(Relation.TOKENIZER, _DIFFERS, detail), *pair)
            return
    checks.holds(key, len(meant))


def _compare_ids(source: Tokenizer, converted: Tokenizer, checks: KeyChecks) -> None:
    """A source may disagree with itself, and then any of its ids will do. But none that ends an answer may be lost."""
    for role in ROLES:
        meant = [ids for ids in source.ids[role].values() if ids]
        allowed = {each for ids in meant for each in ids}
        stated = [(key, ids) for key, ids in converted.ids[role].items() if ids]
        for key, ids in stated if meant else ():
            is_default = role != STOP and source.ids[role].get(key) == []  # which transformers writes down
            if not is_default:
                checks.equal(key, _one(ids), _one(ids if allowed.issuperset(ids) else meant[0]))
        if role == STOP and meant and converted.kind != "bert":
            key = next(iter(converted.ids[role]))  # the one that decides, if it is there
            ids = stated[0][1] if stated else []
            is_lost = not ids if converted.kind else not set(ids).issuperset(meant[0])  # GGUF has room for one
            if is_lost and allowed.issuperset(ids) and (ids or source.files):
                checks.equal(key, _one(ids), _one(meant[0]), is_absent=not converted.ids[role][key])


def _one(ids: list[Any]) -> Any:
    return ids if len(ids) > 1 else next(iter(ids), None)


def _text(template: str) -> str:
    """Returns what Jinja makes of a template's line ends."""
    return template.replace("\r\n", "\n").removesuffix("\n")


def _compare_templates(source: Tokenizer, converted: Tokenizer, checks: KeyChecks) -> None:
    for name in source.templates | converted.templates:
        key = "tokenizer.chat_template" + ("" if name == DEFAULT_TEMPLATE else f".{name}")
        meant, found = ([*map(_text, each.templates.get(name, {}).values())] for each in (source, converted))
        if not meant:
            checks.add(key, note(Relation.TOKENIZER, "the source has no such chat template"))
        elif not found:
            detail = f"it is absent, and should be {shown(meant[0])}"
            checks.add(key, fault(Relation.TOKENIZER, "the converted model lacks the chat template", detail))
        elif found[0] in meant:
            checks.holds(key)
        else:
            at = next(at for at, pair in enumerate(zip_longest(found[0], meant[0])) if pair[0] != pair[1])
            texts = [each[0][at : at + _TEXT_SHOWN] for each in (found, meant)]
            detail = f"from character {at} it is {shown(texts[0])}, and should be {shown(texts[1])}"
            checks.add(key, fault(Relation.TOKENIZER, _DIFFERS, detail), *texts)
