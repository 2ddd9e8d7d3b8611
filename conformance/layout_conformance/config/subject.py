"""Check one subject's table against the contract, and make its specification."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from contract_fixtures import ContractError
from contract_fixtures.arrays import Shape
from contract_fixtures.errors import unknown_name
from contract_fixtures.formats.layout import OPAQUE, ROW_MAJOR, Layout
from contract_fixtures.formats.tensors.layout import TensorLayout
from contract_fixtures.roles import SIGNATURES
from contract_fixtures.spec.contract import AnyFormat, Contract
from contract_fixtures.suite.accuracy import Accuracy, Stages
from contract_fixtures.suite.operands import check_operands
from contract_fixtures.suite.scope import Limits

from ..diagnosis.faults import FAULTS
from ..errors import ConfigError
from ..roles import ROLES
from ..subjects.spec import KnownFailure, SubjectSpec

Table = Mapping[str, Any]

_ROUNDINGS = ("exact", "approximate")  # what `activations` may be besides a format
_USUAL_TYPES_OF_X = ("f32", "f16", "bf16", "q8_0", "q8_1", "q8_k")
_WAYS = ("python", "command", "library")
# A key that would have no effect is a mistake: the user believes that something is checked, and it is not.
# But `layout = "ROW_MAJOR"` is true of any role.
_ROLE_KEYS = {key for role in ROLES.values() for key in role.keys} - {"layout"}
_ONLY_WITH = {
    "prepare": "python",
    "keywords": "python",
    "prepare_keywords": "prepare",
    "symbol": "library",
    "arguments": "library",
    "setup": "library",
}
_LEAST_PEAK = 1e-30  # so that every product is a normal float32
_GREATEST_PEAK = 1e30
_NEED_A_CHILD = ("cwd", "env", "timeout")
# The keys that a specification holds as they are written.
_AS_GIVEN = (
    "feeds",
    "implements",
    "guards",
    "input_scale",
    "bias",
    "python",
    "isolate",
    "library",
    "max_work",
    "diagnosis_calls",
    "container",
    "kv_cache",
    *_ONLY_WITH,
    *_NEED_A_CHILD,
)
_LISTS = ("command", "arguments", "build", "batches", "without", "architectures")
_MOST_NUMBERS = 1 << 31  # in a weight, an x or a result of the project's own shapes


@contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise ConfigError(f"{where}: {error}") from None


def subject_spec(name: str, table: Table, contract: Contract, folder: Path, where: str) -> SubjectSpec:
    keys = {**_from_interface(table, contract, where), **table}
    _check_keys(keys, table, where)
    role = keys["role"]
    with at(f"{where}.formats"):
        formats = _formats(keys, contract)
    with at(f"{where}.to"):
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
    with at(f"{where}.activations"):
        accuracy = _accuracy(keys, contract)
    with at(where):
        packing = _x_packing(keys, accuracy, contract)
    for format in filter(None, (accuracy.x_format, packing and packing[0])):
        limits &= Limits(in_multiple=contract.format(format).elements)
    limits &= Limits(in_multiple=contract.layout(packing[1]).in_multiple if packing else 1)
    if to:
        limits &= Limits(to.rows_multiple, to.elements)
    passed: dict[str, Any] = {key: keys[key] for key in _AS_GIVEN if key in keys}
    passed |= {key: tuple(keys[key]) for key in _LISTS if key in keys}
    return SubjectSpec(
        name,
        role,
        names,
        OPAQUE if is_opaque else layouts["layout"].name,
        layouts["source"].name,
        to.name if to else None,
        is_opaque,
        left_out_of_all=_left_out_of_all(keys, names, contract),
        accuracy=accuracy,
        x_packing=packing,
        activation_range=_activation_range(keys, where),
        limits=limits.within(*layouts.values()),
        shapes=_shapes(keys, where),
        xfail=_known_failures(keys.get("xfail", {}), where),
        skips_unsupported=keys.get("unsupported") == "skip",
        folder=folder,
        where=where,
        **passed,
    )


def _formats(keys: Table, contract: Contract) -> list[AnyFormat]:
    if keys["formats"] != "all":
        return [contract.format(each) for each in keys["formats"]]
    if "implements" in keys:
        return [contract.format(each) for each in contract.interfaces[keys["implements"]].formats]
    known = map(contract.format, (*contract.weight_formats, *contract.tensor_examples))
    formats = [format for format in known if _can_take(keys, format, contract)]
    if not formats:
        names = " and ".join(layout.name for layout in _layouts_of_formats(keys, contract))
        raise ContractError(f"no format is held by {names}")
    return formats


def _layouts_of_formats(keys: Table, contract: Contract) -> list[Layout]:
    """Those that must hold each of the subject's `formats`."""
    named = [keys[key] for key in (("source",) if "to" in keys else ("layout", "source")) if key in keys]
    return [contract.layout(name) for name in named if not contract.is_opaque(name)] or [contract.layout(ROW_MAJOR)]


def _can_take(keys: Table, format: AnyFormat, contract: Contract) -> bool:
    is_held = all(layout.holds(format) for layout in _layouts_of_formats(keys, contract))
    return is_held and ROLES[keys["role"]].can_check(format)


