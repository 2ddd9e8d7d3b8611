"""What changed between two releases, in users' words, and the bump that each change requires under rule 6."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum

from ..errors import listed
from ..formats.blocks.arranging import segments_of
from ..formats.layout import Layout
from ..formats.tensors.format import TensorFormat, TensorRule
from ..spec.contract import OPERAND_KEYS, AnyFormat, Contract, Interface, builtin_contract
from ..spec.families import family_of
from ..spec.parsing import Json
from .catalogue import covered_formats, covered_layouts, in_order, own_layouts
from .releases import Release, formats_of


class Bump(IntEnum):
    NONE = 0
    MINOR = 1
    MAJOR = 2


RULES = {
    "format-removed": (Bump.MAJOR, "the format {name} was removed"),
    "format-changed": (Bump.MAJOR, "the format {name} means something else: its {parts} changed"),
    "format-added": (Bump.MINOR, "the format {name} was added"),
    "layout-removed": (Bump.MAJOR, "the layout {name} was removed for {formats}"),
    "layout-changed": (Bump.MAJOR, "the layout {name} keeps the bytes of {formats} in another way"),
    "layout-added": (Bump.MINOR, "the layout {name} was added for {formats}"),
    "interface-removed": (Bump.MAJOR, "the interface {name} was removed"),
    "interface-added": (Bump.MINOR, "the interface {name} was added"),
    "interface-role": (Bump.MAJOR, "{name} now has the role {new}, was {old}"),
    "interface-reads": (Bump.MAJOR, "{name} now reads {new}, was {old}"),
    "interface-writes": (Bump.MAJOR, "{name} now writes {new}, was {old}"),
    "interface-operand": (Bump.MAJOR, "{name} now has {key} = {new}, was {old}"),
    "interface-narrowed": (Bump.MAJOR, "{name} no longer takes {formats}"),
    "interface-widened": (Bump.MINOR, "{name} now also takes {formats}"),
    # A case id keeps its inputs, so these are the effects of a changed meaning, also of one that no rule above sees.
    "case-removed": (Bump.MAJOR, "removed {cases}"),
    "inputs-changed": (Bump.MAJOR, "the weight's bytes or the activations changed in {cases}"),
    "bytes-changed": (Bump.MAJOR, "the {name} bytes changed in {cases}"),
    "values-changed": (Bump.MAJOR, "the expected values, or their shape, changed in {cases}"),
    "files-removed": (Bump.MAJOR, "the {name} files were removed from {cases}"),
    # These say how bytes are tested, not what they mean. They belong to the kit's suite revision.
    "revision-changed": (Bump.NONE, "the cases are those of suite revision {new}, were those of {old}"),
    "case-added": (Bump.NONE, "added {cases}"),
    "files-added": (Bump.NONE, "{name} files were added to {cases}"),
    "bounds-changed": (Bump.NONE, "the error bounds changed under the same tolerance in {cases}"),
    "tolerance-tightened": (Bump.NONE, "the tolerance is tighter for {cases}"),
    "tolerance-loosened": (Bump.NONE, "the tolerance is looser for {cases}"),
}
_NAMES_SHOWN = 6
_ONLY_WORDS = ("name", "optional", "title", "family", "only_activations")


@dataclass(frozen=True)
class Change:
    rule: str
    bump: Bump
    text: str


def _change(rule: str, **words: object) -> Change:
    bump, text = RULES[rule]
    return Change(rule, bump, text.format(**words))


def _listed(names: Iterable[str]) -> str:
    return listed(names, _NAMES_SHOWN)


def changes(old: Release, new: Release) -> list[Change]:
    """The gravest first; and within a bump, causes before their effects."""
    found, old_cases = definition_changes(old.contract, new.contract, formats_of(old.cases)), old.cases
    if old.revision != new.revision:
        found.append(_change("revision-changed", old=old.revision, new=new.revision))
    if old.revision > new.revision:  # what the older revision lacks was not removed
        kept = formats_of(new.cases)
        old_cases = {
            name: case for name, case in old.cases.items() if name in new.cases or name.partition("/")[0] not in kept
        }
    found += tolerance_changes(old.tolerances, new.tolerances) + case_changes(old_cases, new.cases)
    if old.revision != new.revision:  # which says all that there is to say of cases and tolerances
        found = [change for change in found if change.bump or change.rule == "revision-changed"]
    return sorted(found, key=lambda change: -change.bump)


def definition_changes(old: Contract, new: Contract, bundled: Iterable[str]) -> list[Change]:
    """Changes to what `old` covers, and what `new` adds of its own."""
    covered = {*covered_formats(old), *bundled} if old.base else {*bundled}  # a built-in bundle may be of a few formats
    formats = in_order(old, {name for name in covered if old.knows(name)})
    formats += [name for name in _sampled(old, formats) if name not in formats]
    found = [*_format_changes(old, new, formats), *_layout_changes(old, new, formats)]
    found += [_change("interface-removed", name=name) for name in old.interfaces if name not in new.interfaces]
    for name, interface in new.interfaces.items():
        if name in old.interfaces:
            found += _interface_changes(old.interfaces[name], interface)
        else:
            found.append(_change("interface-added", name=name))
    return found


def _sampled(contract: Contract, formats: Iterable[str]) -> list[str]:
    """Of the families of some formats, enough members to show a change to any parameter or option."""
    families = (family_of(name, contract.families) for name in formats if name not in contract.formats)
    return [each.name_of(choice) for each in dict.fromkeys(filter(None, families)) for choice in each.samples()]


def _meaning(value: object) -> object:
    """A description without what no byte's meaning depends on."""
    if isinstance(value, tuple):
        return tuple(map(_meaning, value))
    if isinstance(value, Mapping):
        return {key: _meaning(each) for key, each in value.items()}
    if is_dataclass(value):
        return type(value), {
            part.name: _meaning(getattr(value, part.name))
            for part in fields(value)
            if part.name not in _ONLY_WORDS or (part.name == "name" and isinstance(value, TensorRule))
        }
    return value


