"""Find the fault behind a wrong result.

A failure is first reduced to the most ordinary probe that also fails. The checks are tried on that, once for all the
cases that come to it.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from contract_fixtures.suite.plan import plan
from contract_fixtures.tiny_models.bounds import PROMPT
from contract_fixtures.tiny_models.plan import ModelCase

from ..running.trial.bench import Bench, Learnt
from ..running.trial.case import Diagnosis, Rounding, Verdict
from ..running.trial.engine import EngineAnswer, ask_engine
from ..running.trial.meter import DiagnosisStopped
from ..running.trial.series import WrongInSeries
from ..running.trial.trial import Trial
from ..subjects.base import SubjectError, Violation
from .checks import first_finding, first_finding_in_engine
from .engine_advice import with_advice_for_engines
from .engines.isolating import EngineFailure
from .files.loading import LoadFailure, Loading
from .kernels.extras import without_bias
from .kernels.history import SeriesFailure
from .kernels.rounding import declaration, under
from .observe import reduce
from .observe.failure import Failure
from .observe.location import locate_trial
from .observe.own_result import for_trial, going_beyond
from .parts.shards import for_rank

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


def _apart_from_bias(bench: Bench, trial: Trial) -> tuple[Bench, Trial]:
    """The same failure with a bias of zeros, unless it needs the bias."""
    if not bench.spec.bias or bench.has_zero_bias:
        return bench, trial
    plain = without_bias(bench)
    again = plain.trial(trial.call)
    if again.holds and not bench.trial(trial.call).holds:
        return bench, trial
    # The first answer is kept, since a subject with state may not repeat it.
    first = plain.compare(again.call, trial.given, trial.found - trial.call.expected + again.call.expected)
    return plain, first if again.holds else again


def examine_operation(bench: Bench, trial: Trial) -> Diagnosis:
    bench, trial = _apart_from_bias(bench, trial)
    found = first_finding(Failure(bench, trial, examine_trial))
    return replace(found, message=found.message + for_rank(trial.call))


def examine_loading(bench: Bench, trial: Trial, loading: Loading) -> Diagnosis:
    return first_finding(LoadFailure(bench, trial, examine_trial, loading))


def examine_engine(bench: Bench, answer: EngineAnswer) -> Diagnosis:
    """If a short prompt on the plain model is wrong too, that is examined, once for all its cases."""
    plain = replace(answer.golden, model=answer.golden.model.plain, length=PROMPT)
    is_plain = (answer.golden.model, answer.golden.length) == (plain.model, PROMPT)
    known = bench.learnt.engines
    if plain.model not in known:
        shown = answer if is_plain else ask_engine(bench, plain)
        known[plain.model] = None if shown.holds else _of_engine(bench, shown)
    case = ModelCase("prompt", plain.model).name
    if found := known[plain.model]:
        return found if is_plain else replace(found, message=f"{found.message} (measured on {case})")
    found = _of_engine(bench, answer)
    return replace(found, message=f"{found.message} (it gets {case} right)")


def _of_engine(bench: Bench, answer: EngineAnswer) -> Diagnosis:
    return with_advice_for_engines(first_finding_in_engine(EngineFailure(bench, answer)))


def examine_series(bench: Bench, wrong: WrongInSeries) -> Diagnosis:
    trial = wrong.trial
    if wrong.repeats is None and not bench.trial(trial.call, trial.given).holds:
        return examine_trial(bench, trial)
    return first_finding(SeriesFailure(*_apart_from_bias(bench, trial), examine_trial, wrong))


def examine_trial(bench: Bench, trial: Trial) -> Diagnosis:
    """Of a call for one whole matrix."""
    if not trial.answer.is_whole:
        return first_finding(Failure(bench, trial, examine_trial))
    bench, trial = _apart_from_bias(bench, trial)
    learnt = bench.learnt
    if learnt.unsteady:
        return learnt.unsteady
    # One fault can need several sizes at once, and so come to many probes. Only the first few are reduced.
    is_further = len(learnt.causes) >= reduce.EXAMINED_IN_FULL or reduce.is_costly(trial.call.probe)
    found = (_known_cause(bench, trial) if is_further else None) or _new_cause(bench, trial)
    if found.rounding:
        return _if_declared(bench, trial, found, found.rounding)
    if found.fault in _UNSTEADY:
        learnt.unsteady = found
    return for_trial(found, trial)


def _known_cause(bench: Bench, trial: Trial) -> Diagnosis | None:
    causes = bench.learnt.causes
    return next((found for reduction, found in causes.items() if reduce.needs_the_same(bench, trial, reduction)), None)


def _new_cause(bench: Bench, trial: Trial) -> Diagnosis:
    learnt = bench.learnt
    reduction = reduce.reduced(bench, trial)
    if reduction is None:
        return first_finding(Failure(bench, trial, examine_trial, needs_content=True))
    if reduction.probe in learnt.diagnoses:
        return learnt.diagnoses[reduction.probe]
    if (known := _known_cause(bench, trial)) and known.fault != "unknown":
        return known
    shown = trial if reduction.probe == trial.call.probe else reduce.trial_of(bench, reduction.probe)
    if shown.holds or not shown.answer.is_whole:
        return first_finding(Failure(bench, trial, examine_trial))
    needs_content = reduce.needs_content(reduction)
    needs_many_rows = reduce.needs_many_rows(reduction)
    found = first_finding(
        Failure(bench, shown, examine_trial, needs_content=needs_content, needs_many_rows=needs_many_rows)
    )
    if not found.rounding and found.fault not in _UNSTEADY:
        found = replace(found, sample=shown)
        learnt.causes[reduction] = replace(found, message=f"{found.message} (measured on {reduction.probe.name})")
        found = reduce.with_conditions(bench, reduction, shown, found)
    learnt.diagnoses[reduction.probe] = found
    return found


def _if_declared(bench: Bench, trial: Trial, found: Diagnosis, rounding: Rounding) -> Diagnosis:
    """The diagnosis, with the declaration if this failure goes under it and no case that it brings fails instead."""
    if bench.signature.returns_bytes:  # no declaration lets a converter change values
        return found
    known = bench.learnt.wider
    if rounding.accuracy not in known:
        scope = replace(bench.scope, accuracy=rounding.accuracy)
        known[rounding.accuracy] = replace(bench, scope=scope, learnt=Learnt())
    wider = known[rounding.accuracy]
    before = plan(bench.format, bench.scope, multiplies=bench.multiplies).probes
    after = plan(bench.format, wider.scope, multiplies=bench.multiplies).probes
    is_dropped = trial.call.probe in before and trial.call.probe not in after
    if not is_dropped and not (again := under(wider, trial)).holds:
        other = examine_trial(wider, again)
        return found if other.fault == "unknown" else other
    if any(reduce.fails(wider, probe) is not False for probe in after if probe not in before):
        return found
    return replace(found, details={"declaration": declaration(rounding)})
