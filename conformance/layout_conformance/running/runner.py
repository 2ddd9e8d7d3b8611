"""Plan the cases of one configuration, and run them. The plugin and the command line are shells over this."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from contract_fixtures import ContractError
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import AnyFormat, Contract, Interface
from contract_fixtures.suite.calls import CallMaker, remembering_maker
from contract_fixtures.suite.operands import OPERANDS_SINCE
from contract_fixtures.suite.revisions import NEWEST_REVISION
from contract_fixtures.suite.scope import LEVELS, Scope

from ..config.model import Config, Options
from ..diagnosis.examiner import as_listed, diagnosed
from ..errors import ConfigError
from ..roles import role_of
from ..subjects.base import Subject, SubjectError
from ..subjects.building import build_key
from ..subjects.opening import Opener
from ..subjects.prepacked import Prepacked
from ..subjects.spec import KnownFailure, SubjectSpec
from .cases.fed_activations import fed_activation_cases
from .cases.model import model_cases
from .cases.pairs import feeds_case, implements_case
from .trial.bench import Bench
from .trial.case import Case, Cases, Verdict, listed_fault, run_check
from .trial.meter import Meter
from .trimming import LeftOut, check_kinds, reason_to_leave_out

Benches = dict[tuple[str, str], Bench]  # by subject and format


def open_bench(subject: Subject, format: str, contract: Contract) -> Bench:
    """A bench outside any suite, for a command that calls a subject by itself."""
    spec = subject.spec
    scope = Scope(limits=spec.limits, accuracy=spec.accuracy)
    return role_of(spec).bench(subject, contract.format(format), contract, scope)


def open_subject(opener: Opener, specs: Mapping[str, SubjectSpec], name: str) -> Subject:
    """One subject by itself or, if it reads a private layout, behind the converter that makes it."""
    names = [name, *_private_feeders(specs, name)]
    opened = {each: opener.open(specs[each], SIGNATURES[specs[each].role]) for each in names}
    return _behind_converter(opened, specs, name)


def _private_feeders(specs: Mapping[str, SubjectSpec], name: str) -> list[str]:
    return [each.name for each in specs.values() if each.feeds == name and each.is_opaque]


def _behind_converter(subjects: Mapping[str, Subject], specs: Mapping[str, SubjectSpec], name: str) -> Subject:
    feeders = _private_feeders(specs, name)
    return Prepacked(subjects[feeders[0]], subjects[name]) if feeders else subjects[name]


class Suite:
    def __init__(
        self, config: Config, options: Options | None = None, subjects: Mapping[str, Subject] | None = None
    ) -> None:
        """Raises ConfigError. `subjects` stands in for those that the config would open."""
        self.config = config
        self.options = options or Options()
        self.level = self.options.level or config.level
        if self.options.fuzz and not any(spec.takes_any_probe for spec in config.subjects.values()):
            raise ConfigError(f"--layout-fuzz: no subject of {config.path} is handed a weight, so none can be fuzzed")
        try:
            pinned, make_call = self._pin()
            self.revision = pinned or NEWEST_REVISION
            opened = subjects or self._open_subjects()
            self.meter = Meter(self.options.progress)
            self.subjects = {name: _behind_converter(opened, config.subjects, name) for name in opened}
            self.notes: dict[str, None] = {}  # on how subjects are judged, in order
            self.benches = self._benches(self.level, self.revision, make_call)
            planned, self.unfitted = self._plan(self.benches)
            self.newer_cases = None  # how many a pin leaves out
            if pinned:
                newest = self._plan(self._benches(self.level, NEWEST_REVISION, make_call))[0]
                self.newer_cases = len(newest) - len(planned)
            if self.options.gguf:
                with_roles = [(role_of(bench.spec), bench) for bench in self.benches.values()]
                planned += model_cases(with_roles, self.options.gguf, self.options.gguf_all)
            self.cases, self.left_out = self._trim(planned, make_call)
        except ContractError as error:
            raise ConfigError(str(error)) from None

    def _pin(self) -> tuple[int | None, CallMaker]:
        """The suite revision that the run is pinned to, if any, and where its probes' inputs come from."""
        revision = self.config.revision
        path = self.options.bundle or self.config.bundle
        if path is None:
            return revision, remembering_maker()
        from .pinning import pin_bundle  # slow to import

        pin = pin_bundle(path, self.config.contract)
        if revision not in (None, pin.bundle.revision):
            raise ConfigError(
                f"{self.config.path}: suite: this asks for revision {revision}, but the bundle {path} pins "
                f"{pin.bundle.revision}; remove the key, or vendor a bundle of that revision"
            )
        return pin.bundle.revision, pin.inputs

    def _open_subjects(self) -> dict[str, Subject]:
        opener = Opener(self.config.contract, self.options.shared)
        subjects = {}
        for name, spec in self.config.subjects.items():
            pinned = replace(spec, accuracy=replace(spec.accuracy, revision=self.revision))
            subjects[name] = opener.open(pinned, SIGNATURES[spec.role])
        return subjects

    def _benches(self, level: str, revision: int, make_call: CallMaker) -> Benches:
        contract = self.config.contract
        benches = {}
        for name, spec in self.config.subjects.items():
            role = role_of(spec)
            accuracy = replace(spec.accuracy, revision=revision)
            formats = [contract.format(format) for format in spec.formats]
            if spec.operand_keys and revision < OPERANDS_SINCE:
                key = next(iter(spec.operand_keys))
                raise ConfigError(f"{spec.where}.{key}: suite revision {revision} has no case for it; pin a later one")
            largest = max(formats, key=_block_size)
            for format in formats:
                if revision < format.first_revision:
                    raise ConfigError(f"{spec.where}: suite revision {revision} has no {format.name}; pin a later one")
                limits = self.subjects[name].spec.limits
                scope = Scope(level, limits, accuracy, format is largest, spec.shapes, spec.batches)
                benches[name, format.name] = role.bench(
                    self.subjects[name], format, contract, scope, make_call, self.meter
                )
        return benches

    def _plan(self, benches: Benches) -> tuple[list[Case], dict[str, list[str]]]:
        """The cases, and by subject the ids of those that its limits, or what it feeds, rule out."""
        cases: list[Case] = []
        unfitted: dict[str, list[str]] = {name: [] for name in self.config.subjects}
        for bench in _in_order(benches):
            spec = bench.spec
            if spec.implements:
                cases.append(implements_case(bench, self.config.contract.interfaces[spec.implements]))
            own = role_of(spec).cases(bench)
            if own.note:
                self.notes[own.note] = None
            if not own.cases and not spec.is_opaque:
                raise ConfigError(
                    f"{spec.where}: suite revision {bench.scope.revision} has no {spec.role} case; pin a later one"
                )
            for part in (own, self._feed_cases(bench, benches)):
                cases += part.cases
                unfitted[spec.name] += [f"{spec.name}/{bench.format.name}/{name}" for name in part.unfitted]
            if self.options.fuzz and spec.takes_any_probe:
                from .cases.fuzz import fuzz_cases  # which needs Hypothesis

                cases += fuzz_cases(bench, self.options.fuzz, self.options.fuzz_seed)
        return cases, unfitted

    def _trim(self, planned: list[Case], make_call: CallMaker) -> tuple[list[Case], list[LeftOut]]:
        """The cases to run, and those that their subjects leave out on purpose."""
        specs = self.config.subjects

        def every_case() -> list[Case]:
            return self._plan(self._benches(LEVELS[-1], NEWEST_REVISION, make_call))[0]

        for spec in specs.values():
            check_kinds(spec, planned, every_case)
        kept = []
        left_out = []
        for case in planned:
            called = [case.subject, *(self._consumers(specs[case.subject].feeds) if case.group == "pair" else ())]
            if why := next(filter(None, (reason_to_leave_out(case, specs[name]) for name in called)), None):
                left_out.append(LeftOut(case, why))
            else:
                kept.append(case)
        _check_something_is_left(self.benches, kept, left_out)
        return kept, left_out

    def _feed_cases(self, bench: Bench, benches: Benches) -> Cases:
        name = bench.spec.feeds
        if name is None:
            return Cases([])
        fed = self.config.subjects.get(name) or self.config.contract.interfaces[name]
        if not bench.signature.holds_weights:
            return self._fed_activations(
                bench, benches, fed.operands if isinstance(fed, Interface) else fed.operand_keys
            )
        written = bench.spec.to or bench.format.name
        if written not in fed.formats:
            return Cases([], unfitted=(f"feeds, since {name!r} does not take {written}",))
        cases = [feeds_case(bench, name, fed.reads if isinstance(fed, Interface) else fed.layout_read)]
        pair_cases = role_of(bench.spec).pair_cases
        for consumer in self._consumers(name):
            if (other := benches.get((consumer, written))) and pair_cases:
                cases += pair_cases(bench, other, "pair" if consumer == name else f"pair-{consumer}")
        return Cases(cases)

    def _fed_activations(self, quantizer: Bench, benches: Benches, operands: Mapping[str, str | bool]) -> Cases:
        name = str(quantizer.spec.feeds)
        if operands["activations"] != quantizer.format.name:
            return Cases([])
        cases = [feeds_case(quantizer, name, str(operands["activation_layout"]))]
        for (consumer, _), kernel in benches.items():
            if (
                consumer in self._consumers(name)
                and kernel.accuracy.x_format == quantizer.format.name
                and kernel.spec.is_x_packed
            ):
                cases += fed_activation_cases(quantizer, kernel, "pair" if consumer == name else f"pair-{consumer}")
        return Cases(cases)

    def _consumers(self, fed: str | None) -> list[str]:
        """The subject of that name or, for an interface, the subjects that implement it."""
        specs = self.config.subjects
        if fed is None:
            return []
        return [fed] if fed in specs else [name for name, spec in specs.items() if spec.implements == fed]

    def run(self, case: Case) -> Verdict:
        spec = self.config.subjects[case.subject]
        listed = [known for known in spec.xfail if case.matches(known.cases)]
        try:
            verdict = run_check(case)
            with self.meter.diagnosing(case.id, spec.diagnosis_calls):
                verdict = diagnosed(verdict)
                if any(known.fault for known in listed):
                    verdict = as_listed(verdict)
        except ContractError as error:  # such as a pinned bundle that lacks the case
            return Verdict("error", f"could not be checked: {error}")
        for name in (spec.name, *self._consumers(spec.feeds)):
            verdict = _end_case(self.subjects[name], verdict)
        was_called = verdict.outcome == "failed" or (verdict.outcome == "error" and verdict.excusable)
        if spec.library and was_called:
            call = f"{spec.symbol}({', '.join(spec.arguments or ())})"
            note = f"It was called as {call}. If that is not its signature, correct `arguments`."
            if verdict.fault == "unwritten-rows" and not spec.guards:
                note += " A refusal by its return value counts only with `guards = true`."
            verdict = replace(verdict, note=note)
        if excusing := next(filter(verdict.is_known_as, listed), None):
            return replace(verdict, outcome="xfailed", reason=excusing.reason)
        if (faults := [known.fault for known in listed if known.fault]) and verdict.outcome in ("failed", "error"):
            changed = f"`xfail` lists this case under {' and '.join(faults)}, which does not excuse this failure."
            return replace(verdict, note=f"{changed} {verdict.note}".strip())
        return verdict

    def stale_xfails(self, records: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """A message for each entry that excused nothing. Only a run of every case can tell."""
        is_cut_short = self.level == "quick" and self.config.level != "quick"
        if is_cut_short or any(case.id not in records for case in self.cases):
            return []
        messages = []
        for spec in self.config.subjects.values():
            for known in spec.xfail:
                found = [
                    records[case.id] for case in self.cases if case.subject == spec.name and case.matches(known.cases)
                ]
                is_left_out = any(
                    each.case.subject == spec.name and each.case.matches(known.cases) for each in self.left_out
                )
                if is_left_out or any(_may_need(known, record) for record in found):
                    continue
                why = f"none of the {len(found)} cases that it matches is {known.fault or 'a mismatch'}"
                why = why if found else "it matches no case"
                messages.append(f"{spec.where}.xfail: {known.cases!r} is stale: {why}. Remove or correct it")
        return messages

    def close(self) -> None:
        for subject in self.subjects.values():
            subject.close()


def _may_need(known: KnownFailure, record: Mapping[str, Any]) -> bool:
    is_excused = record["outcome"] == "xfailed" and known.fault in (None, listed_fault(record["diagnosis"]))
    return bool(is_excused or record["outcome"] == "skipped")


def _in_order(benches: Benches) -> list[Bench]:
    """Build by build, since one may overwrite another's files. Then by format, so that subjects share its weights."""
    builds = list(dict.fromkeys([None, *(_build_of(bench) for bench in benches.values())]))
    formats = list(dict.fromkeys(format for _, format in benches))
    return sorted(benches.values(), key=lambda each: (builds.index(_build_of(each)), formats.index(each.format.name)))


def _build_of(bench: Bench) -> str | None:
    return build_key(bench.spec) if bench.spec.build else None


def _check_something_is_left(benches: Benches, kept: list[Case], left_out: list[LeftOut]) -> None:
    """Raises ConfigError if a format is left with only weights too small for its layouts to differ."""
    for subject, format in dict.fromkeys((each.case.subject, each.case.format) for each in left_out):
        bench = benches[subject, format]
        least = math.prod(bench.limits.telling_shape(bench.format))
        own = (case for case in kept if (case.subject, case.format) == (subject, format))
        if not any(case.work >= least for case in own):
            raise ConfigError(
                f"{bench.spec.where}: `max_work` and `without` leave {format} no case of {least:,} weights or more, so "
                "a pass would prove nothing"
            )


def _block_size(format: AnyFormat) -> tuple[int, float]:
    """Its elements, and then its bytes."""
    return format.unit, format.size((format.rows_multiple, format.unit)) / format.rows_multiple


def _end_case(subject: Subject, verdict: Verdict) -> Verdict:
    try:
        return replace(verdict, log=verdict.log + subject.end_case())
    except SubjectError as error:
        return verdict if verdict.outcome == "error" else Verdict("error", str(error), log=verdict.log)
