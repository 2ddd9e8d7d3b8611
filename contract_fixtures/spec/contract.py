"""Load the built-in contract, and the contracts that engines build on it."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ..errors import ContractError, look_up, unknown_name
from ..formats.blocks.format import BlockFormat
from ..formats.layout import CHECKPOINT, OPAQUE, ROW_MAJOR, Layout
from ..formats.tensors.format import TensorFormat
from ..formats.tensors.layout import TensorLayout
from ..roles import SIGNATURES
from .families import Family, family_of, parse_family
from .parsing import Json, parse_format, parse_layout
from .schema import check_schema, parse_json
from .tensor_parsing import check_storage, parse_tensor_layout

ENTRY_POINT_GROUP = "contract_fixtures.contracts"
MAX_CONTRACT_BYTES = 1 << 20
OPERAND_KEYS = ("activations", "activation_layout", "input_scale", "bias")

# The names of contract 1.0.0, which mean the same in every engine's contract. This list never grows: an engine may
# have used any other name before the built-in contract did, and then the engine's meaning wins.
FIRST_FORMATS = (
    *("F32", "F16", "BF16", "Q1_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("TQ1_0", "TQ2_0", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
)
FIRST_LAYOUTS = ("ROW_MAJOR", "INPUT_BLOCK_MAJOR", "GGML_4X4", "GGML_4X8", "GGML_8X4", "GGML_8X8")

AnyFormat = BlockFormat | TensorFormat
T = TypeVar("T")


@dataclass(frozen=True)
class Interface:
    """An engine's entry point. `layout` is what it reads or, for a converter, what it writes from `source`."""

    name: str
    role: str
    formats: tuple[str, ...]
    layout: str
    source: str
    # A kernel's `activations`, `activation_layout`, `input_scale` and `bias`, as a config has them.
    operands: Mapping[str, str | bool] = field(default_factory=dict)

    @property
    def writes_layout(self) -> bool:
        return SIGNATURES[self.role].has_source or not SIGNATURES[self.role].holds_weights

    @property
    def reads(self) -> str:
        return self.source if self.writes_layout else self.layout


@dataclass(frozen=True, eq=False)
class Contract:
    """Formats, layouts and interfaces under one name and version. An engine's includes those of its `base`.

    `formats` and `layouts` are those of blocks. A format of several tensors is made from its family when it is named.
    """

    name: str
    version: str
    formats: Mapping[str, BlockFormat]
    layouts: Mapping[str, Layout]
    families: Mapping[str, Family]
    tensor_layouts: Mapping[str, TensorLayout]
    interfaces: Mapping[str, Interface]
    document: Json
    base: "Contract | None" = None
    path: Path | None = None  # of the file that an engine's was loaded from

    def __repr__(self) -> str:
        return f"<Contract {self.name} {self.version}>"

    @property
    def weight_formats(self) -> list[str]:
        """The block formats that are meant where none is named: all but those that are only for activations."""
        return [name for name, format in self.formats.items() if not format.only_activations]

    @property
    def tensor_examples(self) -> list[str]:
        return [name for family in self.families.values() for name in family.examples]

    @cached_property
    def _tensor_formats(self) -> dict[str, TensorFormat]:
        """Those that have been asked for, by name."""
        return {}

    def format(self, name: str | Enum) -> AnyFormat:
        """By its name, or by a member of an enum with that name, such as `gguf.GGMLQuantizationType`."""
        name = name.name if isinstance(name, Enum) and not isinstance(name, str) else name
        folded = str(name).upper()
        if folded in self.formats:
            return self.formats[folded]
        if folded not in self._tensor_formats:
            family = family_of(folded, self.families)
            # MLX_MXFP5 begins as the names of the family MLX do, but is nearer to another family's.
            others = [each for each in self.families if family and each.startswith(f"{family.name}_")]
            if family is None or (not self.knows(folded) and get_close_matches(folded, others, cutoff=0.75)):
                raise ContractError(unknown_name("format", name, [*self.formats, *self.tensor_examples]))
            self._tensor_formats[folded] = family.format(folded)
        return self._tensor_formats[folded]

    def block_format(self, name: str) -> BlockFormat:
        format = self.format(name)
        if not isinstance(format, BlockFormat):
            raise ContractError(f"{format.name} is a format of several tensors, and this takes one of blocks")
        return format

    def knows(self, name: str) -> bool:
        family = family_of(name, self.families)
        return name in self.formats or (family is not None and family.has(name))

    @cached_property
    def all_layouts(self) -> Mapping[str, Layout]:
        return {**self.layouts, **self.tensor_layouts}

    def layout(self, name: str) -> Layout:
        return look_up("layout", name, self.all_layouts)

    def is_opaque(self, layout: str) -> bool:
        """An engine may have a layout of its own under that name."""
        return layout.upper() == OPAQUE and OPAQUE not in self.all_layouts

    def own_names(self, section: str) -> set[str]:
        """Those of a section, such as "formats", that this contract defines itself."""
        return {name.upper() for name in self.document.get(section, {})}

    def require(self, versions: str) -> None:
        """Refuse unless this contract's version is in a range such as `>=1.0,<2`."""
        try:
            allowed = SpecifierSet(versions)
        except InvalidSpecifier:
            example = f">={self.version},<{int(self.version.split('.')[0]) + 1}"
            raise ContractError(f"{versions!r} is not a version range; write one like {example!r}") from None
        if self.version not in allowed:
            raise ContractError(
                f"the contract {self.name} is at {self.version}, outside {versions!r}. A major version changes what "
                "bytes mean: install a release in the range, or adapt your code and then move the range"
            )


