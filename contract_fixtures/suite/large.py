"""The shapes and batches of real models, at which engines leave their plain code for their tuned code."""

from ..arrays import Shape, round_up
from ..formats.protocol import Format
from .scope import Scope

_LARGE = (1024, 2048)
# Decoding one token, and a few at once; then prefills that are whole tiles and one that is not.
_LARGE_BATCHES = (1, 5, 16, 64, 131, 256)
_LONG_RAGGED_BATCH = 515
# Past 2²⁴ weights, with an odd number of 256 in a row, as in a feed-forward layer.
_LAYER = (4096, 4352)
_LAYER_BATCHES = (1, 8)
# A long prefill is affordable on a few tiles.
_TILES = (256, 768)
_PREFILL_BATCHES = (512, 641, 1152)
_OWN_BATCHES = (1, 130)


def _fitted(format: Format, scope: Scope, shape: Shape) -> Shape:
    return scope.limits.shape(format, (shape[0], round_up(shape[1], format.unit)))


def large_shape(format: Format, scope: Scope) -> Shape:
    """The one weight that is large on both axes in every role and format."""
    return _fitted(format, scope, _LARGE)


def prefill_call(format: Format, scope: Scope) -> tuple[Shape, int]:
    """The cheapest shape and batch that take a prefill's path."""
    return _fitted(format, scope, _TILES), _PREFILL_BATCHES[0]


def large_calls(format: Format, scope: Scope, *, multiplies: bool) -> list[tuple[Shape, int]]:
    """The shapes and batches of a level. The costliest are for one format of a kernel, whose results are small."""
    if scope.level == "quick":
        return []
    large = large_shape(format, scope)
    calls = [(large, batch) for batch in _LARGE_BATCHES]
    calls += [(_fitted(format, scope, _TILES), batch) for batch in _PREFILL_BATCHES]
    if (multiplies and scope.has_largest_blocks) or scope.level == "thorough":
        calls.append((large, _LONG_RAGGED_BATCH))
        calls += [(_fitted(format, scope, _LAYER), batch) for batch in _LAYER_BATCHES]
    takes_batches = multiplies and not scope.limits.row_by_row
    return [(shape, batch) for shape, batch in calls if batch == 1 or takes_batches]


def own_shapes(format: Format, scope: Scope) -> list[Shape]:
    """Those of the key `shapes`, grown to what the subject takes. They run at every level and in every revision."""
    return [scope.limits.shape(format, shape) for shape in scope.shapes]


def own_calls(format: Format, scope: Scope) -> list[tuple[Shape, int]]:
    """Those shapes at each of `batches`. Batches without shapes go with the large weight."""
    shapes = own_shapes(format, scope)
    if scope.batches and not shapes:
        shapes = [large_shape(format, scope)]
    return [(shape, scope.limits.batch(batch)) for shape in shapes for batch in scope.batches or _OWN_BATCHES]
