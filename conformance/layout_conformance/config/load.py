"""Check a config file against its schema and the contract."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from contract_fixtures import ContractError, load_contract
from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.layout import OPAQUE
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import Contract, Interface, registered_names
from contract_fixtures.spec.schema import check_schema
from contract_fixtures.suite.revisions import check_revision

from ..errors import ConfigError
from ..subjects.building import build_key
from ..subjects.spec import SubjectSpec
from .discovery import PYPROJECT, TOOL_KEY, read_table
from .model import Config
from .subject import Table, at, subject_spec, warnings

# A variant adds to these tables, and replaces any other key.
_MERGED = ("env", "keywords", "prepare_keywords")


def load_config(path: Path, *, bundle: Path | None = None, engine: Contract | None = None) -> Config:
    """A config to run. `bundle` and `engine` stand in for those that it names."""
    config = read_config(path, bundle=bundle, engine=engine)
    if not config.subjects:
        raise ConfigError(f"{path}: subjects: there is nothing to check; add a table such as [subjects.kernel]")
    return config


def read_config(path: Path, *, bundle: Path | None = None, engine: Contract | None = None) -> Config:
    """The same, but it may have no subjects."""
    table = read_table(path)
    if table is None:
        raise ConfigError(f"{path}: there is no [tool.{TOOL_KEY}] table")
    where = f"{path}: tool.{TOOL_KEY}" if path.name == PYPROJECT else str(path)
    return parse_config(table, path, where, bundle=bundle, engine=engine)


def parse_config(
    table: Table, path: Path, where: str, *, bundle: Path | None = None, engine: Contract | None = None
) -> Config:
    """Relative paths start beside `path`, and messages with `where`."""
    try:
        check_schema(table, "config", where)
    except ContractError as error:
        raise ConfigError(str(error)) from None
    with at(f"{where}: contract"):
        load_contract().require(table.get("contract", ""))
    with at(f"{where}: suite"):
        check_revision(table.get("suite", 1))
    if bundle is None and "bundle" in table:
        bundle = path.parent / table["bundle"]
    contract = engine or _contract(table.get("engine"), path.parent, bundle, f"{where}: engine")
    tables = _with_variants(table.get("subjects", {}), where)
    subjects = {name: subject_spec(name, keys, contract, path.parent, place) for name, (keys, place) in tables.items()}
    subjects = {name: _apart_from_other_builds(spec, subjects) for name, spec in subjects.items()}
    for spec in subjects.values():
        with at(f"{spec.where}.feeds"):
            _check_feeds(spec, subjects, contract)
        if spec.is_opaque:
            with at(f"{spec.where}.layout"):
                _check_opaque(spec, subjects)
    return Config(
        path,
        contract,
        subjects,
        table.get("level", "standard"),
        bundle,
        table.get("suite"),
        table.get("strict", False),
        tuple(text for name, spec in subjects.items() for text in warnings(spec, tables[name][0])),
    )


def _with_variants(subjects: Table, where: str) -> dict[str, tuple[Table, str]]:
    """Each subject's table and its place in the file. One with variants is replaced by them, as `SUBJECT.VARIANT`."""
    tables: dict[str, tuple[Table, str]] = {}
    for name, table in subjects.items():
        common = {key: value for key, value in table.items() if key != "variants"}
        place = f"{where}: subjects.{name}"
        if "variants" not in table:
            tables[name] = common, place
        for variant, own in table.get("variants", {}).items():
            if "variants" in own or f"{name}.{variant}" in (*subjects, *tables):
                raise ConfigError(f"{place}.variants.{variant}: a variant has no variants, and no other subject's name")
            keys = common | own | {key: common[key] | own[key] for key in _MERGED if key in common and key in own}
            if variant in subjects.get(keys.get("feeds"), {}).get("variants", ()):
                keys["feeds"] += f".{variant}"
            tables[f"{name}.{variant}"] = keys, f"{place}.variants.{variant}"
    return tables


def _apart_from_other_builds(spec: SubjectSpec, subjects: Mapping[str, SubjectSpec]) -> SubjectSpec:
    """A process imports a module once, so a Python subject gets its own if another may import what is built."""
    has_rival = any(other.python and build_key(other) != build_key(spec) for other in subjects.values())
    if not (spec.python and spec.build and has_rival):
        return spec
    # Cached bytecode is taken for current if its source has the same length and was written in the same second.
    return replace(spec, isolate=True, env={**spec.env, "PYTHONDONTWRITEBYTECODE": "1"})


