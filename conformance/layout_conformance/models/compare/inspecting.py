"""The checks of a model's keys that need no source."""

import math
from collections import defaultdict

from ..checkpoints.wildcards import matches
from ..metadata.files import Table, as_list
from ..metadata.tokenizer import Tokenizer
from .checks import KeyChecks, shown
from .findings import Relation, fault, unjudged
from .model import Model
from .names import EMBEDDING, NOT_LOADED, block_of, gguf_name, own_key, unwrapped, without_layer
from .parts import TensorPart
from .recipe import ANY, GGUF, Recipe, Recipes
from .scales import check_scales
from .settings import NEEDED_KEYS, by_name, loaded_keys
from .sizes import RecipeSizes, UnknownSizeError
from .vocabulary import NO_TOKENIZER

_DISAGREES = "it does not agree with the tensors"
_HEADS = ("*head*", "embed_out*", "output*")
# A class of tokenizer adds a word of its own for such a role if the files name none. No text gives that word.
_MAY_BE_ADDED = tuple(f"tokenizer.{role}_token" for role in ("unk", "sep", "pad", "mask"))


def inspect_keys(model: Model, tokenizer: Tokenizer) -> KeyChecks:
    checks = KeyChecks()
    for flaw in model.checkpoint.flaws:
        checks.add(f"gguf.{flaw.kind}", fault(Relation.MALFORMED, "ggml would refuse the file", flaw.message))
    _check_quantization(model, checks)
    if model.checkpoint.architecture == "clip" or not (model.config or model.keys):
        checks.not_made.append(f"the shapes and the tokenizer of {model.path.name}, which has no text model's settings")
        return checks
    recipes = Recipes()
    own = recipes.of_architecture(model.checkpoint.architecture) or recipes.of_type(GGUF, model.model_types)
    recipe = own or recipes.named(GGUF, ANY)
    keys = loaded_keys(model, recipe)
    parts = _by_usual_name(model, recipe)
    _check_layers(model, keys, parts, checks)
    if own is None:
        checks.not_made.append("the layers' shapes, since there is no recipe for this architecture")
    _check_shapes(recipe, keys, parts if own else {EMBEDDING: parts[EMBEDDING]}, checks)
    if model.is_whole:
        _check_needed(model, own, keys, parts, checks)
    if parts[EMBEDDING] and parts[EMBEDDING][0].view:
        _check_words(model, tokenizer, parts[EMBEDDING][0].shape[0], checks)
    if tokenizer.kind == "gpt2":
        _check_byte_pairs(tokenizer, checks)
    if not tokenizer.files:
        checks.not_made.append(NO_TOKENIZER)
    return checks


def _check_needed(
    model: Model, recipe: Recipe | None, keys: Table, parts: dict[str, list[TensorPart]], checks: KeyChecks
) -> None:
    """What a loader stops at, if it is absent."""
    for name in recipe.required if recipe and model.is_gguf else ():
        if not parts[name]:
            checks.add(name, fault(Relation.MISSING, "the loader needs this tensor, and it is absent"))
    for key in NEEDED_KEYS if model.is_gguf else ():
        if key not in keys:
            checks.add(model.full_key(key), fault(Relation.MISSING, "the loader needs this key, and it is absent"))
    for key, value in model.keys.items():
        if isinstance(value, float) and math.isnan(value):
            checks.add(model.full_key(key), fault(Relation.NOT_FINITE, "it is NaN"))
    is_writer = any(str(name).endswith("ForCausalLM") for name in as_list(model.config.get("architectures")))
    has_head = any(matches(_HEADS, unwrapped(part.name)) for part in model.parts)
    if is_writer and model.settings.get("tie_word_embeddings") is False and not has_head:
        checks.add("tie_word_embeddings", fault(Relation.SETTING, _DISAGREES, "it is false, and there is no head"))


def _check_byte_pairs(tokenizer: Tokenizer, checks: KeyChecks) -> None:
    """With no pre-tokenizer, llama.cpp splits text by a pattern that no model was trained with."""
    if tokenizer.pre_tokenizer in (None, "default"):
        detail = f"it is {shown(tokenizer.pre_tokenizer)}, and should name one"
        checks.add("tokenizer.ggml.pre", fault(Relation.TOKENIZER, "no pre-tokenizer is named", detail))
    else:
        checks.holds("tokenizer.ggml.pre", tokenizer.pre_tokenizer)
    if not tokenizer.merges and tokenizer.pre_tokenizer != "kimi-k2":  # which merges by its words' order
        checks.add("tokenizer.ggml.merges", fault(Relation.TOKENIZER, "the loader needs this key, and it is absent"))


def _check_quantization(model: Model, checks: KeyChecks) -> None:
    has_codes = any(part.module or part.problem or part.type in ("U8", "I8", "I32") for part in model.parts)
    for each in model.quantizations:
        for key in each.unknown_keys:
            message = f"{each.path.name} has a key that the kit does not know, and that may change what the bytes mean"
            checks.add(f"{each.key}.{key}", unjudged(Relation.SETTING, message))
        if not each.table and not any(part.module and not part.problem for part in model.parts):
            message = f"{each.path.name} names a method that the kit does not know"
            checks.add(f"{each.key}.quant_method", unjudged(Relation.SETTING, message, each.method), each.method)
        elif each.method == "mxfp4" and not has_codes:
            detail = "it is mxfp4, and no tensor is packed"
            checks.add(f"{each.key}.quant_method", fault(Relation.SETTING, _DISAGREES, detail), each.method)
        else:
            checks.holds(each.key, each.method)
    check_scales(model, checks)


