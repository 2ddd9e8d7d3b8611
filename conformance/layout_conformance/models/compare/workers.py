"""Share work out among processes, since NumPy holds the interpreter's lock through most of a small operation."""

import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import psutil

from contract_fixtures import ContractError

from ..checkpoints.matrices import Progress, no_progress

Task = TypeVar("Task")
Result = TypeVar("Result")

_BATCH_VALUES = 1 << 23  # a tenth of a second's work, which pays for sending it
_TASK_VALUES = 1 << 15  # that take as long as a task with none
_KEPT_BYTES = 24 << 20


def usable_cores() -> int:
    """Returns those that this process may run on, where the system can say so."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it, and stops the work


def _run(work: Callable[[Task], Result], tasks: list[Task]) -> list[Result]:
    # Once glibc has seen so large a block freed it keeps freed memory, and bands are not paged in again and again.
    np.empty(_KEPT_BYTES, np.uint8)
    return [work(task) for task in tasks]


@dataclass(frozen=True)
class Workers:
    jobs: int = 1
    progress: Progress = no_progress

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task], sizes: Sequence[int]) -> list[Result]:
        """Returns each task's result. `sizes` are the values that each reads."""
        batches = _batches(sizes)
        results: dict[int, Result] = {}

        def finish(batch: list[int], done: list[Result]) -> None:
            results.update(zip(batch, done, strict=True))
            self.progress(sum(sizes[at] for at in batch))

        if self.jobs == 1 or len(batches) <= 2:
            for batch in batches:
                finish(batch, _run(work, [tasks[at] for at in batch]))
            return [results[at] for at in range(len(tasks))]
        pool = ProcessPoolExecutor(min(self.jobs, len(batches)), initializer=_start_worker)
        try:
            futures = {pool.submit(_run, work, [tasks[at] for at in batch]): batch for batch in batches}
            for future in as_completed(futures):
                finish(futures[future], future.result())
        except BrokenProcessPool:
            raise ContractError("a worker was killed, perhaps for want of memory; try a smaller --jobs") from None
        finally:
            pool.shutdown(cancel_futures=True)
        return [results[at] for at in range(len(tasks))]


def _batches(sizes: Sequence[int]) -> list[list[int]]:
    """Returns the tasks' numbers in batches, the largest first, so that no core is left alone with one at the end."""
    batches: list[list[int]] = []
    room = 0
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        if room <= 0:
            batches.append([])
            room = _BATCH_VALUES
        batches[-1].append(at)
        room -= sizes[at] + _TASK_VALUES
    return batches
