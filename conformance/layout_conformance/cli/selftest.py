"""`layout-conformance selftest`."""

import json
import os
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import click
from tqdm import tqdm

from contract_fixtures.errors import unknown_name

from ..diagnosis.faults import FAULTS
from ..selftest.engine import FORMATS
from ..selftest.library import examine_format
from ..selftest.quantizer_faults import WITH_SUMS
from ..selftest.run import FAILURES_JUDGED
from ..selftest.score import holds, score_json, score_lines
from ..selftest.specimen import HONEST
from ..selftest.tensor_parts import TENSOR_FORMATS
from . import VIOLATION, CouldNotCheck


def _chosen(kind: str, text: str | None, valid: Collection[str]) -> list[str]:
    by_folded = {name.casefold(): name for name in valid}
    names = list(valid) if text is None else [name.strip() for name in text.split(",")]
    for name in names:
        if name.casefold() not in by_folded:
            raise CouldNotCheck(unknown_name(kind, name, valid))
    return list(dict.fromkeys(by_folded[name.casefold()] for name in names))


@click.command("selftest")
@click.option("--formats", metavar="A,B", help="Only these formats.")
@click.option("--faults", metavar="A,B", help=f"Only these fault ids; `{HONEST}` stands for the right subjects.")
@click.option(
    "--every-case",
    is_flag=True,
    help=f"Judge every case of a faulty subject, not its first {FAILURES_JUDGED} failures.",
)
@click.option("--every-role", is_flag=True, help="Run each variant of a fault in all its roles, not one a format.")
@click.option("--jobs", type=click.IntRange(1), help="Processes to use.  [default: one a core, at most 8]")
@click.option("--json", "as_json", is_flag=True, help="Print the counts and every subject's result as JSON.")
def command(
    formats: str | None, faults: str | None, every_case: bool, every_role: bool, jobs: int | None, as_json: bool
) -> None:
    """Check that the kit catches and names faulty subjects, and passes honest ones."""
    names = _chosen("format", formats, [*FORMATS, *WITH_SUMS, *TENSOR_FORMATS])
    work = partial(
        examine_format, faults=_chosen("fault", faults, [*FAULTS, HONEST]), every_case=every_case, every_role=every_role
    )
    jobs = min(jobs or min(os.cpu_count() or 1, 8), len(names))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for the workers, whose idle threads would spin
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        batches = pool.map(work, names) if jobs > 1 else map(work, names)
        progress = tqdm(batches, total=len(names), unit="format", leave=False, disable=None)
        results = [result for batch in progress for result in batch]
    if not results:
        raise CouldNotCheck(f"none of these faults applies to {', '.join(names)}")
    click.echo(json.dumps(score_json(results), indent=1) if as_json else "\n".join(score_lines(results)))
    if not holds(results):
        raise SystemExit(VIOLATION)
