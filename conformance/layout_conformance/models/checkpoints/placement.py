"""Which layout, and which name, each tensor has after a conversion. `audit` and `relayout` share the answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from contract_fixtures import ContractError
from contract_fixtures.formats.layout import ROW_MAJOR, Layout
from contract_fixtures.spec.contract import Contract

from .tensors import Checkpoint, FileEntry
from .wildcards import filled, matches, stars_of

Rules = Sequence[tuple[str, str]]  # a pattern and what follows from it; the first match wins


@dataclass(frozen=True)
class Destination:
    tensor: FileEntry
    layout: Layout
    why_not: str = ""  # why it stays in ROW_MAJOR although another layout was asked for


def place(model: Checkpoint, contract: Contract, layout: str, overrides: Rules = ()) -> list[Destination]:
    """`layout` is for block-quantized matrices. An override also moves matrices of floats."""
    default = contract.layout(layout)
    canonical = contract.layout(ROW_MAJOR)
    check_patterns("--override", (pattern for pattern, _ in overrides), model)
    rules = [(pattern, contract.layout(name)) for pattern, name in overrides]
    placements = []
    for tensor in model.tensors:
        if tensor.format is None or not tensor.has_grid:
            placements.append(Destination(tensor, canonical))
            continue
        usual = canonical if tensor.format.is_float else default
        wanted = next((each for pattern, each in rules if matches([pattern], tensor.name)), usual)
        try:
            wanted.check(tensor.format, tensor.matrix_shape[0])
            placements.append(Destination(tensor, wanted))
        except ContractError as error:  # as in ggml, which repacks what fits and leaves the rest
            placements.append(Destination(tensor, canonical, str(error)))
    refusal = next((each.why_not for each in placements if each.why_not), None)
    if refusal and all(each.layout.is_canonical for each in placements):
        raise ContractError(f"{model.paths[0]}: no tensor can take the layout: {refusal}")
    return placements


def check_patterns(option: str, patterns: Iterable[str], model: Checkpoint) -> None:
    for pattern in patterns:
        if not any(matches([pattern], tensor.name) for tensor in model.tensors):
            some = ", ".join(repr(tensor.name) for tensor in model.tensors[:3])
            raise ContractError(f"{option}: {pattern!r} matches no tensor of {model.paths[0]}, such as {some}")


def renamed(model: Checkpoint, renames: Rules) -> dict[str, str]:
    """Each tensor's new name. A `*` in a new name takes what the pattern's next `*` stood for."""
    check_patterns("--rename", (pattern for pattern, _ in renames), model)
    names = {tensor.name: tensor.name for tensor in model.tensors}
    for pattern, new in reversed(renames):
        if new.count("*") != pattern.count("*"):
            raise ContractError(f"--rename: {pattern!r} and {new!r} must have the same number of `*`")
        for name in names:
            if (stars := stars_of(pattern, name)) is not None:
                names[name] = filled(new, stars)
    return names
