"""Find the fault behind a wrong result, by probing the subject until one explanation is left.

A failure is first reduced to the most ordinary probe that also fails. On that, what depends on earlier calls and on
memory is ruled out. Then the matrix that the subject uses is read back. If that is right, the fault is in the sums or
in the activations.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from contract_fixtures.suite.plan import plan

from ..running.trial.bench import Bench, Learnt, Trial
from ..running.trial.case import Diagnosis, Rounding, Verdict
from ..running.trial.read_back import ReadBack, read_back, read_fixture
from ..subjects.base import SubjectError, Violation
from ..subjects.metered import DiagnosisStopped
from .bits import scales
from .kernels import activations, calls, history, rounding, sums
from .kernels.linearity import is_the_matrix
from .matrix import gaps, matrices, whole_rows
from .observe import reduce as conditions
from .observe.location import locate_trial
from .own_result import for_trial, going_beyond
from .tensors import operands

Check = Callable[[Bench, Trial], Diagnosis | None]

# What would make a read-back mislead.
_BEFORE_READING: tuple[Check, ...] = (
    sums.nan_from_zeros,
    sums.float_overflow,
    calls.added_constant,
    calls.applied_function,
)
# For a kernel that reads each weight right.
_AFTER_READING: tuple[Check, ...] = (
    calls.batch_rows,
    operands.ragged_sums,
    sums.offset_sums,
    sums.integer_overflow,
    activations.other_activations,
)
# With one of these, any probe may fail or pass by what came before it.
_UNSTEADY = ("stale-weight", "stale-activations", "accumulates", "unwritten-memory")


def diagnosed(verdict: Verdict) -> Verdict:
    """The verdict with its diagnosis. Whatever the subject does when it is probed further, the verdict stands."""
    if verdict.examine is None:
        return verdict
    try:
        with np.errstate(all="ignore"):
            diagnosis = verdict.examine()
    except KeyboardInterrupt:
        raise
    except DiagnosisStopped as limit:
        message = f"is wrong ({_where(verdict)}); `{limit}` stopped the search for the cause"
        diagnosis = Diagnosis(
            "unknown", message, {"stopped_by": str(limit), "fix": "Raise that limit to get its name."}
        )
    except BaseException as error:  # even an adapter's pytest.skip
        cause = (str(error) if isinstance(error, SubjectError | Violation) else f"led to {error!r}").partition("\n")[0]
        fault = error.fault if isinstance(error, Violation) else "unknown"
        diagnosis = Diagnosis(fault, f"is wrong ({_where(verdict)}), and on a further probe it {cause}")
    return replace(verdict, diagnosis=diagnosis, examine=None)


def _where(verdict: Verdict) -> str:
    return locate_trial(verdict.trial) if verdict.trial else verdict.message.partition("\n")[0]


def as_listed(verdict: Verdict) -> Verdict:
    """A diagnosed verdict whose case `xfail` lists under a fault, with anything further that the case shows."""
    if verdict.goes_further is None or verdict.diagnosis is None or "beyond" in verdict.diagnosis.details:
        return verdict
    with suppress(DiagnosisStopped), np.errstate(all="ignore"):
        if verdict.diagnosis.fault not in (*_UNSTEADY, "unknown") and verdict.goes_further():
            message = "is not what the subject's answers for small tiles of its weight add up to"
            return replace(verdict, diagnosis=going_beyond(verdict.diagnosis, "unknown", message))
    return verdict


def examine_trial(bench: Bench, trial: Trial) -> Diagnosis:
    if not trial.answer.is_whole:
        return gaps.wrong_length(bench, trial)
    learnt = bench.learnt
    if learnt.unsteady:
        return learnt.unsteady
    # One fault can need several sizes at once, and so come to many probes. Only the first few are reduced.
    is_further = len(learnt.causes) >= conditions.EXAMINED_IN_FULL or conditions.is_costly(trial.inputs.probe)
    known = _known_cause(bench, trial) if is_further else None
    found = known or _new_cause(bench, trial)
    if isinstance(found, Rounding):
        return _if_declared(bench, trial, found)
    if found.fault in _UNSTEADY:
        learnt.unsteady = found
    return for_trial(found, trial)


def _known_cause(bench: Bench, trial: Trial) -> Diagnosis | None:
    causes = bench.learnt.causes
    return next((found for each, found in causes.items() if conditions.needs_the_same(bench, trial, each)), None)


def _new_cause(bench: Bench, trial: Trial) -> Diagnosis | Rounding:
    reduction, learnt = conditions.reduced(bench, trial), bench.learnt
    if reduction is None:
        return _examine(bench, trial, content_matters=True)
    if reduction.probe not in learnt.diagnoses:
        if (known := _known_cause(bench, trial)) and known.fault != "unknown":
            return known
        shown = trial if reduction.probe == trial.inputs.probe else conditions.trial_of(bench, reduction.probe)
        if shown.holds or not shown.answer.is_whole:
            return _examine(bench, trial, content_matters=False)
        of_rows = whole_rows.lost_or_misplaced(bench, shown) if conditions.needs_many_rows(reduction) else None
        found = of_rows or _examine(bench, shown, conditions.needs_content(reduction))
        if isinstance(found, Diagnosis) and found.fault not in _UNSTEADY:
            found = replace(found, sample=shown)
            learnt.causes[reduction] = replace(found, message=f"{found.message} (measured on {reduction.probe.name})")
            found = conditions.with_conditions(bench, reduction, shown, found)
        learnt.diagnoses[reduction.probe] = found
    return learnt.diagnoses[reduction.probe]


def _examine(bench: Bench, trial: Trial, content_matters: bool) -> Diagnosis | Rounding:
    among_zeros = replace(bench, among_zeros=True)
    calm = among_zeros.trial(trial.inputs)
    rerun = trial if _is_same(calm, trial) else bench.trial(trial.inputs)
    if found := history.stale_weight(bench, trial, rerun) or history.earlier_calls(bench, trial):
        return found
    if rerun.holds:
        message = f"is right on a second try, so look for a race or unset memory; {locate_trial(trial)}"
        return Diagnosis("unknown", message)
    if _is_same(calm, rerun):
        return _examine_steady(bench, rerun, content_matters)
    if not _is_same(calm, among_zeros.trial(trial.inputs)):
        return _examine_steady(bench, rerun, content_matters)  # it varies by itself
    message = "gives a result that depends on the bytes after the weight or x"
    if calm.holds:
        return Diagnosis("reads-past-end", f"{message}: it is right if they are zeros, and wrong if they are NaN")
    # A wrong index also leads outside, and is then the better name.
    steady = _examine_steady(among_zeros, calm, content_matters)
    is_unknown = isinstance(steady, Diagnosis) and steady.fault == "unknown"
    return Diagnosis("reads-past-end", f"{message}: {locate_trial(rerun)}") if is_unknown else steady


def _is_same(first: Trial, second: Trial) -> bool:
    return np.array_equal(first.found, second.found, equal_nan=True)


def _examine_steady(bench: Bench, trial: Trial, content_matters: bool) -> Diagnosis | Rounding:
    """The same inputs always give the same answer."""
    if known := rounding.of_results(bench, trial) or rounding.of_activations(bench, trial):
        return known
    if found := _first(_BEFORE_READING, bench, trial):
        return found
    inputs = history.one_call(trial)[1]
    batch = next(iter(inputs.calls), None)
    read = read_back(bench, inputs.weight, batch, "narrow" if inputs.grade == "narrow" else "wide")

    def is_right_when_exact() -> bool:
        return read_fixture(bench, inputs.weight.shape, batch).trial.holds

    is_misread = read.wrong.any() and is_the_matrix(read)
    if is_misread and (named := _misreading(trial, read, content_matters, is_right_when_exact)):
        return named
    if found := _first(_AFTER_READING, bench, trial) or rounding.of_some_step(bench, trial, is_right_when_exact):
        return found
    if is_misread:
        return matrices.unexplained(read)
    if not np.isfinite(trial.found).all():
        return Diagnosis("not-finite", f"returns NaN or infinity: {locate_trial(trial)}")
    if batch is None:
        what = "changes bytes, though not the values that they stand for" if read.is_complete else "is wrong"
    else:
        what = "is no product with one matrix" if read.wrong.any() else "reads single weights right, but not their sum"
    return Diagnosis("unknown", f"{what}: {locate_trial(trial)}")


def _first(checks: tuple[Check, ...], bench: Bench, trial: Trial) -> Diagnosis | None:
    return next(filter(None, (check(bench, trial) for check in checks)), None)


def _misreading(
    trial: Trial, read: ReadBack, content_matters: bool, is_right_when_exact: Callable[[], bool]
) -> Diagnosis | Rounding | None:
    # Losing subnormal scales has its own name, even if it comes from a rounding.
    return (
        scales.subnormal_scale(read)
        or rounding.of_weights(read.bench, trial, read)
        or (None if content_matters else rounding.of_some_step(read.bench, read.trial, is_right_when_exact))
        or matrices.explain(read, content_matters)
    )


def _if_declared(bench: Bench, trial: Trial, found: Rounding) -> Diagnosis:
    """Offer the declaration only if this failure goes under it, and no case that it brings fails instead."""
    known = bench.learnt.wider
    if found.accuracy not in known:
        known[found.accuracy] = replace(bench, scope=replace(bench.scope, accuracy=found.accuracy), learnt=Learnt())
    wider = known[found.accuracy]
    before, after = (plan(bench.format, each.scope, multiplies=bench.role.multiplies).probes for each in (bench, wider))
    is_dropped = trial.inputs.probe in before and trial.inputs.probe not in after
    if not is_dropped and not rounding.holds_under(trial, found.accuracy):
        other = examine_trial(wider, wider.compare(trial.inputs, trial.given, trial.found))
        return found.diagnosis if other.fault == "unknown" else other
    if any(conditions.fails(wider, probe) is not False for probe in after if probe not in before):
        return found.diagnosis
    return replace(found.diagnosis, details={"declaration": rounding.declaration(found)})
