"""Open one side of a comparison, and group its tensors into weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from contract_fixtures.spec.contract import Contract

from ..checkpoints.gguf_header import gguf_values
from ..checkpoints.tensors import Checkpoint, CheckpointError, FileEntry
from ..metadata.files import CONFIG, read_config, section
from ..metadata.quantization import Quantization, quantizations
from ..metadata.settings import Settings, settings_of
from ..metadata.tokenizer import Tokenizer, folder_tokenizer, gguf_tokenizer
from .dialects import modules_of
from .findings import Relation, unjudged
from .modules import Modules
from .parts import TensorPart
from .recipe import GGUF, MLX, TRANSFORMERS
from .stored import DTYPES, Blocks, Numbers
from .views import View, matrix_shape

_BESIDE_A_WEIGHT = (".weight", ".bias", ".input_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True, eq=False)
class Model:
    path: Path  # as the user named it
    checkpoint: Checkpoint
    config: Mapping[str, Any]
    parts: tuple[TensorPart, ...]
    quantizations: tuple[Quantization, ...] = ()

    @property
    def files(self) -> list[Path]:
        """Those that were read."""
        configs = [*([self.beside(CONFIG)] if self.config else []), *(each.path for each in self.quantizations)]
        return [*self.checkpoint.paths, *dict.fromkeys(configs)]

    @property
    def is_gguf(self) -> bool:
        return self.checkpoint.container == "gguf"

    @property
    def is_bare(self) -> bool:
        """Whether it is a file of tensors alone, which was not given as a folder that a loader could open."""
        return not (self.is_gguf or self.config or self.path.is_dir())

    @property
    def is_whole(self) -> bool:
        """Whether its settings describe a model that could be built, and are not a few keys for some tensors."""
        return "block_count" in self.keys or bool(self.text_settings.stated.keys() & {"num_hidden_layers", "n_layers"})

    @cached_property
    def keys(self) -> dict[str, Any]:
        """A GGUF's settings, without the name of its architecture."""
        return gguf_values(self.checkpoint, self.full_key("")) if self.is_gguf else {}

    def full_key(self, key: str) -> str:
        return f"{self.checkpoint.architecture}.{key}"

    @cached_property
    def text_settings(self) -> Settings:
        """Those of a folder's text model."""
        config = dict(self.config) | section(self.config, "text_config")
        return settings_of(config, self.model_types[::-1], self.convention == MLX)

    def tokenizer(self) -> Tokenizer:
        """Reads it anew, so that no worker is born with its memory."""
        if self.is_gguf:
            return gguf_tokenizer(self.checkpoint)
        return folder_tokenizer(self.beside(CONFIG).parent, self.settings)

    def beside(self, name: str) -> Path:
        return self.checkpoint.paths[0].with_name(name)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config with a multimodal model's `text_config` on top, or GGUF's whole numbers by their last names."""
        numbers = {key.rpartition(".")[2]: number for key, number in self.checkpoint.integers.items()}
        return numbers | dict(self.config) | section(self.config, "text_config")

    @property
    def model_types(self) -> list[str]:
        """transformers' name for the whole, and for its text model."""
        names = (self.config.get("model_type"), self.settings.get("model_type"))
        return list(dict.fromkeys(name for name in names if isinstance(name, str) and name))

    @cached_property
    def convention(self) -> str:
        """Whose names and orders its tensors have."""
        if self.checkpoint.container == "gguf" or any(part.name.startswith("blk.") for part in self.parts):
            return GGUF
        return MLX if self.checkpoint.strings.get("format") == "mlx" or "quantization" in self.config else TRANSFORMERS


def model_of(path: Path, checkpoint: Checkpoint, contract: Contract, is_source: bool = False) -> Model:
    """A source's floats are what they are, whatever its loader would make of them."""
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors if tensor.size}
    if not tensors:
        raise CheckpointError(path, "it has no tensors")
    is_gguf = checkpoint.container == "gguf"
    config = {} if is_gguf else read_config(checkpoint.paths[0].with_name(CONFIG))
    parts: list[TensorPart] = []
    declared = () if is_gguf else tuple(quantizations(checkpoint.paths[0].parent, config, contract))
    modules = Modules(declared, contract)
    for name, module in ({} if is_gguf else modules_of(tensors, contract, modules.other_keys)).items():
        if packed := modules.part(name, module):
            parts.append(packed)
            for tensor in module.values():
                tensors.pop(tensor.name, None)
    names = [part.name.removesuffix(".weight") for part in parts]
    packed_modules = {name.rpartition(".")[0] for name in tensors if not name.endswith(_BESIDE_A_WEIGHT)}
    for tensor in tensors.values():
        part = _plain_part(tensor, contract)
        # Integers or FP8 beside tensors that the kit does not know are codes, in a format that it does not know.
        if not is_gguf and part.view and not part.format and tensor.name.removesuffix(".weight") in packed_modules:
            why = "it and the tensors beside it are in no format of the contract"
            part = TensorPart(part.name, part.type, None, problem=unjudged(Relation.UNREADABLE, why))
        parts.append(part)
    return Model(
        path, checkpoint, config, tuple(parts if is_source else modules.with_floats_judged(parts, names)), declared
    )


def _plain_part(tensor: FileEntry, contract: Contract) -> TensorPart:
    if tensor.unreadable or not (tensor.format or tensor.type in DTYPES):
        why = tensor.unreadable or "its type is not in the contract"
        return TensorPart(
            tensor.name, tensor.type, None, problem=unjudged(Relation.UNREADABLE, f"{tensor.type}: {why}")
        )
    if tensor.format and (tensor.recorded_layout or tensor.type not in DTYPES):
        out, in_ = tensor.matrix_shape
        blocks = Blocks(tensor, tensor.format, contract.layout(tensor.layout), (tensor.experts * out, in_))
        return TensorPart(tensor.name, tensor.type, View.of(blocks, tensor.shape), tensor.format)
    numbers = Numbers(tensor, matrix_shape(tensor.shape))
    return TensorPart(tensor.name, tensor.type, View.of(numbers, tensor.shape or (1,)), tensor.format)
