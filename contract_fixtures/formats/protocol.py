"""What every format offers, whether it keeps a weight in one array or in several.

Fixtures, `PackedWeight`, the reference matmul, the plan of probes and their bounds use nothing else of a format.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from ..arrays import Array, Arrays, Shape
from ..stream import Stream
from .anatomy import Terms
from .floats import Arithmetic, FloatType
from .layout import Layout


class Format(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def canonical_layout(self) -> str:
        """The one that files hold."""

    @property
    def params(self) -> Mapping[str, int]:
        """What a subject is told besides the name: `bits` and `group`, where they apply."""

    @property
    def first_revision(self) -> int:
        """Of the suite, that has cases for it."""

    @property
    def rows_multiple(self) -> int:
        """What `out` must be a multiple of."""

    @property
    def standard_rows(self) -> int:
        """Of the standard fixture."""

    @property
    def elements(self) -> int:
        """What `in` must be a multiple of."""

    @property
    def unit(self) -> int:
        """The elements that count as one block when shapes are chosen."""

    @property
    def is_float(self) -> bool:
        """Whether each weight is stored as one float, so that decoding it is exact."""

    @property
    def has_codebook(self) -> bool:
        """Whether its codes index a table so large that a small weight leaves most entries unused."""

    @property
    def has_narrow_weights(self) -> bool:
        """Whether its content `narrow` is meant to be exact in every precision."""

    @property
    def scale_type(self) -> FloatType: ...

    @property
    def arithmetic(self) -> Arithmetic: ...

    def scales_in_row(self, in_: int) -> int: ...

    def size(self, shape: Shape) -> int:
        """The bytes of a canonical weight."""

    def checked_shape(self, shape: Any) -> Shape:
        """`shape` as two ints. Raises ContractError unless a weight can have it."""

    def accept(self, data: Any, shape: Any, layout: Layout) -> tuple[Arrays, Shape]:
        """Read-only views of a caller's arrays, and the checked shape. Raises ContractError unless they fit."""

    def generate(self, content: str, shape: Shape, stream: Stream) -> Arrays:
        """A fixture's arrays, in canonical order."""

    def blank(self, arrays: Arrays, shape: Shape) -> Arrays:
        """A canonical weight with zero bytes in place of these, as far as it is still a weight then."""

    def separable_rows(self, in_: int) -> int:
        """A canonical weight can be cut after every so many rows, through no word, tile or group."""

    def repeat_rows(self, arrays: Arrays, shape: Shape, out: int) -> Arrays:
        """A canonical weight's rows, over and over, up to `out`. Both counts are multiples of `separable_rows`."""

    @property
    def uncut(self) -> Shape:
        """The rows and columns of a block, a group or a tile, through which no shard may cut."""

    def take(self, arrays: Arrays, shape: Shape, rows: Array, columns: range) -> Arrays:
        """Of a canonical weight, cut between its blocks. Raises ContractError if a value would change."""

    def join(self, parts: Sequence[tuple[Arrays, Shape]]) -> Arrays:
        """The rows of canonical weights with one `in`. Raises ContractError if a value would change."""

    def rearrange(self, arrays: Arrays, shape: Shape, layout: Layout, target: Layout) -> Arrays: ...

    def decode(self, arrays: Arrays, shape: Shape, layout: Layout) -> Array:
        """The float32 values `[out, in]`."""

    def decode_pieces(self, arrays: Arrays, shape: Shape, layout: Layout) -> Iterator[tuple[slice, slice, Array]]:
        """The same in pieces of bounded size: the rows, the columns and the values of each."""

    def envelope(self, arrays: Arrays, shape: Shape, layout: Layout, *, with_bias: bool) -> Array:
        """Float32 `[out, runs]`: for each of a row's equal runs, the size that its rounding errors grow with.

        `with_bias` allows for a kernel that scales the stored codes and their bias apart.
        """

    def terms(self, arrays: Arrays, shape: Shape) -> Terms:
        """Of a canonical weight."""
