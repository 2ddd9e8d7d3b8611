"""What the checkpoints of each quantization method can hold, and what they call it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..formats.tensors.format import TensorFormat
from ..spec.checkpoints import config_of
from ..spec.contract import AnyFormat
from .architectures import Slot

COMPRESSED_TENSORS = "compressed-tensors"


@dataclass(frozen=True)
class CheckpointMethod:
    name: str
    packs_ends: bool = False  # the embedding and the head
    can_mix: bool = False
    can_exclude: bool = True
    always_has_input_scales: bool = False
    skip_keys: tuple[str, ...] = ()  # that list the modules which stay floats
    stack: str | None = None  # the module that holds all the experts
    cache_scales: Mapping[str, str] = field(default_factory=dict)  # by kind: the name, after that of the layer

    def name_of(self, slot: Slot) -> str:
        """Returns a tensor's name in a folder."""
        return slot.name.replace(f"experts.{slot.expert}", self.stack) if self.stack else slot.name


FLOATS = CheckpointMethod("floats", can_exclude=False)
_LISTED = (
    CheckpointMethod("gguf", packs_ends=True, can_mix=True),
    CheckpointMethod("mlx", packs_ends=True, can_mix=True, stack="switch_mlp"),
    CheckpointMethod("gptq"),
    CheckpointMethod("awq", skip_keys=("modules_to_not_convert",)),
    CheckpointMethod("fp8", skip_keys=("modules_to_not_convert", "ignored_layers")),
    CheckpointMethod("bitsandbytes", skip_keys=("llm_int8_skip_modules",)),
    CheckpointMethod(
        COMPRESSED_TENSORS,
        can_mix=True,
        skip_keys=("ignore",),
        cache_scales={"k": "self_attn.k_scale", "v": "self_attn.v_scale"},
    ),
    CheckpointMethod(
        "modelopt",
        always_has_input_scales=True,
        skip_keys=("ignore",),
        cache_scales={"k": "self_attn.k_proj.k_scale", "v": "self_attn.v_proj.v_scale"},
    ),
)
_METHODS = {method.name: method for method in _LISTED}
_ONLY_FOR_GPT_OSS = "mxfp4"


def method_of(format: AnyFormat) -> CheckpointMethod:
    """Returns the method whose checkpoints hold this format. Of an engine's own, only its config is known."""
    if not isinstance(format, TensorFormat):
        return _METHODS["gguf"]
    config = config_of(format)
    name = "mlx" if "quantization" in config else config.get("quantization_config", {}).get("quant_method", "")
    return _METHODS.get(name) or CheckpointMethod(name, can_exclude=False)


def has_container(format: AnyFormat) -> bool:
    """Returns whether a model of the kit's architectures can be stored in this format."""
    if isinstance(format, TensorFormat):
        return bool(format.checkpoint) and method_of(format).name != _ONLY_FOR_GPT_OSS
    return format.ggml_type is not None and not format.only_activations


def scheme_of(format: AnyFormat) -> dict[str, object]:
    """Returns how compressed-tensors describes the format's numbers, or nothing if it is not one of its own."""
    if not isinstance(format, TensorFormat) or not format.checkpoint or method_of(format).name != COMPRESSED_TENSORS:
        return {}
    return dict(config_of(format)["quantization_config"]["config_groups"]["group_0"]["weights"])


def takes_activations(format: AnyFormat, x_format: AnyFormat | None) -> bool:
    """Returns whether a checkpoint can ask for these activations beside these weights."""
    if method_of(format).always_has_input_scales:
        return x_format is format
    weights = scheme_of(format)
    inputs = scheme_of(x_format) if x_format else {}
    return bool(weights and inputs) and all(weights[key] == inputs[key] for key in ("type", "num_bits"))


def whole_tensor_scales(format: AnyFormat) -> list[str]:
    """Returns the format's tensors that hold one number for a whole weight. For activations, those are calibrated."""
    operands = format.operands.values() if isinstance(format, TensorFormat) else ()
    return [operand.place.tensor for operand in operands if operand.place and operand.per == (None, None)]
