"""Find which expert, or which row, a subject used in place of the one that it was asked for."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from contract_fixtures import ContractError, PackedWeight
from contract_fixtures.arrays import Array, Arrays
from contract_fixtures.suite import tolerance
from contract_fixtures.suite.probes import Inputs

from ...running.trial.bench import Trial
from ...running.trial.case import Diagnosis
from ...running.trial.expectations import WithinBound
from ...running.trial.operations import Answered
from ..examiner import examine_trial
from ..observe.location import listing
from ..own_result import with_own_result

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


def _match(candidates: Array, found: Array, allowed: Array) -> tuple[int, ...] | None:
    """The index of the nearest candidate along the last axis, if `found` is that one."""
    distances = np.nan_to_num(np.abs(candidates - found).sum(axis=-1), nan=np.inf)
    nearest = tuple(map(int, np.unravel_index(distances.argmin(), distances.shape)))
    margin = np.minimum(_MARGIN * np.maximum(allowed, np.median(allowed)), np.abs(found).max() / 8)
    return None if tolerance.outside(candidates[nearest], found, margin).any() else nearest


def examine_lookup(answered: Answered, result: WithinBound) -> Diagnosis:
    bench, weight, rows = answered.bench, answered.work.weights[0], answered.step.arrays["rows"]
    wrong, values = np.any(result.wrong, axis=1), weight.decode()[:, :_COLUMNS_MATCHED]
    places, used = np.flatnonzero(wrong)[:_MOST_MATCHED], np.where(wrong, -1, rows)
    for place in places:
        match = _match(values, result.found[place, :_COLUMNS_MATCHED], result.allowed[place, :_COLUMNS_MATCHED])
        used[place] = match[0] if match and match[0] != rows[place] else -1
    if (used[places] >= 0).all():
        rule = _rule(rows, used, len(values))
        return Diagnosis("misplaced-rows", f"returns row {used[places[0]]} in place of row {rows[places[0]]}{rule}")
    in_order = bench.trial(Inputs(weight, "wide"))
    if in_order.answer.wrong[rows[wrong]].any():
        return _as_one_weight(answered, result, in_order)
    where = f"place{listing(wrong)} of the {len(rows)} ids, such as row {rows[places[0]]}"
    if len(rows) <= len(values) and all(np.count_nonzero(rows == row) > 1 for row in rows[places]):
        where += "; each of them is an id that is asked for more than once"
    if _is_empty(result.found[wrong]).all():
        return Diagnosis("unwritten-rows", f"gives no output at {where}")
    return Diagnosis("unknown", f"is right when it is asked for every row in order, but wrong at {where}")


def _as_one_weight(answered: Answered, result: WithinBound, trial: Trial) -> Diagnosis:
    """What is wrong without any routing. A wider declaration is offered only if this failure goes under it too."""
    bench, bounds = answered.bench, answered.step.bounds
    found = with_own_result(
        examine_trial(bench, trial), (result.found, result.expected), (trial.found, trial.answer.expected)
    )
    if bounds and all(replace(result, allowed=bounds(accuracy)).holds for accuracy in bench.learnt.wider):
        return found
    return replace(found, details={key: value for key, value in found.details.items() if key != "declaration"})


def examine_experts(answered: Answered, result: WithinBound) -> Diagnosis:
    bench, weights = answered.bench, answered.work.weights
    x, ids = answered.step.arrays["x"], answered.step.arrays["ids"]
    wrong = np.any(result.wrong, axis=2)
    row, choice = np.argwhere(wrong)[0]
    alone = bench.trial(Inputs(weights[ids[row, choice]], answered.step.grade, x, (len(x),)))
    if not alone.holds:
        return _as_one_weight(answered, result, alone)
    where = _where(ids, wrong)
    if _is_empty(result.found[wrong]).all():
        return Diagnosis("missed-experts", f"gives no output for {where}")
    if found := _other_product(answered, result, wrong):
        return found
    if np.allclose(result.found[wrong], 2 * result.expected[wrong], rtol=0, atol=2 * result.allowed[wrong].max()):
        return Diagnosis("accumulates", f"gives twice the product for {where}")
    if not wrong[ids == 0].any() and wrong[ids > 0].all() and (ids == 0).any():
        how = next(_misreadings(answered, result, row, choice), "look at the stride between experts")
        return Diagnosis("later-experts", f"is right for expert 0 and wrong for every other: {how}")
    return Diagnosis(
        "unknown", f"multiplies right when it is given one expert, but with {len(weights)} is wrong for {where}"
    )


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


def _other_product(answered: Answered, result: WithinBound, wrong: Array) -> Diagnosis | None:
    """Each wrong result is the right one for another expert or another row of x."""
    x, ids = (answered.step.arrays[name] for name in ("x", "ids"))
    products = np.stack([x.astype(np.float64) @ weight.decode().T for weight in answered.work.weights])
    experts, rows = np.where(wrong, -1, ids), np.where(wrong, -1, np.arange(len(x))[:, None])
    for row, choice in np.argwhere(wrong)[:_MOST_MATCHED]:
        match = _match(products, result.found[row, choice], result.allowed[row, choice])
        if match is None:
            return None
        experts[row, choice], rows[row, choice] = match
    other_rows = np.argwhere((rows >= 0) & (rows != np.arange(len(x))[:, None]))
    for row, choice in np.argwhere((experts >= 0) & (experts != ids)):
        message = (
            f"uses expert {experts[row, choice]} in place of expert {ids[row, choice]}, for row {row} of x, choice "
            f"{choice}{_rule(ids, experts, len(products))}"
        )
        return Diagnosis("wrong-expert", message + (". It mixes up the rows of x too" if len(other_rows) else ""))
    for row, choice in other_rows:
        return Diagnosis("batch-rows", f"uses row {rows[row, choice]} of x in place of row {row}, for choice {choice}")
    return None


def _misreadings(answered: Answered, result: WithinBound, row: int, choice: int) -> Iterator[str]:
    """The words for each way to misread a later expert that gives this result."""
    bench, expert = answered.bench, answered.step.arrays["ids"][row, choice]
    own, first = (answered.work.weights[index].to_layout(bench.layout) for index in (expert, 0))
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
        product = answered.step.arrays["x"][row].astype(np.float64) @ values.T
        if _match(product[None], result.found[row, choice], result.allowed[row, choice]):
            yield words
