"""A suite for one function of a test, from the keys of a config."""

from pathlib import Path

from contract_fixtures import load_contract
from layout_conformance.config.load import parse_config
from layout_conformance.running.runner import Suite
from layout_conformance.running.trial.case import run_check
from layout_conformance.selftest.specimen import in_process


def suite_of(role, function, format, *, level="standard", suite=None, options=None, **keys):
    layout = load_contract().format(keys.get("to", format)).canonical_layout
    subject = {"role": role, "python": "unused:unused", "formats": [format], "layout": layout, **keys}
    table = {"level": level, **({"suite": suite} if suite else {}), "subjects": {"it": subject}}
    config = parse_config(table, Path("config"), "config")
    return Suite(config, options, {"it": in_process(config.subjects["it"], function)})


def failing(suite, *kinds):
    """The diagnosed verdicts that are no passes, of the cases whose names begin with one of `kinds` or else of all."""
    for case in suite.cases:
        if case.name.startswith(kinds or "") and run_check(case).outcome != "passed":
            yield suite.run(case)


def is_failed(suite, *kinds):
    """Whether one of those cases gets a wrong answer. Nothing is diagnosed."""
    return any(run_check(case).outcome == "failed" for case in suite.cases if case.name.startswith(kinds or ""))