def _own_formats(contract: Contract) -> set[str]:
    examples = [name for family in contract.own_names("families") for name in contract.families[family].examples]
    return contract.own_names("formats") | {*examples, *_sampled(contract, examples)}


def _format_changes(old: Contract, new: Contract, formats: list[str]) -> Iterator[Change]:
    own = _own_formats(old)
    for name in formats:
        if not new.knows(name):
            if name in own:  # a built-in one is just no longer used, which other rules see
                yield _change("format-removed", name=name)
            continue
        before, after = old.format(name), new.format(name)
        parts = [
            part.name
            for part in fields(before)
            if part.name not in _ONLY_WORDS
            and _meaning(getattr(before, part.name)) != _meaning(getattr(after, part.name, None))
        ]
        if parts:
            yield _change("format-changed", name=name, parts=_listed(parts))
    added = [name for name in sorted(_own_formats(new)) if not old.knows(name)]
    by_family: dict[str, list[str]] = {}
    for name in added:
        format = new.format(name)
        by_family.setdefault(format.family if isinstance(format, TensorFormat) else name, []).append(name)
    for first, *others in by_family.values():
        yield _change("format-added", name=f"{first}, with more of its family," if others else first)


def _arrangement(layout: Layout | None, format: AnyFormat) -> object:
    if layout is None or not layout.holds(format):
        return None
    if isinstance(format, TensorFormat):
        return True if layout.is_canonical else _meaning(format.in_layout(layout))
    return layout.rows, layout.planar, _meaning(segments_of(format, layout))


