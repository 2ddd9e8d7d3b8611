"""The rows that a lookup is asked for."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ...arrays import Array, Shape, round_up
from ...formats.layout import Layout
from ...formats.protocol import Format
from ...stream import Stream
from ..accuracy import Accuracy
from ..calls import Call
from ..large import large_shape, own_calls
from ..operations import Fixtures, Operation
from ..plan import PAST_UINT16, THIN_ELEMENTS
from ..scope import Scope, case_name

_PURPOSES = {
    "rows": "the first and last rows, repeated ones and ones out of order are each the row asked for",
    "large-rows": "the rows of a table as large as a real model's are each the row asked for",
    "far-rows": "row ids past 15, 16 and 17 bits are neither wrapped nor taken as negative",
}
_NEAR_POWERS = (127, 128, 255, 256, 32767, 32768, 65535, 65536, 131071, 131072)
_PAST_17_BITS = 131075
_LEAST_FALSE_RUN = 8
_LARGE_COUNTS = (4, 256)


class Lookup(Call):
    """Its answer is the weight's `rows`."""

    @cached_property
    def _nearby(self) -> tuple[Call, Array]:
        """The call that decodes only the rows around those asked for, and the places of those among them."""
        out, in_ = self.weight.shape
        rows = self.arrays["rows"]
        part = self.weight.contract.format(self.weight.format).separable_rows(in_)
        kept = np.flatnonzero(np.isin(np.arange(out) // part, rows // part))
        return Call((self.weight.take_rows(kept),)), np.searchsorted(kept, rows)

    @cached_property
    def expected(self) -> Array:
        decoding, places = self._nearby
        return decoding.expected.take(places, axis=0)

    def bounds(self, accuracy: Accuracy) -> Array:
        decoding, places = self._nearby
        return decoding.bounds(accuracy).take(places, axis=0)


def plan(format: Format, _layout: Layout, scope: Scope) -> list[Operation]:
    unit = format.unit
    wanted = [("rows", (13, 2 * unit), 8), ("rows", (300, 3 * unit), 1)]
    if scope.level != "quick":
        all_rows = scope.limits.shape(format, (13, unit))[0]
        wanted += [("rows", (300, 5 * unit), 33), ("rows", (5, 2 * unit), 259), ("rows", (13, unit), all_rows)]
        far = _PAST_17_BITS if _PAST_17_BITS * unit <= 2 * THIN_ELEMENTS else PAST_UINT16
        wanted.append(("far-rows", (round_up(far, format.separable_rows(unit)), unit), 20))
    if scope.level == "thorough":
        wanted += [("rows", (37, round_up(4096, unit)), 9), ("rows", (300, unit), PAST_UINT16)]

    def operation(kind: str, shape: Shape, count: int) -> Operation:
        shape = scope.limits.shape(format, shape)
        count = scope.limits.batch(count)
        elements = max(shape[0], count) * shape[1]
        return Operation(case_name(kind, shape, count), _PURPOSES[kind], partial(_calls, shape, count), elements)

    operations = [operation(*each) for each in wanted]
    for shape, count in own_calls(format, scope):
        operations.append(replace(operation("large-rows", shape, count), is_fenced=True, is_own=True))
    for count in _LARGE_COUNTS if scope.level != "quick" else ():
        operations.append(replace(operation("large-rows", large_shape(format, scope), count), since=3, is_fenced=True))
    return scope.select(operations)


def _calls(shape: Shape, count: int, fixtures: Fixtures) -> list[Call]:
    weight = fixtures(shape)
    out = shape[0]
    sure = [out - 1, 0, out // 2, out // 2, 1 % out, out - 1, 0, *(row for row in _NEAR_POWERS if row < out)]
    others = Stream(f"lookup/{out}/b{count}").below(out, round_up(len(sure) + 1, count) - len(sure))
    ids = np.concatenate([sure, others])
    if _LEAST_FALSE_RUN < count <= out:  # its ends are those of a run, and all between them go backwards
        ids = np.concatenate([ids, out - count + np.array([0, *range(count - 2, 0, -1), count - 1])])
    return [Lookup((weight,), {"rows": rows}) for rows in ids.astype(np.int32).reshape(-1, count)]
