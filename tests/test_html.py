"""The HTML report."""

import copy
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from contract_fixtures import load_contract
from layout_conformance.config.model import Config
from layout_conformance.reports.html import render_html
from layout_conformance.reports.records import case_record, run_report
from layout_conformance.running.runner import Suite
from layout_conformance.selftest import engine
from layout_conformance.selftest.specimen import in_process
from layout_conformance.subjects.spec import SubjectSpec

MARKUP = '<script src="x">"&</pre>'


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(render_html(report))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def attributes(self, tag, name):
        return [attrs[name] for each, attrs in self.elements if each == tag and name in attrs]


@pytest.fixture(scope="module")
def original():
    functions = {"right": engine.read, "wrong": lambda weight: engine.read(replace(weight, layout="ROW_MAJOR"))}
    specs = {name: SubjectSpec(name, "decode", ("Q4_0",), "INPUT_BLOCK_MAJOR") for name in functions}
    subjects = {name: in_process(specs[name], function) for name, function in functions.items()}
    suite = Suite(Config(Path(), load_contract(), specs, "quick"), subjects=subjects)
    return run_report(suite, [case_record(case, suite.run(case)) for case in suite.cases])


@pytest.fixture
def report(original):
    return copy.deepcopy(original)


def first_failure(report):
    return next(record for record in report["cases"] if record["outcome"] == "failed")


def test_a_fault_is_explained_drawn_and_linked_from_the_table(report):
    page, diagnosis = Page(report), first_failure(report)["diagnosis"]
    for text in ("is violated", diagnosis["message"], diagnosis["fix"], diagnosis["block_map"]["caption"]):
        assert text in page.text
    # On a 4 × 3 grid the two orders agree on the first and the last block only.
    assert page.attributes("td", "class") == ["passed", "failed", *["moved"] * 10]
    assert page.attributes("a", "href") == [f"#{name}" for name in page.attributes("section", "id")]


def test_the_heat_map_draws_each_cell_in_its_shade(report):
    first_failure(report)["heat_map"]["cells"] = [[0, 1, 1.5], [1e9, 1e9, 0]]
    page = Page(report)
    paths = dict(zip(page.attributes("path", "class"), page.attributes("path", "d"), strict=True))
    assert paths == {"shade0": "M0 0h2M2 1h1", "shade1": "M2 0h1", "shade4": "M0 1h2"}


def test_misread_bits_are_drawn_in_their_bytes(report):
    moves = [{"bit": "bit 0 of qs[1]", "expected": "1", "found": MARKUP}]
    fields = [{"name": MARKUP, "bytes": ["i.......", "i......m"]}]
    first_failure(report)["diagnosis"]["block_bits"] = {"fields": fields, "moves": moves}
    page = Page(report)
    paths = dict(zip(page.attributes("path", "class"), page.attributes("path", "d"), strict=True))
    assert (paths["bit-ignored"], paths["bit-misplaced"]) == ("M0 4h28", "M14 67h14")
    assert "bit 0 of qs[1]" in page.text
    assert page.text.count(MARKUP) == 2


def test_text_from_outside_stays_text(report):
    record = first_failure(report)
    record |= dict.fromkeys(("id", "subject", "format", "message", "reproduction"), MARKUP)
    record["log"] = f"{MARKUP}\x1b\u202e\udc80"
    record["diagnosis"] |= {"message": MARKUP, "fix": f"`{MARKUP}`"}
    record["diagnosis"]["block_map"]["found"][0][0] = MARKUP
    report["cases"][0] |= {"outcome": "xfailed", "reason": MARKUP}
    report |= {"errors": [MARKUP], "config": MARKUP, "engine": {"name": MARKUP, "version": "1.0.0"}}
    report["not_checked"] = [{"why": "skipped", "what": [MARKUP], "reason": MARKUP}]
    page = Page(report)
    assert not [tag for tag, attrs in page.elements if tag in ("script", "link") or "src" in attrs]
    assert f"{MARKUP}\\x1b\\u202e\\udc80" in page.text


@pytest.mark.parametrize(("subjects", "most_bytes"), [(1, 30_000), (200, 800_000)])
def test_the_page_stays_small_when_thousands_of_cases_fail(report, subjects, most_bytes):
    record = first_failure(report) | {"log": ("x" * 5000 + "\n") * 50}
    record["heat_map"]["cells"] = [[0, 1e9] * 24] * 16
    report["cases"] = [record | {"id": f"case{n}", "subject": f"s{n % subjects}"} for n in range(5000)]
    assert len(render_html(report).encode()) < most_bytes
