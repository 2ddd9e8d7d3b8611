"""Judge a converter's whole output against its source, tensor by tensor."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from contract_fixtures.arrays import DATA
from contract_fixtures.formats.layout import ROW_MAJOR, Layout
from contract_fixtures.spec.contract import Contract

from ...wrong_layout import declared_text, find_layout, swapped_shapes
from .comparison import Comparison, Damage
from .matrices import Progress, no_progress
from .placement import Destination
from .tensors import Checkpoint, FileEntry

# Each status, and what it makes of the audit.
STATUSES = {
    "as-declared": "holds",
    "left-canonical": "holds",
    "cannot-tell": "holds",
    "skipped": "holds",
    "extra": "holds",
    "wrong-layout": "violation",
    "permuted-twice": "violation",
    "swapped-grid": "violation",
    "corrupt": "violation",
    "mislabelled": "violation",
    "missing": "violation",
    "unchecked": "incomplete",
}

_EXPERTS_SHOWN = 8


@dataclass(frozen=True)
class AuditFinding:
    status: str
    message: str = ""
    details: Mapping[str, Any] = field(default_factory=dict)


def audit(
    placements: Iterable[Destination],
    converted: Checkpoint,
    names: Mapping[str, str],
    contract: Contract,
    progress: Progress = no_progress,
) -> Iterator[tuple[Destination, AuditFinding]]:
    """`names` says what each tensor is called in `converted`."""
    tensors = {tensor.name: tensor for tensor in converted.tensors}
    for placement in placements:
        source, name = placement.tensor, names[placement.tensor.name]
        if name not in tensors:
            finding = AuditFinding("missing", f"the converted file has no tensor {name!r}")
        elif source.unreadable:
            finding = AuditFinding("unchecked", source.unreadable)
        else:
            finding = _judge(placement, tensors[name], converted.container, contract, progress)
        yield placement, finding


def _judge(
    placement: Destination, converted: FileEntry, container: str, contract: Contract, progress: Progress
) -> AuditFinding:
    source = placement.tensor
    mislabel = _mislabel(placement, converted, container)
    # Of a type that is not known, only the room is: the bytes, and then padding.
    if converted.size < source.size or (converted.size > source.size and not converted.unreadable):
        sizes = f"it has {converted.size:,} bytes, not {source.size:,}"
        return AuditFinding("corrupt", f"{sizes}; {mislabel}" if mislabel else sizes)
    with source.path.open("rb", buffering=0) as ours, converted.path.open("rb", buffering=0) as theirs:
        comparison = Comparison(source, ours, contract.layout(source.layout), converted, theirs)
        finding = _judge_bytes(comparison, placement, contract, progress)
    if not mislabel:
        return finding
    if STATUSES[finding.status] == "holds":
        return AuditFinding("mislabelled", f"the bytes are right, but {mislabel}")
    return replace(finding, message=f"{finding.message}; also, {mislabel}")


def _mislabel(placement: Destination, converted: FileEntry, container: str) -> str:
    """Plain bytes may go under any label. One that names a format is a claim about them, and must be true."""
    source = placement.tensor
    is_ragged = converted.unreadable and converted.ggml_type == source.ggml_type
    if not (converted.recorded_layout or is_ragged or (container == "gguf" and converted.format)):
        return ""
    if (converted.type, converted.experts, converted.matrix_shape) != (
        source.type,
        source.experts,
        source.matrix_shape,
    ):
        return f"it is labelled {converted.label}"
    if converted.recorded_layout not in (None, placement.layout.name):
        return f"the file records it as {converted.recorded_layout}"
    return ""


def _judge_bytes(
    comparison: Comparison, placement: Destination, contract: Contract, progress: Progress
) -> AuditFinding:
    source, layout = placement.tensor, placement.layout
    if layout.name == source.layout:
        byte = comparison.first_unequal_byte(progress)
        if byte is not None and source.format is None:
            return AuditFinding("corrupt", f"byte {byte:,} is the first that differs", {"first_bad_byte": byte})
        damage = None if byte is None else comparison.damage(layout)
    else:
        damage = comparison.damage(layout, progress)
    if damage:
        return _another_order(comparison, layout, damage, contract) or _corrupt(source, damage)
    if placement.why_not:
        return AuditFinding("left-canonical", placement.why_not)
    if source.format is None or not source.has_grid or (source.format.is_float and layout.is_canonical):
        return AuditFinding("as-declared")
    out, width = source.matrix_shape[0], source.matrix_shape[1] // source.format.elements
    if layout.keeps_blocks_whole and 1 in (out, width):
        return AuditFinding(
            "cannot-tell", f"its bytes are right, but on a grid of {out} × {width} blocks nothing moves"
        )
    if layout.name != source.layout and comparison.first_unequal_byte() is None:
        return AuditFinding("cannot-tell", f"its bytes are right, but they are the same in {source.layout}")
    return AuditFinding("as-declared")


def _another_order(comparison: Comparison, declared: Layout, damage: Damage, contract: Contract) -> AuditFinding | None:
    source, format = comparison.source, comparison.source.format
    if format is None or not source.has_grid:
        return None
    out, width = source.matrix_shape[0], source.matrix_shape[1] // format.elements
    which = "it is"
    if len(damage.experts) < source.experts:
        some = ", ".join(map(str, damage.experts[:_EXPERTS_SHOWN]))
        if len(damage.experts) > _EXPERTS_SHOWN:
            some += ", ..."
        which = f"{len(damage.experts)} of its {source.experts} experts ({some}) are"
    if real := find_layout(contract, format, out, declared, lambda layout: comparison.is_in(layout, damage.experts)):
        message = f"{which} in {real.text}, not {declared_text(declared, format, real)}"
        if ROW_MAJOR in real.names and declared.rows is None and declared.keeps_blocks_whole and out == width:
            message += "; on this square grid, moving it twice gives the same"
        return AuditFinding("wrong-layout", message, {"found_layout": real.names[0]} if real.names else {})
    # A wrong move misplaces most blocks. Testing for one takes another pass, which a few bad ones are not worth.
    if 8 * damage.blocks < len(damage.experts) * out * width:
        return None
    for how, shape in swapped_shapes(format, declared, source.matrix_shape):
        if comparison.source_layout.holds(format, shape[0]) and comparison.is_moved_as(declared, shape, damage.experts):
            return AuditFinding("swapped-grid", f"{which} moved with {how}")
    if declared.is_canonical:
        return None
    if comparison.is_moved_twice(declared, damage.experts):
        return AuditFinding("permuted-twice", f"{which} moved to {declared.name} twice")
    if source.experts > 1 and comparison.source_layout.is_canonical and comparison.is_in(declared, [None]):
        message = f"its experts are moved together, as one matrix of {source.experts * out} rows, not each on its own"
        return AuditFinding("wrong-layout", message)
    return None


def _corrupt(source: FileEntry, damage: Damage) -> AuditFinding:
    assert source.format is not None
    expert, row, block, byte = damage.first
    name, total = source.format.field_at(DATA, byte).name, source.size // source.format.bytes
    where = f"{source.expert_label(expert)}row {row}, block {block}, in the field `{name}`"
    first = {"expert": expert, "row": row, "block": block, "field": name}
    message = f"{damage.blocks:,} of {total:,} blocks differ; the first is at {where}"
    return AuditFinding("corrupt", message, {"bad_blocks": damage.blocks, "first_bad_block": first})