@cache
def builtin_contract() -> Contract:
    path = Path(__file__).parents[1] / "contract.json"
    return _build(parse_json(path.read_bytes(), path.name), None, path.name, is_built_in=True)


def load_contract(path: str | os.PathLike[str] | None = None, *, name: str | None = None) -> Contract:
    """The built-in contract; or an engine's, from a file or by the name that an installed package registered."""
    if name is not None:
        if path is not None:
            raise ContractError("give an engine's contract by path or by name, not both")
        path = _registered_path(name)
    if path is None:
        return builtin_contract()
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_CONTRACT_BYTES + 1)
    except OSError as error:
        raise ContractError(f"{path}: cannot read the contract: {error.strerror}") from None
    if len(data) > MAX_CONTRACT_BYTES:
        raise ContractError(f"{path}: a contract may be at most {MAX_CONTRACT_BYTES:,} bytes")
    contract = parse_contract(parse_json(data, str(path)), builtin_contract(), str(path))
    return replace(contract, path=Path(path).absolute())


def registered_names() -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP).names


def _registered_path(name: str) -> Path:
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    if name not in points.names:
        raise ContractError(
            f"{unknown_name('engine contract', name, sorted(points.names))}. Install the engine's package, or give "
            "the path of its contract"
        )
    try:
        return Path(points[name].load())
    except Exception as error:
        raise ContractError(f"the entry point {points[name].value!r} gave no contract path: {error!r}") from None


def parse_contract(document: Any, base: Contract | None, where: str) -> Contract:
    """Check and build a contract from its JSON. With a `base`, it is an engine's."""
    stated = document.get("schema_version") if isinstance(document, dict) else None
    if isinstance(stated, int) and stated > 1:
        raise ContractError(f"{where}: schema_version {stated} is newer than this release reads; upgrade the package")
    check_schema(document, "contract", where)
    if base is not None:
        if "extends" not in document:
            raise ContractError(f'{where}: extends: an engine\'s contract needs a range such as ">=1.0,<2"')
        if document["name"] == base.name:
            raise ContractError(f"{where}: name: {base.name!r} is the built-in contract; use the engine's name")
        try:
            base.require(document["extends"])
        except ContractError as error:
            raise ContractError(f"{where}: extends: {error}") from None
    return _build(document, base, where)


def _build(document: Json, base: Contract | None, where: str, is_built_in: bool = False) -> Contract:
    def section(
        key: str, reserved: Collection[str], parse: Callable[[str, Json], T], fold: Callable[[str], str] = str.upper
    ) -> dict[str, T]:
        table: dict[str, T] = {}
        for name, data in document.get(key, {}).items():
            try:
                if fold(name) in table or (base and fold(name) in reserved):
                    raise ContractError("this name is already defined, and a meaning cannot be replaced")
                if base and "codebook" in data:
                    raise ContractError("only the built-in contract has codebook formats; describe the codes as planes")
                table[fold(name)] = parse(fold(name), data)
            except ContractError as error:
                raise ContractError(f"{where}: {key}.{name}: {error}") from None
        return table

    own_formats = section("formats", FIRST_FORMATS, parse_format)
    families = dict(base.families if base else {})

    def add_family(name: str, data: Json) -> Family:
        families[name] = parse_family(name, data, families, is_built_in)  # a later one may be like it
        return families[name]

    own_families = section("families", (*FIRST_FORMATS, *own_formats), add_family)
    formats = _inherited_formats(base, own_formats, own_families) | own_formats
    own_layouts = section("layouts", FIRST_LAYOUTS, lambda name, data: parse_layout(name, data, formats))
    own_tensor_layouts = section(
        "tensor_layouts",
        (*FIRST_LAYOUTS, *own_layouts, CHECKPOINT),
        lambda name, data: _tensor_layout(name, data, families, is_built_in),
    )
    layouts = _inherited_layouts(base, own_formats) | own_layouts
    tensor_layouts = _inherited_tensor_layouts(base, own_families, own_layouts) | own_tensor_layouts
    contract = Contract(
        document["name"], document["version"], formats, layouts, families, tensor_layouts, {}, document, base
    )
    return replace(contract, interfaces=section("interfaces", (), partial(_interface, contract), str))


