"""How a kernel rounds its activations, where it declares no rounding or another one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from contract_fixtures.arrays import Array, dtype_named, round_up
from contract_fixtures.suite.calls import make_call, matrix_call
from contract_fixtures.suite.operands import OPERANDS_SINCE
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.x_formats import SCALE_RULES, XFormat

from ...running.trial.bench import Bench
from ...running.trial.case import Diagnosis
from ...running.trial.trial import Trial
from ..observe.failure import Failure, kernel
from ..observe.location import telling_rows
from ..observe.margins import EXACTLY, WELL
from .rounding import holds_under, is_explained, undeclared

# The formats that activations are usually in. Of two that round alike, the first is named.
_FORMATS = (
    *("CT_MXFP8", "CT_MXFP4", "CT_NVFP4", "FP8_CHANNEL_F32", "FP8_TENSOR_F32", "INT8_TENSOR_F32", "FP8_G128_E8M0"),
    *(f"FP8_G{group}_F32" for group in (16, 32, 64, 128, 256)),
)
_INT8_RUNS = (32, 64, 128, 256)
_TELLING_COLUMNS = 512  # several of any group
_TELLING_TOKENS = 8
_MOST_ERROR = 1 / 2  # of a result, that a rounding of x could explain
_LEAST_ERROR = 2.0**-12  # and less than any rounding of it to eight bits leaves
_VALUES_TRIED = 16  # within one binade
_LEAST_GAIN = 2.0**-7  # from 1: more than a scale in fp16 or bf16 moves a row's peak


@dataclass(frozen=True)
class _Way:
    words: str
    convert: Callable[[Array], Array]  # one batch
    format: str | None = None  # or only `approximate` allows for it


def _in_runs(run: int, convert: Callable[[Array], Array], x: Array) -> Array:
    return convert(x.reshape(-1, run) if x.shape[1] % run == 0 else x).reshape(x.shape)


def _asymmetric(runs: Array, with_zero_point: bool) -> Array:
    low = runs.min(axis=1, keepdims=True)
    high = runs.max(axis=1, keepdims=True)
    if with_zero_point:
        low = np.minimum(low, 0)
        high = np.maximum(high, 0)
    step = np.where(high > low, (high - low) / 255, 1)
    start = np.rint(low / step) * step if with_zero_point else low
    return np.asarray(np.clip(np.rint((runs - start) / step), 0, 255) * step + start)


def _peak_at_minus_128(runs: Array) -> Array:
    peaks = np.take_along_axis(runs, np.abs(runs).argmax(axis=1)[:, None], axis=1)
    step = np.where(peaks != 0, peaks / -128, 1)
    return np.asarray(np.minimum(np.rint(runs / step), 127) * step)


def _ways(bench: Bench, in_: int) -> Iterator[_Way]:
    """Those that honest engines have."""
    yield _Way("fp8", lambda x: x.astype(dtype_named("float8_e4m3fn")).astype(np.float64))
    for name in _FORMATS:
        format = XFormat(bench.contract.format(name))
        rules = {"": None} if format.format.scale_type.mantissa_bits else SCALE_RULES
        for words, rule in rules.items():
            how = f"{name}, with its exponents rounded {words}" if words else name
            yield _Way(how, partial(format.rounded, rule=rule), name)
    for run in dict.fromkeys((*_INT8_RUNS, in_)):
        yield _Way(f"int8 with the peak of each {run} at -128", partial(_in_runs, run, _peak_at_minus_128))
        for with_zero_point in (True, False):
            asymmetric = partial(_asymmetric, with_zero_point=with_zero_point)
            yield _Way(f"asymmetric uint8 in runs of {run}", partial(_in_runs, run, asymmetric))


def _explaining(trial: Trial, ways: Iterable[_Way]) -> list[_Way]:
    call = trial.call
    x = call.arrays["x"].astype(np.float64)
    rows = telling_rows(trial.answer.wrong.T)
    values = call.weight.decode()[rows].astype(np.float64)
    errors = (trial.found - trial.answer.expected)[:, rows]
    sizes = np.linalg.norm(errors, axis=1)
    shows = sizes > EXACTLY * sizes.max()

    def explains(way: _Way) -> bool:
        used = np.vstack([way.convert(x[batch]) for batch in call.slices()])
        left = np.linalg.norm(errors - (used - x) @ values.T, axis=1)
        # Quantizers break a tie in their own ways, so most tokens are enough.
        return bool(np.median(left[shows] / sizes[shows]) < WELL)

    return list(filter(explains, ways)) if shows.any() else []


def telling_probe(bench: Bench, batch: int = _TELLING_TOKENS) -> Probe:
    """Natural rows that are long enough to tell the ways apart."""
    shape = bench.limits.shape(bench.format, (bench.exam_shape[0], round_up(_TELLING_COLUMNS, bench.format.unit)))
    return Probe("natural", bench.format.name, shape, bench.limits.batch(batch))


def tighter_declaration(bench: Bench, trial: Trial) -> str | None:
    """What `activations` would say of a kernel that is `approximate`, from its trial of the telling probe."""
    ways = _explaining(trial, _ways(bench, trial.call.weight.shape[1]))
    if ways:
        return ways[0].format
    exact = replace(bench.accuracy, approximate=False)
    ordinary = bench.trial(bench.call_for(bench.ordinary_probes[0]))
    return "exact" if holds_under(trial, exact) and holds_under(ordinary, exact) else None


def slightly_wrong_kernel(failure: Failure) -> list[Failure]:
    """One that rounds `x` itself, and is off by no more than a rounding could explain."""
    for steady in [] if failure.bench.spec.is_x_packed else kernel(failure):
        answer = steady.trial.answer
        if np.linalg.norm(answer.found - answer.expected) < _MOST_ERROR * np.linalg.norm(answer.expected):
            return [steady]
    return []


def known_rounding(failure: Failure) -> Diagnosis | None:
    bench = failure.bench
    accuracy = bench.accuracy
    ways = _explaining(failure.trial, _ways(bench, failure.call.weight.shape[1]))
    if ways:  # several may fit these rows, or one by chance. If it rounds on that path too, others tell.
        telling = bench.trial(make_call(telling_probe(bench, failure.trial.batch or 1), bench.contract))
        error = np.linalg.norm(telling.found - telling.answer.expected) / np.linalg.norm(telling.answer.expected)
        ways = _explaining(telling, ways) if error > _LEAST_ERROR else ways
    if not ways:
        return None
    format = ways[0].format if accuracy.revision >= OPERANDS_SINCE else None
    wider = replace(accuracy, approximate=format is None, x_format=format)
    return None if wider == accuracy else undeclared(f"rounds its activations to {ways[0].words}", "activations", wider)


def fixed_scale(failure: Failure) -> Diagnosis | None:
    """A lone activation comes out now larger and now smaller, whatever weight it meets: it is rounded, unscaled."""
    bench = failure.bench
    wider = replace(bench.accuracy, approximate=True)
    if not bench.accuracy.is_tight or bench.accuracy.x_format or not holds_under(failure.trial, wider):
        return None
    batch = failure.trial.batch or 1
    count = round_up(_VALUES_TRIED, batch)
    x = np.zeros((count, failure.call.weight.shape[1]), np.float32)
    x[:, 0] = 1 + np.arange(count) % _VALUES_TRIED * 7 / 128
    trial = bench.trial(matrix_call(failure.call.weight, "wide", x, (batch,) * (count // batch)))
    expected = trial.answer.expected
    gains = (trial.found * expected).sum(axis=1, keepdims=True) / (expected * expected).sum(axis=1, keepdims=True)
    goes_both_ways = gains.max() > 1 + _LEAST_GAIN and gains.min() < 1 - _LEAST_GAIN
    if not goes_both_ways or not is_explained(trial.found, gains * expected, expected):
        return None
    message = f"rounds its activations by up to {np.abs(gains - 1).max():.0%}, under a scale that does not follow them"
    return undeclared(message, "activations", wider)
