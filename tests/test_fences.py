"""A read past the end of an input fails in a child process, even if its value is unused."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensor_subjects
from checkpoint_files import cli
from child_projects import faults, outcomes, run_cases, write_config
from layout_conformance.subjects.fences import fenced_copy

SOURCE = Path(__file__).with_name("stray_reads.c")
ARGUMENTS = {
    "matmul": ["w", "x", "out", "in", "batch", "y"],
    "experts": ["w", "x", "ids", "k", "out", "in", "batch", "y"],
    "shard": ["w", "out", "in", "axis", "rank", "world", "y"],
}


@pytest.fixture
def library(tmp_path, need):
    def config(role, stray):
        subprocess.run(
            [need("cc"), "-shared", "-fPIC", f"-DSTRAY={stray}", "-o", tmp_path / "it.so", SOURCE], check=True
        )
        reach = {"library": "it.so", "symbol": role, "arguments": ARGUMENTS[role]}
        return write_config(tmp_path, it={"role": role, "formats": ["F32"], "layout": "ROW_MAJOR", **reach})

    return config


@pytest.mark.parametrize(("role", "case"), [("matmul", "fenced/64x96/b1"), ("experts", "fenced-experts/")])
@pytest.mark.parametrize(("stray", "words"), [("'w'", "the weight"), ("'x'", "`x`")])
def test_a_c_kernel_that_loads_whole_tiles_fails_only_there(library, role, case, stray, words):
    verdicts = run_cases(library(role, stray), case, "narrow", "dense/1x32")
    (failed,) = (verdict for verdict in verdicts.values() if verdict.outcome != "passed")
    assert (failed.outcome, failed.fault) == ("failed", "reads-past-end")
    assert f"reads past the end of {words}:" in failed.diagnosis.message and "SIGSEGV" in failed.message


@pytest.mark.parametrize("role", ["matmul", "experts"])
def test_its_twin_passes(library, role):
    assert outcomes(run_cases(library(role, 0), "fenced")) == {"passed"}


@pytest.mark.parametrize(("stray", "found"), [(0, set()), (1, {"uneven-cut"})])
def test_a_c_shard_is_judged_by_what_it_writes_of_an_uneven_cut(library, stray, found):
    verdicts = run_cases(library("shard", stray), "rest-")
    assert faults(verdicts) == found and "error" not in outcomes(verdicts)


def peeking(weight, x, name):
    if name:
        array = weight.tensors[name]
        ctypes.string_at(array.ctypes.data + array.nbytes, 64)
    return x @ tensor_subjects.decode_awq(weight).T


def crashing(weight, x):
    os.abort()


def isolated(function, **keys):
    return {"role": "matmul", "python": f"{__name__}:{function}", "isolate": True, "formats": ["AWQ_B4_G32"], **keys}


@pytest.mark.parametrize("name", ["qweight", "qzeros", "scales", ""])
def test_each_tensor_of_a_python_subject_has_its_own_fence(tmp_path, name):
    (verdict,) = run_cases(
        write_config(tmp_path, it=isolated("peeking", keywords={"name": name})), "fenced/64"
    ).values()
    assert f"the weight's `{name}`" in verdict.diagnosis.message if name else verdict.outcome == "passed"


def test_a_crash_with_no_fence_is_still_an_error(tmp_path):
    assert outcomes(run_cases(write_config(tmp_path, it=isolated("crashing")), "fenced/64")) == {"error"}


def test_a_fenced_input_is_aligned_and_writable():
    for size in (1, 63, 64, 4097):
        copy = fenced_copy(np.arange(size, dtype=np.uint8))
        assert copy.ctypes.data % 64 == 0 and copy.flags.writeable and copy[-1] == (size - 1) % 256


def test_the_c_adapter_that_init_writes_puts_up_fences(tmp_path, need, monkeypatch):
    need("cc")
    monkeypatch.chdir(tmp_path)
    assert cli("init", "--lang", "c").exit_code == 0
    config, adapter = tmp_path / "layout-conformance.toml", tmp_path / "layout-adapter" / "adapter.c"
    assert outcomes(run_cases(config, "kernel/Q8_0/fenced")) == {"passed"}
    prefetch = "y[at] = 0; (void)*(volatile uint8_t *)(w->payload + w->bytes + 16);"
    adapter.write_text(adapter.read_text().replace("y[at] = 0;", prefetch))
    assert faults(run_cases(config, "kernel/Q8_0/fenced/64x96/b1", "narrow")) == {"reads-past-end"}
