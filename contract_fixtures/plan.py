"""Which probes to run, and how they are fitted to what a subject can take."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .arrays import Shape, round_up
from .fixtures import standard_shape
from .formats import Format
from .layouts import Layout
from .probes import Probe

LEVELS = ("quick", "standard", "thorough")
MAX_FITTED_ELEMENTS = 1 << 25

# Kernels choose a path from these three together. Each pair of classes meets once, in a Latin square.
ROWS = (1, 3, 7, 33, 64, 96, 128, 515)
BLOCKS = (1, 2, 3, 5, 7, 8, 9, None)  # None is a long row
BATCHES = ((1,), (2,), (3,), (8,), (9,), (16,), (17, 31), (33, 65))
# Real row lengths. The longest go with the fewest rows, to keep the weights small.
LONG_ROWS = {1: 11008, 3: 11008, 7: 11008, 33: 4096, 64: 4096, 96: 2880, 128: 2880, 515: 1056}
READ_BACK_BATCH = 32
CODEBOOK_ROWS = 1152  # of one block: each of 2,048 entries occurs about 18 times
PAST_INT16, PAST_UINT16 = 32771, 65539


@dataclass(frozen=True)
class Limits:
    """The shapes that a subject can take."""

    rows_multiple: int = 1
    in_multiple: int = 1
    max_batch: int | None = None
    # The rows in a group of the subject's layout. One group alone is in the same order as INPUT_BLOCK_MAJOR.
    group: int = 1

    def within(self, *layouts: Layout) -> "Limits":
        group = math.lcm(self.group, *(layout.rows_multiple for layout in layouts))
        return replace(self, rows_multiple=math.lcm(self.rows_multiple, group), group=group)

    def __and__(self, other: "Limits") -> "Limits":
        return Limits(
            math.lcm(self.rows_multiple, other.rows_multiple),
            math.lcm(self.in_multiple, other.in_multiple),
            min(filter(None, (self.max_batch, other.max_batch)), default=None),
            math.lcm(self.group, other.group),
        )

    def shape(self, format: Format, shape: Shape) -> Shape:
        return round_up(shape[0], self.rows_multiple), round_up(shape[1], math.lcm(self.in_multiple, format.elements))

    def batch(self, batch: int) -> int:
        return min(batch, self.max_batch or batch)

    def tells_layouts_apart(self, format: Format, shape: Shape) -> bool:
        """One group or one block a row makes orders coincide; a square grid hides swapped arguments."""
        blocks = shape[1] // format.elements
        return shape[0] >= 2 * self.group and blocks > 1 and shape[0] != blocks

    def telling_shape(self, format: Format, at_least: Shape | None = None) -> Shape:
        """The standard shape, or `at_least`, grown until it fits and tells layouts apart."""
        out, in_ = self.shape(format, at_least or standard_shape(format))
        while in_ > format.elements and not self.tells_layouts_apart(format, (out, in_)):
            out += self.rows_multiple
        return out, in_

    def fit(self, format: Format, probe: Probe) -> Probe:
        return replace(probe, shape=self.shape(format, probe.shape), batch=probe.batch and self.batch(probe.batch))


@dataclass(frozen=True)
class Plan:
    probes: tuple[Probe, ...]
    unfitted: int  # probes that the limits would make too large


def plan(format: Format, role: str, level: str, limits: Limits, precision: str = "f32") -> Plan:
    """The probes for a convert, decode or matmul subject. Each level includes the one before."""
    wanted = [*_read_backs(format, level, limits, precision), *_shapes(format, level)]
    if role != "matmul":
        kinds = {"dense": "shape", "reuse": "shape"}
        wanted = [replace(probe, kind=kinds.get(probe.kind, probe.kind), batch=None) for probe in wanted]
    fitted = dict.fromkeys(limits.fit(format, probe) for probe in wanted)
    kept = tuple(probe for probe in fitted if math.prod(probe.shape) <= MAX_FITTED_ELEMENTS)
    return Plan(kept, len(fitted) - len(kept))


def _read_backs(format: Format, level: str, limits: Limits, precision: str) -> Iterator[Probe]:
    name, shape, scale = format.name, limits.telling_shape(format), format.scale.type
    batches = (READ_BACK_BATCH,) if level == "quick" else (READ_BACK_BATCH, 1)
    for batch in batches if level == "quick" else (*batches, 8):
        yield Probe("narrow", name, shape, batch)
    for batch in (*batches, 8) if level == "thorough" else batches[:1]:
        yield Probe("wide", name, shape, batch)
    exponents = "half-range" if precision == "f16" else "extreme"
    # Enough rows for every exponent to occur.
    patterns = scale.largest if scale.bytes == 1 else len(scale.exponents)
    scales_a_row = shape[1] // format.elements * format.scale.count
    tall = (max(shape[0], round_up(math.ceil(patterns / scales_a_row), 4)), shape[1])
    for batch in batches:
        if scale.has_subnormals:
            yield Probe("subnormal", name, shape, batch)
        yield Probe(exponents, name, tall, batch)
    if format.is_float and scale.name == "f16":
        yield Probe("patterns", name, (248, 256), READ_BACK_BATCH)
    if format.codebook and level != "quick":
        yield Probe("codebook", name, (CODEBOOK_ROWS, format.elements), READ_BACK_BATCH)
    yield Probe("reuse", name, shape, READ_BACK_BATCH + 1)
    if level == "quick":
        return
    # So small a weight may never leave a kernel's scalar tail. Give the vector body the same contents.
    aligned, ragged = (64, 8 * format.unit), (67, 9 * format.unit)
    yield Probe("reuse", name, aligned, 65)
    yield Probe("sampled", name, aligned, 65)
    yield Probe(exponents, name, aligned, 8)
    if scale.has_subnormals:
        yield from (Probe("subnormal", name, *each) for each in ((aligned, 1), (aligned, 65), (ragged, 1), (ragged, 8)))


def _shapes(format: Format, level: str) -> Iterator[Probe]:
    name, unit = format.name, format.unit
    for row, out in enumerate(ROWS):
        for column, blocks in enumerate(BLOCKS):
            shape = (out, blocks * unit if blocks else round_up(LONG_ROWS[out], unit))
            batches = BATCHES[(row + column) % len(BATCHES)]
            if level == "thorough":
                yield from (Probe("dense", name, shape, batch) for group in BATCHES for batch in group)
            elif level == "standard" or column == (2 * row + row // 4) % len(BLOCKS):
                yield Probe("dense", name, shape, batches[row % len(batches)])
    # Both dimensions are whole blocks, so a grid taken from GGUF's unreversed `ne` still fits.
    yield Probe("dense", name, (2 * unit, 3 * unit), 3)
    if level != "quick":
        yield Probe("dense", name, (12, round_up(576, unit)), 4)
        yield Probe("dense", name, (67, round_up(1056, unit)), 67)  # ragged and large in all three at once
        yield Probe("dense", name, (PAST_INT16, round_up(64, unit)), 1)  # small blocks also outnumber a uint16
        if format.is_float:
            yield from (Probe("tail", name, (5, in_), batch) for in_, batch in ((7, 1), (33, 3), (111, 17)))
    if level == "thorough":
        yield Probe("dense", name, (PAST_INT16, 2 * unit), 17)
        yield Probe("dense", name, (PAST_UINT16, unit), 1)
        yield Probe("dense", name, (1027, 4096), 129)
