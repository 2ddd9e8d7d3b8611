"""The C, Java and Rust examples pass in a fresh copy, and fail by name when a fault is switched on."""

import shutil
from pathlib import Path

import pytest

import layout_conformance
from child_projects import outcomes, run_cases, run_pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
TEMPLATES = Path(layout_conformance.__file__).with_name("templates") / "init"
TOOLS = {"c": "cc", "jvm": "javac", "rust": "cargo"}
FAULTS = {
    "c": ("wrong-layout", "swapped-grid", "wrong-float-codec", "code-order", "sub-scales", "out-of-bounds"),
    "jvm": ("wrong-layout", "scale-sign", "subnormal-scale", "dropped-blocks"),
    "rust": ("wrong-layout", "permuted-twice", "unwritten-rows", "batch-rows"),
}


@pytest.fixture
def copy(tmp_path, need, example):
    need(TOOLS[example])
    built = shutil.ignore_patterns("target", "build", "adapter", "*.so", ".pytest_cache")
    return shutil.copytree(EXAMPLES / example, tmp_path / "fresh größe", ignore=built)


@pytest.mark.parametrize("example", TOOLS)
def test_an_example_builds_and_reads_back_right(copy):
    assert outcomes(run_cases(copy / "layout-conformance.toml", "/wide/", "/ragged/")) == {"passed"}


@pytest.mark.slow
@pytest.mark.parametrize("example", TOOLS)
def test_an_example_passes_the_whole_suite(copy):
    done, cases = run_pytest(copy, "-n", "2")
    assert (done.returncode, {case["outcome"] for case in cases}) == (0, {"passed"}), done.stdout
    assert {case["format"] for case in cases} == {"Q4_0", "Q8_0", "Q4_K"}


@pytest.mark.slow
@pytest.mark.parametrize(("example", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_each_fault_gets_its_name(copy, fault):
    done, cases = run_pytest(copy, "--layout-level", "quick", EXAMPLE_FAULT=fault)
    assert done.returncode == 1
    # A kernel in the wrong layout is `permuted-twice` once the converter has moved the blocks for it.
    named = {case["diagnosis"]["fault"] for case in cases if case["outcome"] != "passed"}
    assert named == ({fault, "permuted-twice"} if fault == "wrong-layout" else {fault})


@pytest.mark.parametrize(
    ("in_example", "in_template"),
    [
        ("c/protocol.c", "c/protocol.c"),
        ("c/protocol.h", "c/protocol.h"),
        ("jvm/Protocol.java", "java/Protocol.java"),
        ("rust/src/protocol.rs", "rust/src/protocol.rs"),
    ],
)
def test_examples_use_the_protocol_code_that_init_writes(in_example, in_template):
    assert (EXAMPLES / in_example).read_bytes() == (TEMPLATES / in_template).read_bytes()
