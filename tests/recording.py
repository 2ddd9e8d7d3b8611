"""Observe an installed kit from outside: its case ids, what each case gives a subject, and its wire traffic.

python tests/recording.py FOLDER    writes what the installed kit does, to be committed once it is released

Release 0.1.0 had five roles and only block formats, so `observe_cases` and `observe_wire` keep to those.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import tomlkit

from contract_fixtures import load_contract

TESTS = Path(__file__).parent
FIRST_RELEASE = TESTS / "recorded" / "0.1.0"
SECOND_RELEASE = TESTS / "recorded" / "0.2.0"
LEVELS = ("quick", "standard", "thorough")
TILED = ("Q4_0", "Q4_K")


def spied(role, function, **keys):
    held = {"prepare": "spy_adapter:prepare", "layout": "ROW_MAJOR"} if role not in ("quantize", "load") else {}
    return {"role": role, "python": f"spy_adapter:{function}", **held, **keys}


LIMITS = {"rows_multiple": 6, "in_multiple": 64}
SUBJECTS = {
    "convert": spied("convert", "to_columns", layout="INPUT_BLOCK_MAJOR", guards=True, feeds="matmul"),
    "decode": spied("decode", "decode", guards=True),
    "matmul": spied("matmul", "matmul", layout="INPUT_BLOCK_MAJOR", guards=True),
    "quantize": spied("quantize", "quantize", guards=True),
    "load": spied("load", "load"),
    "f16-decode": spied("decode", "decode", precision="f16"),
    "f16-load": spied("load", "load", precision="f16", **LIMITS),
    "limited-matmul": spied("matmul", "matmul", precision="f16", max_batch=5, guards=True, **LIMITS),
    "limited-quantize": spied("quantize", "quantize", **LIMITS),
    "tiled-convert": spied("convert", "to_rows", source="GGML_8X8", feeds="decode"),
}
STACKED = {"prepare": "spy_adapter:prepare_all"}
LATER_SUBJECTS = {
    "experts": spied("experts", "experts", **STACKED),
    "lookup": spied("lookup", "lookup", guards=True),
    "shard": spied("shard", "shard", guards=True),
    "unguarded-shard": spied("shard", "shard", **LIMITS),
    "fuse": spied("fuse", "fuse", **STACKED),
    "requantize": spied("convert", "requantize", to="MLX_B4_G32", layout="CHECKPOINT"),
    "ranged-matmul": spied("matmul", "matmul", precision="bf16", activation_range=[0.01, 2000], max_batch=9),
}
# By level. releases/suite-2.json has digests of every format at every level, taken from inside the kit.
LATER_FORMATS = {
    "quick": "F16 Q4_0 Q5_1 Q4_K IQ2_XS MXFP4 GPTQ_B4_G128_ACT AWQ_B4_G128 MLX_B4_G64 NBITS_B4_G32_ZP FP8_BLOCK128",
    "standard": "F16 Q4_0 Q6_K AWQ_B4_G128 MLX_NVFP4 BNB_NF4_G64_NESTED INT8_CHANNEL",
    "thorough": "Q8_0 MLX_B4_G64",
}


def run_pytest(folder, config, *options, **environment):
    (folder / "layout-conformance.toml").write_text(tomlkit.dumps(config), encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "layout-conformance.toml", "--layout-report=report.json", "--tb=no"]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run([*command, "-q", *options], cwd=folder, env=environment, capture_output=True, text=True)
    assert (folder / "report.json").exists(), done.stdout + done.stderr
    return json.loads((folder / "report.json").read_bytes())["cases"]


def takes(subject, format):
    if subject.startswith("tiled"):
        return format in TILED
    if subject.endswith("load"):
        return not format.startswith("NBITS")  # which no checkpoint holds
    has_codebook = format.startswith(("IQ1", "IQ2", "IQ3"))
    return not (subject.endswith("quantize") and has_codebook)


def digest(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def summarized(folder, cases):
    """By subject and format: the number of cases, a digest of their ids in order, and one of their inputs."""
    seen = defaultdict(list)
    for line in (folder / "seen").read_text().splitlines():
        case, inputs = line.split()
        seen[case].append(inputs)
    groups = defaultdict(list)
    for case in cases:
        assert case["outcome"] == "passed" or "no answer is needed" in case["message"], case
        groups[f"{case['subject']}/{case['format']}"].append(case["id"])
    return {
        name: f"{len(ids)} {digest(ids)} {digest(digest(seen[each]) for each in ids)}" for name, ids in groups.items()
    }


def observe_cases(folder, level, formats, **top):
    subjects = {
        name: {**keys, "formats": taken}
        for name, keys in SUBJECTS.items()
        if (taken := [format for format in formats if takes(name, format)])
    }
    return summarized(folder, run_pytest(folder, {**top, "level": level, "subjects": subjects}))


def observe_every_role(folder, level, format, **top):
    subjects = {name: keys for name, keys in (SUBJECTS | LATER_SUBJECTS).items() if takes(name, format)}
    subjects = {name: {**keys, "formats": [format]} for name, keys in subjects.items()}
    if format not in load_contract().formats:  # several tensors, which have one layout in common
        subjects["convert"]["python"] = "spy_adapter:as_it_is"
        subjects = {name: {**keys, "layout": "CHECKPOINT"} for name, keys in subjects.items()}
    return summarized(folder, run_pytest(folder, {**top, "level": level, "subjects": subjects}))


def observe_engine(folder, **top):
    """An engine's own format and layout, and the cases of a model's tensors."""
    contract = str(FIRST_RELEASE / "engine-contract.json")
    subjects = {
        "matmul": {"implements": "matmul", "python": "spy_adapter:matmul", "prepare": "spy_adapter:prepare"},
        "quantize": spied("quantize", "quantize", formats=["Q3_P"]),
        "decode": spied("decode", "decode", formats=["Q4_0", "F32"]),
    }
    config = {**top, "engine": {"path": contract}, "subjects": subjects}
    model = f"--layout-gguf={FIRST_RELEASE / 'model.gguf'}"
    return summarized(folder, run_pytest(folder, config, model, SPY_CONTRACT=contract))


def observe_wire(folder, **top):
    """The requests that an adapter gets in a few cases of each role. A payload is shown by its digest."""
    command = [sys.executable, str(TESTS / "spy_adapter.py"), sys.executable, str(TESTS / "line_adapter.py")]
    common = {"command": command, "formats": ["F32"]}
    subjects = {
        "convert": {"role": "convert", "layout": "INPUT_BLOCK_MAJOR", **common},
        "decode": {"role": "decode", "layout": "ROW_MAJOR", "guards": True, **common},
        "matmul": {"role": "matmul", "layout": "ROW_MAJOR", **common},
        "quantize": {"role": "quantize", **common},
        "load": {"role": "load", **common},
    }
    chosen = "narrow or reuse or stale/192x128/b8 or short or zeros or vector or experts"
    run_pytest(folder, {**top, "level": "quick", "subjects": subjects}, "-k", chosen)
    return (folder / "transcript").read_text()


def observe_wire_of_every_role(folder, **top):
    """The same for the first request of each case, in both kinds of format."""
    spy = [sys.executable, str(TESTS / "spy_adapter.py")]
    roles = {role: {"role": role} for role in ("decode", "matmul", "experts", "lookup", "shard", "fuse")}
    roles |= {"quantize": {"role": "quantize"}, "load": {"role": "load"}}
    subjects = {}
    for format, layout in (("Q4_0", "ROW_MAJOR"), ("AWQ_B4_G32", "CHECKPOINT")):
        common = {"command": [*spy, *spy], "formats": [format], "layout": layout}
        subjects |= {f"{name}-{format}": {**keys, **common} for name, keys in roles.items()}
        subjects[f"convert-{format}"] = {**common, "role": "convert", "to": "MLX_B4_G32", "layout": "CHECKPOINT"}
    chosen = "narrow or routed or rows or shard- or parts or zeros or square"
    run_pytest(folder, {**top, "level": "quick", "subjects": subjects}, "-k", chosen)
    return re.sub(r"(?m)^(\d+ load .* N) .*$", r"\1", (folder / "transcript").read_text())  # a folder's name is random


def in_new_folder(observe, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        return observe(Path(folder), *arguments)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with (target / "wire.txt").open("x") as file:
        file.write(in_new_folder(observe_wire) + in_new_folder(observe_wire_of_every_role))
    recorded = {level: {} for level in LEVELS}
    for level, formats in LATER_FORMATS.items():
        for format in formats.split():
            recorded[level] |= in_new_folder(observe_every_role, level, format)
    with (target / "cases.json").open("x") as file:
        print(json.dumps({**recorded, "engine": in_new_folder(observe_engine)}, indent=0), file=file)
