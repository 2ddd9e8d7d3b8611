"""The one list of roles: what a subject of each takes and returns, in terms that every transport can carry."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .arrays import AXES, DATA

INPUT_SCALE = "input_scale"


@dataclass(frozen=True)
class Signature:
    operation: str  # the role's name, in a config and in the line protocol
    # Of a Python callable, in order: "weight" or "weights", "format", and names of a call's arrays and settings.
    parameters: tuple[str, ...]
    result: str  # the name of the array that comes back. DATA is bytes, and any other is numbers.
    # Of the numbers, from "batch", "out", "in" and the settings. With none, it is any shape.
    axes: tuple[str, ...] = ()
    batched: tuple[str, ...] = ()  # the arrays whose first axis is the batch
    # The input pointers of a C function, and the parameter that each carries. With none, there is no C form.
    pointers: Mapping[str, str] = field(default_factory=dict)
    # The names of a call's settings. Python gets a word in place of each number of one that has words here.
    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    layouts: tuple[str, ...] = ("layout",)  # the keys with which a subject or an interface names its layouts
    takes_any_weight: bool = False  # whether it can be handed any one weight, and answers for all of it
    has_operations: bool = False  # whether suite/plans has a `plan` of operations under its name

    @property
    def holds_weights(self) -> bool:
        return "w" in self.pointers

    @property
    def takes_stack(self) -> bool:
        return "weights" in self.parameters

    @property
    def takes_batch(self) -> bool:
        return "batch" in self.axes

    @property
    def multiplies(self) -> bool:
        return "x" in self.parameters

    @property
    def keywords(self) -> tuple[str, ...]:
        """The further arrays that a subject may declare, in their order on the wire."""
        return (INPUT_SCALE, "bias") if self.multiplies else ()

    @property
    def has_activations(self) -> bool:
        """Whether it is handed some, or makes its own."""
        return self.multiplies or "tokens" in self.parameters

    @property
    def returns_bytes(self) -> bool:
        return self.result == DATA

    @property
    def has_source(self) -> bool:
        """Whether it reads the layout `source`, and writes `layout`."""
        return "source" in self.layouts

    @property
    def axes_text(self) -> str:
        return f"[{', '.join(self.axes)}]"


_LISTED = (
    Signature(
        "convert", ("weight",), DATA, pointers={"w": "weight"}, layouts=("layout", "source"), takes_any_weight=True
    ),
    Signature("decode", ("weight",), "W", ("out", "in"), pointers={"w": "weight"}, takes_any_weight=True),
    Signature(
        "matmul",
        ("weight", "x"),
        "y",
        ("batch", "out"),
        batched=("x",),
        pointers={"w": "weight", "x": "x"},
        takes_any_weight=True,
    ),
    Signature(
        "experts",
        ("weights", "x", "ids"),
        "y",
        ("batch", "k", "out"),
        batched=("x", "ids"),
        pointers={"w": "weights", "x": "x", "ids": "ids"},
        settings={"k": ()},
        takes_any_weight=True,
        has_operations=True,
    ),
    Signature(
        "lookup",
        ("weight", "rows"),
        "W",
        ("batch", "in"),
        batched=("rows",),
        pointers={"w": "weight", "rows": "rows"},
        takes_any_weight=True,
        has_operations=True,
    ),
    Signature(
        "shard",
        ("weight", "axis", "rank", "world"),
        DATA,
        pointers={"w": "weight"},
        settings={"axis": AXES, "rank": (), "world": ()},
        has_operations=True,
    ),
    Signature(
        "fuse",
        ("weights",),
        DATA,
        batched=("heights",),
        pointers={"w": "weights", "heights": "heights"},
        has_operations=True,
    ),
    Signature("quantize", ("values", "format"), DATA, pointers={"x": "values"}),
    Signature("load", ("path", "tensor_name"), "W", layouts=()),
    Signature("model", ("path", "tokens"), "logits", ("batch", "out"), batched=("tokens",), layouts=()),
)
SIGNATURES = {signature.operation: signature for signature in _LISTED}
