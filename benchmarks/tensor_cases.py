"""What a case costs the kit in a format of several tensors, over the same case in Q4_0 at the same shape."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from contract_fixtures import PackedWeight, load_contract
from contract_fixtures.arrays import Array, round_up
from contract_fixtures.suite.plan import plan
from contract_fixtures.suite.probes import Probe
from layout_conformance.running.cases.probes import probe_case
from layout_conformance.running.runner import open_bench
from layout_conformance.selftest.specimen import in_process
from layout_conformance.subjects.base import Weight
from layout_conformance.subjects.spec import SubjectSpec

CONTRACT = load_contract()
PEER, REPEATS = "Q4_0", 3


class Stopwatch:
    """A kernel whose own time is taken off."""

    def __init__(self, format: str) -> None:
        self.spent = 0.0
        spec = SubjectSpec("kernel", "matmul", (format,), CONTRACT.format(format).canonical_layout)
        subject = in_process(spec, self._timed(lambda values, x: x @ values.T), self._timed(self._decode))
        self.bench = open_bench(subject, format, CONTRACT)

    @staticmethod
    def _decode(weight: Weight) -> Array:
        return PackedWeight(weight.format, weight.layout, weight.shape, weight.arrays).decode()

    def _timed(self, function: Callable[..., Array]) -> Callable[..., Array]:
        def timed(*arguments: object) -> Array:
            start = time.process_time()
            result = function(*arguments)
            self.spent += time.process_time() - start
            return result

        return timed

    def seconds(self, probe: Probe) -> float:
        self.spent, start = 0.0, time.process_time()
        if probe_case(self.bench, probe).check().outcome != "passed":
            raise SystemExit(f"{probe.id} failed")
        return time.process_time() - start - self.spent


def costs(format: str) -> dict[str, tuple[float, float]]:
    """By case of the default level: its seconds and its peer's, each the least of a few tries."""
    own, peer, found = Stopwatch(format), Stopwatch(PEER), {}
    for probe in plan(own.bench.format, own.bench.scope, multiplies=True).probes:
        twin = replace(probe, format=PEER, shape=(probe.shape[0], round_up(probe.shape[1], peer.bench.format.unit)))
        tries = [(own.seconds(probe), peer.seconds(twin)) for _ in range(REPEATS)]
        found[probe.name] = min(each[0] for each in tries), min(each[1] for each in tries)
    return found


def rows(formats: list[str] | None = None) -> Iterator[tuple[str, str]]:
    by_format = {format: costs(format) for format in formats or CONTRACT.tensor_examples}
    means = {
        name: sum(a for a, _ in each.values()) / sum(b for _, b in each.values()) for name, each in by_format.items()
    }
    least, most = min(means, key=means.__getitem__), max(means, key=means.__getitem__)
    figure = (
        f"{statistics.geometric_mean(means.values()):.1f}× ({means[least]:.1f}× {least} to {means[most]:.1f}× {most})"
    )
    yield "a kernel's cases in a format of several tensors: the kit's time over Q4_0's", figure
    ratios = {f"{name}/{case}": a / b for name, each in by_format.items() for case, (a, b) in each.items()}
    worst, over = max(ratios, key=ratios.__getitem__), sum(ratio > 2 for ratio in ratios.values())
    figure = (
        f"median {statistics.median(ratios.values()):.1f}×; {over} above 2×, at most {ratios[worst]:.1f}× ({worst})"
    )
    yield f"the same for each of those {len(ratios)} cases", figure


if __name__ == "__main__":
    for row in rows(sys.argv[1:]):
        print(f"| {' | '.join(row)} |")
