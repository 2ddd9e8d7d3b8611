"""Compare two models: pair their parts, measure every pair, and explain those that do not hold."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Event
from typing import TypeVar

import numpy as np

from contract_fixtures import ContractError

from ..checkpoints.matrices import Progress, no_progress
from .architectures import ARCHITECTURES, CALIBRATING_METHODS, HEAD, IMATRIX_KEYS
from .changes import PERMUTED, SAME, TRANSPOSED, UNPERMUTED, changed, spelling
from .explaining import Lookalikes, Mismatch, explain, right_as
from .folding import with_folded_scales
from .intent import TRANSFORMERS, Intent
from .leftovers import IS_IGNORED, MISSING, unpaired, without_padding
from .limits import excesses
from .model import Model
from .pairing import BY_VALUE, TIED, Pair, Pairing
from .parts import FAULT, HOLDS, UNJUDGED, Finding, Outcome
from .reading import Reader
from .views import spread_rows

T = TypeVar("T")
_MOST_THREADS = 4  # each holds a few bands, and more would only wait for the interpreter's lock
_PROBED_PAIRS = 24
_KEPT_BYTES = 12 << 20
_SEVERITY = (HOLDS, UNJUDGED, FAULT)
# No converter does these on purpose, whatever the architecture.
_NEVER_MEANT = ("not-finite", "other-tensor", "shifted-by-step", "dialect", "malformed")
_LOCAL = ("wrong-rows", "wrong-blocks")  # nor these to a few rows. To many, it may be treating one piece of a tensor.


@dataclass(frozen=True)
class Judgement:
    outcomes: list[Outcome]
    is_calibrated: bool


@dataclass(frozen=True)
class _Reading:
    """What is kept of a pair's measurement."""

    error: float
    excess: float
    rows: int
    is_quantized: bool
    holds_plainly: bool
    holds_calibrated: bool


def elements_to_read(pairing: Pairing, reader: Reader) -> int:
    return sum(len(reader.rows(pair.converted)) * pair.converted.shape[1] for pair in pairing.pairs)


def judge(pairing: Pairing, reader: Reader, progress: Progress = no_progress) -> Judgement:
    intent = pairing.intent
    trimmed = [without_padding(pair, intent) for pair in pairing.pairs]
    pairs, lookalikes = [pair for pair, _ in trimmed], Lookalikes(pairing.pairs, pairing.sources)
    _refuse_unrelated(intent, pairs, lookalikes)
    # Once glibc has seen so large a block freed it keeps freed memory, and bands are not paged in again and again.
    np.empty(_KEPT_BYTES, np.uint8)
    stopped, threads = Event(), 1 if reader.is_sample else min(_MOST_THREADS, os.cpu_count() or 1)

    def advance(elements: int) -> None:
        if stopped.is_set():
            raise InterruptedError
        progress(elements)

    readings = _in_threads(lambda at: _read(pairs[at], intent, reader, advance), pairs, threads, stopped)
    is_calibrated, looks_calibrated = _calibration(intent.converted, readings)

    def conclude(at: int) -> Outcome:
        pair, reading = pairs[at], readings[at]
        if intent.is_ignored(pair.converted, pair.source):
            return Outcome(pair.name, pair.source, pair.converted, IS_IGNORED)
        findings = _findings(Mismatch(pair, reader, is_calibrated, lookalikes), reading, looks_calibrated, intent)
        finding = _worst([trimmed[at][1], _of_source(pair.source.problem), *findings])
        outcome = Outcome(pair.name, pair.source, pair.converted, finding, spelling(pair.expected), pair.paired_by)
        if reading is None:
            return outcome
        return replace(outcome, error=reading.error, excess=reading.excess, rows_read=reading.rows)

    outcomes = with_folded_scales(pairs, _in_threads(conclude, pairs, min(threads, 2), stopped))
    for outcome in unpaired(pairing):
        is_doubtful = outcome.finding.status == FAULT and outcome.finding.relation == MISSING and not intent.is_known
        outcomes.append(replace(outcome, finding=_of_unknown(outcome.finding, intent)) if is_doubtful else outcome)
    return Judgement(outcomes, is_calibrated)


def _findings(
    mismatch: Mismatch, reading: _Reading | None, looks_calibrated: bool, intent: Intent
) -> list[Finding | None]:
    """Of a pair's values, and of how the converted part is stored. Only a pair that does not hold is read again."""
    pair, problem = mismatch.pair, mismatch.pair.converted.problem
    if reading and (reading.holds_calibrated if mismatch.is_calibrated else reading.holds_plainly):
        return [right_as(problem, pair.converted) if problem else None, Finding(HOLDS, _relation_meant(pair))]
    if not (pair.source.values and pair.converted.values):
        return [problem]
    finding = explain(mismatch)
    if reading and reading.holds_calibrated and looks_calibrated:
        finding = _maybe_calibrated(finding)
    return [_in_context(finding, mismatch, intent), problem]


def _in_threads(work: Callable[[int], T], pairs: Sequence[Pair], threads: int, stopped: Event) -> list[T]:
    """The largest first, so that no core is left alone with one at the end. NumPy and reads release the lock."""
    if threads == 1:
        return [work(at) for at in range(len(pairs))]
    order = sorted(range(len(pairs)), key=lambda at: -math.prod(pairs[at].converted.shape))
    pool = ThreadPoolExecutor(threads)
    try:
        results = dict(zip(order, pool.map(work, order), strict=True))
    except BaseException:
        stopped.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[at] for at in range(len(pairs))]


