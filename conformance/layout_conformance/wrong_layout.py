"""Which layout some bytes are really in: the one owner of `wrong-layout`, for kernels, quantizers and `audit`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from contract_fixtures.arrays import Shape
from contract_fixtures.formats.blocks.arranging import segments_of
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import Layout, Segment
from contract_fixtures.spec.contract import Contract
from contract_fixtures.spec.describe import describe_tile

_MOST_PLANES = 4  # whose every order is tried


@dataclass(frozen=True)
class RealLayout:
    names: tuple[str, ...]  # of the contract's layouts. None fits if the bytes are a variation of the declared tile.
    text: str  # to follow "as" or "in"


def find_layout(
    contract: Contract,
    format: BlockFormat,
    out: int,
    declared: Layout,
    fits: Callable[[Layout], bool],
    *,
    variations: bool = True,
) -> RealLayout | None:
    """For bytes that are not in the `declared` layout: the others that they fit, or else its tile with one change."""
    others = (layout for layout in contract.layouts.values() if layout is not declared and layout.holds(format, out))
    if names := tuple(layout.name for layout in others if fits(layout)):
        return RealLayout(names, " or ".join(names))
    for variant in _variations(format, declared) if variations else ():
        if fits(variant):
            return RealLayout((), f"tiles of ({describe_tile(variant, format)})")
    return None


def declared_text(declared: Layout, format: BlockFormat, real: RealLayout) -> str:
    """The declared layout, in as much detail as tells it from the real one."""
    return declared.name if real.names else f"{declared.name} ({describe_tile(declared, format)})"


def _variations(format: BlockFormat, declared: Layout) -> Iterator[Layout]:
    """The tile with one change or, if blocks are declared whole, each field of all blocks together, in any order."""
    if not declared.keeps_blocks_whole:
        tiles = _tile_variations(segments_of(format, declared))
        yield from (replace(declared, tiles={format.name: segments}) for segments in tiles)
    elif 1 < len(format.fields) <= _MOST_PLANES:
        for order in permutations(Segment(field, field.bytes) for field in format.fields):
            yield replace(declared, planar=True, tiles={format.name: order})


def _tile_variations(segments: tuple[Segment, ...]) -> Iterator[tuple[Segment, ...]]:
    for index, segment in enumerate(segments):
        before, after, size = segments[:index], segments[index + 1 :], segment.field.bytes
        changed = [replace(segment, by=by) for by in range(1, size + 1) if size % by == 0]
        changed += [replace(segment, xor=0), replace(segment, swap_rows_with_sub_blocks=False)]
        yield from ((*before, each, *after) for each in changed if each != segment)
        if after:
            yield (*before, after[0], segment, *after[1:])


def swapped_shapes(format: BlockFormat, layout: Layout, shape: Shape) -> Iterator[tuple[str, Shape]]:
    """The shapes that a weight is taken for when its grid is swapped, each with words to follow "with"."""
    (out, in_), elements = shape, format.elements
    shapes = {"rows and blocks per row exchanged": (in_ // elements, out * elements)}
    if out % elements == 0 and elements > 1:
        shapes["the grid of GGUF's unreversed ne, [in, out]"] = (in_, out)
    return ((how, other) for how, other in shapes.items() if layout.holds(format, other[0]))
