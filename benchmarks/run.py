"""Every benchmark, as one Markdown table. Each figure is a ratio to its peer in the same run."""

import shutil
from collections.abc import Iterator

import arrays
import checkpoints
import jvm_cases
import suite_cost
import tensor_cases


def checkpoint_rows() -> Iterator[arrays.Row]:
    (work, peer, seconds, peer_seconds), *audits = checkpoints.rows(("INPUT_BLOCK_MAJOR", "GGML_8X8"))
    yield f"{work}: speed over `{peer}`", f"{peer_seconds / seconds:.0f}×"
    for work, peer, seconds, peer_seconds in audits:
        yield f"{work}: time over {peer}", f"{seconds / peer_seconds:.1f}×"


def jvm_rows() -> Iterator[arrays.Row]:
    if not shutil.which("javac"):
        yield "one case of the JVM example", "needs a JDK"
        return
    for work, peer, seconds, peer_seconds in jvm_cases.rows():
        yield f"{work}: speed over {peer}", f"{peer_seconds / seconds:.0f}× ({1000 * seconds:.0f} ms a case)"


if __name__ == "__main__":
    print("| work | measured |\n| --- | --- |")
    for rows in (arrays.rows, checkpoint_rows, suite_cost.rows, tensor_cases.rows, jvm_rows):
        for row in rows():
            print(f"| {' | '.join(row)} |", flush=True)
