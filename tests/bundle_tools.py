"""Small bundles, and ways to alter them, for the tests of bundles and the gate."""

import hashlib
import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from click.testing import CliRunner

from contract_fixtures import load_contract
from contract_fixtures.bundles.building import generate
from contract_fixtures.bundles.bundle import write_bundle
from layout_conformance.cli import main

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PLANAR = EXAMPLES / "planar/contract.json"
CASE = "Q8_0/dense/4x96/b1"


def bundle(*arguments):
    """Run `layout-conformance bundle ...`: its exit status and output. A traceback fails the test."""
    result = CliRunner().invoke(main, ["bundle", *map(str, arguments)], catch_exceptions=False)
    assert "Traceback" not in result.output, result.output
    return result.exit_code, result.output


@cache
def generated(contract=None, formats=("Q8_0",)):
    return generate(load_contract(contract), formats)


def built(target, contract=None, formats=("Q8_0",)):
    manifest, files = generated(contract, formats)
    write_bundle(target, manifest, files.data)
    return target


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def editing(path):
    """Change a JSON file, or a folder's manifest."""
    path = path / "manifest.json" if path.is_dir() else path
    document = json.loads(path.read_bytes())
    yield document
    path.write_text(json.dumps(document))


def case_of(manifest, name=CASE):
    return next(case for case in manifest["cases"] if case["id"] == name)


def forge(folder, manifest, path, data=None):
    """Change a file, by default its first byte, and make the manifest agree."""
    if data is None:
        data = bytearray((folder / path).read_bytes())
        data[0] ^= 1
    (folder / path).write_bytes(data)
    entry = next(file for file in manifest["files"] if file["path"] == path)
    entry.update(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def prune(folder, manifest):
    """Drop the files that an edited manifest no longer uses."""
    text = json.dumps([manifest["cases"], manifest.get("operation_cases")])
    for file in [file for file in manifest["files"] if f'"{file["path"]}"' not in text]:
        manifest["files"].remove(file)
        (folder / file["path"]).unlink()


def set_version(manifest, version):
    manifest["contract_version"] = manifest["contract"]["version"] = version


def copy_example(name, target):
    return Path(shutil.copytree(EXAMPLES / name, target, ignore=shutil.ignore_patterns("__pycache__", ".*")))


def git(folder, *arguments):
    settings = ["user.name=Test", "user.email=test@example.com", "commit.gpgsign=false", "tag.gpgsign=false"]
    options = [word for setting in settings for word in ("-c", setting)]
    subprocess.run(["git", *options, *arguments], cwd=folder, check=True, capture_output=True)
