"""The contract in words, as Markdown. The normative page and `layout-conformance explain` both print this."""

from collections.abc import Iterable, Sequence

from ..formats.blocks.arranging import segments_of
from ..formats.blocks.format import BlockFormat
from ..formats.blocks.packing import Base3, Packing, Planes, SixBitPairs, Words
from ..formats.blocks.parts import Integers, Scale
from ..formats.field import Field
from ..formats.layout import Layout, Segment
from .contract import Contract


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header) - 1)] + [0]
    cells.insert(1, ["-" * max(3, width) for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def byte_range(field: Field) -> str:
    return str(field.offset) if field.bytes == 1 else f"{field.offset}–{field.offset + field.bytes - 1}"


def describe_format(format: BlockFormat) -> str:
    size = f"{format.elements} {'elements' if format.elements > 1 else 'element'} in {format.bytes} bytes"
    ggml = "" if format.ggml_type is None else f", GGUF type {format.ggml_type}"
    if format.is_float:
        return f"{size}{ggml}. The weight is one `{format.scale.type.name}`."
    rows = ((byte_range(field), f"`{field.name}`", _field_use(format, field)) for field in format.fields)
    lines = [f"- `scale`: {_scale(format.scale)}"]
    if format.min:
        lines.append(f"- `min`: {_scale(format.min)}")
    if format.sub_scales:
        lines += _integers("sub", "k", format.sub_scales)
    if format.codes:
        lines += _integers("value", "i", format.codes)
        lines.append(f"- `weight[i] = {_formula(format)}`")
    else:
        lines.append("- The other bits index and sign a large codebook. `gguf.dequantize` defines the values.")
    lines += [f"- `{sums.field.name}`, in `{sums.type}`: {sums.words}" for sums in format.sums]
    use = " It is only for activations." if format.only_activations else ""
    return "\n\n".join([f"{size}{ggml}.{use}", table(("bytes", "field", "holds"), rows), "\n".join(lines)])


def _field_use(format: BlockFormat, field: Field) -> str:
    uses = [name for name, scale in zip(("scale", "min"), format.scales, strict=False) if scale.field == field]
    if format.sub_scales and field in format.sub_scales.packing.fields:
        uses.append("sub-scales and sub-mins" if format.sub_scales.with_mins else "sub-scales")
    if format.codes and field in format.codes.packing.fields:
        uses.append("codes")
    if format.codebook and field != format.scale.field and (not uses or field.name != "scales"):
        uses.append("codebook bits")
    if any(sums.field == field for sums in format.sums):
        uses.append("derived sums")
    return ", ".join(uses) or "padding"


def _scale(scale: Scale) -> str:
    factor = "" if scale.factor == 1 else f", times {scale.factor}"
    if scale.scattered:
        return f"one `{scale.type.name}`{factor}, joined lowest part first from {_packing(scale.scattered, 'k')}"
    count = "one" if scale.count == 1 else str(scale.count)
    return f"{count} `{scale.type.name}` in `{scale.field.name}`{factor}"


def _integers(name: str, index: str, integers: Integers) -> list[str]:
    if integers.table:
        meaning = f"entry `code` of `{', '.join(f'{entry:g}' for entry in integers.table)}`"
    else:
        meaning = "`code`" if not integers.bias else f"`code {_sign(integers.bias)} {abs(integers.bias)}`"
        if integers.signed:
            meaning += ", read as two's complement"
    if integers.reserved:
        meaning += f" (reserved: code {', '.join(map(str, integers.reserved))})"
    if integers.optional:
        meaning += f" (a quantizer need not write code {', '.join(map(str, integers.optional))})"
    return [
        f"- `{name}[{index}]`, {integers.packing.count} of them: {meaning}",
        f"  - `code`: {_packing(integers.packing, index)}",
    ]


def _sign(number: int) -> str:
    return "-" if number < 0 else "+"


def _packing(packing: Packing, index: str) -> str:
    if isinstance(packing, SixBitPairs):
        return f"`code[{index}]` of the six-bit pairs in `{packing.field.name}`"
    if isinstance(packing, Words):
        shifts = ", ".join(map(str, packing.shifts))
        return f"{packing.width} bits at bit {shifts} of each {packing.word_bytes}-byte word of `{packing.field.name}`"
    if isinstance(packing, Base3):
        parts = zip(packing.fields, packing.digits, strict=True)
        return "base 3, " + ", then ".join(f"{digits} digits a byte in `{field.name}`" for field, digits in parts)
    terms, shift = [], 0
    for plane in packing.planes:
        terms.append(
            f"plane({plane.field.name}, {plane.width}, {plane.run})[{index}]" + (f" * {1 << shift}" if shift else "")
        )
        shift += plane.width
    return f"`{' + '.join(terms)}`"


def _formula(format: BlockFormat) -> str:
    subs = format.sub_scales
    own = f"[i / {format.elements // format.scale.count}]" if format.scale.count > 1 else ""
    count = subs.packing.count // (2 if subs.with_mins else 1) if subs else 1
    k = f"i / {format.elements // count}"
    formula = f"scale{own}{f' * sub[{k}]' if subs else ''} * value[i]"
    if format.min:
        formula += f" {_sign(format.min_sign)} min{own}{f' * sub[{count} + {k}]' if subs and subs.with_mins else ''}"
    return formula


def describe_layout(layout: Layout, format: BlockFormat) -> str:
    group = "all rows in one group" if layout.rows is None else f"rows in groups of {layout.rows}"
    return f"{group}; {describe_tile(layout, format)}"


def describe_tile(layout: Layout, format: BlockFormat) -> str:
    if layout.keeps_blocks_whole:
        return "whole blocks"
    fields = ", ".join(map(_segment, segments_of(format, layout)))
    return f"planar: {fields}" if layout.planar else fields


def _segment(segment: Segment) -> str:
    words = [f"`{segment.field.name}`"]
    if segment.by != segment.field.bytes:
        words.append(f"by {segment.by}")
    if segment.xor:
        words.append(f"xor 0x{segment.xor:02X}")
    if segment.swap_rows_with_sub_blocks:
        words.append("swapped")
    return " ".join(words)


def layouts_table(contract: Contract, format: BlockFormat) -> str:
    held = (layout for layout in contract.layouts.values() if layout.holds(format))
    return table(("layout", "order"), ((f"`{layout.name}`", describe_layout(layout, format)) for layout in held))


def legend(format: BlockFormat) -> list[str]:
    """How to read the packings that a format uses."""
    kinds = {type(integers.packing) for integers in (format.sub_scales, format.codes) if integers}
    return [text for kind, text in LEGENDS.items() if kind in kinds]


LEGENDS: dict[type, str] = {
    Planes: """\
**Planes.** `plane(field, width, run)` is a list of `width`-bit values. The field is read in groups of `run` bytes.
Each group gives `run` values from the lowest `width` bits of its bytes, then `run` from the next `width` bits, and so
on. So value `i` is:

    per_group = run * 8 / width
    byte      = field[i / per_group * run + i % run]
    value     = (byte >> (i % per_group / run * width)) & ((1 << width) - 1)""",
    SixBitPairs: """\
**Six-bit pairs.** Twelve bytes `s` hold sixteen codes: eight sub-scales, then eight sub-mins. For `j` in 0 to 3:

    code[j]     = s[j] & 63                            code[8 + j]  = s[j + 4] & 63
    code[4 + j] = (s[j + 8] & 15) | (s[j] >> 6) << 4   code[12 + j] = (s[j + 8] >> 4) | (s[j + 4] >> 6) << 4""",
    Base3: """\
**Base 3.** Digit `n` of a byte is `((byte * 3^n) % 256) * 3 / 256`. A field gives digit 0 of each of its bytes,
then digit 1 of each, and so on. A writer forms `v = 81·d0 + 27·d1 + 9·d2 + 3·d3 + d4`, with 0 for a missing digit,
and stores `(v * 256 + 242) / 243`.""",
}