def _left_out_of_all(keys: Table, names: Sequence[str], contract: Contract) -> dict[str, list[str]]:
    """By family, the sizes and suffixes that the subject could take, and that `formats = "all"` never gives it."""
    if keys["formats"] != "all" or "implements" in keys:
        return {}
    layouts = _layouts_of_formats(keys, contract)
    left_out = {}
    for family in contract.families.values():
        if not all(isinstance(layout, TensorLayout) and layout.takes_family(family.name) for layout in layouts):
            continue
        neighbours = [pair for example in family.examples for pair in family.neighbours(family.choice_of(example))]
        covered = {word for word, choice in neighbours if family.name_of(choice) in names}
        words = []
        for word, choice in neighbours:
            if word not in covered and word not in words and _can_take(keys, family.make(choice), contract):
                words.append(word)
        if words:
            left_out[family.name] = words
    return left_out


def _shapes(keys: Table, where: str) -> tuple[Shape, ...]:
    shapes = tuple((out, in_) for out, in_ in keys.get("shapes", ()))
    batch = max(keys.get("batches", ()), default=1)
    for shape in shapes:
        if max(math.prod(shape), batch * max(shape)) > _MOST_NUMBERS:
            raise ConfigError(
                f"{where}.shapes: a weight, an x or a result may have {_MOST_NUMBERS:,} numbers, and {list(shape)} at "
                f"batch {batch} has more"
            )
    return shapes


def _known_failures(xfail: Table | list[Table], where: str) -> tuple[KnownFailure, ...]:
    if isinstance(xfail, Mapping):
        return tuple(KnownFailure(pattern, reason) for pattern, reason in xfail.items())
    for entry in xfail:
        if entry["fault"] not in (*FAULTS, "error"):
            raise ConfigError(f"{where}.xfail: {unknown_name('fault', entry['fault'], [*FAULTS, 'error'])}")
    return tuple(KnownFailure(**entry) for entry in xfail)


def _layouts(
    keys: Table, formats: list[AnyFormat], to: AnyFormat | None, is_opaque: bool, contract: Contract, where: str
) -> dict[str, Layout]:
    """Those of `layout`, unless it is private, and `source`."""
    role = ROLES[keys["role"]]
    written = [to] if to else formats
    if "layout" not in role.keys:
        canonical = formats[0].canonical_layout
        if keys.get("layout", canonical).upper() != canonical:
            raise ConfigError(
                f"{where}.layout: a {role.name} subject works in {canonical}; check the move as a convert subject"
            )
        return dict.fromkeys(("layout", "source"), contract.layout(canonical))
    is_ambiguous = role.signature.holds_weights and any(format.canonical_layout == ROW_MAJOR for format in written)
    if "layout" not in keys and is_ambiguous:
        verb = "writes" if role.signature.has_source else "reads"
        raise ConfigError(
            f"{where}.layout: say which layout this subject {verb}, such as ROW_MAJOR or INPUT_BLOCK_MAJOR. It is "
            "never guessed; if you do not know, declare either and run `layout-conformance identify`"
        )
    if not role.signature.holds_weights and keys.get("layout", "").upper() in ("", formats[0].canonical_layout):
        return dict.fromkeys(("layout", "source"), contract.layout(formats[0].canonical_layout))
    if len({each.canonical_layout for each in formats}) > 1:
        raise ConfigError(
            f"{where}.formats: no layout holds both blocks and several tensors; give each kind a subject of its own"
        )
    layouts = {}
    held_by = {"source": formats} if is_opaque else {"layout": written, "source": formats}
    for key, held in held_by.items():
        with at(f"{where}.{key}"):
            layouts[key] = contract.layout(keys.get(key, held[0].canonical_layout))
            for format in held:
                layouts[key].check(format)
    return layouts


def _accuracy(keys: Table, contract: Contract) -> Accuracy:
    precision = keys.get("precision", "f32")
    accuracy = Accuracy(precision if isinstance(precision, str) else Stages(**precision))
    activations = keys.get("activations", "exact")
    if activations not in _ROUNDINGS and not contract.knows(activations.upper()) and activations.islower():
        raise ContractError(f"{unknown_name('value', activations, _ROUNDINGS)}, or a format's name")
    x_format = None if activations in _ROUNDINGS else contract.format(activations).name
    if not SIGNATURES[keys["role"]].has_activations:
        return accuracy
    return replace(accuracy, approximate=activations == "approximate", x_format=x_format)


def _x_packing(keys: Table, accuracy: Accuracy, contract: Contract) -> tuple[str, str] | None:
    """The format and the layout of `x`: by `activation_layout`, or by a C function's argument such as "x:q8_K"."""
    if not SIGNATURES[keys["role"]].multiplies:
        return None
    layout = keys.get("activation_layout")
    check_operands(contract, accuracy.x_format, layout, keys.get("input_scale", False))
    packing = (accuracy.x_format, contract.layout(layout).name) if accuracy.x_format and layout else None
    named = next((each.removeprefix("x:") for each in keys.get("arguments", ()) if each.startswith("x:")), None)
    if named is None:
        return packing
    if not contract.knows(named.upper()):
        raise ContractError(f"arguments: {unknown_name('type of activations', named, _USUAL_TYPES_OF_X)}")
    format = contract.format(named)
    check_operands(contract, format.name, format.canonical_layout, False)
    is_other = not format.is_float and accuracy.x_format not in (None, format.name)
    if is_other or (packing and packing[0] != format.name):
        raise ContractError(f"`arguments` has x in {format.name}, and `activations` in {accuracy.x_format}")
    return packing or (format.name, format.canonical_layout)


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


def warnings(spec: SubjectSpec, table: Table) -> Iterator[str]:
    """For keys that have no effect, but that configs have long been allowed to hold."""
    role = SIGNATURES[spec.role]
    for key, applies in {"activations": role.has_activations, "max_batch": role.takes_batch}.items():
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
        **interface.operands,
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
