"""`isolate = true` survives a crash, and hides no fault that the same code shows in-process."""

import os

import pytest

from child_projects import faults, outcomes, run_cases, write_config

KERNELS = """
import ctypes, os, sys
import numpy as np

def right(weight, x):
    return x.astype(float) @ weight.data.view("<f4").reshape(weight.shape).T

def fragile(weight, x):
    print("looking at", weight.shape, sys.stdin.read())
    print("@layout-reply 1 ok")
    if weight.shape[0] == 3:
        ctypes.string_at(0)
    if weight.shape[0] == 7:
        return {}[os.environ["KEY"]]
    return right(weight, x)

cache = {}

def stale(weight, x):
    key = weight.data.ctypes.data, weight.shape
    return x @ cache.setdefault(key, weight.data.view("<f4").reshape(weight.shape).astype(float)).T

def keeps_its_key(weight, x):
    cache.setdefault(id(weight), weight)
    return stale(weight, x)

def scribbles(weight, x):
    y = right(weight, x)
    weight.data[0] ^= 1
    return y

def upload(weight):
    cache["last"] = weight.data.view("<f4").reshape(weight.shape).astype(float)

def last_upload(_, x):
    return x @ cache["last"].T
"""


def isolated(folder, function, **keys):
    (folder / "kernels.py").write_text(KERNELS)
    subject = {"role": "matmul", "python": function, "formats": ["F32"], "layout": "ROW_MAJOR", "isolate": True}
    return write_config(folder, s=subject | keys)


@pytest.mark.skipif(os.name != "posix", reason="on Windows ctypes turns the fault into an exception")
def test_a_crash_or_an_exception_costs_one_case(tmp_path):
    config = isolated(tmp_path, "kernels:fragile", env={"KEY": "größe"})
    before, crashed, raised, after = run_cases(config, "/narrow/", "/dense/3x", "/dense/7x", "/dense/33x").values()
    assert (before.outcome, crashed.outcome, raised.outcome, after.outcome) == ("passed", "error", "error", "passed")
    assert "SIGSEGV" in crashed.message
    assert "looking at (3, " in crashed.message
    assert raised.message.startswith("raised KeyError: 'größe'\n")
    assert "kernels.py" in raised.message


@pytest.mark.parametrize(
    ("keys", "found"),
    [
        ({"function": "kernels:keeps_its_key"}, set()),
        ({"function": "kernels:stale"}, {"stale-weight"}),
        ({"function": "kernels:last_upload", "prepare": "kernels:upload"}, {"stale-weight"}),
        ({"function": "kernels:scribbles"}, {"changed-by-use"}),
    ],
)
def test_faults_of_state_are_still_caught(tmp_path, keys, found):
    verdicts = run_cases(isolated(tmp_path, **keys), "/stale/")
    assert faults(verdicts) == found
    assert outcomes(verdicts) == {"failed" if found else "passed"}


def test_a_value_error_is_still_a_refusal(tmp_path):
    assert outcomes(run_cases(isolated(tmp_path, "kernels:right", guards=True), "/short/")) == {"passed"}


def test_a_missing_module_is_one_clear_message(tmp_path):
    verdicts = run_cases(isolated(tmp_path, "kernel:right"), "/dense/")
    (message,) = {verdict.message for verdict in verdicts.values()}
    assert "subjects.s.python" in message
    assert "unknown module 'kernel'; did you mean 'kernels'?" in message
    assert "\n" not in message


def test_the_child_imports_what_the_parent_could_and_is_not_shadowed(tmp_path, monkeypatch):
    for folder in ("elsewhere", "work"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere" / "far_away.py").write_text(KERNELS)
    (tmp_path / "work" / "json.py").write_text("raise SystemExit('the working folder was imported from')")
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    assert outcomes(run_cases(isolated(tmp_path, "far_away:right", cwd="work"), "/narrow/")) == {"passed"}
