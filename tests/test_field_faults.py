"""`scripts/field_faults/run.py`, and `specimen_names.py`, which holds its results to the last release's."""

import json
import subprocess
import sys

import pytest

from bundle_tools import ROOT
from specimen_names import RECORDED, setbacks

IN_PYTHON = "a byte's nibbles are taken as neighbours"
IN_C = "codes are plain char, on a target where that is unsigned"


def run(*arguments):
    command = [sys.executable, ROOT / "scripts/field_faults/run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("title", [IN_PYTHON, IN_C], ids=["python", "c"])
def test_a_fault_is_named_as_it_was_and_its_twin_passes(title, tmp_path, need):
    if title == IN_C:
        need("cc")
    assert run("--check", "--only", title).stdout.split(maxsplit=1) == ["ok", f"{title}\n"]
    assert run("--only", title, "--json", tmp_path / "results.json").returncode == 0
    results = json.loads((tmp_path / "results.json").read_bytes())
    recorded = json.loads(RECORDED.read_bytes())
    assert any(use["names"] for use in results["checks"].values())
    assert list(setbacks(results, recorded)) == []
    results["subjects"][0]["failures"] = []
    assert [line.partition(": was")[0].rpartition(",")[0] for line in setbacks(results, recorded)] == [title]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "check"),
    [
        ("comes from its largest value, not its largest magnitude", "signed_peak/in_format"),
        ("the one scale of x is taken for a scale for each token", "factor_for_each_token/in_format"),
        ("their scales are read at the gathered rows' places", "routed_scales/experts"),
    ],
)
def test_a_check_that_the_self_test_does_not_reach_names_its_fault(title, check, tmp_path):
    assert run("--only", title, "--json", tmp_path / "results.json").returncode == 0
    results = json.loads((tmp_path / "results.json").read_bytes())
    assert list(results["checks"][f"kernels.x_scales.{check}"]["names"]) == ["activation-scale"]


def test_a_subject_of_the_self_test_that_gets_a_false_name_is_a_setback():
    subject = {"fault": "codebook", "variant": "one entry 3% off", "role": "decode", "format": "IQ4_NL"}
    recorded = {"codebook: one entry 3% off: decode": {"codebook": "IQ4_NL"}}

    def with_names(*names):
        result = subject | {"also_true": [], "failures": [{"fault": name} for name in names]}
        return list(setbacks({"subjects": [result]}, recorded))

    assert with_names("codebook", "unknown") == []
    assert len(with_names("codebook", "high-bits")) == len(with_names("unknown")) == 1
