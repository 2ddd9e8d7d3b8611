"""Run the kit on real engines, and print the table of docs/reference/engines.md. Exits 1 unless every run holds."""

import argparse
import json
import os
import re
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

EXAMPLES = Path(__file__).resolve().parent
TOOLS = EXAMPLES.parent / ".tools"
PAGE = EXAMPLES.parent / "docs/reference/engines.md"
TABLE = re.compile(r"(?m)^\| engine \| version \|.*\n(\|.*\n)*")
HEADINGS = ("engine", "version", "roles", "formats", "passed", "known failures", "tolerance used")


@dataclass(frozen=True)
class Row:
    engine: str
    folder: str
    package: str  # whose version is shown
    subjects: tuple[str, ...] = ("*",)


ROWS = (
    Row("ggml, scalar", "ggml", "llama.cpp", ("to_float", "mul_mat*", "get_rows")),
    Row("ggml, repacked", "ggml", "llama.cpp", ("repack.*", "kernel.*")),
    Row("ggml, dot products", "ggml-native", "llama.cpp"),
    Row("ggml, packed activations", "ggml-activations", "llama.cpp"),
    Row("ggml, AVX2", "ggml-avx2", "ollama"),
    Row("ggml, Vulkan", "ggml-vulkan", "llama.cpp"),
    Row("candle", "candle", "candle-core"),
    Row("tinygrad", "tinygrad", "tinygrad"),
    Row("diffusers", "diffusers", "diffusers"),
    Row("transformers, GGUF", "transformers-gguf", "transformers"),
    Row("transformers, FP8 and MXFP4", "torch-libraries", "transformers", ("transformers_*",)),
    Row("MLX, GGUF", "mlx-gguf", "mlx"),
    Row("MLX", "mlx", "mlx"),
    Row("ONNX Runtime", "onnxruntime", "onnxruntime"),
    Row("ONNX Runtime, lookups and experts", "onnxruntime-serving", "onnxruntime"),
    Row("OpenVINO", "openvino", "openvino"),
    Row("PyTorch", "torch-libraries", "torch", ("pytorch_*",)),
    Row("PyTorch, int4", "pytorch-int4", "torch"),
    Row("PyTorch, FP8 activations", "torch-activations", "torch", ("pytorch_*",)),
    Row("torchao", "torch-libraries", "torchao", ("torchao_*",)),
    Row("torchao, MX and NVFP4 activations", "torch-activations", "torchao", ("torchao_*",)),
    Row("compressed-tensors", "torch-libraries", "compressed-tensors", ("ct_*",)),
    Row("bitsandbytes", "torch-libraries", "bitsandbytes", ("bnb_*",)),
    Row("gptqmodel", "torch-libraries", "gptqmodel", ("gptq_*",)),
    Row("AutoAWQ", "torch-libraries", "autoawq", ("awq_*",)),
    Row("ModelOpt", "torch-libraries", "nvidia-modelopt", ("modelopt_*",)),
    Row("vLLM's Marlin packers", "torch-libraries", "vllm", ("marlin_*",)),
    Row("vLLM's block FP8 and scaled_mm †", "serving-kernels", "vllm", ("block_*", "quantize.*", "scaled_mm.*")),
    Row("vLLM's int8 quantizers †", "serving-kernels", "vllm", ("int8_*",)),
    Row("vLLM's AWQ †", "serving-kernels", "vllm", ("awq_*",)),
    Row("vLLM's int4 experts †", "serving-kernels", "vllm", ("int4_experts.*",)),
    Row("GemLite †", "gemlite", "gemlite"),
)
FOLDERS = list(dict.fromkeys(row.folder for row in ROWS))
# These run in the environment that .ci/torch makes, and the other folders in this script's own.
TORCH_FOLDERS = (
    *("tinygrad", "diffusers", "transformers-gguf", "torch-libraries", "torch-activations"),
    *("pytorch-int4", "openvino", "serving-kernels", "gemlite"),
)
PYTHONS = dict.fromkeys(TORCH_FOLDERS, TOOLS / "torch" / "bin" / "python")
# For each conda package: the variable that names its folder, and the default.
PREFIXES = {"llama.cpp": ("GGML_PREFIX", TOOLS / "ggml"), "ollama": ("GGML_AVX2_PREFIX", TOOLS / "ggml-avx2")}


def read_toml(path):
    return tomllib.loads(path.read_text(encoding="utf-8"))


