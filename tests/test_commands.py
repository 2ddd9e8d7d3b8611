"""Command subjects: the line protocol, and what it survives. Every test has a real child process."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest

from child_projects import (
    LINE_ADAPTER,
    PYTEST,
    faults,
    is_alive,
    line_subject,
    noted,
    outcomes,
    run_cases,
    run_pytest,
    write_config,
)
from contract_fixtures import load_contract
from layout_conformance.config.load import load_config
from layout_conformance.errors import ConfigError
from layout_conformance.running.runner import Suite
from layout_conformance.subjects import connection
from layout_conformance.subjects.base import Question, Weight

posix = pytest.mark.skipif(os.name != "posix", reason="it uses signals")
# Three cases in a row, of which the adapter misbehaves in the second: the only one with three rows.
AROUND = ("/narrow/", "/shape/3x", "/shape/7x")
WITH_SITE = [sys.executable, str(LINE_ADAPTER)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_ended(folder):
    pids = noted(folder, "started") + noted(folder, "spawned")
    assert pids
    wait_until(lambda: not any(map(is_alive, pids)))


def test_one_process_serves_every_role(tmp_path):
    config = write_config(
        tmp_path,
        converter=line_subject(role="convert", layout="INPUT_BLOCK_MAJOR", command=WITH_SITE),
        **{role: line_subject(role=role, command=WITH_SITE) for role in ("decode", "matmul", "quantize", "load")},
    )
    verdicts = run_cases(config, "/4x96", "converter/F32/stale")
    assert {name.split("/")[0] for name in verdicts} == {"converter", "decode", "matmul", "quantize", "load"}
    assert outcomes(verdicts) == {"passed"}
    assert len(noted(tmp_path, "started")) == 1
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("way", [{"command": WITH_SITE}, {"python": "reader:load", "isolate": True}])
def test_paths_and_tensor_names_arrive_whole(tmp_path, monkeypatch, way):
    (tmp_path / "reader.py").write_text(
        "import gguf\nload = lambda path, name: next(t.data for t in gguf.GGUFReader(path).tensors if t.name == name)"
    )
    (tmp_path / "größe 模型").mkdir()
    monkeypatch.chdir(tmp_path / "größe 模型")
    name, values = " two  words\nä 重み ", np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    writer = gguf.GGUFWriter("a $b; ü.gguf", "test")
    writer.add_tensor(name, values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    with closing(Suite(load_config(write_config(tmp_path, s={"role": "load", "formats": ["F32"], **way})))) as suite:
        call = Question({"path": Path("a $b; ü.gguf").absolute(), "tensor_name": name})
        assert np.array_equal(suite.subjects["s"].ask(call)["W"], values)


def test_the_documented_exchange_is_what_the_kit_sends(tmp_path):
    page = (Path(__file__).parent.parent / "docs/reference/line-protocol.md").read_text(encoding="utf-8")
    requests, replies = (re.findall(f"^{mark} ?(.*)$", page, re.MULTILINE) for mark in "><")
    script = f"for reply in {replies}: print(input(), input(), sep='\\n', file=open('seen', 'a')); print(reply)"
    subject = line_subject(role="matmul", formats=["F16"], command=[sys.executable, "-Su", "-c", script])
    with closing(Suite(load_config(write_config(tmp_path, s=subject))).subjects["s"]) as adapter:
        with adapter.hold(Weight("F16", "ROW_MAJOR", (1, 2), np.array([1, 2], "<f2").view(np.uint8))) as ask:
            assert ask(Question({"x": np.ones((1, 2), np.float32)}, "F16", (1, 2), 1))["y"].tolist() == [[3.0]]
        adapter.end_case()
    seen = (tmp_path / "seen").read_text().replace(f"contract={load_contract().version}", "contract=1.0.0")
    assert seen.splitlines() == requests


@pytest.mark.parametrize(
    ("misbehaviour", "said"),
    [
        pytest.param("segfault", "was killed by SIGSEGV, in `decode` (F32 [3, ", marks=posix),
        pytest.param("abort", "was killed by SIGABRT", marks=posix),
        pytest.param("crash-after-reply", "was killed by SIGSEGV, after its last reply", marks=posix),
        pytest.param("crash-leaving-a-child", "was killed by SIGSEGV", marks=posix),
        pytest.param("hang-with-a-daemon", "timed out", marks=posix),
        ("exit", "exited with status 0"),
        ("close-stdout", "closed its stdout"),
        ("hang", "gave no reply within 1 s"),
        ("half-reply", "exited with status 3 mid-reply"),
        ("no-line-break", "began a reply but did not end its line"),
        ("wrong-sequence", "sent the sequence number '9"),
        ("two-replies", "sent the sequence number"),
        ("endless-replies", "sent the sequence number"),
        ("bad-status", "the status 'fine', not ok, refused"),
        ("bad-hex", "not whole bytes in hex"),
        ("short", "bytes, not the"),
        ("endless-log", "timed out"),
        ("endless-reply", "had not ended after"),
        ("refused", "answered `refused` to `decode`"),
        ("error", ": größe"),
    ],
)
def test_misbehaviour_costs_only_its_case(tmp_path, misbehaviour, said):
    waits = misbehaviour in ("hang", "hang-with-a-daemon", "no-line-break", "endless-log")
    config = write_config(tmp_path, s=line_subject(misbehaviour, "decode", 3, timeout=1 if waits else 60))
    before, verdict, after = run_cases(config, *AROUND).values()
    assert (before.outcome, verdict.outcome, after.outcome) == ("passed", "error", "passed")
    assert said in verdict.message
    assert "last words" in verdict.message + verdict.log or misbehaviour == "endless-log"
    assert "last words" not in after.log
    assert len(verdict.message) < 10_000
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("habit", ["megabytes-of-log", "windows-style"])
def test_harmless_habits_pass(tmp_path, habit):
    verdicts = run_cases(write_config(tmp_path, s=line_subject(habit, "decode", 3)), *AROUND)
    assert outcomes(verdicts) == {"passed"}
    assert all(len(verdict.log) < 20_000 for verdict in verdicts.values())
    assert len(noted(tmp_path, "started")) == 1


def test_the_deadline_covers_an_adapter_that_stops_reading(tmp_path):
    script = "import time; print('@layout-reply 1 ok 1 1.0.0', flush=True); time.sleep(600)"
    subject = line_subject(command=[sys.executable, "-S", "-c", script], timeout=0.2)
    (verdict,) = run_cases(write_config(tmp_path, "standard", s=subject), "/shape/32771x").values()
    assert verdict.message.startswith("timed out in `weight`")


def test_a_declared_format_that_is_unsupported_fails_and_cannot_be_excused(tmp_path):
    subject = line_subject("unsupported", "weight", xfail={"*": "no excuse"})
    assert outcomes(run_cases(write_config(tmp_path, s=subject), *AROUND)) == {"failed"}


@pytest.mark.parametrize(("misbehaviour", "found"), [("refused", set()), ("exit", {"no-refusal"})])
def test_a_crash_is_not_a_refusal(tmp_path, misbehaviour, found):
    subject = line_subject(misbehaviour, "weight", guards=True)
    verdicts = run_cases(write_config(tmp_path, s=subject), "/short/")
    assert faults(verdicts) == found
    assert outcomes(verdicts) == {"failed" if found else "passed"}


@pytest.mark.parametrize(
    ("misbehaviour", "said"),
    [
        ("exit", "it exited with status 0 during the handshake\n  | last words"),
        ("hang", "is flushed\n  | last words"),
        ("protocol-2", "it speaks protocol 2, and this release speaks 1"),
        ("contract-2", "written for contract 2.0.0"),
        ("ok", "answered `hello` with 'größe', not versions"),
        ("error", "answered `error` to `hello`: größe"),
    ],
)
def test_a_failed_handshake_is_tried_once(tmp_path, monkeypatch, misbehaviour, said):
    if misbehaviour == "hang":
        monkeypatch.setattr(connection, "STARTUP_ALLOWANCE", 1.0)
    verdicts = run_cases(write_config(tmp_path, s=line_subject(misbehaviour, "hello", timeout=1)), *AROUND)
    assert outcomes(verdicts) == {"error"}
    (message,) = {verdict.message for verdict in verdicts.values()}
    assert message.startswith("cannot start: ")
    assert said in message
    assert len(noted(tmp_path, "started")) == 1
    assert_all_ended(tmp_path)


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("no-such-program", "'no-such-program' is not on the PATH"),
        ("./missing", "missing does not exist"),
        ("notes.txt", "write './notes.txt'"),
        pytest.param("./notes.txt", "is not an executable file", marks=posix),
    ],
)
def test_a_program_that_cannot_run_is_named(tmp_path, program, said):
    (tmp_path / "notes.txt").touch()
    (verdict,) = run_cases(write_config(tmp_path, s=line_subject(command=[program])), "/narrow/").values()
    assert verdict.outcome == "error"
    assert said in verdict.message


def test_a_subject_that_always_hangs_is_given_up(tmp_path):
    subject = line_subject("hang", "weight", formats=["F32", "Q4_0", "Q8_0"], timeout=0.1)
    verdicts = run_cases(write_config(tmp_path, s=subject))
    assert outcomes(verdicts) == {"error"}
    assert len(verdicts) > 30
    assert sum(verdict.message.startswith("timed out") for verdict in verdicts.values()) == 4


def test_a_format_that_always_hangs_does_not_cost_the_others(tmp_path):
    # The first three cases all have four rows.
    config = write_config(tmp_path, s=line_subject("hang", "weight", 4, formats=["F16", "F32"], timeout=1))
    verdicts = list(
        run_cases(config, "F16/narrow", "F16/wide", "F16/subnormal", "F16/shape/7x", "F32/shape/7x").values()
    )
    assert [verdict.message.split()[0] for verdict in verdicts[:4]] == ["timed", "timed", "was", "was"]
    assert verdicts[4].outcome == "passed"


def test_arguments_folder_and_environment_arrive_as_written(tmp_path):
    (tmp_path / "sub folder").mkdir()
    words = ["$HOME; echo *", "a  'b\" ü", "`id`"]
    script = "import os, sys; sys.exit(ascii([sys.argv[1:], os.path.basename(os.getcwd()), os.environ['NOTE']]))"
    subject = line_subject(command=[sys.executable, "-S", "-c", script, *words], cwd="sub folder", env={"NOTE": "$x"})
    (verdict,) = run_cases(write_config(tmp_path, s=subject), "/narrow/").values()
    assert ascii([words, "sub folder", "$x"]) in verdict.message


def test_a_missing_folder_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"subjects\.s\.cwd: .*nowhere is not a folder"):
        run_cases(write_config(tmp_path, s=line_subject(cwd="nowhere")))


def counted_build(then=""):
    return [sys.executable, "-S", "-c", f"import os; print(os.getpid(), file=open('built', 'a')); {then}"]


FAILING = counted_build("print(*(f'complaint {n}.' for n in range(300)), sep='\\n'); raise SystemExit(7)")


@pytest.mark.parametrize("workers", ["0", pytest.param("2", marks=pytest.mark.slow)])
def test_a_build_runs_once_and_its_failure_is_shown_whole_once(tmp_path, workers):
    write_config(tmp_path, a=line_subject(build=FAILING), b=line_subject("unused", build=FAILING))
    done, cases = run_pytest(tmp_path, "-n", workers, "-r", "N")
    assert len(noted(tmp_path, "built")) == 1
    assert (done.returncode, {case["outcome"] for case in cases}) == (1, {"error"})
    assert "exited with status 7" in done.stdout
    assert [done.stdout.count(f"complaint {n}.") for n in range(300)] == [1] * 300
    assert not noted(tmp_path, "started")


def test_a_build_is_shared_within_a_run_and_repeated_in_the_next(tmp_path):
    build = counted_build(
        "open('made_by_build.py', 'w').write('def f(w): return w.data.view(\"f4\").reshape(w.shape)')"
    )
    in_process = {"role": "decode", "python": "made_by_build:f", "formats": ["F32"], "layout": "ROW_MAJOR"}
    config = write_config(tmp_path, a={**in_process, "build": build}, b=line_subject(build=build))
    for runs in (1, 2):
        assert outcomes(run_cases(config, *AROUND)) == {"passed"}
        assert len(noted(tmp_path, "built")) == runs


@posix
def test_reports_are_written_after_a_crash(tmp_path):
    write_config(tmp_path, s=line_subject("segfault", "decode", 3))
    done, cases = run_pytest(tmp_path, "--junitxml", "junit.xml")
    (crashed,) = (case for case in cases if case["outcome"] != "passed")
    (failure,) = ElementTree.parse(tmp_path / "junit.xml").iter("failure")
    assert done.returncode == 1
    for text in (crashed["message"], failure.text, done.stdout):
        assert "SIGSEGV" in text
        assert "last words" in text


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_child_outlives_an_interrupted_run(tmp_path, name):
    write_config(tmp_path, idle=line_subject(), s=line_subject("hang-with-children", "decode"))
    # A background job inherits an ignored SIGINT, unlike a run in a terminal.
    with subprocess.Popen(
        [*PYTEST, "-k", "narrow"],
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        wait_until(lambda: noted(tmp_path, "hanging"))
        assert all(map(is_alive, noted(tmp_path, "started") + noted(tmp_path, "spawned")))
        run.send_signal(signal.Signals[name])
    assert len(noted(tmp_path, "started")) == 2
    assert_all_ended(tmp_path)
