"""Hold a converted model's settings to its source's."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..metadata.files import CONFIG, Table, read_config, section
from ..metadata.settings import Settings, is_compared, is_same, settings_of
from .checks import KeyChecks
from .findings import Relation, Status, fault
from .intent import Intent
from .model import Model
from .recipe import ANY, GGUF, Recipe
from .rope import compare_factors
from .sizes import RecipeSizes, UnknownSizeError

NEEDED_KEYS = ("context_length", "embedding_length")  # by llama.cpp, in every architecture
# The shapes show these. A config that leaves one out is more often a sketch than a model of the default size.
_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
# What transformers works out for a key that is null, and writes down when it saves a config.
_DERIVED = {
    "num_key_value_heads": "num_attention_heads",
    "head_dim": "hidden_size // num_attention_heads",
    "partial_rotary_factor": 1,
}
# A config may have these though its type of model does not read them.
_READ_BY_SOME = (
    *("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"),
    "max_position_embeddings",
)
_JUDGED_ELSEWHERE = ("text_config", "quantization_config", "compression_config", "transformers.js_config")
_NULL_IS_OFF = ("sliding_window", "final_logit_softcapping", "attn_logit_softcapping", "clip_qkv")


def compare_settings(intent: Intent, checks: KeyChecks) -> None:
    source = intent.source
    converted = intent.converted
    if not (source.config or source.keys):
        checks.not_made.append("the settings, since the source has none")
    elif not (converted.config or converted.keys):
        if converted.is_bare or not source.is_whole:
            checks.not_made.append("the settings, since the converted file has none")
        else:
            key = f"{intent.architecture}.*" if converted.is_gguf else CONFIG
            checks.add(key, fault(Relation.SETTING, "the converted model has no settings, so no loader opens it"))
    elif source.is_gguf and converted.is_gguf:
        _between_ggufs(intent, checks)
    elif source.is_gguf or converted.is_gguf:
        _by_recipe(intent, checks)
    else:
        _between_folders(source, converted, checks)


def _values(expressions: Table, sizes: RecipeSizes) -> Iterator[tuple[str, Any]]:
    """Returns the value of each expression that has one."""
    for key, text in expressions.items():
        with suppress(UnknownSizeError):
            if text != "" and (value := sizes.value(str(text))) is not None:
                yield key, value


def by_name(keys: Table) -> dict[str, Any]:
    """Returns GGUF's keys as expressions spell them."""
    return {key.replace(".", "_"): value for key, value in keys.items()}