def _read(pair: Pair, intent: Intent, reader: Reader, progress: Progress) -> _Reading | None:
    if not (pair.source.values and pair.converted.values) or intent.is_ignored(pair.converted, pair.source):
        return None
    wanted = changed(pair.source, pair.expected)
    if wanted is None or wanted.shape != pair.converted.shape:
        return None
    measured = reader.measure(wanted, pair.converted, progress=progress)
    plainly = not excesses(measured, is_calibrated=False)
    calibrated = plainly or not excesses(measured, is_calibrated=True)
    return _Reading(
        measured.error, measured.excess, len(measured.rows), not measured.noise.is_bound, plainly, calibrated
    )


def _calibration(model: Model, readings: Sequence[_Reading | None]) -> tuple[bool, bool]:
    """Whether the quantizer is known to have been calibrated, and whether the errors look as if it was.

    A config's method only says that it may have been, since such formats are also written by plain rounding.
    """
    quantized = [
        each for each in readings if each and each.is_quantized and (each.holds_calibrated or each.error < 0.9)
    ]
    unusual = sum(not each.holds_plainly or each.excess > 1.12 for each in quantized)
    looks_so = unusual >= max(3, len(quantized) / 5)
    settings = model.config.get("quantization_config")
    may_be = isinstance(settings, dict) and settings.get("quant_method") in CALIBRATING_METHODS
    return (may_be and looks_so) or any(key.startswith(IMATRIX_KEYS) for key in model.checkpoint.keys), looks_so


def _maybe_calibrated(finding: Finding) -> Finding:
    if finding.relation not in ("differs", "wrong-rows", "wrong-blocks"):
        return finding
    message = "its error is above plain rounding's, as a calibrated quantizer's is, but the checkpoint names none"
    return Finding(UNJUDGED, "differs", message, finding.detail)


def _relation_meant(pair: Pair) -> str:
    return pair.expected[0].kind.replace(UNPERMUTED, PERMUTED) if pair.expected else SAME


def _of_source(problem: Finding | None) -> Finding | None:
    """A source that cannot be read as declared is no fault of the conversion."""
    if problem is None or problem.status == HOLDS:
        return None
    return replace(problem, status=UNJUDGED, message=f"in the source, {problem.message}")


def _worst(findings: Sequence[Finding | None]) -> Finding:
    """Of equals, the first that has something to say."""
    stated = [each for each in findings if each and (each.message or each.relation != "dialect")]
    if not stated:
        return Finding(HOLDS, SAME)
    return max(stated, key=lambda each: _SEVERITY.index(each.status))


def _in_context(finding: Finding, mismatch: Mismatch, intent: Intent) -> Finding:
    """Whether a difference is a fault depends on what is known to be meant."""
    pair = mismatch.pair
    if finding.status != FAULT:
        return finding
    if pair.paired_by == TIED and pair.name == HEAD and finding.relation in ("differs", "other-tensor"):
        message = "the converted model ties its head to this embedding, but the source has a head of its own"
        return Finding(FAULT, "tied-head", message, pair.source.name)
    if finding.relation == "other-tensor" and pair.name == HEAD and "embed" in finding.detail:
        return replace(finding, message="it holds another tensor's values, as if the head were tied")
    is_stray = finding.relation in _LOCAL and 8 * len(mismatch.flagged_rows) <= len(mismatch.measured.rows)
    if is_stray or finding.relation in _NEVER_MEANT or intent.stated(pair.converted, pair.source) is not None:
        return finding
    # Quantizers for transformers turn some layers round, and an engine with names of its own may want any order.
    may_be_turned = finding.relation == TRANSPOSED and intent.name not in (None, *ARCHITECTURES)
    may_be_turned &= set(intent.conventions.values()) == {TRANSFORMERS} and pair.source.type != pair.converted.type
    if not intent.is_known or may_be_turned:
        return _of_unknown(finding, intent)
    is_foreign = pair.paired_by == BY_VALUE and intent.converted.checkpoint.architecture is None
    if is_foreign and finding.relation in (SAME, TRANSPOSED, PERMUTED, "reordered", "differs"):
        return _as_described(finding, "its name is unknown, and so is what is meant")
    return finding


def _of_unknown(finding: Finding, intent: Intent) -> Finding:
    return _as_described(
        finding, f"what is meant is not known for the architecture {intent.name or '(none is stated)'}"
    )


def _as_described(finding: Finding, why: str) -> Finding:
    return replace(finding, status=UNJUDGED, message=f"{finding.description or finding.message}; {why}")


def _refuse_unrelated(intent: Intent, pairs: Sequence[Pair], lookalikes: Lookalikes) -> None:
    """Before the long read, look for one pair that resembles. Norms that are all ones prove nothing."""
    readable = [pair for pair in pairs if pair.source.values and pair.converted.values]
    if pairs and not readable:
        return
    vectors = [pair for pair in readable if pair.converted.is_vector]
    matrices = [pair for pair in readable if not pair.converted.is_vector]
    probed = [each[at] for each in (vectors, matrices) for at in spread_rows(len(each), _PROBED_PAIRS)]
    has_doubt = False
    for pair in probed:
        source = pair.source.matrix.take(spread_rows(pair.source.shape[0], 4))
        if source.min() == source.max():
            continue
        mismatch, has_doubt = Mismatch(pair, Reader(is_sample=True), True, lookalikes), True
        if mismatch.wanted and (not mismatch.beyond or abs(mismatch.measured.correlation) > 0.6):
            return
        if explain(mismatch).relation not in ("differs", "shape", "wrong-rows", "wrong-blocks", "shifted", "scaled"):
            return
    if has_doubt or not pairs:
        why = (
            "no tensor that was tried resembles its namesake" if pairs else "they share no tensor, by name or by value"
        )
        raise ContractError(f"{intent.converted.path} is unrelated to {intent.source.path}: {why}")
