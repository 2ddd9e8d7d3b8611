"""Turn a contract's JSON descriptions into formats and layouts, refusing those that cannot work."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import ContractError, look_up, unknown_name
from ..formats.blocks.format import BlockFormat
from ..formats.blocks.packing import Base3, Packing, Plane, Planes, SixBitPairs, Words
from ..formats.blocks.parts import Codebook, Integers, Scale, Sums
from ..formats.field import Field
from ..formats.floats import FLOAT_TYPES
from ..formats.layout import Layout, Segment

Json = Mapping[str, Any]
Fields = Mapping[str, Field]


def require(holds: object, reason: str) -> None:
    if not holds:
        raise ContractError(reason)


def _field(fields: Fields, name: str) -> Field:
    if name not in fields:
        raise ContractError(unknown_name("field", name, fields))
    return fields[name]


def parse_format(name: str, data: Json) -> BlockFormat:
    listed = sorted((Field(key, **value) for key, value in data["fields"].items()), key=lambda field: field.offset)
    _check_coverage(listed, data["bytes"])
    fields = {field.name: field for field in listed}
    scale = _scale(fields, data["scale"])
    book = data.get("codebook")
    format = BlockFormat(
        name=name,
        elements=data["elements"],
        bytes=data["bytes"],
        fields=tuple(listed),
        scale=scale,
        ggml_type=data.get("ggml_type"),
        min=Scale(_field(fields, data["min"]["field"]), scale.type) if "min" in data else None,
        min_sign=data.get("min", {}).get("sign", 1),
        sub_scales=_integers(fields, data["sub_scales"]) if "sub_scales" in data else None,
        codes=_integers(fields, data["codes"]) if "codes" in data else None,
        codebook=Codebook(book["entry_elements"], fields.get(book.get("high_bits"))) if book else None,
        sums=tuple(Sums(**{**each, "field": _field(fields, each["field"])}) for each in data.get("sums", ())),
        only_activations=data.get("only_activations", False),
    )
    if not book:
        _check_counts(format)
        _check_use(format)
    for sums in format.sums:
        _check_sums(format, sums)
    return format


def _check_coverage(fields: list[Field], size: int) -> None:
    end, previous = 0, ""
    for field in fields:
        require(field.offset >= end, f"fields {previous!r} and {field.name!r} overlap at byte {field.offset}")
        require(field.offset == end, f"bytes {end} to {field.offset - 1} are not covered by any field")
        end, previous = field.offset + field.bytes, field.name
    require(end <= size, f"field {previous!r} ends at byte {end}, past the block's {size} bytes")
    require(end == size, f"bytes {end} to {size - 1} are not covered by any field")


def _check_use(format: BlockFormat) -> None:
    used = Counter(scale.field for scale in format.scales)
    used.update(sums.field for sums in format.sums)
    for integers in filter(None, (format.sub_scales, format.codes)):
        used.update(integers.packing.fields)
    for field in format.fields:
        require(used[field] <= 1, f"field {field.name!r} is read as two things, which overlap")
        require(used[field] or field.padding, f'nothing reads field {field.name!r}; if so meant, add "padding": true')
        require(not (used[field] and field.padding), f"field {field.name!r} is padding, yet it is read")


def _check_counts(format: BlockFormat) -> None:
    if format.codes is None:
        single = format.elements == 1 and format.bytes == format.scale.type.bytes
        require(single, 'a format without "codes" must be one float: 1 element and 1 field')
        return
    count = format.codes.packing.count
    require(count == format.elements, f"the codes hold {count} values, but a block has {format.elements} elements")
    require(not format.codes.with_mins, '"with_mins" belongs to "sub_scales"')
    require(format.codes.peak, "every code stands for zero")
    parts = format.scale.count
    if format.min:
        require(format.min.field.bytes == format.scale.field.bytes, "the min must be as many bytes as the scale")
    if format.sub_scales:
        halves = 2 if format.sub_scales.with_mins else 1
        require(parts == 1, "a format with sub-scales has one scale")
        require(format.min or halves == 1, '"with_mins" needs a "min"')
        require(format.sub_scales.packing.count % halves == 0, '"with_mins" needs an even number of sub-scales')
        require(format.sub_scales.peak, "every sub-scale stands for zero")
        parts = format.sub_scales.packing.count // halves
    require(format.elements % parts == 0, f"{parts} scales do not divide {format.elements} elements evenly")


def _check_sums(format: BlockFormat, sums: Sums) -> None:
    codes = format.codes
    if codes is None or format.sub_scales or format.min or format.scale.count > 1:
        raise ContractError('"sums" need codes and one scale, with no sub-scales and no min')
    name = sums.field.name
    require(format.elements % sums.run == 0, f"runs of {sums.run} do not divide {format.elements} elements evenly")
    size = format.elements // sums.run * sums.dtype.itemsize
    require(sums.field.bytes == size, f"the sums take {size} bytes, and field {name!r} has {sums.field.bytes}")
    if sums.type not in FLOAT_TYPES:
        is_whole = not sums.times_scale and not (codes.meanings % 1).any()
        fits = sums.run * codes.peak <= np.iinfo(sums.dtype.name).max
        require(is_whole and fits, f"an {sums.type} cannot hold every sum of field {name!r}")


def _scale(fields: Fields, data: Json) -> Scale:
    kind, factor = FLOAT_TYPES[data["type"]], data.get("factor", 1.0)
    require(("field" in data) != ("words" in data), 'the scale needs either "field" or "words"')
    if "words" in data:
        words = _words(fields, data["words"])
        require(words.count * words.width == 8 * kind.bytes, f"the scale's words do not add up to one {kind.name}")
        return Scale(words.field, kind, factor, words)
    field = _field(fields, data["field"])
    require(field.bytes % kind.bytes == 0, f"field {field.name!r} is not a whole number of {kind.name} values")
    return Scale(field, kind, factor)


def _words(fields: Fields, data: Json) -> Words:
    words = Words(_field(fields, data["field"]), data["word_bytes"], tuple(data["shifts"]), data["width"])
    require(words.field.bytes % words.word_bytes == 0, f"field {words.field.name!r} is not a whole number of words")
    bits = [shift + bit for shift in words.shifts for bit in range(words.width)]
    require(len(set(bits)) == len(bits) and max(bits) < 8 * words.word_bytes, "shifts overlap or leave the word")
    return words


def _packing(fields: Fields, data: Json) -> Packing:
    kinds = ("planes", "six_bit_pairs", "base3", "words")
    require(sum(kind in data for kind in kinds) == 1, f"packed integers need exactly one of {', '.join(kinds)}")
    if "words" in data:
        return _words(fields, data["words"])
    if "base3" in data:
        parts = data["base3"]
        return Base3(tuple(_field(fields, part["field"]) for part in parts), tuple(part["digits"] for part in parts))
    if "six_bit_pairs" in data:
        pairs = SixBitPairs(_field(fields, data["six_bit_pairs"]))
        require(pairs.field.bytes == 12, "six-bit pairs take 12 bytes")
        return pairs
    planes = Planes(tuple(Plane(_field(fields, each["field"]), each["width"], each["run"]) for each in data["planes"]))
    for plane in planes.planes:
        require(plane.field.bytes % plane.run == 0, f"a run of {plane.run} does not divide field {plane.field.name!r}")
        require(plane.count == planes.count, f"planes of one integer hold {planes.count} and {plane.count} values")
    require(planes.limit <= 256, "planes of one integer add up to more than 8 bits")
    return planes


def _integers(fields: Fields, data: Json) -> Integers:
    packing, table = _packing(fields, data), data.get("table")
    if table:
        require(len(table) == packing.limit, f"the table has {len(table)} entries for {packing.limit} codes")
        require("bias" not in data and "signed" not in data, 'a "table" leaves no room for "bias" or "signed"')
    integers = Integers(
        packing,
        bias=data.get("bias", 0),
        signed=data.get("signed", False),
        table=tuple(table) if table else None,
        reserved=tuple(data.get("reserved", ())),
        with_mins=data.get("with_mins", False),
        optional=tuple(data.get("optional", ())),
    )
    require(len(integers.allowed) > 1, "fewer than two codes are left unreserved")
    require(
        len(set(integers.allowed) - set(integers.optional)) > 1, "fewer than two codes are left that are not optional"
    )
    return integers


def parse_layout(name: str, data: Json, formats: Mapping[str, BlockFormat]) -> Layout:
    rows = None if data["rows"] == "all" else data["rows"]
    tiles = {}
    for key, segments in data.get("formats", {}).items():
        format = look_up("format", key, formats)
        try:
            tiles[format.name] = _tile(format, rows, segments)
        except ContractError as error:
            raise ContractError(f"{format.name}: {error}") from None
    return Layout(name, rows, data.get("planar", False), tiles or None)


def _tile(format: BlockFormat, rows: int | None, data: list[Json]) -> tuple[Segment, ...]:
    fields = {field.name: field for field in format.fields}
    segments = []
    for each in data:
        field = _field(fields, each["field"])
        segment = Segment(**{"by": field.bytes, **each, "field": field})
        require(
            field.bytes % segment.by == 0, f"by = {segment.by} does not divide the {field.bytes}-byte {field.name!r}"
        )
        if segment.swap_rows_with_sub_blocks:
            fits = rows == 8 and format.sub_scales and format.sub_scales.packing == SixBitPairs(field)
            require(fits and not segment.xor, "swap_rows_with_sub_blocks needs 8 rows, six-bit pairs and no xor")
        segments.append(segment)
    stored = Counter(segment.field for segment in segments)
    for field in format.fields:
        require(stored[field], f"field {field.name!r} is left out, so the layout loses data")
        require(stored[field] == 1, f"field {field.name!r} is stored more than once")
    return tuple(segments)
