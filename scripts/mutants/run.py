"""Score the default level on mechanical mutants of kernels.c. It needs `cc` with `_Float16`, and POSIX.

A mutant is kept if it is wrong on realistic input: Gaussian weights, and Gaussian activations with outlier channels.
It is caught if any case of the default level does not pass. With --names, that case is diagnosed too.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from labels import true_names
from mutations import Mutant, mutants
from tqdm import tqdm

from contract_fixtures import PackedWeight, load_contract
from contract_fixtures.arrays import Array
from layout_conformance.config.model import Config
from layout_conformance.diagnosis.examiner import diagnosed
from layout_conformance.roles import ROLES
from layout_conformance.running.runner import Suite
from layout_conformance.running.trial.case import Case, run_check
from layout_conformance.subjects.c_signature import block_facts
from layout_conformance.subjects.library import LibrarySubject
from layout_conformance.subjects.spec import SubjectSpec

SOURCE = Path(__file__).with_name("kernels.c").read_text(encoding="utf-8")
# The role and the formats that each function serves.
SERVES = {
    "round_to_int8": ("matmul", ("Q4_0", "Q4_K")),
    "matmul_q4_0": ("matmul", ("Q4_0",)),
    "unpack_pairs": ("matmul", ("Q4_K",)),
    "matmul_q4_k": ("matmul", ("Q4_K",)),
    "nearest": ("quantize", ("Q4_0", "Q4_K")),
    "quantize_q4_0": ("quantize", ("Q4_0",)),
    "quantize_q4_k": ("quantize", ("Q4_K",)),
}
ARGUMENTS = {"matmul": ("w", "x", "y", "out", "in", "batch"), "quantize": ("x", "y", "elements")}
OUT, IN, BATCH = 64, 4096, 8
# A mutant whose RMS error grows by less than this is another honest choice, such as a scale of peak / 126.
WORSE = 1.1
LEAST_CAUGHT = 0.99
_SECONDS = {"realistic": 3, "suite": 60}
_CRASHED = "crashed"

Formats = tuple[str, ...]


def compiled(source: str, folder: str) -> Path | None:
    library = Path(folder, "kernels.so")
    command = ["cc", "-O1", "-w", "-fwrapv", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library), "-lm"]
    return None if subprocess.run(command, input=source.encode(), capture_output=True).returncode else library


def in_child(seconds: float, work: Callable[[], object]) -> object:
    """The result, or _CRASHED after a crash or a hang."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def quietly() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        with np.errstate(all="ignore"):
            sender.send(work())

    child = context.Process(target=quietly)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else _CRASHED
    except EOFError:
        return _CRASHED
    finally:
        child.kill()
        child.join()


def call(library: Path, symbol: str, *arguments: Array | int) -> None:
    ctypes.CDLL(str(library))[symbol](*(each if isinstance(each, int) else each.ctypes for each in arguments))


def quantized(library: Path, format: str, values: Array) -> PackedWeight:
    size = load_contract().format(format).size((OUT, IN))
    data = np.full(2 * size, 0xFF, np.uint8)  # with room for a write past the end
    call(library, f"quantize_{format.lower()}", values, data, OUT * IN)
    return PackedWeight(format, "ROW_MAJOR", (OUT, IN), data[:size])


@cache
def realistic_inputs() -> tuple[Array, Array]:
    generator = np.random.default_rng(0)
    weights = 0.02 * generator.standard_normal((OUT, IN)) * generator.lognormal(0, 0.3, IN)
    x = generator.standard_normal((BATCH, IN)) * generator.lognormal(0, 0.5, IN)
    x[:, generator.choice(IN, 8)] *= 20
    return weights.astype(np.float32), x.astype(np.float32)


def realistic_errors(library: Path, original: Path, role: str, formats: Formats) -> list[float]:
    """The RMS error in each format."""
    values, x = realistic_inputs()
    errors = []
    for format in formats:
        if role == "quantize":
            error = quantized(library, format, values).decode().astype(np.float64) - values
        else:
            weight, y = quantized(original, format, values), np.full((2 * BATCH, OUT), np.nan, np.float32)
            call(library, f"matmul_{format.lower()}", weight.data, x, y, OUT, IN, BATCH)
            error = y[:BATCH] - x.astype(np.float64) @ weight.decode().T
        errors.append(float(np.sqrt(np.mean(error**2))))
    return errors


def cases_of(library: Path, role: str, formats: Formats, revision: int | None) -> list[Case]:
    contract = load_contract()
    spec = SubjectSpec(
        "it", role, formats, library=str(library), symbol=f"{role}_{{format}}", arguments=ARGUMENTS[role]
    )
    subject = LibrarySubject(spec, ROLES[role].signature, block_facts(spec, contract))
    return Suite(Config(Path(), contract, {"it": spec}, revision=revision), subjects={"it": subject}).cases