def _by_usual_name(model: Model, recipe: Recipe) -> dict[str, list[TensorPart]]:
    """Returns the text model's parts by their names in GGUF."""
    towers = [pattern for patterns in recipe.towers.values() for pattern in patterns]
    parts = defaultdict(list)
    for part in model.parts:
        if model.is_gguf:
            parts[part.name].append(part)
        elif not matches([*towers, NOT_LOADED], unwrapped(part.name)):
            name = own_key(part.name)[0]
            parts[gguf_name(name, recipe.architecture) or name].append(part)
    return parts


def _check_layers(model: Model, keys: Table, parts: dict[str, list[TensorPart]], checks: KeyChecks) -> None:
    """A folder may have further layers, which its loader passes over."""
    key = model.full_key("block_count") if model.is_gguf else "num_hidden_layers"
    count = keys.get("block_count")
    layers = {block_of(name) for name in parts if not name.startswith("dec.")} - {None}
    if not (str(count).removesuffix(".0").isdigit() and layers):
        checks.not_made.append("the count of layers")
        return
    count = int(float(str(count)))
    absent = next((layer for layer in range(count) if layer not in layers), None)
    sizes = RecipeSizes({}, model.settings)
    spare = 0 if model.is_gguf else sizes.optional("num_nextn_predict_layers or num_mtp_modules")
    if absent is not None or len(layers) > count + (spare or 0):
        seen = f"{len(layers)} layers" + ("" if absent is None else f", without layer {absent}")
        checks.add(key, fault(Relation.SHAPE, _DISAGREES, f"it is {count}, and there are {seen}"), count, len(layers))
    else:
        checks.holds(key, count)


def _check_shapes(recipe: Recipe, keys: Table, parts: dict[str, list[TensorPart]], checks: KeyChecks) -> None:
    agreeing = []
    for name, same in parts.items():
        expressions = recipe.shapes.get(without_layer(name), [])
        meant = _last_axes(expressions, recipe, keys, block_of(name) or 0)
        for part in (each for each in same if each.view and meant):
            dims = ([1] * len(meant) + list(part.dims))[-len(meant) :]
            wanted = [size or own for size, own in zip(meant, dims, strict=True)]
            agreeing.append(dims == wanted)
            if dims != wanted:
                message = f"its shape is not [{', '.join(text or 'any' for text in expressions)}], by the settings"
                detail = f"it is {dims}, and should be {wanted}"
                checks.add(part.name, fault(Relation.SHAPE, message, detail), dims, wanted)
    if agreeing and all(agreeing):
        checks.holds("shapes", len(agreeing))


def _last_axes(expressions: list[str], recipe: Recipe, keys: Table, layer: int) -> list[int]:
    """Returns the sizes that the settings give a layer's tensor, with 0 for any; or none, if one is not given."""
    by_layer = {key: value[layer] for key, value in keys.items() if isinstance(value, list) and layer < len(value)}
    sizes = RecipeSizes(recipe.sizes, by_name({**keys, **by_layer}))
    try:
        return [int(sizes.number(text or "0")) for text in expressions]
    except UnknownSizeError:
        return []


def _check_words(model: Model, tokenizer: Tokenizer, rows: int, checks: KeyChecks) -> None:
    """llama.cpp sizes the embedding by its list of words, and transformers by `vocab_size`."""
    sizes = {"vocab_size": RecipeSizes({}, model.settings).optional("vocab_size")}
    if model.is_gguf:
        sizes = {"tokenizer.ggml.tokens": len(tokenizer.words), model.full_key("vocab_size"): sizes["vocab_size"]}
    for key, size in sizes.items():
        if size and size != rows:
            detail = f"it is for {size:,} words, and the embedding has {rows:,}"
            checks.add(key, fault(Relation.SHAPE, _DISAGREES, detail), size, rows)
        elif size:
            checks.holds(key, size)
    # Added words may lie past the embedding, as Gemma's for images does.
    if past := [number for number in tokenizer.words if number >= rows and number not in tokenizer.added]:
        detail = f"word {max(past):,} is past the embedding's {rows:,} rows"
        checks.add("tokenizer.tokens", fault(Relation.SHAPE, _DISAGREES, detail), max(past) + 1, rows)
    for key, ids in (each for stated in tokenizer.ids.values() for each in stated.items()):
        if key not in _MAY_BE_ADDED or not tokenizer.added.issuperset(ids):
            _check_ids(key, ids, rows, checks)


def _check_ids(key: str, ids: list[object], rows: int, checks: KeyChecks) -> None:
    if wrong := [each for each in ids if not (isinstance(each, int) and each < rows)]:
        detail = f"it is {shown(wrong[0])}, and should be one of the {rows:,} words"
        checks.add(key, fault(Relation.TOKENIZER, "it is not in the vocabulary", detail), wrong[0])
    elif ids:
        checks.holds(key)
