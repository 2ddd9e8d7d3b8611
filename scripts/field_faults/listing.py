"""Make specimens of faults in Python or C, each with its honest twin.

`names` are separated by spaces: every fault id whose meaning is true of the fault, model-labelled before the kit saw
it. `keys` is the rest of the subject's table, as a user would write it in a config.
"""

import subprocess
import tempfile
import tomllib
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from contract_fixtures import load_contract
from contract_fixtures.roles import SIGNATURES
from layout_conformance.config.subject import subject_spec
from layout_conformance.selftest.specimen import Specimen, in_process
from layout_conformance.subjects.opening import Opener

ROW_MAJOR = 'layout = "ROW_MAJOR"'

_NOT_DECLARED = ("name", "role", "formats")  # the fields of a SubjectSpec that follow from the specimen


def listed(faults, role):
    """A decorator that adds `subject(faulty, *arguments)` to `faults`.

    A `stateful` subject takes a new dict after `faulty`, which lasts from call to call.
    """
    default_keys = ROW_MAJOR if SIGNATURES[role].layouts else ""

    def describe(title, format, names, *, keys=default_keys, report="", stateful=False):
        def add(subject):
            def open(faulty, spec):
                return in_process(spec, partial(subject, faulty, {}) if stateful else partial(subject, faulty))

            faults.append(_specimen(title, role, format, names, open, f'python = "unused:unused"\n{keys}', report))
            return subject

        return add

    return describe


def in_c(title, role, format, names, source, *, keys, report=""):
    """The specimen whose C source exports `subject`, and has the fault under `#if FAULT`."""

    def open(faulty, spec):
        folder = Path(tempfile.mkdtemp(dir=_build_folder().name))
        options = ["-O2", "-w", "-fwrapv", "-shared", "-fPIC", f"-DFAULT={int(faulty)}", "-o", spec.library]
        subprocess.run(["cc", *options, "-x", "c", "-", "-lm"], input=source.encode(), cwd=folder, check=True)
        return Opener(load_contract()).open(replace(spec, folder=folder), SIGNATURES[role])

    return _specimen(title, role, format, names, open, f'library = "subject.so"\nsymbol = "subject"\n{keys}', report)


@cache
def _build_folder():
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory()


def _specimen(title, role, format, names, open, keys, report):
    table = {"role": role, "formats": [format], **tomllib.loads(keys)}
    spec = subject_spec("subject", table, load_contract(), Path(), title)
    declares = {field: value for field, value in vars(spec).items() if value and field not in _NOT_DECLARED}
    fault, *also_true = names.split()
    return Specimen(
        fault,
        title,
        role,
        partial(open, True),
        (format,),
        declares,
        also_true=tuple(also_true),
        twin=partial(open, False),
        report=report,
    )