def _layout_changes(old: Contract, new: Contract, formats: list[str]) -> Iterator[Change]:
    """Built-in layouts are compared for `formats`, and an engine's own for every format that they could hold."""
    own = own_layouts(old) | own_layouts(new)
    # A stored contract lacks the built-in formats that it does not use.
    known: dict[str, AnyFormat] = {**builtin_contract().formats, **old.formats, **new.formats}
    known |= {
        name: side.format(name) for side in (old, new) for name in (*formats, *side.tensor_examples) if side.knows(name)
    }
    for name in sorted(own | {layout.name for layout in covered_layouts(old)}):
        by_rule: dict[str, list[str]] = {}
        for format in known if old.base and name in own else [each for each in formats if new.knows(each)]:
            before, after = (
                _arrangement(side.all_layouts.get(name), side.format(format) if side.knows(format) else known[format])
                for side in (old, new)
            )
            if before != after and (before or name in own):
                rule = "layout-changed" if before and after else "layout-removed" if before else "layout-added"
                by_rule.setdefault(rule, []).append(format)
        yield from (_change(rule, name=name, formats=_listed(names)) for rule, names in by_rule.items())


def _interface_changes(old: Interface, new: Interface) -> Iterator[Change]:
    pairs = {"interface-role": (old.role, new.role), "interface-reads": (old.reads, new.reads)}
    if old.writes_layout and new.writes_layout:
        pairs["interface-writes"] = (old.layout, new.layout)
    for rule, (before, after) in pairs.items():
        if before != after:
            yield _change(rule, name=new.name, old=before, new=after)
    for key in OPERAND_KEYS:
        was, now = (str(each.operands.get(key, "none")).replace("True", "true") for each in (old, new))
        if was != now:
            yield _change("interface-operand", name=new.name, key=key, old=was, new=now)
    for rule, these, those in (("interface-narrowed", old, new), ("interface-widened", new, old)):
        if names := [name for name in these.formats if name not in those.formats]:
            yield _change(rule, name=new.name, formats=_listed(names))


def tighter_tolerances(old: Mapping[str, float], new: Mapping[str, float]) -> list[str]:
    """One that is gone allows nothing."""
    return [name for name in old if new.get(name, -1) < old[name]]


def _drift(old: Mapping[str, float], new: Mapping[str, float]) -> dict[str, list[str]]:
    """By rule, the tolerances that moved."""
    moved = {
        "tolerance-tightened": tighter_tolerances(old, new),
        "tolerance-loosened": tighter_tolerances(new, old),
    }
    return {rule: names for rule, names in moved.items() if names}


def tolerance_changes(old: Mapping[str, float], new: Mapping[str, float]) -> list[Change]:
    return [_change(rule, cases=_listed(names)) for rule, names in _drift(old, new).items()]


def case_changes(old: Mapping[str, Json], new: Mapping[str, Json]) -> list[Change]:
    """One line for each kind of change, however many cases it touches."""
    groups: dict[tuple[str, str], list[str]] = {}
    for case in {**old, **new}:
        for key in _case_rules(old.get(case), new.get(case)):
            groups.setdefault(key, []).append(case)
    return [_change(rule, name=name, cases=_some_cases(cases)) for (rule, name), cases in groups.items()]


def _some_cases(ids: list[str]) -> str:
    return (
        f"the case {ids[0]}" if len(ids) == 1 else f"{len(ids)} cases of {_listed(formats_of(ids))}, such as {ids[0]}"
    )


def _case_rules(old: Json | None, new: Json | None) -> Iterator[tuple[str, str]]:
    """Each rule that one case fires, with the layout that it concerns."""
    if old is None or new is None:
        yield "case-added" if old is None else "case-removed", ""
        return
    if old["inputs"] != new["inputs"]:  # all else follows from this
        yield "inputs-changed", ""
        return
    before, after = old.get("layouts", {}), new.get("layouts", {})
    for layout in {**before, **after}:
        if before.get(layout) != after.get(layout):
            yield (
                "files-added" if layout not in before else "bytes-changed" if layout in after else "files-removed",
                layout,
            )
    if before and after:
        if old["values"] != new["values"]:
            yield "values-changed", ""
        yield from ((rule, "") for rule in _drift(old["tolerance"], new["tolerance"]))
        kept = [name for name, t in old["tolerance"].items() if new["tolerance"].get(name) == t]
        if any(old["bounds"].get(name) != new["bounds"].get(name) for name in kept):
            yield "bounds-changed", ""
