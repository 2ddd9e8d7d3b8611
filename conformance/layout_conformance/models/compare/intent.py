"""What is meant to happen between two checkpoints: by the recipe that fits them, and by `--expect`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..checkpoints.wildcards import matches
from ..metadata.files import read_config, section
from .limits import Method
from .model import Model
from .names import block_of, key_name, unwrapped
from .parts import TensorPart
from .recipe import ANY, GGUF, MLX, TRANSFORMERS, Recipe, Recipes, Rule
from .sizes import RecipeSizes
from .steps import IGNORED, SHIFTED, Step, Steps

Expectations = Sequence[tuple[str, Steps]]  # the first pattern that matches wins

# How a checkpoint names its quantizer: in its config, or by a modifier in the recipe that llm-compressor saves.
_METHODS = {
    **dict.fromkeys(("gptq", "auto-round", "GPTQModifier", "AutoRoundModifier"), Method.COMPENSATED),
    **dict.fromkeys(
        ("awq", "AWQModifier", "W4A16_AWQ", "W4A8_AWQ", "mse", "memoryless_mse", "imatrix_mse"), Method.CLIPPED
    ),
}
_MODIFIERS = "recipe.yaml"
_IMATRIX_KEYS = "quantize.imatrix."


@dataclass(frozen=True, eq=False)
class Intent:
    source: Model
    converted: Model
    recipes: Recipes
    expectations: Expectations = ()
    is_calibrated: bool = False  # by the user's word
    seen: tuple[Rule, ...] = ()  # the changes that were found, where there is no recipe

    @cached_property
    def is_reversed(self) -> bool:
        """Recipes lead away from transformers, and from MLX to GGUF. Going the other way undoes one."""
        rank = (TRANSFORMERS, MLX, GGUF).index
        return rank(self.source.convention) > rank(self.converted.convention)

    @property
    def origin(self) -> Model:
        """The side that the recipe starts from."""
        return self.converted if self.is_reversed else self.source

    @property
    def target(self) -> Model:
        return self.source if self.is_reversed else self.converted

    @property
    def keeps_convention(self) -> bool:
        return self.source.convention == self.converted.convention

    @cached_property
    def architecture(self) -> str | None:
        """A GGUF's own decides, since that is how it will be run."""
        gguf = self.target.checkpoint.architecture
        if gguf is None and (usual := self.recipes.of_type(GGUF, self._model_types)):
            return usual.architecture
        return gguf or next(iter(self._model_types), None)

    @property
    def _model_types(self) -> list[str]:
        return self.origin.model_types or self.target.model_types

    @cached_property
    def own_recipe(self) -> Recipe | None:
        if self.keeps_convention and self.target.convention != TRANSFORMERS:
            return None
        if self.origin.convention == MLX:  # it stands for transformers' model only if mlx_lm changes nothing
            before = self.recipes.find(MLX, None, self._model_types)
            if before is None or before.rules or before.respelt:
                return None
        return self.recipes.find(self.target.convention, self.target.checkpoint.architecture, self._model_types)

    @cached_property
    def recipe(self) -> Recipe:
        """Its own, or else what the target does to any model."""
        general = self.recipes.named(self.target.convention, ANY)
        if self.keeps_convention and self.target.convention != TRANSFORMERS:
            return Recipe(general.target, ANY, not_weights=general.not_weights, sizes=general.sizes)
        if self.own_recipe is None and self.target.checkpoint.architecture == "clip":
            general = self.recipes.named(GGUF, "clip")
        recipe = self.own_recipe or replace(general, rules=(*self.seen, *general.rules))
        sizes = RecipeSizes(recipe.sizes, self.origin.settings)
        return replace(recipe, respelt={theirs: sizes.filled(ours) for theirs, ours in recipe.respelt.items()})

    def layer(self, part: TensorPart) -> int | None:
        """Returns the number of its layer, which the recipe may have changed."""
        return block_of(key_name(part.name, self.recipe.respelt))

    def excuses(self, part: TensorPart) -> list[tuple[str, str]]:
        """Returns the entries of the recipe by which a conversion may leave out this part of the source."""
        name = key_name(part.name, self.recipe.respelt)
        sizes = RecipeSizes(self.recipe.sizes, self.source.settings)
        fitting = (entry for entry in self.recipe.left_out if matches(entry[:1], name))
        return [entry for entry in fitting if sizes.given(layer=block_of(name)).optional(entry[1])]

    @property
    def has_recipe(self) -> bool:
        """Between two checkpoints of one convention nothing is meant to change, whatever the architecture."""
        return self.keeps_convention or self.own_recipe is not None

    @property
    def is_known(self) -> bool:
        """A user who has stated some tensor's relation has said what is meant, and that the rest is unchanged."""
        return self.has_recipe or any(Step(IGNORED) not in steps for _, steps in self.expectations)

    def has_recipe_for(self, part: TensorPart) -> bool:
        """mlx_lm drops towers. One that is there was converted by a tool for which the kit has no recipe."""
        is_foreign = self.target.convention == MLX and not self.keeps_convention and self.tower_of(part) is not None
        return self.has_recipe and not (is_foreign and not self.recipes.is_own(self.recipe))

    @property
    def is_familiar(self) -> bool:
        """Whether any recipe is for this type of model, or it states none."""
        return not self._model_types or self.recipes.of_type(GGUF, self._model_types) is not None

    def tower_of(self, part: TensorPart) -> str | None:
        """Returns the key by which a config declares the tower that this part belongs to."""
        name = unwrapped(part.name)
        return next((key for key, patterns in self.recipe.towers.items() if matches(patterns, name)), None)

    @cached_property
    def sizes(self) -> RecipeSizes:
        tokens = _AddedTokens(self.origin.checkpoint.paths[0].parent)
        return RecipeSizes(self.recipe.sizes, self.target.settings | self.origin.settings | {"added_tokens": tokens})

    def stated(self, *parts: TensorPart) -> Steps | None:
        """Returns what `--expect` says of a tensor, under any of its names."""
        for pattern, steps in self.expectations:
            if any(matches([pattern], part.name) for part in parts):
                return steps
        return None

    def is_ignored(self, *parts: TensorPart) -> bool:
        return Step(IGNORED) in (self.stated(*parts) or ())

    @cached_property
    def _quantization(self) -> dict[str, object]:
        return next(({"quant_method": each.method, **each.config} for each in self.converted.quantizations), {})

    @cached_property
    def method(self) -> Method:
        """The one that the converted checkpoint names. Its errors have no say in this."""
        if self.is_calibrated:
            return Method.COMPENSATED
        if any(key.startswith(_IMATRIX_KEYS) for key in self.converted.checkpoint.keys):
            return Method.WEIGHTED
        names = {str(self._quantization.get(key)) for key in ("quant_method", "quant_algo")}
        modifiers = self.converted.beside(_MODIFIERS)
        if self._quantization and modifiers.is_file():
            names |= {line.strip(" :") for line in modifiers.read_text("utf-8", "replace").splitlines()}
        groups = section(self._quantization, "config_groups")
        for weights in (section(section(groups, name), "weights") for name in groups):
            names.add("gptq" if weights.get("actorder") else str(weights.get("observer")))  # only GPTQ orders columns
        return next((method for name, method in _METHODS.items() if name in names), Method.NEAREST)

    @cached_property
    def norm_shift(self) -> float | None:
        """What the converted model adds to the weights of its layers' norms, if that is known.

        llama.cpp adds nothing, so it is what its converter adds, less what the converter of this model has.
        """
        if self.converted.convention == GGUF:
            return 0.0
        gguf = self.recipes.of_type(GGUF, self._model_types)
        if gguf is None:
            return None
        own = self.recipes.find(MLX, None, self._model_types) if self.converted.convention == MLX else None
        return _shift_of(gguf, "blk.0.attn_norm.weight") - _shift_of(own, "layers.0.input_layernorm.weight")

    @property
    def is_rotated(self) -> bool:
        own = section(self.source.settings, "quantization_config").get("transform_config")
        return bool(declared := self._quantization.get("transform_config")) and declared != own


def _shift_of(recipe: Recipe | None, name: str) -> float:
    rules = [rule for rule in recipe.rules if matches([rule.name], name)] if recipe else []
    return sum(float(each.arguments[0]) for rule in rules[:1] for each in rule.pieces[0] if each.kind == SHIFTED)


@dataclass(frozen=True)
class _AddedTokens:
    """A tokenizer's special ids by their text. Its files are large, and are read only if a recipe asks."""

    folder: Path

    def __getitem__(self, text: str) -> int:
        by_id = section(read_config(self.folder / "tokenizer_config.json"), "added_tokens_decoder")
        tokens = [{"id": number, **token} for number, token in by_id.items()]
        tokens = tokens or read_config(self.folder / "tokenizer.json").get("added_tokens", [])
        return {token["content"]: int(token["id"]) for token in tokens}[text]
