"""What is meant to happen to each tensor between two checkpoints, by the tables and by `--expect`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from contract_fixtures import ContractError
from contract_fixtures.formats.tensors.format import TensorFormat

from .architectures import ALREADY_PERMUTED, ARCHITECTURES, NORMS, ROTARY, Architecture
from .changes import IGNORED, PERMUTED, SHIFTED, TRANSPOSED, UNPERMUTED, Change, Changes
from .model import Model
from .names import matches
from .parts import Part

GGUF, MLX, TRANSFORMERS = "GGUF", "MLX", "transformers"
Expectations = Sequence[tuple[str, Changes]]  # the first pattern that matches wins


def _convention(model: Model) -> str:
    if model.checkpoint.container == "gguf" or any(part.name.startswith("blk.") for part in model.parts):
        return GGUF
    return MLX if model.checkpoint.strings.get("format") == "mlx" or "quantization" in model.config else TRANSFORMERS


@dataclass(frozen=True, eq=False)
class Intent:
    source: Model
    converted: Model
    expectations: Expectations

    def __post_init__(self) -> None:
        names = {part.name for model in (self.source, self.converted) for part in model.parts}
        for pattern, _ in self.expectations:
            if not any(matches([pattern], name) for name in names):
                some = ", ".join(repr(part.name) for part in self.converted.parts[:3])
                raise ContractError(f"--expect: {pattern!r} matches no tensor of either side, such as {some}")

    @cached_property
    def conventions(self) -> dict[Model, str]:
        return {model: _convention(model) for model in (self.source, self.converted)}

    @cached_property
    def name(self) -> str | None:
        """Of the architecture. A GGUF's own decides, since that is how it will be run."""
        models = (self.converted, self.source)
        stated = [model.checkpoint.architecture for model in models] + [model.architecture for model in models]
        name = next(filter(None, stated), None)
        if any(stated[:2]):
            return name
        return next((key for key, each in ARCHITECTURES.items() if name in each.model_types), name)

    @cached_property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.name or "", Architecture(()))

    @property
    def is_known(self) -> bool:
        """Between two checkpoints of one convention nothing is meant to change, whatever the architecture."""
        return self.name in ARCHITECTURES or len(set(self.conventions.values())) == 1

    def stated(self, *parts: Part) -> Changes | None:
        """What `--expect` says of a tensor, under any of its names."""
        for pattern, changes in self.expectations:
            if any(matches([pattern], part.name) for part in parts):
                return changes
        return None

    def is_ignored(self, *parts: Part) -> bool:
        return Change(IGNORED) in (self.stated(*parts) or ())

    def is_input_major(self, model: Model, part: Part, name: str) -> bool:
        """A quantizer turns such a matrix round, so that its groups run along the inputs."""
        is_plain = self.conventions[model] == TRANSFORMERS and not isinstance(part.format, TensorFormat)
        return is_plain and matches(self.architecture.input_major, name)

    def expected(self, source: Part, converted: Part, name: str) -> Changes:
        """`name` is the tensor's in GGUF."""
        if (stated := self.stated(converted, source)) is not None:
            return tuple(self._with_heads(change, name) for change in stated)
        before, after = self._form(self.source, source, name), self._form(self.converted, converted, name)
        undone = (change.inverse for change in reversed(before) if change not in after)
        return (*undone, *(change for change in after if change not in before))

    def _form(self, model: Model, part: Part, name: str) -> Changes:
        """How a checkpoint holds a tensor, against a linear layer of transformers."""
        changes, is_gguf = [], self.conventions[model] == GGUF
        if self.is_input_major(model, part, name):
            changes.append(Change(TRANSPOSED))
        is_permuted = is_gguf or matches(ALREADY_PERMUTED, part.name)
        if self.architecture.permutes_qk and is_permuted and matches(ROTARY, name):
            changes.append(self._with_heads(Change(PERMUTED), name))
        if self.architecture.norm_shift and is_gguf and matches([NORMS], name):
            changes.append(Change(SHIFTED, self.architecture.norm_shift))
        return tuple(changes)

    def _with_heads(self, change: Change, name: str) -> Change:
        if change.kind not in (PERMUTED, UNPERMUTED) or change.amount:
            return change
        key = next((key for pattern, key in ROTARY.items() if matches([pattern], name)), "head_count")
        return replace(change, amount=self.source.heads(key) or self.converted.heads(key) or 0)
