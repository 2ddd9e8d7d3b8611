"""What a conversion may do to a tensor on purpose, as recipes and `--expect` spell it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from contract_fixtures import ContractError
from contract_fixtures.arrays import Array

from .findings import Relation
from .parts import TensorPart
from .sizes import RecipeSizes, check_size
from .views import ShapeError, View

SAME = "same"
IGNORED = "ignored"  # whether it is there or not, and whatever it holds
TRANSPOSED = "transposed"
OUTPUTS_FIRST = (
    "outputs-first"  # transposed, where only one side is a float tensor that transformers keeps as [in, out]
)
PERMUTED = "permuted"
UNPERMUTED = "unpermuted"
CUT = "cut"
RESHAPED = "reshaped"
SHIFTED = "shifted"
SCALED = "scaled"
NEGATED_EXP = "negated-exp"


@dataclass(frozen=True)
class Step:
    kind: str
    arguments: tuple[str, ...] = ()  # expressions, until `resolved` has made them numbers

    def __str__(self) -> str:
        return ":".join((self.kind, *self.arguments))

    @property
    def numbers(self) -> list[float]:
        return [float(argument) for argument in self.arguments]


Steps = tuple[Step, ...]


def step(kind: str, *numbers: float) -> Step:
    return Step(kind, tuple(f"{number:.15g}" for number in numbers))


def _split(view: View, axis: int, *counts: int) -> View:
    axis = range(len(view.dims))[axis]
    if min(counts) < 1 or view.dims[axis] % math.prod(counts):
        raise ShapeError(f"axis {axis} of {list(view.dims)} is no multiple of {math.prod(counts)}")
    return view.reshaped((*view.dims[:axis], *counts, view.dims[axis] // math.prod(counts), *view.dims[axis + 1 :]))


def _merged(view: View, axis: int) -> View:
    axis = range(len(view.dims))[axis]
    return view.reshaped((*view.dims[:axis], view.dims[axis] * view.dims[axis + 1], *view.dims[axis + 2 :]))


def _regrouped(view: View, axis: int, outer: int, inner: int) -> View:
    axis = range(len(view.dims))[axis]
    return _split(view, axis, outer, inner).swapped(axis, axis + 1).reshaped(view.dims)


def _permuted(view: View, heads: int) -> View:
    """transformers keeps the two halves of a head's rotary pairs apart, and GGUF keeps each pair together."""
    return _split(view, 0, heads, 2).swapped(1, 2).reshaped(view.dims)


def _unpermuted(view: View, heads: int) -> View:
    pairs = _split(view, 0, heads, 2).dims[2]
    return _split(view, 0, heads, pairs).swapped(1, 2).reshaped(view.dims)


def _transposed(view: View) -> View:
    return view.swapped(-1, -2) if len(view.dims) > 1 else view


def _cut(view: View, axis: int, start: int, stop: int, stride: int = 1) -> View:
    return view.cut(axis, range(start, stop, stride))


def _reshaped(view: View, *dims: int) -> View:
    rest = math.prod(view.dims) // (abs(math.prod(dims)) or 1)
    return view.reshaped(tuple(rest if length == -1 else length for length in dims))


def _shifted(amount: float, values: Array, _rows: Array) -> Array:
    return np.asarray(values + np.float32(amount))


def _scaled(factor: float, values: Array, _rows: Array) -> Array:
    return np.asarray(values * np.float32(factor))


def _negated_exp(values: Array, _rows: Array) -> Array:
    return np.asarray(-np.exp(values))


def _log_negated(values: Array, _rows: Array) -> Array:
    return np.asarray(np.log(-values))


@dataclass(frozen=True)
class StepKind:
    usage: str  # its arguments
    counts: range  # of those
    relation: Relation
    words: str  # with a `{}` for each argument that they name
    move: Callable[..., View] | None = None  # takes a view and whole numbers
    compute: Callable[..., Array] | None = None  # takes numbers, and then what a part's arithmetic takes


