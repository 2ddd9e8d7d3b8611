"""Library subjects: C functions called directly, between guard bytes."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from child_projects import faults, outcomes, run_cases, write_config
from layout_conformance.errors import ConfigError
from layout_conformance.subjects.c_signature import symbol_for
from layout_conformance.subjects.spec import SubjectSpec

SOURCE = Path(__file__).with_name("library_kernels.c")
ONE_VECTOR = ["x", "x_offset", "w", "w_byte_offset", "in", "out", "y", "y_offset"]
BATCHED = ["w", "w_bytes", "x", "y", "out:i32", "in:i32", "batch:i32", "2"]
THREE_ROWS_AND_AFTER = ("/dense/3x", "/dense/7x")


@pytest.fixture(scope="module")
def library(need, tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "kernels.so"
    subprocess.run([need("cc"), "-O1", "-shared", "-fPIC", "-o", path, SOURCE], check=True)
    return path


def config(folder, library, symbol, **keys):
    subject = {"role": "matmul", "library": str(library), "symbol": symbol, "arguments": ONE_VECTOR}
    subject |= {"formats": ["F32"], "layout": "ROW_MAJOR", **keys}
    return write_config(folder, s={key: value for key, value in subject.items() if value is not None})


@pytest.mark.parametrize(
    "keys",
    [
        {"symbol": "right", "max_batch": 3},
        {"symbol": "batched_{format}", "arguments": BATCHED, "guards": True},
        {"symbol": "transpose", "arguments": ["w", "y", "out", "in"], "role": "convert", "layout": "INPUT_BLOCK_MAJOR"},
        {"symbol": "copy", "arguments": ["type", "w", "y", "elements"], "role": "decode"},
        {"symbol": "copy", "arguments": ["type", "x", "y", "elements"], "role": "quantize"},
    ],
)
def test_right_functions_pass(tmp_path, library, keys):
    assert outcomes(run_cases(config(tmp_path, library, **keys), "/4x", "/33x", "/stale/")) == {"passed"}


@pytest.mark.parametrize(
    ("symbol", "case", "fault", "said"),
    [
        ("past_the_end", "/dense/7x", "out-of-bounds", "up to 4 bytes past the end of `y`, which has 28"),
        ("ignores_y_offset", "/dense/7x", "out-of-bounds", "up to 320 bytes before the start of `y`"),
        ("ignores_x_offset", "/dense/7x", "out-of-bounds", "ignores `x_offset`"),
        ("w_offset_in_floats", "/dense/7x", "out-of-bounds", "ignores `w_byte_offset` or takes it in another unit"),
        ("accumulates", "/dense/7x", "accumulates", "accumulates into its output"),
        ("last_row_accumulates", "/dense/7x", "accumulates", "accumulates into its output"),
        ("writes_nothing", "/dense/7x", "unwritten-rows", "writes nothing"),
        ("whole_tiles_only", "/dense/7x", "unwritten-rows", ""),
        ("alters_x", "/dense/7x", "altered-input", "altered its input `x`"),
        ("alters_w", "/dense/7x", "changed-by-use", "altered its input `weight`"),
        ("caches_by_address", "/stale/10x96/b1", "stale-weight", ""),
    ],
)
def test_faults_are_caught_and_named(tmp_path, library, symbol, case, fault, said):
    (verdict,) = run_cases(config(tmp_path, library, symbol), case).values()
    assert (verdict.outcome, verdict.diagnosis.fault) == ("failed", fault)
    assert said in verdict.diagnosis.message


def test_a_crash_costs_one_case_and_keeps_what_c_had_buffered(tmp_path, library):
    crashed, after = run_cases(config(tmp_path, library, "crashes"), *THREE_ROWS_AND_AFTER).values()
    assert (crashed.outcome, after.outcome) == ("error", "passed")
    assert "SIGSEGV" in crashed.message
    assert "three rows" in crashed.message
    assert "It was called as crashes(" in crashed.note


def test_a_write_through_the_whole_guard_does_not_reach_the_next_case(tmp_path, library):
    overrun, after = run_cases(config(tmp_path, library, "far_past_the_end"), *THREE_ROWS_AND_AFTER).values()
    assert "at least 32768 bytes past the end" in overrun.diagnosis.message
    assert after.outcome == "passed"


def test_fast_math_cannot_flush_the_reference_to_zero(tmp_path, need):
    build = [need("cc"), "-O1", "-ffast-math", "-shared", "-fPIC", "-o", "fast.so", str(SOURCE)]
    verdicts = run_cases(config(tmp_path, "fast.so", "right", build=build), "/dense/7x")
    assert (outcomes(verdicts), faults(verdicts)) == ({"passed"}, set())
    assert (np.float32(2.0**-126) / np.float32(4)).view(np.uint32) == 1 << 21


@pytest.mark.parametrize(
    ("name", "symbol", "said"),
    [
        ("kernels.so", "wrong_{FORMAT}", "does not export 'wrong_F32'"),
        ("absent.so", "right", "absent.so does not exist"),
    ],
)
def test_what_cannot_be_loaded_is_named(tmp_path, library, name, symbol, said):
    (verdict,) = run_cases(config(tmp_path, library.with_name(name), symbol), "/dense/7x").values()
    assert verdict.outcome == "error"
    assert said in verdict.message
    assert not verdict.note  # it was never called, so its `arguments` are not in doubt


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"symbol": None}, r"s\.symbol: a library subject needs"),
        ({"symbol": "f_{fromat}"}, r"did you mean '\{format\}'"),
        ({"formats": ["F32", "F16"]}, "cannot tell 2 formats apart"),
        ({"arguments": None}, r"s\.arguments: list the function's arguments"),
        ({"arguments": ["w", "x", "y", "bacth"]}, "did you mean 'batch'"),
        ({"arguments": ["w", "x"]}, "'y' is missing"),
        ({"arguments": ["w:i32", "x", "y"]}, "only an integer takes a width"),
        ({"arguments": [*ONE_VECTOR, "x_byte_offset"]}, "not both"),
        ({"role": "decode"}, "unknown decode argument 'x'"),
        ({"role": "load"}, "use `command`"),
    ],
)
def test_a_bad_signature_is_a_config_error(tmp_path, keys, said):
    with pytest.raises(ConfigError, match=said):
        run_cases(config(tmp_path, "never-loaded.so", **{"symbol": "f", **keys}))


def test_symbol_placeholders():
    spec = SubjectSpec("s", "matmul", (), symbol="{FORMAT}.{format}.{short}")
    assert [symbol_for(spec, name) for name in ("Q4_K", "Q4_0")] == ["Q4_K.q4_k.q4k", "Q4_0.q4_0.q4_0"]


@pytest.mark.parametrize(("top", "outcome"), [("", "failed"), ("suite = 1\n", "passed")])
def test_what_follows_the_weight_is_poison_except_in_the_first_revision(tmp_path, library, top, outcome):
    path = config(tmp_path, library, "reads_on_over_zeros")
    path.write_text(top + path.read_text())
    assert outcomes(run_cases(path, "/dense/7x")) == {outcome}
