"""What a quantizer made of one input, set beside that input."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from contract_fixtures import codec, tolerance
from contract_fixtures.arrays import Array, Bytes
from contract_fixtures.formats import Format
from contract_fixtures.quantizer_inputs import quantizer_bounds


@dataclass(frozen=True, eq=False)
class Encoding:
    format: Format
    values: Array  # the input, [out, in]
    data: Bytes

    @property
    def size(self) -> int:
        return self.format.size((len(self.values), self.values.shape[1]))

    @property
    def is_whole(self) -> bool:
        return self.data.size == self.size and self.values.shape[1] % self.format.elements == 0

    @property
    def blocks(self) -> Bytes:
        return self.data.reshape(-1, self.format.bytes)

    @cached_property
    def decoded(self) -> Array:
        return codec.decode(self.format, self.blocks).reshape(self.values.shape)

    @cached_property
    def allowed(self) -> Array:
        return quantizer_bounds(self.format, self.values)

    @cached_property
    def wrong(self) -> Array:
        return tolerance.outside(self.decoded, self.values, self.allowed)

    @property
    def holds(self) -> bool:
        return self.is_whole and not self.wrong.any()

    @property
    def share(self) -> float:
        return float(tolerance.share(self.decoded, self.values, self.allowed).max())

    def summary(self) -> str:
        if not self.is_whole:
            return f"{self.data.size} bytes came back, not {self.size}"
        row, column = at = divmod(int(self.wrong.argmax()), self.values.shape[1])
        block, element = divmod(column, self.format.elements)
        return (
            f"{np.count_nonzero(self.wrong)} of {self.wrong.size} values are wrong; W[{row}, {column}] (block {block}, "
            f"element {element}) decodes to {self.decoded[at]:.7g}, not {self.values[at]:.7g} ± {self.allowed[at]:.2g}"
        )