def _tensor_layout(name: str, data: Json, families: Mapping[str, Family], is_trusted: bool) -> TensorLayout:
    layout = parse_tensor_layout(name, data, families)
    for family in () if is_trusted else (families[each] for each in layout.families or ()):
        for format in filter(layout.holds, map(family.format, family.examples)):
            check_storage(format.in_layout(layout))
    return layout


def _inherited_tensor_layouts(
    base: Contract | None, own_families: Collection[str], own_layouts: Collection[str]
) -> dict[str, TensorLayout]:
    """A built-in layout says nothing of an engine's family, even of one that has a built-in name."""
    layouts = {CHECKPOINT: TensorLayout(CHECKPOINT, 1)}
    for name, layout in (base.tensor_layouts if base else {}).items():
        if layout.families:
            layouts[name] = replace(
                layout, families=tuple(each for each in layout.families if each not in own_families)
            )
    return {name: layout for name, layout in layouts.items() if name not in own_layouts}


def _inherited_formats(
    base: Contract | None, own: Mapping[str, BlockFormat], own_families: Collection[str]
) -> dict[str, BlockFormat]:
    """A later built-in format gives up a name or a type id that the engine uses."""
    taken = {format.ggml_type for format in own.values()}
    return {
        name: replace(format, ggml_type=None) if format.ggml_type in taken and name not in FIRST_FORMATS else format
        for name, format in (base.formats if base else {}).items()
        if name not in own and name not in own_families
    }


def _inherited_layouts(base: Contract | None, own_formats: Collection[str]) -> dict[str, Layout]:
    """A tile of a built-in format says nothing of an engine's format of the same name."""
    layouts = dict(base.layouts if base else {})
    for name, layout in layouts.items():
        if layout.tiles:
            tiles = {format: tile for format, tile in layout.tiles.items() if format not in own_formats}
            layouts[name] = replace(layout, tiles=tiles)
    return layouts


def _interface(contract: Contract, name: str, data: Json) -> Interface:
    role = data["role"]
    if role not in SIGNATURES:
        raise ContractError(unknown_name("role", role, SIGNATURES))
    listed = [contract.format(each) for each in data["formats"]]
    canonical = listed[0].canonical_layout
    if SIGNATURES[role].holds_weights and "layout" not in data and canonical == ROW_MAJOR:
        raise ContractError(f'a {role} interface needs a "layout"')
    if "source" in data and not SIGNATURES[role].has_source:
        raise ContractError('only a convert interface has a "source"')
    layout, source = (contract.layout(data.get(key, canonical)) for key in ("layout", "source"))
    for format in listed:
        layout.check(format)
        source.check(format)
    names = tuple(dict.fromkeys(format.name for format in listed))
    return Interface(name, role, names, layout.name, source.name, _operands(contract, role, data))


def _operands(contract: Contract, role: str, data: Json) -> dict[str, str | bool]:
    operands = {key: data[key] for key in OPERAND_KEYS if data.get(key)}
    if operands and not SIGNATURES[role].multiplies:
        raise ContractError(f'a {role} interface takes no activations, so it has no "{next(iter(operands))}"')
    if "activations" in operands:
        operands["activations"] = contract.format(data["activations"]).name
    if "activation_layout" in operands:
        if "activations" not in operands:
            raise ContractError('"activation_layout" needs "activations" to name a format')
        layout = contract.layout(data["activation_layout"])
        layout.check(contract.format(data["activations"]))
        operands["activation_layout"] = layout.name
    return operands
