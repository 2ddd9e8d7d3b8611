"""The case that searches shapes and contents with Hypothesis, and shrinks a failure to the smallest probe."""

import math
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random

from contract_fixtures.arrays import round_up
from contract_fixtures.formats.blocks.format import BlockFormat
from contract_fixtures.suite.plan import fuzzed_kinds
from contract_fixtures.suite.probes import KINDS, Probe
from contract_fixtures.suite.rows import every_column, some_columns

from ...diagnosis.examiner import as_listed, diagnosed
from ...errors import ConfigError
from ...subjects.base import SubjectError, Unavailable, Violation
from ...subjects.spec import KnownFailure
from ..trial.bench import Bench
from ..trial.case import Case, Verdict, run_check
from .probes import judge, probe_case

try:
    import hypothesis
    from hypothesis import strategies as st
except ModuleNotFoundError:
    raise ConfigError("--layout-fuzz needs Hypothesis: pip install 'contract-fixtures[fuzz]'") from None

from contract_fixtures.strategies import SEEDS, shapes

MAX_OUT = 1100
MAX_IN = 12288
MAX_ELEMENTS = 1 << 18
MAX_BATCH = 70
# A kernel's read-back takes a row of x for each column.
MAX_READ_BACK_IN = 512

# A large weight's sides, in tiles, and its longest batch.
_TILE = 128
_LARGE_OUT = (4, 20)
_LARGE_IN = (4, 32)
_LARGE_BATCH = 640

_ROW_COUNTS_TRIED = 64
_PURPOSE = "shapes, batches, contents and activations that the fixed cases leave out are right too"


def fuzz_cases(bench: Bench, examples: int, seed: int) -> list[Case]:
    case = bench.case("fuzz/any", _PURPOSE, lambda: _check(bench, case, examples, seed))
    return [case] if _kinds(bench) else []


def _kinds(bench: Bench) -> list[str]:
    kinds = fuzzed_kinds(bench.format, bench.scope, multiplies=bench.multiplies)
    return [kind for kind in kinds if kind not in bench.spec.without]


def _probes(bench: Bench) -> st.SearchStrategy[Probe]:
    format = bench.format
    limits = bench.limits
    multiplies = bench.multiplies
    rows, step = limits.multiples(format)
    if isinstance(format, BlockFormat):  # of which a float row may be refused unless it is whole units
        step = math.lcm(step, format.unit)

    def large() -> st.SearchStrategy[Probe]:
        sides = (st.integers(*ends).map(lambda tiles: _TILE * tiles) for ends in (_LARGE_OUT, _LARGE_IN))
        sizes = st.tuples(*sides).map(lambda shape: (round_up(shape[0], rows), round_up(shape[1], step)))
        most = 1 if limits.row_by_row else limits.batch(_LARGE_BATCH)
        whole_tiles = st.sampled_from(sorted({min(most, 1 << power) for power in range(_LARGE_BATCH.bit_length())}))
        batches = st.integers(1, most) | whole_tiles if multiplies else st.none()
        return st.builds(partial(Probe, "large", format.name), sizes, batches, SEEDS)

    def of_kind(kind: str) -> st.SearchStrategy[Probe]:
        if kind == "large":
            return large()
        is_read_back = KINDS[kind].activations in (every_column, some_columns)
        longest = MAX_READ_BACK_IN if multiplies and is_read_back else MAX_IN
        sizes = shapes(
            format.name,
            rows_multiple=rows,
            in_multiple=step,
            # However coarse the limits, there is room for a grid that tells layouts apart.
            max_out=max(MAX_OUT, 3 * rows),
            max_in=max(longest, 2 * step),
            max_elements=max(MAX_ELEMENTS, 6 * rows * step),
            contract=bench.contract,
        )
        batches = st.integers(1, limits.batch(MAX_BATCH)) if multiplies else st.none()
        return st.builds(partial(Probe, kind, format.name), sizes, batches, SEEDS)

    return st.sampled_from(_kinds(bench)).flatmap(of_kind)


@dataclass
class _Search:
    """Keeps the evidence of the smallest failure, since a subject with state need not fail twice."""

    bench: Bench
    known_failures: list[KnownFailure]
    tried: dict[Probe, bool] = field(default_factory=dict)
    share: float | None = None
    smallest: tuple[Probe, Callable[[], Verdict]] | None = None
    unavailable: Unavailable | None = None

    def fails(self, probe: Probe) -> bool:
        if probe not in self.tried:
            self.tried[probe] = not self.unavailable and self.bench.spec.affords(probe.work) and self._try(probe)
        return self.tried[probe]

    def try_fewer_rows(self, probe: Probe) -> None:
        """The row count bounds the row length, and some releases of Hypothesis stop shrinking it early."""
        step = self.bench.limits.multiples(self.bench.format)[0]
        for out in range(step, probe.shape[0], step)[:_ROW_COUNTS_TRIED]:
            if self.fails(replace(probe, shape=(out, probe.shape[1]))):
                return

    def try_plainest_kind(self, probe: Probe) -> None:
        """Hypothesis seldom shrinks the kind, since the sizes are drawn for it."""
        self.fails(replace(probe, kind="dense" if probe.batch else "shape"))

    def _try(self, probe: Probe) -> bool:
        try:
            trial = self.bench.trial(self.bench.call_for(probe))
        except Unavailable as error:  # which says nothing about this probe, and ends the search
            self.unavailable = error
            return False
        except (SubjectError, Violation) as error:
            return self._keep(probe, partial(_raise, error))
        if not trial.holds:
            return self._keep(probe, partial(judge, self.bench, trial))
        if (share := trial.answer.share) is not None:
            self.share = max(share, self.share or 0.0)
        return False

    def _keep(self, probe: Probe, check: Callable[[], Verdict]) -> bool:
        """Whether this failure is a new one."""
        case = replace(probe_case(self.bench, replace(probe, seed=0)), check=check)
        for known in self.known_failures:
            if case.matches(known.cases):
                verdict = as_listed(diagnosed(run_check(case))) if known.fault else run_check(case)
                if verdict.is_known_as(known):
                    return False
        if self.smallest is None or _size(probe) < _size(self.smallest[0]):
            self.smallest = probe, check
        return True


def _size(probe: Probe) -> tuple[int, ...]:
    return math.prod(probe.shape), probe.batch or 0, probe.seed, probe.kind not in ("dense", "shape")


def _raise(error: Exception) -> Verdict:
    raise error


def _check(bench: Bench, case: Case, examples: int, seed: int) -> Verdict:
    # A pattern that covers this very case is left to excuse it, or it would be reported as stale.
    search = _Search(bench, [known for known in bench.spec.xfail if not case.matches(known.cases)])
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
    )
    with suppress(hypothesis.errors.NoSuchExample):
        hypothesis.find(_probes(bench), search.fails, settings=settings, random=Random(f"{seed}/{case.id}"))
    if search.smallest is None:
        if search.unavailable:
            raise search.unavailable
        return Verdict("passed", share=search.share)
    search.try_fewer_rows(search.smallest[0])
    search.try_plainest_kind(search.smallest[0])
    found = replace(probe_case(bench, search.smallest[0]), check=search.smallest[1])
    verdict = run_check(found)
    lines = [
        verdict.message,
        f"This is the smallest failure that seed {seed} led to. To replay it, in the config file's folder:",
        f"layout-conformance replay {shlex.quote(found.id)}",
    ]
    return replace(verdict, message="\n".join(filter(None, lines)), evidence=verdict.evidence or found.evidence)
