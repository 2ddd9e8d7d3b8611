"""A hang costs a few timeouts, and not the cases that are unlike it."""

import pytest

from child_projects import run_cases, write_config
from layout_conformance.subjects.connection import Connection, TimedOut
from layout_conformance.subjects.wire import Reply

FORMATS = ["Q4_0", "Q8_0", "Q4_1"]
HANGS = {
    "above batch 8": (lambda request: request.batch > 8, 4, "/b8"),
    "above batch 1": (lambda request: request.batch > 1, 4, "/b1"),
    "one format": (lambda request: request.format == "Q8_0" and request.batch, 2, "Q4_1/dense/1x32/b1"),
    "the first format": (lambda request: request.format == "Q4_0" and request.batch, 4, "Q4_1/dense/1x32/b1"),
    "seven rows": (lambda request: request.shape[0] == 7, 3, "Q4_1/dense/1x32/b1"),
    "long rows": (lambda request: request.shape[1] > 4000, 3, "Q4_1/dense/1x32/b1"),
    "no rule at all": (lambda request: (request.shape[0] + request.shape[1] // 32) % 5 == 0, 8, None),
}


@pytest.mark.parametrize(("hangs", "most", "still_run"), HANGS.values(), ids=HANGS)
def test_a_kernel_that_hangs(tmp_path, monkeypatch, hangs, most, still_run):
    timeouts = []

    def exchange(_connection, request, result_bytes=0):
        if request.operation == "matmul" and hangs(request):
            timeouts.append(request)
            raise TimedOut("timed out")
        return Reply("error" if request.operation == "matmul" else "ok", b"answered")

    monkeypatch.setattr(Connection, "exchange", exchange)
    subject = {"role": "matmul", "command": ["unused"], "formats": FORMATS, "layout": "ROW_MAJOR"}
    verdicts = run_cases(write_config(tmp_path, "standard", s=subject))
    assert 0 < len(timeouts) <= most
    if still_run:
        assert "answered" in [verdict for name, verdict in verdicts.items() if name.endswith(still_run)][-1].message
