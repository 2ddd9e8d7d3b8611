"""Hypothesis strategies for a project's own tests. They need the extra `contract-fixtures[fuzz]`."""

from typing import TypeVar

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "contract_fixtures.strategies needs Hypothesis: pip install 'contract-fixtures[fuzz]'", name=error.name
    ) from None

from .arrays import Array, Shape
from .errors import ContractError
from .fixtures import fixture
from .spec.contract import Contract, builtin_contract
from .stream import Stream
from .suite.activations import lattice
from .suite.scope import Limits
from .weight import PackedWeight

__all__ = ["activations", "packed_weights", "shapes"]

T = TypeVar("T")

SEEDS = st.integers(0, 2**32 - 1)


def shapes(
    format: str,
    *,
    rows_multiple: int = 1,
    in_multiple: int = 1,
    max_out: int = 1100,
    max_in: int = 12288,
    max_elements: int = 1 << 18,
    contract: Contract | None = None,
) -> st.SearchStrategy[Shape]:
    """`(out, in)` in whole blocks of `format`. It shrinks towards few rows, then towards short ones."""
    if min(rows_multiple, in_multiple) < 1:
        raise ContractError(f"rows_multiple and in_multiple must be positive, not {rows_multiple} and {in_multiple}")
    rows_multiple, step = Limits(rows_multiple, in_multiple).multiples((contract or builtin_contract()).format(format))
    if rows_multiple > max_out or step > max_in or rows_multiple * step > max_elements:
        raise ContractError(
            f"the smallest {format} shape that fits is {(rows_multiple, step)}; raise max_out, max_in or max_elements"
        )

    def with_rows(out: int) -> st.SearchStrategy[Shape]:
        return st.tuples(st.just(out), _multiples(step, min(max_in, max_elements // out)))

    return _multiples(rows_multiple, min(max_out, max_elements // step)).flatmap(with_rows)


def packed_weights(
    format: str | st.SearchStrategy[str] | None = None,
    layout: str | st.SearchStrategy[str] | None = None,
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    *,
    content: str | st.SearchStrategy[str] = "wide",
    contract: Contract | None = None,
) -> st.SearchStrategy[PackedWeight]:
    """Weights filled as fixtures are. Each argument is a value or a strategy; None is any that fits the others.

    A format of several tensors, or one that is only for activations, is drawn only if it is named.
    """
    known = contract or builtin_contract()

    @st.composite
    def weights(draw: st.DrawFn) -> PackedWeight:
        size = None if shape is None else draw(_strategy(shape))
        order = None if layout is None else known.layout(draw(_strategy(layout)))
        fitting = [
            name
            for name, each in known.formats.items()
            if name in known.weight_formats
            and (order is None or order.holds(each))
            and (size is None or size[1] % each.elements == 0)
        ]
        if format is None and not fitting:
            raise ContractError(f"no format fits both the shape {size} and the layout {order and order.name}")
        described = known.format(draw(st.sampled_from(fitting) if format is None else _strategy(format)))
        if order is None:
            held = [each for each in known.all_layouts.values() if each.fits(described, size or (0, 0))]
            order = draw(st.sampled_from(held))
        size = size or draw(
            shapes(described.name, rows_multiple=order.rows_multiple, in_multiple=order.in_multiple, contract=known)
        )
        made = fixture(described.name, size, content=draw(_strategy(content)), seed=draw(SEEDS), contract=known)
        return made.canonical.to_layout(order.name)

    return weights()


def activations(in_: int, *, max_batch: int = 70) -> st.SearchStrategy[Array]:
    """Float32 `[batch, in]` that survives rounding to symmetric int8, fp16 and bf16."""
    if min(in_, max_batch) < 1:
        raise ContractError(f"in_ and max_batch must be positive, not {in_} and {max_batch}")
    return st.builds(lambda batch, seed: lattice(batch, in_, Stream(f"x/{seed}")), st.integers(1, max_batch), SEEDS)


def _multiples(step: int, largest: int) -> st.SearchStrategy[int]:
    """Kernels have paths for round counts, which an even draw would seldom reach."""
    counts, roundings = st.integers(1, largest // step), st.sampled_from((1, 1, 1, 4, 16, 64))
    return st.builds(lambda count, to: step * (count // to * to or count), counts, roundings)


def _strategy(value: T | st.SearchStrategy[T]) -> st.SearchStrategy[T]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)
