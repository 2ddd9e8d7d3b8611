"""The layout contract of block-quantized weights, with its fixtures and reference matmul.

Only the names in `__all__` are supported. Submodules are internal.
"""

from .errors import ContractError
from .fixtures import Fixture, block_tag_fixture, fixture
from .matmul import matmul_weight_transposed
from .spec.contract import load_contract
from .weight import PackedWeight, concatenate

__all__ = [
    "ContractError",
    "Fixture",
    "PackedWeight",
    "block_tag_fixture",
    "concatenate",
    "fixture",
    "load_contract",
    "matmul_weight_transposed",
]
