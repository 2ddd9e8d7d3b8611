"""Name what an engine does wrong: the known change that gives its logits, or else the tensors that are left."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce, wraps

import numpy as np

from contract_fixtures.suite.accuracy import Stages
from contract_fixtures.tiny_models.architectures import LAYERS, Slot
from contract_fixtures.tiny_models.bounds import Declared, token_errors
from contract_fixtures.tiny_models.model import StandIn, TinyModel

from ...running.trial.case import Diagnosis
from ...running.trial.engine import EngineAnswer, ask_engine
from .changes import KnownChange
from .isolating import MOST_LEFT, EngineFailure, WrongPart

Changes = Callable[[WrongPart], Iterator[KnownChange]]
Find = Callable[[EngineFailure], Diagnosis | None]

_MOST_NAMES = 4
_TWO_ANSWERS_APART = 2  # bounds: the most that roundings can put between them
_CURES = {
    StandIn.FLOATS: "right when that is stored as floats",
    StandIn.UNIFORM: "right when all its values are the same, so it misplaces them",
    StandIn.NARROWED: "right when its later columns are zero",
}
_NOT_THE_LAYERS = ". The layers cannot be judged until that is right"


def _diagnosis(fault: str, message: str, model: TinyModel, slots: Iterable[Slot]) -> Diagnosis:
    return Diagnosis(fault, message, {"tensors": list(map(model.name_of, slots))})


def _listed(model: TinyModel, slots: Sequence[Slot], word: str = "and") -> str:
    names = [f"`{model.name_of(slot)}`" for slot in slots]
    if len(names) > _MOST_NAMES + 1:
        names[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES} more"]
    return f" {word} ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def _explains(changes: Iterable[KnownChange], answer: EngineAnswer) -> bool:
    golden = answer.golden
    changed = replace(golden, changed=reduce(lambda network, it: it.applied(network), changes, golden.network()))
    left = golden.share(golden.expected + answer.found - changed.expected)
    return left <= MOST_LEFT * answer.share and (left <= 1 or changed.share(answer.found) <= 1)


def _fits(changes: Changes, part: WrongPart) -> list[KnownChange]:
    """Returns the changes that give the part's logits and that nothing tells apart: one, as a rule."""
    fits = [change for change in changes(part) if _explains([change], part.answer)]
    if len({change.slots for change in fits}) < 2:
        return fits[:1]
    is_lost = fits[0].fault == "missing-tensor"
    suspects = (part.unread([slot for change in fits for slot in change.slots]) if is_lost else []) or (
        part.cure[1] if part.cure else []
    )
    kinds = {slot.kind for slot in suspects}
    fits = [change for change in fits if {slot.kind for slot in change.slots} == kinds] or fits
    fewest = min(len(change.slots) for change in fits)
    return [change for change in fits if len(change.slots) == fewest and change.words == fits[0].words] or fits[:1]


def _named(failure: EngineFailure, fits: list[list[KnownChange]]) -> Diagnosis:
    """`fits` has the alternatives for each part."""
    model = failure.model
    sentences = []
    for words in dict.fromkeys(choices[0].words for choices in fits):
        alike = [choices for choices in fits if choices[0].words == words]
        sure = [slot for choices in alike if len(choices) == 1 for slot in choices[0].slots]
        either = [[it.slots[0] for it in choices] for choices in alike if len(choices) > 1]
        names = filter(None, (_listed(model, sure), *(_listed(model, slots, "or") for slots in either)))
        sentences.append(words.format(", and ".join(names)))
    slots = dict.fromkeys(slot for choices in fits for change in choices for slot in change.slots)
    ending = _NOT_THE_LAYERS if slots and failure.is_outside_the_layers else ""
    return _diagnosis(fits[0][0].fault, "; and ".join(sentences) + ending, model, slots)


def in_each_part(changes: Changes) -> Find:
    """Returns the check that every wrong part has one of these changes, and that together they give the answer."""

    @wraps(changes)
    def find(failure: EngineFailure) -> Diagnosis | None:
        fits = []
        for part in failure.parts:
            fits.append(_fits(changes, part))
            if not fits[-1]:
                return None
        is_whole = fits and (failure.is_outside_the_layers or _explains((it[0] for it in fits), failure.answer))
        return _named(failure, fits) if is_whole else None

    return find


def in_the_whole(changes: Changes) -> Find:
    """Returns the check for a change between layers, which a model with one branch would disguise."""

    def across_layers(failure: EngineFailure) -> Diagnosis | None:
        candidates = changes(WrongPart(failure.bench, failure.answer))
        found = next((change for change in candidates if _explains([change], failure.answer)), None)
        return _named(failure, [[found]]) if found else None

    return across_layers


def _wider(failure: EngineFailure) -> Iterator[tuple[str, Declared]]:
    """Returns the common roundings, the finest first. A coarser one would explain real faults too."""
    declared = failure.answer.golden.declared
    format = failure.model.contract.format
    yield 'precision = "f16"', replace(declared, stages=Stages("f16", "f16", "f16"))
    if not failure.is_outside_the_layers:
        yield 'kv_cache = "Q8_0"', replace(declared, cache_format=format("Q8_0"))
    yield 'precision = "bf16"', replace(declared, stages=Stages("bf16", "bf16", "bf16"))
    yield 'activations = "Q8_K"', replace(declared, x_format=format("Q8_K"))


def rounding(failure: EngineFailure) -> Diagnosis | None:
    layers = {branch.layer for part in failure.parts for branch in part.model.branches}
    if not failure.is_outside_the_layers and len(layers) < LAYERS:  # a rounding is in every layer
        return None
    answer = failure.answer
    for key, declared in _wider(failure):
        if replace(answer.golden, declared=declared).share(answer.found) <= 1:
            message = f"is off by {answer.golden.error(answer.found).whole:.2%}, which is within what `{key}` allows"
            fix = "If the engine rounds so on purpose, declare it in `precision`, `activations` or `kv_cache`."
            return Diagnosis("undeclared-rounding", message, {"fix": fix})
    return None


def what_is_left(failure: EngineFailure) -> Diagnosis:
    answer = failure.answer
    model = failure.model
    fault = "unknown" if np.isfinite(answer.found).all() else "not-finite"
    wrong = np.flatnonzero(token_errors(answer.found, answer.golden.expected) > answer.golden.bound.token)
    start = f", from token {wrong[0]} on" if wrong.size and wrong[0] > 1 else ""
    if not failure.parts:
        return _diagnosis(fault, f"is wrong{start}, though it gets each branch right by itself", model, ())
    first, *others = failure.parts
    also = f". It is also wrong in {' and '.join(map(str, others))}" if others else ""
    if first.cure:
        stand_in, slots = first.cure
        slots = first.among_experts(slots)
        word = "and" if stand_in is StandIn.FLOATS else "or"
        message = f"gets {_listed(model, slots, word)} wrong{start}: it is {_CURES[stand_in]}{also}"
        return _diagnosis(fault, message, model, slots)
    if unread := first.unread(first.slots):
        return _diagnosis("missing-tensor", f"never reads {_listed(model, unread)}{also}", model, unread)
    again = ask_engine(failure.bench, first.answer.golden)
    golden = first.answer.golden
    varies = golden.share(golden.expected + again.found - first.answer.found) > _TWO_ANSWERS_APART
    unsteady = (
        ", and otherwise each time, as with a tensor that is never filled" if varies and fault == "unknown" else ""
    )
    return _diagnosis(fault, f"is wrong in {first}{start}{unsteady}{also}", model, ())
