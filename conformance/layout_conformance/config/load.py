"""Check a config file against its schema and the contract."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from contract_fixtures import ContractError, load_contract
from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.layout import OPAQUE, ROW_MAJOR, Layout
from contract_fixtures.spec.contract import AnyFormat, Contract, registered_names
from contract_fixtures.spec.schema import check_schema
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.revisions import check_revision
from contract_fixtures.suite.scope import Limits

from ..errors import ConfigError
from ..roles import ROLES
from ..subjects.activation_types import activation_type
from ..subjects.spec import SubjectSpec
from .discovery import PYPROJECT, TOOL_KEY, read_table
from .model import Config

Table = Mapping[str, Any]

_WAYS = ("python", "command", "library")
# A key that would have no effect is a mistake: the user believes that something is checked, and it is not.
# But `layout = "ROW_MAJOR"` is true of any role.
_ROLE_KEYS = {key for role in ROLES.values() for key in role.keys} - {"layout"}
_ONLY_WITH = {"prepare": "python", "symbol": "library", "arguments": "library", "setup": "library"}
_LEAST_PEAK, _GREATEST_PEAK = 1e-30, 1e30  # so that every product is a normal float32
_NEED_A_CHILD = ("cwd", "env", "timeout")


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
    try:
        check_schema(table, "config", where)
    except ContractError as error:
        raise ConfigError(str(error)) from None
    with _at(f"{where}: contract"):
        load_contract().require(table.get("contract", ""))
    with _at(f"{where}: suite"):
        check_revision(table.get("suite", 1))
    if bundle is None and "bundle" in table:
        bundle = path.parent / table["bundle"]
    contract = engine or _contract(table.get("engine"), path.parent, bundle, f"{where}: engine")
    subjects = {
        name: _subject(name, keys, contract, path.parent, f"{where}: subjects.{name}")
        for name, keys in table.get("subjects", {}).items()
    }
    for spec in subjects.values():
        with _at(f"{spec.where}.feeds"):
            _check_feeds(spec, subjects, contract)
        if spec.is_opaque:
            with _at(f"{spec.where}.layout"):
                _check_opaque(spec, subjects)
    return Config(
        path,
        contract,
        subjects,
        table.get("level", "standard"),
        bundle,
        table.get("suite"),
        table.get("strict", False),
        tuple(text for name, spec in subjects.items() for text in _warnings(spec, table["subjects"][name])),
    )


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise ConfigError(f"{where}: {error}") from None


def _contract(engine: Table | None, folder: Path, bundle: Path | None, where: str) -> Contract:
    """The engine's contract: by its `path`, by the `name` of an installed one, or from the pinned bundle."""
    keys = engine or {}
    if "path" in keys and "name" in keys:
        raise ConfigError(f"{where}: give either `name`, for an installed engine, or the `path` of its contract")
    with _at(where):
        if "path" in keys:
            contract = load_contract(folder / keys["path"])
        elif "name" in keys and (bundle is None or keys["name"] in registered_names()):
            contract = load_contract(name=keys["name"])
        else:
            contract = _bundled(bundle)
    if engine is not None and contract.base is None:
        raise ConfigError(f"{where}: give either `name` or `path`, or pin a `bundle` of the engine")
    if keys.get("name", contract.name) != contract.name and keys["name"] not in registered_names():
        raise ConfigError(f"{where}.name: {keys['name']} is not installed, and the bundle is of {contract.name}")
    with _at(f"{where}.version"):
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


def _subject(name: str, table: Table, contract: Contract, folder: Path, where: str) -> SubjectSpec:
    keys = {**_from_interface(table, contract, where), **table}
    _check_keys(keys, table, where)
    role = keys["role"]
    with _at(f"{where}.formats"):
        formats = [contract.format(each) for each in keys["formats"]]
    with _at(f"{where}.to"):
        to = contract.format(keys["to"]) if "to" in keys else None
    is_opaque = contract.is_opaque(keys.get("layout", ""))
    layouts = _layouts(keys, formats, to, is_opaque, contract, where)
    names = tuple(dict.fromkeys(format.name for format in formats))
    if "implements" in table:
        interface = contract.interfaces[table["implements"]]
        if role != interface.role:
            raise ConfigError(f"{where}.role: the interface {interface.name!r} is a {interface.role}, not a {role}")
        if extra := [each for each in names if each not in interface.formats]:
            raise ConfigError(f"{where}.formats: the interface {interface.name!r} does not list {', '.join(extra)}")
    row_by_row = "library" in keys and "batch" not in (each.partition(":")[0] for each in keys.get("arguments", ()))
    limits = Limits(
        keys.get("rows_multiple", 1), keys.get("in_multiple", 1), keys.get("max_batch"), row_by_row=row_by_row
    )
    limits &= Limits(in_multiple=activation_type(keys.get("arguments", ())).elements)
    if to:
        limits &= Limits(to.rows_multiple, to.elements)
    as_given = ("feeds", "implements", "guards", "xfail", "python", "prepare", "isolate", "library", "symbol", "setup")
    passed: dict[str, Any] = {key: keys[key] for key in (*as_given, *_NEED_A_CHILD) if key in keys}
    passed |= {key: tuple(keys[key]) for key in ("command", "arguments", "build") if key in keys}
    return SubjectSpec(
        name,
        role,
        names,
        OPAQUE if is_opaque else layouts["layout"].name,
        layouts["source"].name,
        to.name if to else None,
        is_opaque,
        accuracy=_accuracy(keys),
        activation_range=_activation_range(keys, where),
        limits=limits.within(*layouts.values()),
        folder=folder,
        where=where,
        **passed,
    )


