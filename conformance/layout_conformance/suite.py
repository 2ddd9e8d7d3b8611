"""All the cases of one configuration. The plugin and the command line are shells over this."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from contract_fixtures import ContractError
from contract_fixtures.contract import ROLES_WITH_LAYOUT
from contract_fixtures.plan import plan
from contract_fixtures.probes import remembering_source

from .cases.bench import Bench
from .cases.case import Case, Options, Verdict, run_case
from .cases.guards import guard_cases
from .cases.pairs import feeds_case, implements_case, pair_cases
from .cases.stale import stale_cases
from .cases.values import probe_case
from .config.discovery import ConfigError
from .config.model import Config
from .subjects.base import Subject
from .subjects.opening import Opener


class Suite:
    def __init__(
        self, config: Config, options: Options | None = None, subjects: Mapping[str, Subject] | None = None
    ) -> None:
        """Raises ConfigError. `subjects` stands in for those that the config would open."""
        self.config, self.options = config, options or Options()
        self.level = self.options.level or config.level
        opener = Opener(config.contract, self.options.shared)
        self.subjects = subjects or {name: opener.open(spec) for name, spec in config.subjects.items()}
        self.unfitted: Counter[str] = Counter()  # by subject: cases that its limits rule out
        try:
            source = remembering_source()
            if bundle := self.options.bundle or config.bundle:
                from .cases.pinned import pinned_source

                source = pinned_source(bundle, config.contract)
            self.benches = {
                (name, format): Bench(self.subjects[name], config.contract.format(format), config.contract, source)
                for name, spec in config.subjects.items()
                for format in spec.formats
            }
            # Format by format, so that subjects share the weights just made.
            formats = list(dict.fromkeys(format for _, format in self.benches))
            by_format = sorted(self.benches.values(), key=lambda bench: formats.index(bench.format.name))
            self.cases = [case for bench in by_format for case in self._cases(bench)]
            if self.options.gguf:
                from .cases.model import model_cases

                self.cases += model_cases(list(self.benches.values()), self.options.gguf, self.options.gguf_all)
        except ContractError as error:
            raise ConfigError(str(error)) from None

    def _cases(self, bench: Bench) -> Iterator[Case]:
        spec, interfaces = bench.spec, self.config.contract.interfaces
        if spec.implements:
            yield implements_case(bench, interfaces[spec.implements])
        if spec.role in ROLES_WITH_LAYOUT:
            yield from self._weight_cases(bench)
        elif spec.role == "load":
            from .cases.loaders import loader_cases

            yield from loader_cases(bench, self.level)
        else:
            from .cases.quantizers import quantizer_cases

            yield from quantizer_cases(bench, self.level)

    def _weight_cases(self, bench: Bench) -> Iterator[Case]:
        spec, format = bench.spec, bench.format
        planned = plan(format, spec.role, self.level, spec.limits, spec.accuracy.precision)
        self.unfitted[spec.name] += planned.unfitted
        if not any(spec.limits.tells_layouts_apart(format, probe.shape) for probe in planned.probes):
            raise ConfigError(
                f"{spec.where}: rows_multiple and in_multiple leave {format.name} no case that tells layouts apart, so "
                "a pass would prove nothing; declare the smallest multiples that the subject can take"
            )
        yield from (probe_case(bench, probe) for probe in planned.probes)
        yield from stale_cases(bench)
        if spec.guards:
            yield from guard_cases(bench)
        if spec.feeds:
            yield from self._feed_cases(bench, spec.feeds)
        if self.options.fuzz:
            from .cases.fuzz import fuzz_cases

            yield from fuzz_cases(bench, self.options.fuzz, self.options.fuzz_seed)

    def _feed_cases(self, bench: Bench, name: str) -> Iterator[Case]:
        fed = self.config.subjects.get(name) or self.config.contract.interfaces[name]
        if bench.format.name not in fed.formats:
            self.unfitted[bench.spec.name] += 1
            return
        yield feeds_case(bench, fed)
        for consumer in self._consumers(name):
            if other := self.benches.get((consumer, bench.format.name)):
                yield from pair_cases(bench, other, "pair" if consumer == name else f"pair-{consumer}")

    def _consumers(self, fed: str | None) -> list[str]:
        """The subject of that name or, for an interface, the subjects that implement it."""
        specs = self.config.subjects
        if fed is None:
            return []
        return [fed] if fed in specs else [name for name, spec in specs.items() if spec.implements == fed]

    def run(self, case: Case) -> Verdict:
        spec = self.config.subjects[case.subject]
        try:
            verdict = run_case(case, [self.subjects[name] for name in (spec.name, *self._consumers(spec.feeds))])
        except ContractError as error:  # such as a pinned bundle that lacks the case
            return Verdict("error", f"could not be checked: {error}")
        if spec.library and verdict.outcome != "passed":
            call = f"{spec.symbol}({', '.join(spec.arguments or ())})"
            verdict = replace(
                verdict, note=f"It was called as {call}. If that is not its signature, correct `arguments`."
            )
        if verdict.outcome == "failed" and verdict.excusable:
            for pattern, reason in spec.xfail.items():
                if case.matches(pattern):
                    return replace(verdict, outcome="xfailed", reason=reason)
        return verdict

    def stale_xfails(self, outcomes: Mapping[str, str]) -> list[str]:
        """A message for each pattern that excused nothing. Only a run of every case can tell."""
        if any(case.id not in outcomes for case in self.cases) or (self.level == "quick" != self.config.level):
            return []
        messages = []
        for spec in self.config.subjects.values():
            for pattern in spec.xfail:
                found = [
                    outcomes[case.id] for case in self.cases if case.subject == spec.name and case.matches(pattern)
                ]
                if "xfailed" not in found:
                    why = (
                        f"none of the {len(found)} cases that it matches is a mismatch"
                        if found
                        else "it matches no case"
                    )
                    messages.append(f"{spec.where}.xfail: {pattern!r} is stale: {why}. Remove or correct it")
        return messages

    def close(self) -> None:
        for subject in self.subjects.values():
            subject.close()
