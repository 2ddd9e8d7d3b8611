"""With `to`, `convert(weight)` returns the weight in another format, and is judged by what that decodes to."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from contract_fixtures.arrays import Array
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.calls import Call, call_for
from contract_fixtures.suite.plan import pair_plan
from contract_fixtures.suite.plans.conversions import REQUANTIZING_SINCE, Conversion
from contract_fixtures.suite.plans.quantize import NATURAL, QuantizerProbe, float_type
from contract_fixtures.suite.probes import Probe
from contract_fixtures.suite.scope import case_name

from ..errors import ConfigError
from ..running.cases.guards import guard_cases
from ..running.cases.pairs import feed_conflict, through_consumer
from ..running.cases.probes import check_call, judge, probe_case, quantizer_case
from ..running.trial.approximation import REQUANTIZED, Approximates
from ..running.trial.bench import Bench
from ..running.trial.case import PASSED, Case, Cases, Verdict
from ..running.trial.writer_bench import WriterBench
from ..subjects.base import Refused, Weight

_REQUANTIZE = "requantize"


@lru_cache(maxsize=64)
def _conversion_between(source: AnyFormat, target: AnyFormat, contract: Contract) -> Conversion:
    return Conversion(source, target, contract)


class ConverterBench(WriterBench):
    @property
    def conversion(self) -> Conversion:
        return _conversion_between(self.format, self.target.format, self.contract)

    @property
    def rounds(self) -> bool:
        return not self.conversion.is_exact

    @property
    def ordinary_probes(self) -> list[Probe]:
        if float_type(self.format) and self.rounds:
            return [self.usual_values()]
        return [Probe("wide", self.format.name, self.exam_shape)]

    def quantizer_probes(self) -> list[QuantizerProbe]:
        probes = super().quantizer_probes()
        return [replace(probe, format=self.format.name, prefix=f"{_REQUANTIZE}-") for probe in probes]

    def exact(self, call: Call) -> Array | None:
        return self.conversion.held_exactly(call.weight) if self.conversion.is_exact else None

    def admit(self, call: Call) -> Call:
        weight = self.conversion.within_range(call.weight) if self.conversion.is_exact else call.weight
        return call if weight is call.weight else Call((weight,), grade=call.grade, probe=call.probe)

    def is_in_range(self, call: Call) -> bool:
        exact = self.exact(call)
        return exact is None or bool(exact.all())


def cases(bench: Bench) -> Cases:
    assert isinstance(bench, ConverterBench)
    source = bench.format.name
    target = bench.target.format
    if target.has_codebook or bench.scope.revision < 2:
        reason = "no bound fits a search of its codebook" if target.has_codebook else "suite revision 1 has no case"
        raise ConfigError(f"{bench.spec.where}.to: a converter to {target.name} cannot be checked: {reason}")
    standard = f"{target.name} cannot hold the values of {source} exactly, so it is judged as a quantizer is"
    if bench.conversion.is_exact:
        standard = f"{target.name} can hold every value of {source}, so none may change"
    found = [probe_case(bench, probe, partial(_check, bench, probe)) for probe in bench.conversion.probes(bench.scope)]
    found = [replace(case, purpose=f"{case.purpose}; {standard}") for case in found]
    usual = bench.ordinary_probes[0]
    if bench.conversion.is_exact and not bench.is_in_range(bench.call_for(usual)):
        purpose = f"groups that {target.name} cannot keep exactly are refused, or come as near as a quantizer's"
        case = probe_case(bench, usual, partial(_check_out_of_range, bench, usual))
        found.append(replace(case, name=case_name("out-of-range", usual.shape), purpose=purpose))
    if not bench.conversion.is_exact and bench.scope.revision >= REQUANTIZING_SINCE:
        found += [replace(case, group=_REQUANTIZE) for case in _quantizer_cases(bench)]
    guards = guard_cases(bench) if bench.spec.guards else []
    return Cases([*found, *guards], note=f"{bench.spec.name}: {standard}")


def _quantizer_cases(bench: ConverterBench) -> Iterator[Case]:
    """A source of floats takes all of a quantizer's inputs. Any other holds only its own values."""
    for probe in bench.quantizer_probes():
        if float_type(bench.format):
            yield quantizer_case(bench, probe)
        elif probe.kind == NATURAL:
            own = Probe("wide", bench.format.name, bench.limits.shape(bench.format, probe.shape))
            case = probe_case(bench, own, partial(_check_on_average, bench, own))
            yield replace(case, name=replace(probe, shape=own.shape).name, purpose=probe.purpose)


def _check_on_average(bench: Bench, probe: Probe) -> Verdict:
    return check_call(bench, replace(bench.call_for(probe), grade=REQUANTIZED, probe=None))


def _check(bench: ConverterBench, probe: Probe) -> Verdict:
    call = bench.admit(bench.call_for(probe))
    if not bench.is_in_range(call):  # it has no group that is
        call = bench.call_for(bench.ordinary_probes[0])
    return check_call(bench, call, may_be_refused=probe.kind == "tail")


def _check_out_of_range(bench: Bench, probe: Probe) -> Verdict:
    call = replace(bench.call_for(probe), probe=None)
    try:
        return judge(bench, bench.trial(call, bench.give(call.weight)))
    except Refused:
        return PASSED


def pair_cases(converter: Bench, consumer: Bench, kind: str) -> list[Case]:
    limits = converter.limits & consumer.limits
    limits &= replace(limits, in_multiple=converter.format.unit, rows_multiple=converter.format.rows_multiple)
    probes = pair_plan(consumer.format, replace(consumer.scope, limits=limits), multiplies=consumer.multiplies)
    # What comes back need not have few bits, whatever went in.
    by_name = {
        case_name(kind, each.shape, each.batch): replace(each, kind="wide") if each.kind == "narrow" else each
        for each in probes
    }
    purpose = f"runs the converter's real output through {consumer.spec.name!r}"
    return [
        replace(
            converter.case(name, purpose, partial(_check_pair, converter, consumer, probe), work=probe.work),
            group="pair",
        )
        for name, probe in by_name.items()
    ]


def _check_pair(converter: Bench, consumer: Bench, probe: Probe) -> Verdict:
    if conflict := feed_conflict(converter.spec, consumer.spec.name, consumer.layout_read):
        return conflict
    trial = converter.trial(converter.call_for(Probe("wide", converter.format.name, probe.shape)))
    answer = trial.answer
    if not isinstance(answer, Approximates) or not answer.holds:
        return judge(converter, trial)
    return through_consumer(converter, consumer, call_for(probe, answer.canonical), Weight.of(answer.written))
