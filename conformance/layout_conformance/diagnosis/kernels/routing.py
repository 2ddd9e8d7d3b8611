"""Find which expert, or which row, a subject used in place of the one that it was asked for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import Array, Arrays
from contract_fixtures.suite.calls import Call, matrix_call
from contract_fixtures.suite.plans.experts import Routed
from contract_fixtures.suite.plans.lookup import Lookup

from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure
from ..observe.location import listing
from ..observe.matching import source_of
from ..observe.own_result import with_own_result
from .rounding import under

_MOST_MATCHED = 24  # wrong results that are looked for among the right ones
_COLUMNS_MATCHED = 32
_MARGIN = 4  # times a result's own bound, since the result that it really is has a bound of its own


def _rule(asked: Array, used: Array, count: int) -> str:
    """How the ids that were used follow from those asked for, if a simple rule says so. An unknown one is -1."""
    rules = {
        "it takes each id's place in the list for the id": np.arange(asked.size).reshape(asked.shape) % count,
        "the results are in the order of the sorted ids": np.sort(asked, axis=None).reshape(asked.shape),
        "every choice gets the row's first": np.broadcast_to(asked[..., :1], asked.shape) if asked.ndim > 1 else asked,
    }
    for bits in (16, 15, 8, 7):
        half = 1 << bits - 1
        rules[f"it keeps only {bits} bits of an id"] = asked % (2 * half)
        rules[f"it takes an id for a signed integer of {bits} bits"] = ((asked + half) % (2 * half) - half) % count
    rules |= {f"every id is off by {shift:+}": (asked + shift) % count for shift in (-1, 1)}
    known = used >= 0
    fitting = (words for words, ids in rules.items() if known.sum() > 2 and np.array_equal(ids[known], used[known]))
    return next((f": {words}" for words in fitting), "")


def _is_empty(found: Array) -> Array:
    return np.asarray((found == 0).all(axis=-1) | np.isnan(found).all(axis=-1))


def _source(found: Array, allowed: Array, candidates: Array) -> int | None:
    """The flat index of the right result that a wrong one is."""
    margin = np.minimum(_MARGIN * np.maximum(allowed, np.median(allowed)), np.abs(found).max() / 8)
    return source_of(found, candidates, margin, telling=0)


def lookup(failure: Failure) -> list[Failure]:
    return [failure] if isinstance(failure.call, Lookup) else []


def experts(failure: Failure) -> list[Failure]:
    return [failure] if isinstance(failure.call, Routed) else []


def _wrong(failure: Failure) -> Array:
    """Which ids got a wrong result."""
    return np.asarray(np.any(failure.trial.answer.wrong, axis=-1))


def other_rows(failure: Failure) -> Diagnosis | None:
    rows = failure.call.arrays["rows"]
    answer = failure.trial.answer
    values = failure.call.weight.decode()[:, :_COLUMNS_MATCHED]
    places = np.flatnonzero(_wrong(failure))[:_MOST_MATCHED]
    used = np.where(_wrong(failure), -1, rows)
    for place in places:
        source = _source(answer.found[place, :_COLUMNS_MATCHED], answer.allowed[place, :_COLUMNS_MATCHED], values)
        if source is None or source == rows[place]:
            return None
        used[place] = source
    rule = _rule(rows, used, len(values))
    return Diagnosis("misplaced-rows", f"returns row {used[places[0]]} in place of row {rows[places[0]]}{rule}")


def wrong_in_order(failure: Failure) -> Diagnosis | None:
    in_order = failure.bench.trial(Call(failure.call.weights))
    is_wrong = in_order.answer.wrong[failure.call.arrays["rows"][_wrong(failure)]].any()
    return _as_one_weight(failure, in_order) if is_wrong else None


def wrong_ids(failure: Failure) -> Diagnosis:
    rows = failure.call.arrays["rows"]
    wrong = _wrong(failure)
    where = f"place{listing(wrong)} of the {len(rows)} ids, such as row {rows[wrong][0]}"
    are_repeats = all(np.count_nonzero(rows == row) > 1 for row in rows[wrong][:_MOST_MATCHED])
    if len(rows) <= failure.call.weight.shape[0] and are_repeats:
        where += "; each of them is an id that is asked for more than once"
    if _is_empty(failure.trial.found[wrong]).all():
        return Diagnosis("unwritten-rows", f"gives no output at {where}")
    return Diagnosis("unknown", f"is right when it is asked for every row in order, but wrong at {where}")


def _as_one_weight(failure: Failure, alone: Trial) -> Diagnosis:
    """What is wrong without any routing. A wider declaration is offered only if this failure goes under it too."""
    found = with_own_result(failure.examine(failure.bench, alone), failure.trial, alone)
    if all(under(wider, failure.trial).holds for wider in failure.bench.learnt.wider.values()):
        return found
    return replace(found, details={key: value for key, value in found.details.items() if key != "declaration"})


def wrong_alone(failure: Failure) -> Diagnosis | None:
    call = failure.call
    expert = call.arrays["ids"][_wrong(failure)][0]
    alone = failure.bench.trial(matrix_call(call.weights[expert], call.grade, call.x))
    return None if alone.holds else _as_one_weight(failure, alone)


def missed_or_repeated(failure: Failure) -> Diagnosis | None:
    answer = failure.trial.answer
    wrong = _wrong(failure)
    where = _where(failure.call.arrays["ids"], wrong)
    if _is_empty(answer.found[wrong]).all():
        return Diagnosis("missed-experts", f"gives no output for {where}")
    if np.allclose(answer.found[wrong], 2 * answer.expected[wrong], rtol=0, atol=2 * answer.allowed[wrong].max()):
        return Diagnosis("accumulates", f"gives twice the product for {where}")
    return None


def later_experts(failure: Failure) -> Diagnosis:
    ids = failure.call.arrays["ids"]
    wrong = _wrong(failure)
    if not wrong[ids == 0].any() and wrong[ids > 0].all() and (ids == 0).any():
        how = next(_misreadings(failure, *np.argwhere(wrong)[0]), "look at the stride between experts")
        return Diagnosis("later-experts", f"is right for expert 0 and wrong for every other: {how}")
    count = len(failure.call.weights)
    message = f"multiplies right when it is given one expert, but with {count} is wrong for {_where(ids, wrong)}"
    return Diagnosis("unknown", message)


def _where(ids: Array, wrong: Array) -> str:
    """The shortest true account of the wrong results."""
    for axis, noun in ((0, "choice"), (1, "row")):
        chosen = np.all(wrong, axis=axis)
        if not chosen.all() and np.array_equal(chosen, wrong.any(axis=axis)):
            return f"{noun}{listing(chosen)} of {'each row' if axis == 0 else 'x'}, counted from 0"
    is_repeat = (ids[:, :, None] == ids[:, None, :]).sum(axis=2) > 1
    if is_repeat[wrong].all():
        return f"an expert that a row names twice, such as {ids[wrong][0]}"
    experts = np.isin(np.arange(ids.max() + 1), ids[wrong])
    some = "" if wrong[experts[ids]].all() else "some of the rows of "
    return f"{some}expert{listing(experts)}"


def other_product(failure: Failure) -> Diagnosis | None:
    """Each wrong result is the right one for another expert or another row of x."""
    x = failure.call.arrays["x"]
    ids = failure.call.arrays["ids"]
    result = failure.trial.answer
    wrong = _wrong(failure)
    products = np.stack([x.astype(np.float64) @ weight.decode().T for weight in failure.call.weights])
    experts = np.where(wrong, -1, ids)
    rows = np.where(wrong, -1, np.arange(len(x))[:, None])
    for row, choice in np.argwhere(wrong)[:_MOST_MATCHED]:
        match = _source(result.found[row, choice], result.allowed[row, choice], products)
        if match is None:
            return None
        experts[row, choice], rows[row, choice] = divmod(match, len(x))
    mixed = np.argwhere((rows >= 0) & (rows != np.arange(len(x))[:, None]))
    for row, choice in np.argwhere((experts >= 0) & (experts != ids)):
        message = (
            f"uses expert {experts[row, choice]} in place of expert {ids[row, choice]}, for row {row} of x, choice "
            f"{choice}{_rule(ids, experts, len(products))}"
        )
        return Diagnosis("wrong-expert", message + (". It mixes up the rows of x too" if len(mixed) else ""))
    for row, choice in mixed:
        return Diagnosis("batch-rows", f"uses row {rows[row, choice]} of x in place of row {row}, for choice {choice}")
    return None


def _misreadings(failure: Failure, row: int, choice: int) -> Iterator[str]:
    """The words for each way to misread a later expert that gives this result."""
    bench = failure.bench
    result = failure.trial.answer
    expert = failure.call.arrays["ids"][row, choice]
    own, first = (failure.call.weights[index].to_layout(bench.layout) for index in (expert, 0))
    guesses: dict[str, tuple[str, Arrays]] = {
        f"it takes `{name}` from expert 0": (own.layout, {**own.arrays, name: array})
        for name, array in first.tensors.items()
    }
    guesses |= {f"it reads them as {name}": (name, own.arrays) for name in bench.contract.all_layouts}
    for words, (layout, arrays) in guesses.items():
        try:
            values = PackedWeight(own.format, layout, own.shape, arrays, contract=bench.contract).decode()
        except ContractError:
            continue
        product = failure.call.arrays["x"][row].astype(np.float64) @ values.T
        if _source(result.found[row, choice], result.allowed[row, choice], product[None]) is not None:
            yield words
