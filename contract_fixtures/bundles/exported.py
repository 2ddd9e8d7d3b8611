"""What an export holds, in any language: the fixtures, their arrays, and the results of misreading them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, Shape
from ..formats.layout import ROW_MAJOR, Layout
from ..formats.protocol import Format
from ..spec.contract import Contract
from ..suite.accuracy import PRECISIONS, Accuracy
from ..suite.calls import call_for, make_call, matrix_call
from ..suite.plan import varied_probes
from ..suite.probes import Probe
from ..suite.scope import Limits, Scope
from ..suite.tolerance import envelope, outside
from ..weight import PackedWeight
from .catalogue import covered_layouts
from .files import Files

TALL_ROWS = 16  # at least; a layout whose groups are taller gets two of them


@dataclass(frozen=True)
class ExportedFixture:
    """One format in one layout. Its arrays go by their names in the file."""

    format: str
    layout: str
    shape: Shape
    run: int  # elements that share a decode bound
    batch: int
    arrays: dict[str, str]
    # By layout: the first row of `y` for a kernel that takes the bytes to be in that one, and then its bounds.
    misreadings: dict[str, str]
    source: str  # the bytes that a converter is given
    interface: str | None = None


class Export:
    def __init__(self, contract: Contract, formats: list[str], revision: int) -> None:
        self._contract, self._files = contract, Files()
        self._accuracies = [Accuracy(precision, revision=revision) for precision in PRECISIONS]
        self.arrays: dict[str, Array] = {}  # equal ones are there once
        self.standard: list[ExportedFixture] = []
        self.tall: list[ExportedFixture] = []  # one for each layout, and then one for each interface
        for format in map(contract.format, formats):
            layouts = self._layouts(format)
            for layout in layouts:
                self.standard.append(self._fixture(format, layout, Limits().within(layout).telling_shape(format)))
            shape = (
                Limits().within(*layouts).telling_shape(format, (max(TALL_ROWS, format.standard_rows), 3 * format.unit))
            )
            tall = {layout.name: self._fixture(format, layout, shape) for layout in layouts}
            self.tall += tall.values()
            self.tall += [
                replace(tall[each.layout], source=tall[each.source].arrays["data"], interface=each.name)
                for each in contract.interfaces.values()
                if format.name in each.formats and {each.layout, each.source} <= set(tall)
            ]

    def _layouts(self, format: Format) -> list[Layout]:
        """The checkers take every layout of a weight to have one size, which those of several tensors do not."""
        held = [layout for layout in covered_layouts(self._contract) if layout.holds(format)]
        return [layout for layout in held if format.canonical_layout == ROW_MAJOR or layout.is_canonical]

    @property
    def sizes(self) -> dict[str, int]:
        """The most that a buffer must hold, for any fixture."""
        fixtures = self.standard + self.tall
        return {
            "batch": max(each.batch for each in fixtures),
            "out": max(each.shape[0] for each in fixtures),
            "elements": max(math.prod(each.shape) for each in fixtures),
            "size": max(self.arrays[each.source].size for each in fixtures),
        }

    def _name_of(self, array: Array) -> str:
        name = self._files.add(f"{array.dtype.name}/{len(self.arrays)}", array).replace("/", "_")
        self.arrays.setdefault(name, array.reshape(-1))
        return name

    def _fixture(self, format: Format, layout: Layout, shape: Shape) -> ExportedFixture:
        plain = make_call(Probe("wide", format.name, shape), self._contract)
        weight, moved = plain.weight, plain.weight.to_layout(layout.name)
        varied = Scope(accuracy=self._accuracies[0]).select(varied_probes(format.name, shape, 1))
        dense = Probe("dense", format.name, shape, 1)
        if varied:  # then `x` is large, so every format gets the same one
            dense = Probe("dense", "any", (1, shape[1]), 1)
        products = [call_for(probe, weight) for probe in (dense, *varied)]
        run = shape[1] // envelope(weight).shape[1]
        parts = {
            "canonical": weight.data,
            "data": moved.data,
            "decoded": plain.expected,
            "decode_bounds": np.stack([plain.bounds(each)[:, ::run] for each in self._accuracies]),
            "x": np.vstack([product.x for product in products if product.x is not None]),
            "y": np.vstack([product.expected for product in products]),
            "matmul_bounds": np.stack(
                [np.vstack([product.bounds(each) for product in products]) for each in self._accuracies]
            ),
        }
        names = {part: self._name_of(array) for part, array in parts.items()}
        misread = {name: self._name_of(row) for name, row in self._misreadings(moved, parts["x"][:1], parts["y"][0])}
        return ExportedFixture(
            format.name, layout.name, shape, run, len(parts["x"]), names, misread, names["canonical"]
        )

    def _misreadings(self, weight: PackedWeight, x: Array, right: Array) -> Iterator[tuple[str, Array]]:
        """Misread scales can be anything, so a result that no float holds gets a negative bound, and is passed over."""
        format, loosest = self._contract.format(weight.format), self._accuracies[PRECISIONS.index("bf16")]
        for layout in self._layouts(format):
            if not layout.holds(format, weight.shape[0]):
                continue
            misread = PackedWeight(weight.format, layout.name, weight.shape, weight.data, contract=self._contract)
            call = matrix_call(misread.to_layout(format.canonical_layout), "dense", x, (1,))
            with np.errstate(all="ignore"):
                y, bounds = call.expected[0], call.bounds(loosest)[0]
                usable = np.isfinite((np.abs(y) + 1024 * bounds).astype(np.float32))
            # It is worth naming only if neither the right result nor zeros would be taken for it.
            if all((outside(other, y, bounds) & usable).any() for other in (right, np.zeros_like(right))):
                yield layout.name, np.concatenate([np.where(usable, y, 0), np.where(usable, bounds, -1)])
