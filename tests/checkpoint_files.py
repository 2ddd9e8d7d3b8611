"""For the tests of loaders, quantizers and checkpoints: run one subject, and write models with `gguf`."""

import json

from layout_conformance.cases.case import Options
from layout_conformance.config.load import load_config
from layout_conformance.subjects.python import PythonSubject
from layout_conformance.suite import Suite


def run_subject(folder, role, function, formats, *, keys="", top="", only="", **options):
    """The verdict of each case whose id contains `only`."""
    path = folder / "layout-conformance.toml"
    table = f'[subjects.s]\nrole = "{role}"\npython = "unused:unused"\nformats = {json.dumps(formats)}'
    path.write_text(f"{top}\n{table}\n{keys}")
    config = load_config(path)
    suite = Suite(config, Options(**options), {"s": PythonSubject(config.subjects["s"], function)})
    verdicts = {case.id: suite.run(case) for case in suite.cases if only in case.id}
    assert verdicts
    return verdicts


def faults_of(verdicts):
    return {v.diagnosis.fault if v.diagnosis else v.message for v in verdicts.values() if v.outcome != "passed"}