def loaded_keys(model: Model, recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that llama.cpp takes from a GGUF, with its defaults; or would, from a folder's conversion."""
    if not model.is_gguf:
        return _meant_keys(_given(model), recipe, {})
    keys = dict(model.keys)
    for key, text in recipe.absent.items():  # a default may follow from earlier ones
        keys = dict(_values({key: text}, RecipeSizes({}, by_name(keys)))) | keys
    return _with_effective_scaling(keys)


def _with_effective_scaling(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys with one way of saying that RoPE is not stretched, of the several that there are."""
    kind = keys.get("rope.scaling.type")
    if kind in ("none", "longrope") or (kind == "linear" and keys.get("rope.scaling.factor") in (0, 1)):
        return keys | {"rope.scaling.type": "none", "rope.scaling.factor": 1}
    return keys


def _given(model: Model, with_defaults: bool = True) -> dict[str, Any]:
    """Returns a folder's settings under their usual names and under its own."""
    settings = model.text_settings
    defaults = {key: value for key, value in settings.defaults.items() if model.is_whole or key not in _SIZES}
    given = {**model.settings, **(defaults if with_defaults else {}), **settings.stated}
    for key in _READ_BY_SOME if settings.defaults else ():
        if key not in settings.defaults:
            given.pop(key, None)
    given["preprocessor"] = _preprocessor(model)
    rope = section(given, "rope_scaling")
    if rope.get("rope_type") in ("linear", "yarn"):  # GGUF has tensors for the other kinds, or nothing
        given["stretched"] = rope
    if rope.get("rope_type") in ("longrope", "yarn"):
        given["uses_original_length"] = True
    if isinstance(given.get("layer_types"), list):
        given["is_sliding"] = [kind == "sliding_attention" for kind in given["layer_types"]]
    return given


def _meant_keys(given: Table, recipe: Recipe, keys: Table) -> dict[str, Any]:
    sizes = RecipeSizes(recipe.sizes, {**by_name(keys), **given})
    return _with_effective_scaling(dict(_values(recipe.settings, sizes)))


def _by_recipe(intent: Intent, checks: KeyChecks) -> None:
    gguf = intent.target
    recipe = intent.recipe
    loaded = loaded_keys(gguf, recipe)
    given = _given(intent.origin)
    meant = _meant_keys(given, recipe, gguf.keys)
    stated = _meant_keys(_given(intent.origin, with_defaults=False), recipe, gguf.keys)
    status = Status.FAULT if intent.has_recipe else Status.UNJUDGED
    needed = {} if recipe.only else recipe.absent  # an mmproj file has none of a text model's keys
    for key in {**meant, **gguf.keys, **needed}:
        has_defaults = intent.origin.is_whole and key in loaded
        if key in meant and (key in gguf.keys or (key in needed and (key in stated or has_defaults))):
            in_gguf = _one_value(loaded.get(key))
            in_folder = _one_value(meant[key])
            if intent.is_reversed:
                checks.equal(gguf.full_key(key), in_folder, in_gguf, status=status)
            else:
                checks.equal(gguf.full_key(key), in_gguf, in_folder, is_absent=key not in gguf.keys, status=status)
        elif key in gguf.keys or (key in NEEDED_KEYS and needed):
            checks.not_made.append(gguf.full_key(key))
    if intent.converted.is_gguf and not recipe.only:
        compare_factors(gguf, loaded, given, checks)


def _one_value(value: Any) -> Any:
    """Returns the number that all layers have, if they have one. A 0 is for a layer of another kind."""
    if isinstance(value, list) and all(type(each) is int for each in value):
        numbers = [each for each in value if each]
        return numbers[0] if len(set(numbers)) == 1 else numbers
    return value


def _between_ggufs(intent: Intent, checks: KeyChecks) -> None:
    source = intent.source
    converted = intent.converted
    recipe = intent.recipes.of_architecture(source.checkpoint.architecture) or intent.recipes.named(GGUF, ANY)
    checks.equal("general.architecture", converted.checkpoint.architecture, source.checkpoint.architecture)
    meant, found = (loaded_keys(model, recipe) for model in (source, converted))
    for key in {**source.keys, **converted.keys}:
        if key in meant:
            checks.equal(converted.full_key(key), found.get(key), meant[key], is_absent=key not in converted.keys)
        else:
            checks.not_made.append(converted.full_key(key))
    compare_factors(converted, found, source, checks)


def _between_folders(source: Model, converted: Model, checks: KeyChecks) -> None:
    if source.model_types and not set(source.model_types) & set(converted.model_types):
        if converted.model_types or source.is_whole:
            checks.equal("model_type", next(iter(converted.model_types), None), source.model_types[0])
        else:
            checks.not_made.append("the settings, since the converted config names no model")
        return
    _between_configs("", source.text_settings, converted.text_settings, checks)
    _between_tables("", source.config, converted.config, checks)
    if converted.config.get("vision_config"):
        meant, found = map(_preprocessor, (source, converted))
        for key in ("image_mean", "image_std", "rescale_factor"):
            if key in meant and (key in found or not found):
                checks.equal(f"preprocessor_config.{key}", found.get(key), meant[key])


def _preprocessor(model: Model) -> Table:
    newer = section(read_config(model.beside("processor_config.json")), "image_processor")
    return newer or read_config(model.beside("preprocessor_config.json"))


def _between_tables(prefix: str, source: Table, converted: Table, checks: KeyChecks) -> None:
    """Compares the configs inside two configs, such as a tower's. Whether a tower is there is a matter of tensors."""
    for key in source:
        meant = section(source, key)
        found = section(converted, key)
        if key.endswith("_config") and prefix + key not in _JUDGED_ELSEWHERE and meant and found:
            types = [str(meant.get("model_type"))]
            _between_configs(f"{prefix}{key}.", settings_of(meant, types), settings_of(found, types), checks)
            _between_tables(f"{prefix}{key}.", meant, found, checks)


def _flat(settings: Table) -> dict[str, Any]:
    rope = {f"rope_scaling.{key}": value for key, value in section(settings, "rope_scaling").items()}
    return {key: value for key, value in settings.items() if is_compared(key) and key != "rope_scaling"} | rope


def _loaded(settings: Settings) -> dict[str, Any]:
    loaded = _flat({"rope_scaling": {"rope_type": "default"}, **settings.loaded})
    return loaded | {key: value for key, value in _values(_DERIVED, RecipeSizes({}, loaded)) if loaded.get(key) is None}


def _between_configs(prefix: str, source: Settings, converted: Settings, checks: KeyChecks) -> None:
    meant = _loaded(source)
    found = _loaded(converted)
    stated = _flat(converted.stated)
    for key in _flat(source.stated) | stated:
        is_open = meant.get(key) is None and key not in _NULL_IS_OFF and not key.startswith("rope_scaling.")
        is_sketched = key in _SIZES and key not in source.stated and "hidden_size" not in source.stated
        is_read = key in source.defaults or key.startswith("rope_") or key in _DERIVED
        if is_open or is_sketched:
            checks.not_made += [] if found.get(key) is None else [prefix + key]
        elif key in stated or is_read or is_same(found.get(key), meant.get(key)):
            checks.equal(prefix + key, found.get(key), meant.get(key), is_absent=key not in stated)
        elif source.defaults or prefix:  # transformers has no such key, or leaves it out of an inner config
            checks.not_made.append(prefix + key)
        else:  # its default is not known
            checks.equal(prefix + key, None, meant.get(key), status=Status.UNJUDGED)
