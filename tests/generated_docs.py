"""The parts of the docs that come from the code. Run this file to rewrite them."""

import re
from pathlib import Path

from contract_fixtures import load_contract
from contract_fixtures.formats.contents import CONTENTS
from contract_fixtures.spec.describe import LEGENDS, describe_format, layouts_table, table
from contract_fixtures.spec.describe_tensors import (
    LEGEND,
    describe_member,
    describe_names,
    describe_tensor_layout,
    describe_tensors,
)
from contract_fixtures.spec.families import Choice
from contract_fixtures.suite.probes import KINDS
from contract_fixtures.suite.revisions import NEWEST_REVISION, in_revision
from contract_fixtures.suite.tolerance import EXPONENTS
from layout_conformance.diagnosis.faults import FAULTS

DOCS = Path(__file__).parents[1] / "docs/reference"
PAGES = [DOCS / f"{name}.md" for name in ("packed-weight-layout", "tensor-formats", "faults", "tolerances", "cases")]


def formats():
    contract = load_contract()
    parts = [f"This is contract version {contract.version}. Every format has `ROW_MAJOR` and `INPUT_BLOCK_MAJOR`."]
    for format in contract.formats.values():
        parts += [f"### {format.name}", describe_format(format)]
        if any(layout.tiles and layout.holds(format) for layout in contract.layouts.values()):
            parts.append(layouts_table(contract, format))
    return "\n\n".join(parts)


def families():
    contract, parts = load_contract(), []
    for family in contract.families.values():
        plain = family.make(Choice(family.choice_of(family.examples[0]).values))
        parts += [f"### {family.name}", describe_names(family), describe_member(plain, family)]
        for option in family.options if "like" not in contract.document["families"][family.name] else ():
            member = family.format(f"{plain.name}_{option}")
            parts += [f"**`_{option}`.** {family.options[option]['description']}"]
            if describe_tensors(member) != describe_tensors(plain) and len(member.rules) != len(plain.rules):
                parts.append(describe_tensors(member))
    for layout in contract.tensor_layouts.values():
        if not layout.is_canonical:
            held = [each for each in map(contract.format, contract.tensor_examples) if layout.holds(each)]
            limits = [f"It holds {', '.join(layout.families)}"]
            if layout.bits:
                groups = ", ".join(str(each or "CHANNEL") for each in layout.groups)
                limits.append(f"at {' or '.join(map(str, layout.bits))} bits, in groups of {groups}, without `_ACT`")
            if layout.scale_types:
                limits.append(f"with scales in {' or '.join(layout.scale_types)}")
            parts += [f"### {layout.name}", f"{', '.join(limits)}.", describe_tensor_layout(layout, held[0])]
    return "\n\n".join(filter(None, parts))


def faults():
    rows = ((f"`{name}`", fault.rule or "", fault.meaning, fault.fix) for name, fault in sorted(FAULTS.items()))
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [("id", "rule", "meaning", "usual fix"), ["---"] * 4, *rows]
    )


def tolerances():
    rows = (
        (f"`{grade}`", *(f"2^{power}" for power in in_revision(powers, NEWEST_REVISION)))
        for grade, powers in EXPONENTS.items()
    )
    return table(("grade", "t", "added for `approximate`"), rows)


def probes():
    rows = ((f"`{name}`", kind.content, kind.grade, kind.purpose) for name, kind in KINDS.items())
    return table(("probe", "content", "grade", "purpose"), rows)


SECTIONS = {
    "packings": lambda: "\n\n".join(LEGENDS.values()),
    "formats": formats,
    "orders": lambda: LEGEND,
    "families": families,
    "faults": faults,
    "tolerances": tolerances,
    "contents": lambda: table(("content", "holds"), ((f"`{name}`", text) for name, text in CONTENTS.items())),
    "probes": probes,
}


def regenerate(text):
    pattern = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{SECTIONS[match[2]]()}\n{match[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate(page.read_text(encoding="utf-8")), encoding="utf-8")