def _layouts(
    keys: Table, formats: list[AnyFormat], to: AnyFormat | None, is_opaque: bool, contract: Contract, where: str
) -> dict[str, Layout]:
    """Those of `layout`, unless it is private, and `source`."""
    role, written = ROLES[keys["role"]], [to] if to else formats
    if "layout" not in role.keys:
        canonical = formats[0].canonical_layout
        if keys.get("layout", canonical).upper() != canonical:
            raise ConfigError(
                f"{where}.layout: a {role.name} subject works in {canonical}; check the move as a convert subject"
            )
        return dict.fromkeys(("layout", "source"), contract.layout(canonical))
    if "layout" not in keys and any(format.canonical_layout == ROW_MAJOR for format in written):
        raise ConfigError(
            f"{where}.layout: say which layout this subject {role.verb}, such as ROW_MAJOR or INPUT_BLOCK_MAJOR. It is "
            "never guessed; if you do not know, declare either and run `layout-conformance identify`"
        )
    if len({each.canonical_layout for each in formats}) > 1:
        raise ConfigError(
            f"{where}.formats: no layout holds both blocks and several tensors; give each kind a subject of its own"
        )
    layouts, held_by = {}, {"source": formats} if is_opaque else {"layout": written, "source": formats}
    for key, held in held_by.items():
        with _at(f"{where}.{key}"):
            layouts[key] = contract.layout(keys.get(key, held[0].canonical_layout))
            for format in held:
                layouts[key].check(format)
    return layouts


def _accuracy(keys: Table) -> Accuracy:
    precision = keys.get("precision", "f32")
    approximate = keys.get("activations") == "approximate" and ROLES[keys["role"]].multiplies
    return Accuracy(precision if isinstance(precision, str) else Stages(**precision), approximate)


def _activation_range(keys: Table, where: str) -> tuple[float, float] | None:
    if "activation_range" not in keys:
        return None
    lowest, highest = keys["activation_range"]
    if not _LEAST_PEAK <= lowest <= highest <= _GREATEST_PEAK:
        raise ConfigError(
            f"{where}.activation_range: give the least and then the greatest peak of a row, each from {_LEAST_PEAK:g} "
            f"to {_GREATEST_PEAK:g}, such as [0.01, 2000]. Rows of zeros are always checked"
        )
    return lowest, highest


def _warnings(spec: SubjectSpec, table: Table) -> Iterator[str]:
    """For keys that have no effect, but that configs have long been allowed to hold."""
    role = ROLES[spec.role]
    for key, applies in {"activations": role.multiplies, "max_batch": role.takes_batch}.items():
        if key in table and not applies:
            yield f"{spec.where}.{key} is ignored: a {spec.role} subject takes no activations"


def _from_interface(table: Table, contract: Contract, where: str) -> Table:
    if "implements" not in table:
        return {}
    if table["implements"] not in contract.interfaces:
        hint = "" if contract.base else ". Name the engine's contract under [engine], or pin its `bundle`"
        raise ConfigError(
            f"{where}.implements: {unknown_name('interface', table['implements'], contract.interfaces)}{hint}"
        )
    interface = contract.interfaces[table["implements"]]
    return {
        "role": interface.role,
        "formats": interface.formats,
        "layout": interface.layout,
        "source": interface.source,
    }


def _check_keys(keys: Table, written: Table, where: str) -> None:
    for key in ("role", "formats"):
        if key not in keys:
            raise ConfigError(f"{where}.{key}: this key is required")
    if keys["role"] not in ROLES:
        raise ConfigError(f"{where}.role: {unknown_name('value', keys['role'], ROLES)}")
    role = ROLES[keys["role"]]
    if sum(way in keys for way in _WAYS) != 1:
        raise ConfigError(f"{where}: give exactly one of the keys {', '.join(_WAYS)}")
    in_child = keys.get("isolate") or "python" not in keys
    for key in written:
        if key in _ROLE_KEYS and key not in role.keys:
            takers = ", ".join(name for name, each in ROLES.items() if key in each.keys)
            raise ConfigError(f"{where}.{key}: only for the roles {takers}, not {role.name}")
        if _ONLY_WITH.get(key, key) not in keys:
            raise ConfigError(f"{where}.{key}: only for a `{_ONLY_WITH[key]}` subject")
        if key in _NEED_A_CHILD and not in_child:
            raise ConfigError(f"{where}.{key}: this needs a child process; add `isolate = true`")


def _check_feeds(spec: SubjectSpec, subjects: Mapping[str, SubjectSpec], contract: Contract) -> None:
    if spec.feeds is None:
        return
    fed = subjects.get(spec.feeds) or contract.interfaces.get(spec.feeds)
    if fed is None:
        others = [name for name in (*subjects, *contract.interfaces) if name != spec.name]
        raise ContractError(unknown_name("subject or interface", spec.feeds, others))
    if fed is spec or not ROLES[fed.role].takes_weight:
        raise ContractError(
            f"a converter feeds another subject that is handed a weight to read, which {fed.name!r} is not"
        )
    if not set(spec.formats_written) & set(fed.formats):
        raise ContractError(f"{fed.name!r} takes none of this converter's formats, only {', '.join(fed.formats)}")


def _check_opaque(spec: SubjectSpec, subjects: Mapping[str, SubjectSpec]) -> None:
    """A private layout is known only to one converter and the one subject that it feeds."""
    role = ROLES[spec.role]
    if spec.guards or spec.to or spec.implements:
        raise ContractError(f"{OPAQUE} goes with none of `guards`, `to` and `implements`, which need known bytes")
    if role.writes_layout:
        fed = subjects.get(spec.feeds or "")
        if fed is None or not fed.is_opaque or ROLES[fed.role].writes_layout:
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
