"""Ask a subject for a packed weight, and take its answer for one."""

from collections.abc import Mapping
from dataclasses import dataclass

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import DATA, Arrays, Bytes, Shape, joined
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.formats.layout import Layout
from contract_fixtures.spec.contract import AnyFormat, Contract

from ...subjects.base import Packed, Violation


@dataclass(frozen=True)
class Target:
    """What a subject writes, if that is a weight."""

    format: AnyFormat
    layout: Layout
    contract: Contract
    is_another_format: bool = False

    def packed(self, shape: Shape) -> Packed:
        format = self.format
        name = self.format.name if self.is_another_format else None
        if isinstance(format, BlockFormat):
            return Packed(format.size(shape), format=name)
        stored = format.in_layout(self.layout)
        storage = stored.storage(shape)
        known = {key: storage.known[key] for key in stored.fixed_tensors}
        return Packed(stored.size(shape), storage.tensors, known, name, self.layout.name)

    def weight(self, data: Bytes | Arrays, shape: Shape) -> PackedWeight:
        if isinstance(data, Mapping) and data.keys() == {DATA}:
            data = data[DATA]
        try:
            return PackedWeight(self.format.name, self.layout.name, shape, data, contract=self.contract)
        except ContractError as error:
            raise Violation("wrong-tensors", f"returns no weight of its format: {error}") from None

    def without_own_padding(self, data: Bytes, shape: Shape) -> Bytes:
        """With the fixtures' padding, since a writer may leave anything there."""
        if isinstance(self.format, BlockFormat):
            return data
        stored = self.format.in_layout(self.layout)
        arrays = self.weight(data, shape).arrays
        if not any(placement.has_padding for placement in stored.storage(shape).placements.values()):
            return data
        return joined(stored.pack(stored.unpack(arrays, shape)))