def version(package, python):
    if package in PREFIXES:
        variable, default = PREFIXES[package]
        records = list(Path(os.environ.get(variable, default), "conda-meta").glob(f"{package}-*.json"))
        return json.loads(records[0].read_bytes())["version"] if records else "(a local build)"
    if package == "candle-core":
        return read_toml(EXAMPLES / "candle" / "Cargo.toml")["dependencies"][package].lstrip("=")
    if package == "gemlite":  # which is installed apart, as Triton is
        return next(distributions(path=[str(TOOLS / "torch-apart" / package)])).version
    code = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def run(folder, *options, python=sys.executable):
    """Whether the run held, and its JSON report."""
    environment = {variable: str(default) for variable, default in PREFIXES.values()} | dict(os.environ)
    with TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = [python, "-m", "pytest", "-q", "layout-conformance.toml", f"--layout-report={report}", *options]
        done = subprocess.run(
            command, cwd=EXAMPLES / folder, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
        if not report.exists():
            sys.exit(f"{folder} could not be checked")
        return done.returncode == 0, json.loads(report.read_bytes())


def title(row):
    return f"[{row.engine}](../../examples/{row.folder})"


def tolerance_used(cases):
    # A pair's share belongs to the kernel that is fed, which has cases of its own.
    shares = [case["tolerance_used"] for case in cases if "tolerance_used" in case and "/pair" not in case["id"]]
    if not shares:
        return "bytes compared"
    return f"{max(shares):.0%}" if max(shares) else "exact"


def cells(row, report, python=sys.executable):
    subjects = read_toml(EXAMPLES / row.folder / "layout-conformance.toml")["subjects"]
    cases = [
        case
        for case in report["cases"]
        if case["outcome"] != "skipped" and any(fnmatchcase(case["subject"], pattern) for pattern in row.subjects)
    ]
    roles = {subjects[case["subject"].partition(".")[0]]["role"] for case in cases}
    outcomes = Counter(case["outcome"] for case in cases)
    failures = f"{outcomes['xfailed']:,}"
    if unexcused := outcomes["failed"] + outcomes["error"]:
        failures += f", and **{unexcused:,} others**"
    return (
        title(row),
        f"{row.package} {version(row.package, python)}",
        ", ".join(sorted(roles)),
        str(len({case["format"] for case in cases})),
        f"{outcomes['passed']:,}",
        failures,
        tolerance_used(cases),
    )


def table(page, measured):
    """The page's table, with the `measured` rows in place of their old ones."""
    old = [line.strip("| ").split(" | ") for line in TABLE.search(page)[0].splitlines()]
    by_title = {line[0]: line for line in [*old, *measured]}
    lines = [HEADINGS, ["---"] * len(HEADINGS), *(by_title[title(row)] for row in ROWS if title(row) in by_title)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def stale_rows(folder, report):
    """The rows of this report that the page lacks. The tolerance used is left out: it depends on the processor."""
    page = PAGE.read_text(encoding="utf-8")
    lines = [f"| {' | '.join(cells(row, report)[:-1])} |" for row in ROWS if row.folder == folder]
    return [line for line in lines if line not in page]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="run only these, and keep the other rows")
    parser.add_argument("--python", action="append", default=[], metavar="FOLDER=PATH", help="a folder's Python")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each folder's JSON report here")
    parser.add_argument("--write", action="store_true", help="also put the table into docs/reference/engines.md")
    arguments = parser.parse_args()
    given = {folder: path for folder, _, path in (each.partition("=") for each in arguments.python)}
    if unknown := {*arguments.folders, *given} - set(FOLDERS):
        parser.error(f"there is no engine in {', '.join(sorted(unknown))}; choose from {', '.join(FOLDERS)}")
    pythons = PYTHONS | given
    arguments.pythons = {
        folder: Path(pythons.get(folder, sys.executable)).absolute() for folder in arguments.folders or FOLDERS
    }
    for folder, python in arguments.pythons.items():
        if not python.is_file():
            parser.error(f"{python} does not exist; see docs/reference/engines.md, or give --python {folder}=PATH")
    return arguments


def main():
    arguments = parse_arguments()
    measured, all_held = [], True
    for folder, python in arguments.pythons.items():
        held, report = run(folder, python=python)
        all_held &= held
        measured += [cells(row, report, python) for row in ROWS if row.folder == folder]
        if arguments.reports:
            arguments.reports.mkdir(parents=True, exist_ok=True)
            (arguments.reports / f"{folder}.json").write_text(json.dumps(report), encoding="utf-8")
    page = PAGE.read_text(encoding="utf-8")
    text = table(page, measured)
    print(text, end="")
    if arguments.write:
        PAGE.write_text(TABLE.sub(lambda _: text, page), encoding="utf-8")
    sys.exit(not all_held)


if __name__ == "__main__":
    main()