def _contract(engine: Table | None, folder: Path, bundle: Path | None, where: str) -> Contract:
    """The engine's contract: by its `path`, by the `name` of an installed one, or from the pinned bundle."""
    keys = engine or {}
    if "path" in keys and "name" in keys:
        raise ConfigError(f"{where}: give either `name`, for an installed engine, or the `path` of its contract")
    is_installed = "name" in keys and keys["name"] in registered_names()
    with at(where):
        if "path" in keys:
            contract = load_contract(folder / keys["path"])
        elif "name" in keys and (bundle is None or is_installed):
            contract = load_contract(name=keys["name"])
        else:
            contract = _bundled(bundle)
    if engine is not None and contract.base is None:
        raise ConfigError(f"{where}: give either `name` or `path`, or pin a `bundle` of the engine")
    if keys.get("name", contract.name) != contract.name and not is_installed:
        raise ConfigError(f"{where}.name: {keys['name']} is not installed, and the bundle is of {contract.name}")
    with at(f"{where}.version"):
        contract.require(keys.get("version", ""))
    return contract


def _bundled(bundle: Path | None) -> Contract:
    if bundle is None:
        return load_contract()
    from contract_fixtures.bundles.bundle import bundled_contract  # slow to import

    try:
        return bundled_contract(bundle)
    except ContractError as error:
        raise ConfigError(str(error)) from None


def _check_feeds(spec: SubjectSpec, subjects: Mapping[str, SubjectSpec], contract: Contract) -> None:
    if spec.feeds is None:
        return
    fed = subjects.get(spec.feeds) or contract.interfaces.get(spec.feeds)
    if fed is None:
        others = [name for name in (*subjects, *contract.interfaces) if name != spec.name]
        raise ContractError(unknown_name("subject or interface", spec.feeds, others))
    if not SIGNATURES[spec.role].holds_weights:
        return _check_fed_activations(spec, fed.name, fed.operands if isinstance(fed, Interface) else fed.operand_keys)
    if fed is spec or not SIGNATURES[fed.role].takes_any_weight:
        raise ContractError(
            f"a converter feeds another subject, which converts, decodes or multiplies; {fed.name!r} does not"
        )
    if not set(spec.formats_written) & set(fed.formats):
        raise ContractError(f"{fed.name!r} takes none of this converter's formats, only {', '.join(fed.formats)}")


def _check_fed_activations(spec: SubjectSpec, fed: str, operands: Mapping[str, str | bool]) -> None:
    if "activation_layout" not in operands:
        raise ContractError(f"a quantizer feeds a kernel's activations, and {fed!r} declares no `activation_layout`")
    if operands["activations"] not in spec.formats:
        raise ContractError(f"{fed!r} takes activations in {operands['activations']}, which is not among `formats`")
    if "input_scale" in operands:
        raise ContractError(f"{fed!r} takes an `input_scale`, and a quantizer is handed none to make its codes with")


def _check_opaque(spec: SubjectSpec, subjects: Mapping[str, SubjectSpec]) -> None:
    """A private layout is known only to one converter and the one subject that it feeds."""
    if spec.guards or spec.to or spec.implements:
        raise ContractError(f"{OPAQUE} goes with none of `guards`, `to` and `implements`, which need known bytes")
    if SIGNATURES[spec.role].has_source:
        fed = subjects.get(spec.feeds or "")
        if fed is None or not fed.is_opaque or SIGNATURES[fed.role].has_source:
            raise ContractError(
                f"only its kernel can judge {OPAQUE}, so `feeds` must name a subject that reads {OPAQUE}"
            )
        if spec.library:
            raise ContractError(f"the size of an {OPAQUE} result is not known, so it needs `python` or `command`")
        if extra := [name for name in spec.formats if name not in fed.formats]:
            raise ContractError(f"{fed.name!r} does not take {', '.join(extra)}, so nothing could judge it")
        return
    feeders = [each for each in subjects.values() if each.feeds == spec.name]
    if len(feeders) != 1 or not feeders[0].is_opaque or set(spec.formats) - set(feeders[0].formats):
        raise ContractError(
            f"the kit cannot make {OPAQUE}, so one converter to it must feed this subject all its formats"
        )
