"""The parts of the docs that come from the code. Run this file to rewrite them."""

import re
from pathlib import Path

from contract_fixtures import load_contract
from contract_fixtures.describe import LEGENDS, describe_format, layouts_table, table
from layout_conformance.diagnosis.faults import FAULTS

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "packed-weight-layout.md", DOCS / "faults.md"]


def formats():
    contract = load_contract()
    parts = [f"This is contract version {contract.version}. Every format has `ROW_MAJOR` and `INPUT_BLOCK_MAJOR`."]
    for format in contract.formats.values():
        parts += [f"### {format.name}", describe_format(format)]
        if any(layout.tiles and layout.holds(format) for layout in contract.layouts.values()):
            parts.append(layouts_table(contract, format))
    return "\n\n".join(parts)


def faults():
    rows = ((f"`{name}`", fault.rule or "", f"{fault.meaning} | {fault.fix}") for name, fault in FAULTS.items())
    return "| id | rule | meaning | usual fix |\n| --- | --- | --- | --- |\n" + table("abc", rows).split("\n", 2)[2]


SECTIONS = {"packings": lambda: "\n\n".join(LEGENDS.values()), "formats": formats, "faults": faults}


def regenerate(text):
    pattern = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return pattern.sub(lambda match: f"{match[1]}{SECTIONS[match[2]]()}\n{match[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerate(page.read_text(encoding="utf-8")), encoding="utf-8")