_NONE = range(1)
_ONE = range(1, 2)
_MOVED = Relation.REARRANGED
KINDS = {
    TRANSPOSED: StepKind("", _NONE, Relation.TRANSPOSED, "transposed", _transposed),
    OUTPUTS_FIRST: StepKind("", _NONE, Relation.TRANSPOSED, "transposed", _transposed),
    PERMUTED: StepKind("[:HEADS]", range(2), Relation.PERMUTED, "with the q/k permutation for {} heads", _permuted),
    UNPERMUTED: StepKind(
        "[:HEADS]", range(2), Relation.PERMUTED, "with the inverse of the q/k permutation for {} heads", _unpermuted
    ),
    CUT: StepKind(":AXIS:START:STOP[:STRIDE]", range(3, 5), _MOVED, "cut along axis {} from {} to {}", _cut),
    "split": StepKind(":AXIS:COUNT", range(2, 3), _MOVED, "with axis {} split in {}", _split),
    "merged": StepKind(":AXIS", _ONE, _MOVED, "with axis {} and the next merged", _merged),
    "swapped": StepKind(":AXIS:AXIS", range(2, 3), _MOVED, "with axes {} and {} exchanged", View.swapped),
    "regrouped": StepKind(":AXIS:OUTER:INNER", range(3, 4), _MOVED, "with axis {} regrouped from {} by {}", _regrouped),
    RESHAPED: StepKind(":SIZE...", range(1, 9), _MOVED, "reshaped", _reshaped),
    SHIFTED: StepKind(":NUMBER", _ONE, Relation.SHIFTED, "shifted by {}", compute=_shifted),
    SCALED: StepKind(":NUMBER", _ONE, Relation.SCALED, "scaled by {}", compute=_scaled),
    NEGATED_EXP: StepKind("", _NONE, Relation.MAPPED, "as −exp(x)", compute=_negated_exp),
    "log-negated": StepKind("", _NONE, Relation.MAPPED, "as log(−x)", compute=_log_negated),
    IGNORED: StepKind("", _NONE, Relation.IGNORED, "ignored"),
}
_OPPOSITES = {PERMUTED: UNPERMUTED, NEGATED_EXP: "log-negated"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


def parse_steps(text: str, where: str) -> Steps:
    steps = []
    for word in text.split(","):
        name, *arguments = (piece.strip() for piece in word.split(":"))
        name = name.lower()
        if name == SAME and not arguments:
            continue
        if name not in KINDS or len(arguments) not in KINDS[name].counts:
            known = ", ".join([SAME, *(each + kind.usage for each, kind in KINDS.items())])
            raise ContractError(f"{where}: {word.strip()!r} is no relation; they are {known}")
        steps.append(Step(name, tuple(check_size(argument, where) for argument in arguments)))
    return tuple(steps)


def resolved(steps: Steps, part: TensorPart, sizes: RecipeSizes) -> Steps:
    """Returns the steps with numbers for arguments. In a step along an axis, `size` is the length of that axis."""
    result = []
    for each in steps:
        own = sizes
        if KINDS[each.kind].usage.startswith(":AXIS"):
            axis = int(sizes.number(each.arguments[0]))
            dims = part.values.dims
            own = sizes.given(size=dims[axis] if -len(dims) <= axis < len(dims) else 0)
        result.append(step(each.kind, *map(own.number, each.arguments)))
        part = applied(part, result[-1:])
    return tuple(result)


def applied(part: TensorPart, steps: Steps | list[Step]) -> TensorPart:
    """Returns the part as these resolved steps leave it. Raises ShapeError if they do not fit."""
    for each in steps:
        kind = KINDS[each.kind]
        if kind.compute:
            part = part.then(partial(kind.compute, *each.numbers))
        elif kind.move:
            if not all(number.is_integer() for number in each.numbers):
                raise ShapeError(f"`{each}` needs whole numbers")
            try:
                part = replace(part, view=kind.move(part.values, *map(int, each.numbers)), group_order=None)
            except (IndexError, ValueError) as error:
                why = error if isinstance(error, ShapeError) else f"it has the shape {list(part.values.dims)}"
                raise ShapeError(f"`{each}` does not fit: {why}") from None
    return part


def derived(source: TensorPart, steps: Steps, converted: TensorPart) -> TensorPart | None:
    """Returns the source after these steps, if both can be read and it then has the converted part's shape."""
    try:
        part = applied(source, steps) if source.view and converted.view else None
    except ShapeError:
        return None
    return part if part and part.dims == converted.dims else None


def after_cuts(steps: Steps) -> int:
    """Returns how many of the first steps pick a piece of the tensor."""
    return max((at + 1 for at, each in enumerate(steps) if each.kind == CUT), default=0)


def undoing(steps: Steps, part: TensorPart) -> Steps:
    """Returns the steps that lead back to this part. None of those given may be a cut."""
    result = []
    for each in steps:
        if each.kind == SHIFTED:
            result.append(step(SHIFTED, -each.numbers[0]))
        elif each.kind == SCALED:
            result.append(step(SCALED, 1 / (each.numbers[0] or math.nan)))
        elif each.kind == "regrouped":
            axis, outer, inner = each.numbers
            result.append(step(each.kind, axis, inner, outer))
        elif each.kind in ("split", "merged", RESHAPED):
            result.append(step(RESHAPED, *part.values.dims))
        else:
            result.append(replace(each, kind=_OPPOSITES.get(each.kind, each.kind)))
        part = applied(part, [each])
    return tuple(reversed(result))


def spelling(steps: Steps) -> str:
    return ",".join(map(str, steps)) or SAME


def in_words(steps: Steps) -> str:
    words = [KINDS[each.kind].words.format(*each.arguments).replace(" 1 heads", " 1 head") for each in steps]
    if len(steps) == 2 and steps[0] == steps[1]:
        return f"{words[0]}, applied twice"
    return " and ".join(words) or "unchanged"


def relation_of(steps: Steps) -> Relation:
    return KINDS[steps[0].kind].relation if steps else Relation.SAME
