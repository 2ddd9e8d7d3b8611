"""The part of `bundle release` that finds the engine's subjects and runs them."""

from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from contract_fixtures.bundles.gate import Ruling, folder_records
from contract_fixtures.spec.contract import Contract

from ..config.discovery import CONFIG_NAME, nearest_config, read_table
from ..config.load import load_config, read_config
from ..config.model import Config
from ..running.interfaces import rule_on_code
from ..subjects.spec import SubjectSpec


def no_code(why: str) -> Ruling:
    return Ruling(True, f"no code was checked: {why}")


def check_code(contract: Contract, releases: Path, given: Path | None) -> list[Ruling]:
    config = load_config(given.absolute(), engine=contract) if given else None
    if not contract.interfaces:
        return [no_code(f"{contract.name} has no interface")]
    config = config or _find_config(contract, releases.absolute())
    if config is None:
        return [no_code(f"no config with subjects for {contract.name} was found; --config names one")]
    # A contract may come before its code. Once one release is out, a missing adapter is an error like any other.
    if not folder_records(releases) and all(map(_is_unwritten, config.subjects.values())):
        return [no_code(f"none of the modules that {config.path} names exists yet")]
    return rule_on_code(config)


def _find_config(contract: Contract, releases: Path) -> Config | None:
    """One with subjects, and not another engine's: the nearest to the records, the contract or here, or one below."""
    nearest = [nearest_config([start]) for start in (releases, contract.path, Path.cwd()) if start]
    below = [path for depth in (1, 2, 3) for path in sorted(releases.parent.glob("*/" * depth + CONFIG_NAME))]
    for path in filter(None, nearest + below):
        table = read_table(path)
        if "engine" in table and read_config(path).contract.name != contract.name:
            continue
        if path in nearest or "engine" in table:
            config = read_config(path, engine=contract)
            implements = any(spec.implements for spec in config.subjects.values())
            if config.subjects and (implements or path in nearest):  # one below may be a project downstream
                return config
    return None


def _is_unwritten(spec: SubjectSpec) -> bool:
    if spec.python is None or spec.in_child or spec.build:
        return False
    top = spec.python.partition(":")[0].partition(".")[0]
    return top.isidentifier() and not (PathFinder.find_spec(top, [str(spec.folder)]) or find_spec(top))
