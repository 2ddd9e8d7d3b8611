"""The part of `bundle release` that finds the engine's subjects and runs them."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from contract_fixtures.bundles.gate import Ruling, folder_records
from contract_fixtures.spec.contract import Contract

from ..config.discovery import nearest_config, read_table
from ..config.load import read_config
from ..interfaces import rule_on_code
from ..subjects.spec import SubjectSpec


def no_code(why: str) -> Ruling:
    return Ruling(True, f"no code was checked: {why}")


def check_code(contract: Contract, releases: Path, given: Path | None) -> list[Ruling]:
    if not contract.interfaces:
        return [no_code(f"{contract.name} has no interface")]
    path = given.absolute() if given else _find_config(contract, releases)
    config = read_config(path, engine=contract) if path else None
    if config is None or not config.subjects:
        return [no_code(f"there is no config with subjects for {contract.name}")]
    # A contract may come before its code. Once one release is out, a missing adapter is an error like any other.
    if not folder_records(releases) and all(map(_is_unwritten, config.subjects.values())):
        return [no_code(f"none of the modules that {path} names exists yet")]
    return rule_on_code(config)


def _find_config(contract: Contract, releases: Path) -> Path | None:
    """The nearest to the records, the contract's file or the working folder, unless it is another engine's."""
    for start in (releases.absolute(), contract.path, Path.cwd()):
        path = nearest_config([start]) if start else None
        if path and ("engine" not in read_table(path) or read_config(path).contract.name == contract.name):
            return path
    return None


def _is_unwritten(spec: SubjectSpec) -> bool:
    if spec.python is None or spec.in_child or spec.build:
        return False
    top = spec.python.partition(":")[0].partition(".")[0]
    return top.isidentifier() and not (PathFinder.find_spec(top, [str(spec.folder)]) or find_spec(top))