def first_failure(library: Path, role: str, formats: Formats, revision: int | None) -> str | None:
    """The id of the first case that does not pass. Failures are not diagnosed."""
    cases = cases_of(library, role, formats, revision)
    return next((case.id for case in cases if run_check(case).outcome != "passed"), None)


def first_diagnosis(library: Path, role: str, formats: Formats, revision: int | None) -> tuple[str, str]:
    verdicts = map(run_check, cases_of(library, role, formats, revision))
    diagnosis = diagnosed(next(each for each in verdicts if each.outcome != "passed")).diagnosis
    return (diagnosis.fault, diagnosis.message) if diagnosis else ("unknown", "")


@cache
def original_errors(original: Path, role: str, formats: Formats) -> list[float]:
    return realistic_errors(original, original, role, formats)


def fate(mutant: Mutant, original: Path, revision: int | None, with_name: bool) -> dict[str, object]:
    role, formats = SERVES[mutant.function]
    result: dict[str, object] = {"role": role, "line": mutant.line, "text": mutant.text}
    honest = original_errors(original, role, formats)
    with tempfile.TemporaryDirectory() as folder:
        library = compiled(mutant.source, folder)
        if library is None:
            return result | {"kind": "does not compile"}
        errors = in_child(_SECONDS["realistic"], partial(realistic_errors, library, original, role, formats))
        if errors == honest:
            return result | {"kind": "the same"}
        if errors == _CRASHED:
            result["kind"] = "crashes or hangs"
        else:
            ratio = float(np.max(np.nan_to_num(np.divide(errors, honest), nan=1e9, posinf=1e9)))
            result |= {"kind": "wrong" if ratio >= WORSE else "differs, but as good", "ratio": ratio}
        seconds = _SECONDS["realistic" if errors == _CRASHED else "suite"]
        result["caught by"] = in_child(seconds, partial(first_failure, library, role, formats, revision))
        if with_name and result["kind"] == "wrong" and result["caught by"] not in (None, _CRASHED):
            named = in_child(seconds, partial(first_diagnosis, library, role, formats, revision))
            name, message = named if isinstance(named, tuple) else ("unknown", "it crashed on a further probe")
            score = "unknown" if name == "unknown" else "right" if name in true_names(mutant.line) else "wrong"
            result |= {"name": name, "message": message, "score": score}
        return result


def print_names(fates: list[dict[str, object]]) -> None:
    named = [each for each in fates if "score" in each]
    for each in named:
        if each["score"] == "wrong":
            print(f"wrongly named {each['name']}: line {each['line']}: {each['text']}")
    for role in ARGUMENTS:
        scores = Counter(each["score"] for each in named if each["role"] == role)
        print(
            f"{role:9} of {scores.total()} diagnosed: " + ", ".join(f"{n} {score}" for score, n in scores.most_common())
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=int, help="score an older suite revision")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth mutant")
    parser.add_argument("--names", action="store_true", help="also score the names that wrong answers are given")
    parser.add_argument("--json", type=Path, help="write each mutant's fate there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        original = compiled(SOURCE, folder)
        if original is None:
            sys.exit("kernels.c does not compile")
        for role in ARGUMENTS:
            if failure := first_failure(original, role, ("Q4_0", "Q4_K"), options.suite):
                sys.exit(f"the original fails {failure}")
        chosen = list(mutants(SOURCE))[:: options.every]
        with ProcessPoolExecutor() as pool:
            work = partial(fate, original=original, revision=options.suite, with_name=options.names)
            fates = list(tqdm(pool.map(work, chosen), total=len(chosen), disable=None))
    if options.json:
        options.json.write_text(json.dumps(fates, indent=1), encoding="utf-8")
    kept = [each for each in fates if each["kind"] in ("wrong", "crashes or hangs")]
    missed = [each for each in kept if not each["caught by"]]
    for each in missed:
        print(f"missed, at {each.get('ratio', 0):.2f} times the error: line {each['line']}: {each['text']}")
    caught = Counter((each["role"], each["kind"]) for each in fates if each.get("caught by"))
    for (role, kind), count in sorted(Counter((each["role"], each["kind"]) for each in fates).items()):
        tried = kind not in ("does not compile", "the same")
        print(f"{role:9} {kind:21} {count:5}" + (f", {caught[role, kind]} caught" if tried else ""))
    if options.names:
        print_names(fates)
    share = 1 - len(missed) / len(kept)
    print(f"caught {len(kept) - len(missed)} of the {len(kept)} that are kept: {share:.1%}")
    sys.exit(share < LEAST_CAUGHT)


if __name__ == "__main__":
    main()
